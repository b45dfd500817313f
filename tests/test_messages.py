"""What reaches the terminal, and what happens when nobody reads it."""

import os
import stat
import subprocess
from pathlib import Path

import pytest
from helpers import OFFBEAT, SMALL
from toys import Toy, toy

import offbeat
from offbeat.redaction import redacted

TINY = ["--steps", "64", "--envs", "2", "--rollout-steps", "16", "--hidden", "8", "--out", "run"]


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ({"api_key": "s3"}, {"api_key": "***"}),
        ({"db": {"userPassword": 1234, "port": 5}}, {"db": {"userPassword": "***", "port": 5}}),
        ({"HF_TOKEN": "s3", "max_new_tokens": 3}, {"HF_TOKEN": "***", "max_new_tokens": 3}),
        ({"headers": [{"Authorization": "Bearer s3"}]}, {"headers": [{"Authorization": "***"}]}),
        ({"monkey": 1, "keyboard": "us", "has_key": True}, {"monkey": 1, "keyboard": "us", "has_key": True}),
        ("postgres://me:s@3@host/db", "postgres://me:***@host/db"),
        ("https://host/feed?day=3&apikey=s3", "https://host/feed?day=3&apikey=***"),
        ("with kwargs ({'secret': 's 3', 'g': 9})", "with kwargs ({'secret': ***, 'g': 9})"),
    ],
)
def test_secrets_are_masked_and_nothing_else(value, shown):
    assert redacted(value) == shown


def test_a_config_that_holds_a_secret_is_private():
    class Remote(Toy):
        def __init__(self, **_):
            super().__init__()

    def mode_of(run):
        return stat.S_IMODE(Path(run, "config.json").stat().st_mode)

    assert mode_of(offbeat.train(Remote, env_kwargs={"port": 1}, steps=32, **SMALL)) & 0o044
    run = offbeat.train(Remote, env_kwargs={"api_key": "hunter2"}, steps=32, **SMALL)
    assert mode_of(run) == 0o600
    assert mode_of(offbeat.resume(run, env=Remote, steps=64, progress=False)) == 0o600


@pytest.mark.parametrize(
    "words",
    [
        ["--env-kwargs", '{"api_key": "hunter2"}'],
        ["--env-kwargs", '{"api_key": "hunter2",}'],
        ["--env-kwargs", "{'api_key': 'hunter2'}"],
        ['--env-kwarg={"api_key": "hunter2"}'],
    ],
)
def test_an_error_does_not_repeat_a_secret(words, cli):
    done = cli("train", "HalfCheetah-v5", *words)
    assert done.status == 2 and "hunter2" not in done.err


def test_control_characters_in_a_name_are_spelled_out(cli):
    Path("\x1b[2Jsim.py").write_text("class Sim:\n    pass\n")
    for env in ("\x1b[2Jsim.py:Sim", "\x1b]0;title\x07.py:Sim"):
        done = cli("train", env)
        assert done.status == 2 and "\\x1b" in done.err and "\x1b" not in done.err
    assert "\x1b" not in cli("train", "CartPole-v1", *TINY, "--out", "\x1b[2Jrun").err


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_run_outlives_whoever_reads_its_output(workers):
    reader, writer = os.pipe()
    os.close(reader)
    Path("sim.py").write_text(
        f"import sys\nsys.path.append({str(Path(__file__).parent)!r})\nimport toys\n\n"
        "class Sim(toys.Toy):\n    def reward(self, action):\n        print('step', flush=True)\n        return 1.0\n"
    )
    words = [*OFFBEAT, "train", "sim.py:Sim", *TINY, "--workers", workers]
    assert subprocess.run(words, stdout=writer, stderr=writer).returncode == 0
    os.close(writer)
    assert offbeat.evaluate("run").mean_return == 5


def test_closed_streams_and_a_full_one(run):
    words = [*OFFBEAT, "eval", run, "--episodes", "1"]
    assert subprocess.run(["sh", "-c", '"$@" >&- 2>&-', "sh", *words]).returncode == 0
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (
        1,
        "offbeat: Cannot write the result to stdout: No space left on device.\n",
    )


def test_a_damaged_numba_cache_is_rebuilt(tmp_path):
    Path("kernels.py").write_text(
        "from offbeat.policies.kernels import kernel\n\n@kernel\ndef twice(x):\n    return 2 * x\n\nprint(twice(21))\n"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    for damaged in (None, "*.nbc", "*.nbi"):
        for file in (files := list(Path("cache").rglob(damaged)) if damaged else []):
            file.write_bytes(file.read_bytes()[:40])
        done = subprocess.run([OFFBEAT[0], "kernels.py"], env=environment, capture_output=True, text=True)
        assert done.stdout == "42\n", done.stderr
        assert all(file.stat().st_size > 40 for file in files) and bool(files) == bool(damaged)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("fault", "message"), [("exit", "called sys.exit(0)"), ("leak", "ran out of memory")])
def test_a_simulator_that_exits_or_leaks_fails_the_run_after_saving(fault, message, workers, cli):
    kwargs = f'{{"fault": "{fault}", "when": 20}}'
    done = cli("train", toy("Faulty"), "--env-kwargs", kwargs, *TINY, "--workers", workers, "--json")
    assert (done.status, done.out) == (1, "") and message in done.err and "Traceback" not in done.err
    assert "offbeat resume run" in done.err
    for command in ("eval", "record"):
        done = cli(command, "run")
        assert done.status == 1 and message in done.err


def test_other_libraries_files_and_keywords_are_recognised(cli):
    Path("sb3.zip").write_bytes(b"PK\x03\x04" + bytes(100))
    with pytest.raises(offbeat.InputError, match="looks like a Stable-Baselines3 model"):
        offbeat.load("sb3.zip")
    with pytest.raises(offbeat.InputError, match="Stable-Baselines3's n_steps is 'rollout_steps' here"):
        offbeat.train("CartPole-v1", n_steps=128)
    assert "'--entropy-coef' here" in cli("train", "CartPole-v1", "--ent-coef", 0).err
    assert "TRL's num_generations is '--group-size'" in cli("tune", "model", "--num-generations", 4).err
