"""What docs/reliability.md promises of every training command."""

import contextlib
import json
import os
import random
import signal
import time
from pathlib import Path

import psutil
import pytest
from forks import command_line, finished, forked
from helpers import assert_same_weights, metrics, wait_until
from kinds import KINDS, command
from mishaps import (
    CHECKPOINT,
    NOT_PERMITTED,
    POLICY,
    assert_whole,
    on_a_small_disk,
    saved_steps,
    stopped_in_a_call,
    without_roots_powers,
)

import offbeat
from offbeat import storage
from offbeat.sampling import evaluation
from offbeat.storage import FORMAT_VERSION
from offbeat.timeouts import call_timeout


def contents():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def test_kill_9_at_20_random_moments_loses_nothing_that_was_saved(kind, cli):
    dice, words, done = random.Random(0), command(kind, 50_000), 0
    with forked(command_line, *words):
        wait_until(Path("run/config.json").exists)
    for attempt in range(19):
        with forked(command_line, "resume", "run"):
            if attempt % 4:  # the others die while they start
                wait_until(lambda done=done: saved_steps() > done)
            time.sleep(dice.uniform(0, 0.15))
        assert saved_steps() >= done
        done = saved_steps()
        assert all(map(storage.load_tensors, Path("run").glob("[!.]*.safetensors")))
    total = done + 2 * KINDS[kind][1]
    assert cli("resume", "run", "--steps", total).status == 0
    assert_whole(kind, total)
    if kind in ("clone", "clone_language", "tune"):  # the others start fresh episodes
        assert cli(*command(kind, total, "--out", "unbroken")).status == 0
        assert_same_weights(storage.load_tensors(POLICY)[0], storage.load_tensors(Path("unbroken", POLICY.name))[0])


def test_a_full_disk_is_named_and_the_run_goes_on_once_there_is_room(kind):
    result = finished(on_a_small_disk, kind)
    if result.status == NOT_PERMITTED:
        pytest.skip("needs the right to mount a tmpfs")
    assert result.status == 0, result.err
    assert "Traceback" not in result.err


def test_a_read_only_folder_is_refused_but_can_be_read(kind, cli):
    assert cli(*command(kind, 3)).status == 0
    before = contents()
    for path in (Path("run"), *Path("run").rglob("*")):
        path.chmod(0o555)
    for words in (command(kind, 3, "--out", "run/inner"), ["resume", "run", "--steps", 96]):
        result = finished(without_roots_powers, *words)
        assert (result.status, "Permission denied" in result.err, "Traceback" in result.err) == (2, True, False)
    assert finished(without_roots_powers, "eval", "run", "--episodes", 1).status == 0
    assert contents() == before


def test_a_second_process_is_turned_away(kind, cli):
    with forked(command_line, *command(kind, 50_000)) as first:
        wait_until(saved_steps)
        for words, message in ((["resume", "run"], "Another process is writing"), (command(kind, 3), "is not empty")):
            refused = cli(*words)
            assert (refused.status, message in refused.err) == (2, True)
        assert cli("report", "run", "--out", "meanwhile.html").status == 0
        first.terminate()
        first.join(60)
    assert first.exitcode == 143


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_the_last_update(kind, number):
    with forked(command_line, *command(kind, 50_000, "--checkpoint-seconds", 999)) as process:
        wait_until(lambda: Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").read_text().count("\n") > 2)
        os.kill(process.pid, number)
        process.join(60)
    assert process.exitcode == 128 + number
    assert metrics("run")[-1]["steps"] == saved_steps() > 0


@pytest.mark.parametrize("kind", ["ppo", "clone"], indirect=True)
def test_a_last_evaluation_that_was_cut_short_is_made_on_resuming(kind, cli, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(evaluation, "summarise_episodes", interrupted)
        assert cli(*command(kind, 1)).status == 130
    assert saved_steps() == KINDS[kind][1] and not Path("run/best.safetensors").exists()
    result = offbeat.resume("run", progress=False)
    assert result.mean_return is not None and Path("run/best.safetensors").exists() == (kind == "ppo")


def test_a_damaged_or_newer_file_is_named_and_nothing_is_touched(kind, cli):
    def assert_refused(path, content, words, message):
        whole = path.read_bytes()
        path.write_bytes(content)
        before, result = contents(), cli(*words)
        assert (result.status, str(path) in result.err, message in result.err) == (2, True, True), result.err
        assert contents() == before
        path.write_bytes(whole)

    assert cli(*command(kind, 3)).status == 0
    Path("run/checkpoint.previous.safetensors").write_bytes(b"damaged too")
    dice, config = random.Random(0), Path("run/config.json")
    for path, words in ((CHECKPOINT, ["resume", "run", "--steps", 96]), (POLICY, ["eval", "run"])):
        whole = path.read_bytes()
        header = 8 + int.from_bytes(whole[:8], "little")
        for length in (0, 5, header // 2, header, len(whole) - 1):
            assert_refused(path, whole[:length], words, "is damaged")
        for at in (0, whole.index(b"sha256") + 20, *dice.sample(range(header, len(whole)), 4)):
            assert_refused(path, whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :], words, "is damaged")
        tensors, described = storage.load_tensors(path)
        storage.save_tensors(Path("newer"), tensors, described | {"format": FORMAT_VERSION + 1})
        assert_refused(path, Path("newer").read_bytes(), words, "Upgrade offbeat")
    newer = json.loads(config.read_text()) | {"format": FORMAT_VERSION + 1}
    assert_refused(config, json.dumps(newer).encode(), ["resume", "run"], "Upgrade offbeat")


def test_a_damaged_checkpoint_gives_way_to_the_one_before(kind, cli):
    rows = KINDS[kind][1]
    assert cli(*command(kind, 3)).status == 0
    CHECKPOINT.write_bytes(CHECKPOINT.read_bytes()[:-9])
    result = cli("resume", "run", "--steps", 5 * rows)
    assert result.status == 0 and result.err.count("is damaged, so the checkpoint before it is used") == 1
    assert_whole(kind, 5 * rows)


@pytest.mark.parametrize(("how", "status"), [("sleep", 1), ("freeze", -signal.SIGKILL)])
def test_a_hang_in_the_users_code_ends_the_run_with_its_name(kind, how, status, cli):
    assert cli(*command(kind, 3)).status == 0
    Path(how).touch()
    result = finished(command_line, "resume", "run", "--steps", 5 * KINDS[kind][1], "--timeout", 0.5)
    assert result.status == status
    assert any(f"{name} has not answered for 0.5 seconds" in result.err for name in ("Cue", "Dial", "Worded", "echoes"))
    assert "Traceback" not in result.err and ("sim.py. If it is only slow" in result.err) == (how == "sleep")
    Path(how).unlink()
    assert cli("resume", "run", "--steps", 6 * KINDS[kind][1], "--timeout", 0).status == 0
    assert_whole(kind, 6 * KINDS[kind][1])


@pytest.mark.parametrize("kind", ["ppo"], indirect=True)
@pytest.mark.parametrize("how", ["sleep", "freeze"])
def test_a_hang_in_a_worker_ends_the_run(kind, how):
    Path(how).touch()
    result = finished(command_line, *command(kind, 3, "--workers", 2, "--timeout", 0.5))
    assert (result.status, "sim.py:Cue has not answered" in result.err) == (1, True)


def test_a_suspended_process_is_not_taken_for_a_hang():
    with forked(stopped_in_a_call) as process:
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        time.sleep(1)
        os.kill(process.pid, signal.SIGCONT)
        process.join(60)
    assert process.exitcode == 0


def test_a_hang_is_not_hidden_by_the_users_own_except():
    def careless():
        with contextlib.suppress(BaseException):
            time.sleep(600)

    with call_timeout("It", 0.2) as watched, pytest.raises(offbeat.RunError, match="It has not answered"):
        watched(careless)()


@pytest.mark.parametrize("kind", ["ppo"], indirect=True)
def test_a_hang_in_an_asynchronous_vector_leaves_no_process(kind):
    Path("many.py").write_text(
        "import gymnasium, sim\nmake = lambda: gymnasium.vector.AsyncVectorEnv([sim.Cue] * 2, context='fork')"
    )
    Path("sleep").touch()
    result = finished(command_line, "train", "many.py:make", "--timeout", 2)
    assert (result.status, result.err.count("has not answered"), "Traceback" in result.err) == (1, 1, False)
