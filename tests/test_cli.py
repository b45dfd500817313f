import contextlib
import inspect
import json
import operator
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import OFFBEAT, python, settings_of
from toys import toy

import offbeat
from offbeat.cli.commands import COMMANDS

PYTHON_ONLY = {
    "callback",
    "logp_train",
    "tokens",
    "prompt_tokens",
    "worker",
    "step",
    "logits_train",
    "logits_sampler",
}  # functions and arrays


def test_json_is_alone_on_stdout_whatever_the_simulator_prints():
    def stdout(*words):
        result = subprocess.run([*OFFBEAT, *words, "--json"], capture_output=True, text=True, check=True)
        assert "from Python" in result.stderr
        assert "from C" in result.stderr
        return json.loads(result.stdout)

    trained = stdout("train", toy("Chatty"), "--steps", "512", "--workers", "2")
    assert (trained["run"], trained["steps"], trained["mean_return"]) == ("runs/toys.py-Chatty-1", 512, 5)
    scored = stdout("eval", trained["run"], "--episodes", "3")
    assert (scored["mean_return"], scored["ci95"], scored["episodes"]) == (5, [5, 5], 3)


def test_progress_is_plain_lines_in_a_pipe_and_a_bar_on_a_terminal(cli):
    result = cli("train", "CartPole-v1", "--steps", "1k", "--out", "piped")
    assert "1,000 of 1,000 steps, return" in result.err
    assert "\x1b" not in result.err
    assert result.out.endswith("Report: piped/report.html\n")

    screen, terminal = pty.openpty()
    command, shown = [*OFFBEAT, "train", "CartPole-v1", "--steps", "1k", "--out", "[red]"], b""
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"}):
        os.close(terminal)
        with contextlib.suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert all(part in shown.decode() for part in ("100%", "[red]", "steps/s"))


def test_help_loads_no_heavy_library():
    code = "import sys, contextlib, offbeat.cli as c\nwith contextlib.suppress(SystemExit): c.main(['train', '-h'])"
    shown = python(code + "\nprint({'torch', 'numba', 'numpy'} & sys.modules.keys())")
    assert "--learning-rate" in shown
    assert shown.endswith("set()\n")


@pytest.mark.parametrize("name", COMMANDS)
def test_every_keyword_is_a_flag(name):
    parameters = inspect.signature(operator.attrgetter(COMMANDS[name].function)(offbeat)).parameters.values()
    keywords = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} - PYTHON_ONLY
    takes_settings = any(p.kind is p.VAR_KEYWORD for p in parameters)
    assert keywords <= COMMANDS[name].flags.keys() if takes_settings else keywords == COMMANDS[name].flags.keys()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trian CartPole-v1", "Did you mean 'train'"),
        ("train", "required: ENV"),
        ("train CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("train CartPole-v1 --learning-rat 1", "Did you mean '--learning-rate'"),
        ("train CartPole-v1 --steps -5", "--steps) is '-5', but must be a whole number, at least 1"),
        ("train CartPole-v1 --steps 1.5", "whole number"),
        ("train CartPole-v1 --gamma 1.5", "at least 0 and at most 1"),
        ("train CartPole-v1 --learning-rate nan", "finite"),
        ("train CartPole-v1 --learning-rate -1e-3", "is '-1e-3'"),
        ("train CartPole-v1 --hidden 64,0", "--hidden) is '64,0'"),
        ("train CartPole-v1 --engine jax", "one of auto, fused, torch"),
        ("train CartPole-v1 --device abacus", "'abacus' cannot be used"),
        ("train CartPole-v1 --env-kwargs {g:1}", "a JSON object"),
        ("train CartPole-v1 --envs 2 --workers 3", "envs makes only 2 copies"),
        ("train CartPole-v1 --seeds 1,1", "different seeds"),
        ("train CartPole-v1 --seeds 1,2 --seed 1", "Keep one"),
        ("train CartPole-v1 --config absent.toml", "Cannot read absent.toml"),
        ("eval absent", "no run at absent"),
        ("resume .", "has no config.json"),
        ("report absent", "no run at absent"),
    ],
)
def test_bad_input_exits_2_with_one_paragraph(cli, words, message):
    result = cli(*words.split())
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err
    assert list(Path().iterdir()) == []


def test_out_never_overwrites(cli, run):
    before = {path: path.read_bytes() for path in run.iterdir()}
    assert "offbeat resume" in cli("train", "CartPole-v1", "--out", run).err
    assert cli("train", "CartPole-v1", "--out", run / "config.json").status == 2
    assert cli("report", run, "--out", run / "policy.safetensors").status == 2
    assert {path: path.read_bytes() for path in run.iterdir()} == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_flags_override_a_config_file_however_it_was_saved(cli, encoding):
    text = '# réglages\nsteps = 64\nLearning-Rate = 1e-3\nhidden = [4, 4]\nanneal = false\ntarget_kl = "none"\n'
    Path("mine.toml").write_text(text + "[env_kwargs]\ng = 5\n", encoding=encoding, newline="\r\n")
    assert cli("train", "Pendulum-v1", "--config", "mine.toml", "--hidden", "3", "--anneal", "--out", "run").status == 0
    expected = {
        "learning_rate": 1e-3,
        "hidden": [3],
        "anneal": True,
        "target_kl": None,
        "env_kwargs": {"g": 5},
    }
    assert settings_of("run").items() >= expected.items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gama = 0.9", "Did you mean 'gamma'"),
        ("\nsteps = = 1", "line 2"),
        ("", "no settings"),
        ("ENV = 'a'", "sets env"),
        ("data = 'a'", "sets data"),
    ],
)
def test_a_bad_config_file_is_explained(cli, text, message):
    Path("mine.toml").write_text(text)
    assert message in cli("train", "CartPole-v1", "--config", "mine.toml").err


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    assert "`envs` extra" in cli("train", "envpool:CartPole-v1").err
