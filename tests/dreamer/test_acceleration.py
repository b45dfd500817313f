"""Flushing denormals, and interrupting torch.compile."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import torch
from helpers import OFFBEAT, metrics, wait_until

import offbeat
from offbeat.dreamer.acceleration import flush_denormals
from offbeat.storage import load_tensors

# Like g++, it leaves the work to a second process. That one never finishes.
ENDLESS_COMPILER = """\
#!/bin/sh
case "$*" in *.cpp*|*.h\\ *|*.hpp*) sleep 600 & echo $! > "$HERE/stage.partial"
    mv "$HERE/stage.partial" "$HERE/stage"; wait; exit 1;;
esac
exec g++ "$@"
"""


def test_denormals_are_flushed_in_every_thread_and_only_inside_the_block():
    def count_denormals():
        return (torch.full((400_000,), 1e-30) * 1e-10).view(torch.int32).count_nonzero().item()

    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert count_denormals() == 400_000  # which also starts the pool
        with flush_denormals():
            assert count_denormals() == 0
        assert count_denormals() == 400_000
    finally:
        torch.set_num_threads(threads)


@pytest.mark.skipif(shutil.which("g++") is None, reason="needs g++")
def test_compiling_is_announced_and_a_signal_ends_it_with_the_steps_saved():
    compiler = Path("endless-g++").resolve()
    compiler.write_text(ENDLESS_COMPILER)
    compiler.chmod(0o755)
    env = os.environ | {"CXX": str(compiler), "HERE": str(Path.cwd()), "TORCHINDUCTOR_CACHE_DIR": f"{Path.cwd()}/cache"}
    flags = "--size nano --envs 2 --batch-size 2 --batch-length 4 --learning-starts 20 --train-ratio 4 --compile"
    with Path("stderr").open("w") as stderr:
        process = subprocess.Popen(
            [*OFFBEAT, "dream", "CartPole-v1", "--out=run", *flags.split()], env=env, stderr=stderr
        )
    try:
        wait_until(Path("stage").exists, seconds=300)
        assert "Compiling" in Path("stderr").read_text()
        children = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert process.wait(120) == 128 + signal.SIGTERM
    finally:
        process.kill()
    assert int(Path("stage").read_text()) in [child.pid for child in children]
    wait_until(lambda: not any(map(is_alive, children)), seconds=30)
    assert "Traceback" not in Path("stderr").read_text()
    assert load_tensors(Path("run/checkpoint.safetensors"))[1]["steps"] == metrics("run")[-1]["steps"] >= 20
    assert offbeat.load("run").act([0, 0, 0, 0]) in (0, 1)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
