"""Whatever a parser is given, it reads it or raises InputError. `--hypothesis-profile fuzzing` goes on for longer."""

import contextlib
import gzip
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import offbeat
from offbeat import InputError, storage
from offbeat.cli.commands import COMMANDS
from offbeat.cli.parser import parse
from offbeat.data.demos.config import DemoConfig
from offbeat.data.demos.reading import read_demonstrations
from offbeat.language.config import ProbeConfig
from offbeat.language.prompts import read_prompts
from offbeat.language.servers import Server
from offbeat.ppo.config import PPOConfig
from offbeat.runs.inheritance import read_config_file
from offbeat.settings import parse_settings

pytestmark = pytest.mark.filterwarnings("ignore::offbeat.errors.Notice")
in_one_folder = settings(
    max_examples=4 * settings.default.max_examples, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
ODD_NUMBERS = st.sampled_from([0, 1, -1, 2, 0.5, -0.5, 1e308, -1e308, 2**63, 10**400, np.nan, np.inf, -np.inf])
VALUES = st.recursive(
    ODD_NUMBERS | st.none() | st.booleans() | st.sampled_from(["", "a", "train", "1,5", "[1]", "none", "\ud800", "\0"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["role", "content", "type"]), inner),
    max_leaves=5,
)
PIECES = [
    *(bytes([byte]) for byte in b',;\t\n\r"[]{}:.-e09 \0\xff='),
    b"nan",
    b"1e999",
    b"null",
    b"\xef\xbb\xbf",
    b"```",
]
DUMP = [{"logp_train": [-1, -2], "logp_sampler": [-1, -3], "mask": [1, 1], "step": 1, "text": "a"}] * 3
TOKENS = [{"sequence": n // 2, "position": n % 2, "logp_train": -1, "logp_sampler": -2, "step": 1} for n in range(4)]
NOTES = {"reward": 1, "done": 0, "weight": 1, "split": "train", "level": "a", "action_mask": [1, 1]}
DEMOS = [{"episode": n // 2, "step": n % 2, "obs": [n / 2, 1], "action": n % 2, **NOTES} for n in range(6)]
PROMPTS = [{"prompt": [{"role": "user", "content": "a"}], "answer": 1, "split": "train"}] * 2
TABLES = {
    "dump": (DUMP, offbeat.audit),
    "tokens": (TOKENS, offbeat.audit),
    "demonstrations": (DEMOS, lambda path: read_demonstrations(path, DemoConfig(weights="return"))),
    "prompts": (PROMPTS, read_prompts),
}


def mutated(data, content):
    for _ in range(data.draw(st.integers(1, 3))):
        at, gone = data.draw(st.integers(0, len(content))), data.draw(st.sampled_from([0, 1, 1, 5, 10**6]))
        content = content[:at] + data.draw(st.sampled_from([b"", *PIECES])) + content[at + gone :]
    return content


def changed(data, tree):
    """With one value somewhere in it replaced or removed."""
    if not (isinstance(tree, dict | list) and tree) or data.draw(st.integers(0, 9)) == 9:
        return data.draw(VALUES)
    key, tree = data.draw(st.sampled_from(list(tree) if isinstance(tree, dict) else range(len(tree)))), tree.copy()
    if data.draw(st.integers(0, 9)) == 9:
        del tree[key]
    else:
        tree[key] = changed(data, tree[key])
    return tree


def saved_as(form, rows):
    if form == "csv":
        lines = [rows[0], *(row.values() for row in rows)]
        return "".join(";".join(str(cell) for cell in line) + "\n" for line in lines).encode()
    if form == "npz":
        np.savez(file := io.BytesIO(), **{key: [row[key] for row in rows] for key in rows[0]})
        return file.getvalue()
    text = json.dumps(rows, indent=1) if form == "json" else "".join(json.dumps(row) + "\n" for row in rows)
    return gzip.compress(text.encode(), mtime=0) if form == "gz" else text.encode()


@pytest.mark.parametrize("table", TABLES)
def test_the_tables_are_read_as_they_stand(table):
    rows, read = TABLES[table]
    for form in ("jsonl", "json", "gz", *(() if table == "prompts" else ("csv", "npz"))):
        Path("file").write_bytes(saved_as(form, rows))
        assert read("file")


@pytest.mark.parametrize("table", TABLES)
@in_one_folder
@given(data=st.data(), form=st.sampled_from(["jsonl", "json", "csv", "npz", "gz"]))
def test_a_table_with_other_bytes(table, data, form):
    rows, read = TABLES[table]
    Path("file").write_bytes(mutated(data, saved_as(form, rows)))
    with contextlib.suppress(InputError):
        assert read("file")


@pytest.mark.parametrize("table", TABLES)
@in_one_folder
@given(data=st.data())
def test_a_table_with_other_values(table, data):
    rows, read = TABLES[table]
    Path("file").write_text(json.dumps(changed(data, rows)))
    with contextlib.suppress(InputError):
        assert read("file")


@in_one_folder
@given(data=st.data())
def test_a_file_of_settings(data):
    toml = b'steps = "3k"\nhidden = [4, 4]\ngamma = 0.9\nanneal = true\n[env_kwargs]\ng = 5\n'
    values = {"steps": 3, "hidden": [4], "gamma": 0.9, "engine": "auto", "env_kwargs": {}, "info_keys": ["a"]}
    record = {"format": 1, "settings": values, "automatic": ["gamma"]}
    record |= {"kind": "ppo", "env": None, "env_name": "Sim", "metadata": {}}
    for content in (mutated(data, toml), json.dumps(changed(data, record)).encode()):
        Path("file").write_bytes(content)
        with contextlib.suppress(InputError):
            values, _ = read_config_file(Path("file"), {}, trust=False)
            values.pop("seeds", None)
            assert parse_settings(PPOConfig, values).get("steps", 1) >= 1


@in_one_folder
@given(data=st.data())
def test_the_header_of_a_policy(finished_run, data):
    tensors, header = storage.load_tensors(finished_run / "policy.safetensors")
    if isinstance(header := changed(data, header), dict):
        storage.save_tensors(Path("file"), tensors, header)
        with contextlib.suppress(InputError):
            assert offbeat.load("file").action_space


@in_one_folder
@given(data=st.data())
def test_the_record_and_the_metrics_of_a_run(finished_run, data):
    shutil.copytree(finished_run, "run", dirs_exist_ok=True)
    config, metrics = Path("run/config.json"), Path("run/metrics.jsonl")
    rows = list(map(json.loads, metrics.read_text().splitlines()[-3:]))
    path, content = data.draw(
        st.sampled_from(
            [
                (config, lambda: json.dumps(changed(data, json.loads(config.read_text()))).encode()),
                (metrics, lambda: saved_as("jsonl", [*rows[:2], changed(data, rows[2])])),
                (metrics, lambda: mutated(data, saved_as("jsonl", rows))),
            ]
        )
    )
    path.write_bytes(content())
    with contextlib.suppress(InputError):
        assert offbeat.report("run").exists()


@in_one_folder
@given(data=st.data(), api=st.sampled_from(["llama", "vllm"]))
def test_the_answer_of_a_server(data, api, monkeypatch):
    entry = {"id": 3, "logprob": -1, "top_logprobs": [{"id": 3, "logprob": -1}, {"id": 4, "prob": 0.1}]}
    choice = {"token_ids": [3], "logprobs": {"token_logprobs": [-1], "top_logprobs": [{"token_id:3": -1}]}}
    answer = {"tokens": [3], "completion_probabilities": [entry]} if api == "llama" else {"choices": [choice]}
    text = json.dumps(changed(data, answer))
    monkeypatch.setattr("offbeat.language.connection.Connection.call", lambda *_: (200, text))
    with contextlib.suppress(InputError):
        tokens = Server(ProbeConfig(server="127.0.0.1", api=api, served_model="it")).complete([1], 0)
        assert all(isinstance(token.id, int) for token in tokens)


@given(st.data(), st.sampled_from(list(COMMANDS)))
def test_a_command_line(data, name):
    flags = [f"--{keyword.replace('_', '-')}" for keyword in COMMANDS[name].flags]
    words = st.sampled_from(flags) | st.sampled_from(["", "-", "--", "-1e3", "a", "--json", "--=", "%s", "-x"])
    with contextlib.suppress(InputError):
        assert parse([name, *data.draw(st.lists(words, max_size=5))])[2].keys() <= COMMANDS[name].flags.keys()
