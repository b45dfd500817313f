"""Bad circumstances, for a forked process to put itself in, and what must hold of a run after them."""

import contextlib
import ctypes
import os
import re
import resource
import shutil
import signal
from pathlib import Path

import psutil
from forks import command_line
from helpers import metrics
from kinds import KINDS, command

import offbeat
from offbeat import InputError, storage
from offbeat.data import json_rows, text
from offbeat.runs.folder import RunFolder
from offbeat.timeouts import call_timeout

CHECKPOINT, POLICY = Path("run/checkpoint.safetensors"), Path("run/policy.safetensors")
NOT_PERMITTED = 77


def saved_steps():
    """Between the two renames of a save, the newest checkpoint is the previous one."""
    for path in (CHECKPOINT, RunFolder(CHECKPOINT.parent).previous_checkpoint):
        with contextlib.suppress(InputError):
            return storage.load_tensors(path)[1]["steps"]
    return 0


def assert_whole(kind, total):
    """Each row is there once, the policy is the checkpoint's, and nothing is left half written."""
    steps, each = [row["steps"] for row in metrics("run") if row["steps"]], KINDS[kind][1]
    assert steps == list(range(each, total + 1, each))
    assert saved_steps() == total
    assert not list(filter(storage.is_partial, Path("run").rglob("*")))
    assert offbeat.evaluate("run", episodes=1).episodes == 1


def on_a_small_disk(kind):
    """Resumes with ever more room, so that a write fails in each file in turn."""
    libc, new_mounts, private = ctypes.CDLL(None), 0x20000, (1 << 14) | (1 << 18)
    Path("run").mkdir()
    if libc.unshare(new_mounts) or libc.mount(None, b"/", None, private, None):
        return NOT_PERMITTED
    if libc.mount(b"tmpfs", b"run", b"tmpfs", 0, b"size=4m"):
        return NOT_PERMITTED
    assert command_line(*command(kind, 3, *["--tensorboard"] * (kind == "ppo"))) == 0
    total, room, failures = 6 * KINDS[kind][1], 0, 0
    while True:
        done, filler = saved_steps(), Path("run/filler")
        filler.write_bytes(bytes(max(0, shutil.disk_usage("run").free - room)))
        status = command_line("resume", "run", "--steps", total, "--no-progress")
        filler.unlink()
        assert saved_steps() >= done and storage.load_tensors(POLICY)
        if status == 0:
            break
        assert status == 1
        room, failures = 2 * room + 4096, failures + 1
    assert_whole(kind, total)
    assert len(re.findall(r"Cannot write run\S+: No space left on device", Path("stderr").read_text())) == failures > 1
    return 0


def without_roots_powers(*words):
    version_3, this_process = 0x20080522, 0
    if os.geteuid() == 0:
        assert not ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(version_3, this_process), (ctypes.c_uint32 * 6)())
    return command_line(*words)


def stopped_in_a_call():
    with call_timeout("it", 0.2) as watched:
        watched(os.kill)(os.getpid(), signal.SIGSTOP)


def under_a_memory_cap(megabytes, *words):
    """That many more than the process has now."""
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (megabytes << 20),) * 2)
    return command_line(*words)


def with_a_small_limit(*words):
    """Lines of 1 MiB stand in for lines of 1 GiB."""
    text.MAX_LINE_BYTES = json_rows.MAX_LINE_BYTES = 1 << 20
    return under_a_memory_cap(100, *words)
