"""The same numbers, however they were saved, give the same audit."""

import csv
import gzip
import json
import pickle
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from planted import plant, synthetic_bank

import offbeat

RNG = np.random.default_rng(0)
CASE = plant("temperature", synthetic_bank(RNG, rows=300), RNG, sequences=12)
ROWS = [
    {"logp_train": train.tolist(), "logp_sampler": sampler.tolist(), "step": index // 4}
    for index, (train, sampler) in enumerate(zip(CASE.logp_train, CASE.logp_sampler, strict=True))
]
TOKENS = [
    {"step": row["step"], "sequence": index % 4, "position": position, "logp_train": train, "logp_sampler": sampler}
    for index, row in enumerate(ROWS)
    for position, (train, sampler) in enumerate(zip(row["logp_train"], row["logp_sampler"], strict=True))
]
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}


def without_locations(result):
    return replace(result, source="", worst=[replace(sequence, where="") for sequence in result.worst])


EXPECTED = without_locations(offbeat.audit(COLUMNS))


def to_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def to_csv(rows, separator=",", decimal_mark="."):
    lines = [rows[0].keys(), *([str(cell).replace(".", decimal_mark) for cell in row.values()] for row in rows)]
    return "".join(separator.join(line) + "\n" for line in lines)


def without(rows, *names):
    return [{name: cell for name, cell in row.items() if name not in names} for row in rows]


def padded(pad_value=np.nan):
    arrays = {name: np.full((12, 70), pad_value) for name in ("logp_train", "logp_sampler")}
    mask = np.arange(70) >= 70 - np.array([[len(row)] for row in CASE.logp_train])  # on the left
    for name, array in arrays.items():
        array[mask] = np.concatenate(COLUMNS[name])
    return arrays | {"mask": mask, "step": np.array(COLUMNS["step"])}


def audit_file(content, name="dump"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return offbeat.audit(name)


TEXTS = {
    "lines": to_jsonl(ROWS),
    "a line a token": to_jsonl(TOKENS),
    "a line a batch": to_jsonl(
        {name: cells[i : i + 4] for name, cells in COLUMNS.items()} | {"step": i // 4} for i in (0, 4, 8)
    ),
    "a comment above": "// saved today\n# by rank 0\n" + to_jsonl(ROWS),
    "commas after lines": to_jsonl(ROWS).replace("\n", ",\n"),
    "list": json.dumps(ROWS, indent=1),
    "wrapped list": json.dumps({"model": "m", "samples": ROWS}),
    "columns": json.dumps(COLUMNS),
    "columns as pandas saves them": json.dumps({name: dict(enumerate(cells)) for name, cells in COLUMNS.items()}),
    "columns of tokens": json.dumps({name: [row[name] for row in TOKENS] for name in TOKENS[0]}),
    "csv": to_csv(TOKENS),
    "tsv": to_csv(TOKENS, "\t"),
    "decimal commas": to_csv(TOKENS, ";", ","),
    "title": "Exported dump;;;;\n;;;;\n" + to_csv(TOKENS, ";", ","),
    "by position": to_csv(sorted(TOKENS, key=lambda row: row["position"])),
    "no sequence column": to_csv(without(TOKENS, "sequence")),
    "no position column": to_csv(without(TOKENS, "position")),
}
ENCODINGS = {
    "plain": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "upper case": lambda text: text.upper().encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "code fence": lambda text: f"```text\n{text}\n```\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("layout", TEXTS)
def test_text_files(layout, encoding):
    assert without_locations(audit_file(ENCODINGS[encoding](TEXTS[layout]))) == EXPECTED
    assert EXPECTED.cause == "temperature"


def test_lists_in_the_cells_of_a_csv():
    with Path("dump.csv").open("w", newline="") as file:
        csv.writer(file).writerows([ROWS[0].keys(), *(row.values() for row in ROWS)])
    assert without_locations(offbeat.audit("dump.csv")) == EXPECTED


@pytest.mark.parametrize(
    "save",
    [
        lambda file: np.savez_compressed(file, **padded(), notes=np.array([{"a": 1}])),
        lambda file: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), file),
        lambda file: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(TOKENS), file),
    ],
)
def test_binary_files(save):
    with Path("dump").open("wb") as file:
        save(file)
    assert without_locations(offbeat.audit("dump")) == EXPECTED
    assert without_locations(audit_file(gzip.compress(Path("dump").read_bytes()))) == EXPECTED


@pytest.mark.parametrize(
    "names",
    [
        ("old_log_probs", "rollout_log_probs", "response_mask"),
        ("old_per_token_logps", "sampling_per_token_logps", "completion_mask"),
        ("log_probs", "rollout_log_probs", "loss_mask"),
        ("local_logprobs", "vllm_logprobs", "response_masks"),
        ("trainer_logprobs", "inference_logprobs", "loss_mask"),
    ],
)
def test_the_field_names_of_other_trainers(names):
    columns = [array.tolist() for array in padded(pad_value=1.0).values()]
    rows = (dict(zip((*names, "step"), cells, strict=True)) for cells in zip(*columns, strict=True))
    assert without_locations(audit_file(to_jsonl(rows))) == EXPECTED


@pytest.mark.parametrize("pad_value", [0.0, 1.0, -100.0, np.nan])
@pytest.mark.parametrize("edge", ["left", "right"])
def test_shared_padding_without_a_mask_is_left_out(pad_value, edge):
    arrays = padded(pad_value)
    lengths = arrays.pop("mask").sum(axis=1)
    shifts = lengths if edge == "right" else np.zeros_like(lengths)
    for name in ("logp_train", "logp_sampler"):
        arrays[name] = [np.roll(row, shift) for row, shift in zip(arrays[name], shifts, strict=True)]
    with pytest.warns(UserWarning, match=f"{12 * 70 - len(TOKENS)} entries are left out"):
        assert without_locations(offbeat.audit(arrays)) == EXPECTED


@pytest.mark.filterwarnings("error")
def test_tokens_of_probability_1_are_not_padding():
    rng = np.random.default_rng(0)
    train = -rng.exponential(1, (40, 50))
    sampler = train * rng.uniform(0.99, 1.01, train.shape)
    confident, fixed_opening = rng.random(train.shape) < 0.9, np.arange(50) < 6
    for is_certain in (confident, fixed_opening):
        assert offbeat.audit(np.where(is_certain, 0, train), np.where(is_certain, 0, sampler)).tokens == 2000
    is_certain = np.hstack([confident, np.ones((40, 100), bool)])
    with pytest.warns(UserWarning, match="left out"):
        assert 1000 < offbeat.audit(*(np.where(is_certain, 0, np.tile(x, 3)) for x in (train, sampler))).tokens <= 2000
    arrays = padded(0.0)
    assert offbeat.audit(arrays | {"mask": np.ones((12, 70))}).tokens == 12 * 70


def with_one_sampler_value(value):
    return with_cells(ROWS, 0, logp_sampler=[*ROWS[0]["logp_sampler"][:5], value, *ROWS[0]["logp_sampler"][6:]])


@pytest.mark.parametrize(
    "content",
    [
        lambda: to_jsonl(with_one_sampler_value(None)),
        lambda: to_jsonl(with_one_sampler_value(np.nan)),
        lambda: to_jsonl(with_one_sampler_value(-np.inf)),
        lambda: json.dumps(with_one_sampler_value("NaN")),
        lambda: to_jsonl(with_cells(TOKENS, 5, logp_sampler=None)),
        lambda: to_csv(with_cells(TOKENS, 5, logp_sampler="")),
        lambda: to_csv(with_cells(TOKENS, 5, logp_sampler="NA"), ";", ","),
        lambda: to_csv(with_cells(TOKENS, 5, logp_sampler="nan"), "\t"),
        lambda: to_csv(with_cells(TOKENS, 5, logp_sampler="", logp_train="")),
    ],
)
def test_a_missing_value_however_it_is_spelled(content):
    result = audit_file(content())
    assert (result.cause, result.tokens, result.missing_tokens) == ("temperature", len(TOKENS), 1)


@pytest.mark.parametrize("field", ["mask", "sequence"])
def test_a_field_that_only_late_tokens_have_is_not_dropped(field):
    early = to_jsonl([{"logp_train": -1.0, "logp_sampler": -1.1, "note": "x" * 1000}]) * 10_000
    with pytest.raises(offbeat.InputError, match=f"line 1: .*{field}"):
        audit_file(early + to_jsonl([{"logp_train": -1.0, "logp_sampler": 0.0, field: 0}]))


def test_masks_apply_together():
    row = {"logp_train": [-1, -2, -3], "logp_sampler": [-1, 0, 1], "completion_mask": [1, 1, 0], "tool_mask": [1, 0, 1]}
    assert audit_file(to_jsonl([row, row])).tokens == 2


def test_a_folder_with_steps_in_its_names():
    for step in range(3):
        Path(f"exports/step_{step}").mkdir(parents=True)
        Path(f"exports/step_{step}/rank_0.jsonl").write_text(to_jsonl(without(ROWS[4 * step : 4 * step + 4], "step")))
    Path("exports/config.json").write_text('{"model": "m"}')
    with pytest.warns(UserWarning, match="Skipped 1 of"):
        assert without_locations(offbeat.audit("exports")) == EXPECTED


def test_a_folder_as_it_comes_out_of_an_archive():
    files = {
        "a.jsonl": to_jsonl(ROWS[:6]).encode(),
        "a.jsonl.gz": gzip.compress(to_jsonl(ROWS[:6]).encode()),
        "b/rank_1.txt": to_jsonl(ROWS[6:]).encode(),
        "b/rank_2.jsonl": b"",
        "._a.jsonl": b"\x00\x05\x16\x07",
        ".cache/old/a.jsonl": to_jsonl(ROWS[:1]).encode(),
        "rank_3.pt": pickle.dumps(ROWS),
        "tokenizer.json": b'{"model": {"vocab": {"a": 0, "A": 1}, "merges": [["a", "b"]]}, "added_tokens": []}',
    }
    for name, content in files.items():
        Path("dumps", name).parent.mkdir(parents=True, exist_ok=True)
        Path("dumps", name).write_bytes(content)
    Path("dumps/linked").symlink_to("b")
    with pytest.warns(UserWarning) as notices:
        assert without_locations(offbeat.audit("dumps")) == EXPECTED
    copies, skipped = (str(notice.message) for notice in notices)
    assert "a.jsonl.gz" in copies
    assert skipped.endswith(": 'linked', 'rank_3.pt', 'tokenizer.json'.")


def test_a_line_for_each_batch_of_token_columns():
    batches = ([row for row in TOKENS if row["step"] == step] for step in range(3))
    lines = ({name: [row[name] for row in rows] for name in rows[0]} | {"step": rows[0]["step"]} for rows in batches)
    assert without_locations(audit_file(to_jsonl(lines))) == EXPECTED


@pytest.mark.parametrize("absent", ["sequence", "position", None])
def test_token_columns_in_memory(absent):
    columns = {name: np.array([row[name] for row in TOKENS]) for name in TOKENS[0] if name != absent}
    assert without_locations(offbeat.audit(columns)) == EXPECTED


def test_token_ids_and_positions_beside_a_sequence_do_not_split_it():
    rng = np.random.default_rng(0)
    lengths = [len(row["logp_train"]) for row in ROWS]
    lists = ({"sequence": rng.integers(9, size=size).tolist(), "position": list(range(size))} for size in lengths)
    assert (
        without_locations(audit_file(to_jsonl(row | extra for row, extra in zip(ROWS, lists, strict=True)))) == EXPECTED
    )


@pytest.mark.parametrize("array", [np.asarray, torch.tensor, lambda x: torch.tensor(x).bfloat16(), jnp.asarray])
def test_arrays(array):
    arrays = {name: array(value) for name, value in padded().items()}
    by_name, by_position = offbeat.audit(**arrays), offbeat.audit(*list(arrays.values())[:3], step=arrays["step"])
    assert by_name == by_position
    assert (by_name.cause, by_name.tokens, len(by_name.by_step)) == ("temperature", len(TOKENS), 3)


@pytest.mark.parametrize(
    ("content", "line"), [(to_jsonl(ROWS) + to_jsonl(ROWS)[:99], 13), (to_csv(TOKENS) + "3,0,0,-1.", len(TOKENS) + 2)]
)
def test_a_cut_off_last_line_is_skipped_with_a_warning(content, line):
    with pytest.warns(UserWarning, match=f"line {line}: the last line is cut off"):
        assert without_locations(audit_file(content)) == EXPECTED


def with_cells(rows, index, **cells):
    return [row | cells if number == index else row for number, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "dump is empty"),
        ("\n \n", "dump is empty"),
        ("logp_train,logp_sampler\n", "dump is empty"),
        ("\n" + to_jsonl(with_cells(ROWS, 2, logp_sampler=[-1])), "line 4: unequal lengths"),
        (to_jsonl(with_cells(ROWS, 2, mask=[1])), "line 3: unequal lengths"),
        (to_jsonl(ROWS[:5] + without(ROWS[5:], "logp_train")), "line 6: the field 'logp_train' is missing"),
        (to_jsonl(without(ROWS, "logp_sampler")), "line 1: the field for the sampler's log-probabilities is missing"),
        (to_jsonl(row | {"logp_train": np.exp(row["logp_train"]).tolist()} for row in ROWS), "like probabilities"),
        (
            to_jsonl(row | {"logp_train": np.negative(row["logp_train"]).tolist()} for row in ROWS),
            "line 1: the trainer's",
        ),
        (
            to_jsonl(with_cells(ROWS, 4, logp_sampler=np.exp(ROWS[4]["logp_sampler"]).tolist())),
            "line 5: the sampler's val",
        ),
        (to_csv(with_cells(TOKENS, 5, step="")), "line 7: its step is empty"),
        (to_csv(with_cells(TOKENS, 5, sequence="")), "line 7: its sequence is empty"),
        (to_jsonl(with_cells(ROWS, 1, logp_train=["high"])), "line 2: logp_train holds 'high', which is not a number"),
        (to_jsonl(ROWS[:3]) + "{oops\n" + to_jsonl(ROWS[3:]), "line 4: not valid JSON"),
        (to_jsonl([{"logp_train": [-1], "logp_sampler": [-1], "mask": [0]}]), "every sequence is empty or masked"),
        (to_csv(with_cells(TOKENS, 5, logp_train="")), "line 7: logp_train is empty"),
        (to_csv(with_cells(TOKENS, 5, position=4)), "line 7: its sequence already has a position 4"),
        (to_csv(with_cells(TOKENS, 5, logp_sampler="-0,5")), "line 7: 6 cells, but the header names 5"),
        (pickle.dumps(ROWS), "is a pickle"),
        (b"PAR1 and nothing", "damaged Parquet"),
        (b"PK\x03\x04 and nothing", "Cannot read dump"),
    ],
    ids=lambda value: value[:40] if len(value) < 80 else "",
)
def test_bad_files_name_the_line_and_the_cause(cli, content, message):
    Path("dump").write_bytes(content.encode() if isinstance(content, str) else content)
    result = cli("audit", "dump")
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err


def test_pickles_inside_other_files_are_never_loaded(cli):
    torch.save(ROWS, "dump.pt")
    np.savez("dump.npz", logp_train=np.array(CASE.logp_train, object), logp_sampler=np.zeros((12, 3)))
    assert "is a pickle" in cli("audit", "dump.pt").err
    assert "never opened" in cli("audit", "dump.npz").err


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ((np.zeros((2, 3)),), "both sides"),
        ((np.zeros((2, 3)), np.zeros((3, 3))), "unequal numbers"),
        ((np.zeros((2, 3)), np.zeros((2, 4))), "unequal lengths"),
        ((np.zeros((2, 3, 9)), np.zeros((2, 3, 9))), "sampled tokens' alone"),
    ],
)
def test_bad_arrays(arrays, message):
    with pytest.raises(ValueError, match=message):
        offbeat.audit(*arrays)
