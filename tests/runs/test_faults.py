"""Simulators that go wrong, signals, and kill -9."""

import contextlib
import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium.vector import SyncVectorEnv
from helpers import OFFBEAT, SMALL, metrics, wait_until
from mishaps import saved_steps
from toys import Faulty, Toy, toy

import offbeat
from offbeat.training.interrupts import Interrupts

SIZES = ["--envs", "2", "--rollout-steps", "16", "--hidden", "8", "--out", "run"]


def faulty(fault, *flags, when=70):
    return [
        "train",
        toy("Faulty"),
        "--env-kwargs",
        json.dumps({"fault": fault, "when": when}),
        *SIZES,
        *flags,
    ]


def rows_written():
    path = Path("run/metrics.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextlib.contextmanager
def started(*words):
    command = [*OFFBEAT, *words]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("fault", "when", "workers", "what"),
    [
        ("nan", 70, 0, "observation['gauge'][2] is nan"),
        ("inf", 70, 2, "observation['gauge'][2] is -inf"),
        ("nan", 72, 0, "the final observation['gauge'][2] is nan"),
        ("reward", 70, 0, "reward is inf"),
        ("gear", 70, 0, "observation['gear'] is 3, outside Discrete(2, start=1)"),
    ],
)
def test_an_unusable_value_is_named_and_the_last_good_state_kept(cli, fault, when, workers, what):
    result = cli(*faulty(fault, "--workers", workers, when=when))
    assert result.status == 1
    assert f"toys.py:Faulty returned an unusable value: {what}, in environment " in result.err
    assert f"at its step {when} (step {2 * when} of the run)" in result.err
    assert "Traceback" not in result.err
    assert saved_steps() == metrics("run")[-1]["steps"] == 128
    assert all(np.isfinite(weight).all() for weight in offbeat.load("run").weights.values())


def test_the_copy_that_failed_is_named():
    envs = SyncVectorEnv([Faulty, Faulty, lambda: Faulty("nan", when=3)])
    with pytest.raises(offbeat.RunError, match="in environment 2 at its step 3"):
        offbeat.train(envs, progress=False)


@pytest.mark.parametrize("workers", ["0", "2"])
def test_the_users_exception_keeps_its_traceback(workers):
    result = subprocess.run([*OFFBEAT, *faulty("raise", "--workers", workers)], capture_output=True, text=True)
    assert result.returncode == 1
    assert 'raise ZeroDivisionError("the gearbox broke")' in result.stderr
    assert saved_steps() == 128


def test_a_dead_worker_is_noticed(cli):
    before = set(psutil.Process().children())
    result = cli(*faulty("crash", "--workers", "2"))
    assert result.status == 1
    assert "was killed by SIGKILL" in result.err
    assert saved_steps() == 128
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 129)])
@pytest.mark.parametrize(("fault", "workers"), [(None, "2"), ("hang", "0")])
def test_a_signal_saves_and_exits(number, status, fault, workers):
    with started(*faulty(fault, "--workers", workers, "--steps", "1e9", "--checkpoint-seconds", "999")) as process:
        wait_until(lambda: rows_written() >= 4)
        children = psutil.Process(process.pid).children()
        os.killpg(process.pid, number)
        assert process.wait(60) == status
        assert all(map(is_gone, children))
        message = process.stderr.read()
    assert "offbeat resume run" in message
    assert "Traceback" not in message
    assert saved_steps() == metrics("run")[-1]["steps"] == offbeat.load("run").normaliser.count
    assert Path("run/report.html").exists()


def test_a_signal_waits_for_a_safe_moment_unless_it_is_repeated():
    reached, interrupts = [], Interrupts()
    with pytest.raises(KeyboardInterrupt), interrupts.held():
        signal.raise_signal(signal.SIGINT)
        reached.append("held")
        with interrupts.allowed():
            reached.append("allowed")
    with pytest.raises(KeyboardInterrupt), Interrupts().held():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        reached.append("repeated")
    assert reached == ["held"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_kill_9_leaves_no_worker_even_one_that_hangs():
    with started(*faulty("hang", "--workers", "2")) as process:
        next(line for line in process.stderr if "hanging" in line)
        children = psutil.Process(process.pid).children()
        process.kill()
        wait_until(lambda: all(map(is_gone, children)), seconds=30)
    assert len(children) == 2


def test_after_kill_9_no_row_is_repeated_or_missing():
    dice, total = random.Random(0), 32 * 1500
    with started(*faulty(None, "--workers", "0", "--steps", str(total), "--checkpoint-seconds", "0.02")):
        wait_until(Path("run/config.json").exists)  # killed before any checkpoint
    for _ in range(5):
        before = rows_written()
        with started("resume", "run"):
            wait_until(lambda before=before: rows_written() > before)
            time.sleep(dice.uniform(0, 0.08))
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"steps": 9999')  # a write that was cut short
    assert offbeat.resume("run", progress=False).steps == total
    assert [(row["steps"], row["updates"]) for row in metrics("run")] == [(32 * n, n) for n in range(1, 1501)]


def test_two_processes_cannot_write_one_run():
    def intrude(row):
        results.append(subprocess.run([*OFFBEAT, "resume", "run"], capture_output=True, text=True))

    results = []
    offbeat.train("CartPole-v1", out="run", steps=32, callback=intrude, **SMALL)
    assert results[0].returncode == 2
    assert "Another process is writing run" in results[0].stderr


def test_an_exception_in_the_callback_loses_nothing():
    with pytest.raises(ZeroDivisionError):
        offbeat.train(Toy, out="run", callback=lambda row: 1 / (row["steps"] - 96), **SMALL)
    assert saved_steps() == 96
