"""Token ids, prompts, workers, turns and versions, in every layout and from the recorder."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import offbeat
from offbeat.auditing.dumps import dump_from_arrays, read_dump
from offbeat.mismatch.token_table import make_token_table

ROWS = [
    {"prompt_tokens": [7, 8], "tokens": [8, 5, 9, 5], "mask": [1, 1, 0, 1], "turn": [0, 0, 0, 1], "worker": "a"},
    {"prompt_tokens": [5], "tokens": [6, 6], "mask": [1, 1], "turn": [0, 0], "worker": "b"},
]
for row, logp in zip(ROWS, ([-1.0, -2.0, 0.0, -3.0], [-4.0, -5.0]), strict=True):
    row |= {"logp_train": logp, "logp_sampler": [value / 2 for value in logp], "version": 3}
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}
PER_TOKEN = ("logp_train", "logp_sampler", "tokens", "mask", "turn")
PADDED = COLUMNS | {name: [COLUMNS[name][0], [*COLUMNS[name][1], 0, 0]] for name in PER_TOKEN}
PADDED |= {"prompt_tokens": [[7, 8], [0, 5]], "prompt_mask": [[1, 1], [0, 1]]}
PACKED = COLUMNS | {name: [*COLUMNS[name][0], *COLUMNS[name][1]] for name in (*PER_TOKEN, "prompt_tokens")}
PACKED |= {"prompt_lengths": [2, 1]}
BATCHES = {
    "ragged": COLUMNS,
    "padded": PADDED,
    "lengths": PACKED | {"lengths": [4, 2]},
    "cu_seqlens": PACKED | {"cu_seqlens": [0, 4, 6]},
}


def check(dump, prompts=([7, 8], [5])):
    contexts = [[array.tolist() for array in dump.rollouts.context(index)] for index in range(2)]
    assert [ids for ids, _ in contexts] == [[*prompts[0], 8, 5, 9, 5], [*prompts[1], 6, 6]]
    assert [np.take(*context).tolist() for context in contexts] == [[8, 5, 5], [6, 6]]
    assert (dump.rollouts.workers.tolist(), dump.rollouts.versions.tolist()) == (["a", "b"], [3, 3])

    table = make_token_table(dump.paired, dump.rollouts)
    assert table.logp_train.tolist() == [-1, -2, -3, -4, -5]
    assert (table.turn.tolist(), table.previous_token.tolist()) == ([0, 0, 1, 0, 0], [-1, 8, 9, -1, 6])
    assert table.is_seen.tolist() == [bool(prompts[0]), False, True, False, True]
    assert table.times_sampled.tolist() == [0, 0, 0, 0, 1]


def write_lines(rows):
    Path("dump.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "dump.jsonl"


@pytest.mark.parametrize("layout", BATCHES)
def test_a_batch_as_arrays_as_a_line_as_npz_and_through_the_recorder(layout):
    batch = BATCHES[layout]
    check(dump_from_arrays(batch))
    check(read_dump(write_lines([batch])))
    if layout != "ragged":
        np.savez("dump.npz", **batch)
        check(read_dump("dump.npz"))
        batch = {name: values if name == "worker" else torch.tensor(values) for name, values in batch.items()}
    offbeat.Recorder("recorded").add(**batch)
    check(read_dump("recorded"))


def test_a_row_for_each_sequence_or_each_token():
    check(read_dump(write_lines(ROWS)))
    with Path("dump.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["sequence", "worker", "weight_version", *PER_TOKEN[:2], "token_id", *PER_TOKEN[3:]])
        for index, row in enumerate(ROWS):
            writer.writerows([index, row["worker"], 3, *x] for x in zip(*map(row.get, PER_TOKEN), strict=True))
    check(read_dump("dump.csv"), prompts=([], []))


def test_ids_that_start_with_the_prompt_are_split():
    rows = [row | {"tokens": row["prompt_tokens"] + row["tokens"], "prompt_tokens": 12} for row in ROWS]
    check(read_dump(write_lines(rows)))


@pytest.mark.parametrize("cell", ["some text", ["a", "b"], 17, {"n": 1}, [[1], [2]], [1.5, 1e30], None])
@pytest.mark.parametrize("name", ["tokens", "prompt_tokens", "worker", "turn", "version", "lengths"])
@pytest.mark.filterwarnings("ignore::offbeat.errors.Notice")
def test_a_field_that_means_something_else_does_not_stop_the_audit(name, cell):
    assert offbeat.audit(write_lines([row | {name: cell} for row in ROWS])).tokens == 5


def test_an_end_token_or_padding_without_log_probabilities_is_no_prompt():
    rows = [row | {"tokens": [*row["tokens"], 2, 2, 2][:5], "prompt_tokens": None} for row in ROWS]
    check(read_dump(write_lines(rows)), prompts=([], []))


def test_a_packed_row_may_end_in_masked_padding_and_give_both_kinds_of_lengths():
    padded = PACKED | {name: [*PACKED[name], 0, 0] for name in PER_TOKEN} | {"prompt_mask": [1, 1, 1]}
    check(read_dump(write_lines([padded | {"lengths": [4, 2], "cu_seqlens": [0, 4, 6]}])))


def test_a_pickled_optional_array_is_left_unopened():
    np.savez("dump.npz", **PADDED | {"prompt_tokens": np.array(COLUMNS["prompt_tokens"], object)})
    with pytest.warns(UserWarning, match="never opened"):
        check(read_dump("dump.npz"), prompts=([], []))


def test_ids_of_another_length_are_left_out_with_a_notice():
    with pytest.warns(UserWarning, match="token ids are left out"):
        dump = read_dump(write_lines([ROWS[0] | {"tokens": [1, 2]}, ROWS[1]]))
    assert dump.rollouts.tokens.values.tolist() == [-1, -1, -1, -1, 6, 6]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": [4, 3]}, "lengths gives 7 tokens, but 6 are packed"),
        ({"cu_seqlens": [0, 6]}, "disagree"),
        ({"worker": [1, 2, 3]}, "worker has 3 entries"),
        ({"tokens": PACKED["logp_sampler"]}, "tokens must hold whole numbers"),
        ({"mask": [1, 1]}, "but mask has 2"),
    ],
)
def test_the_recorder_refuses_fields_that_do_not_fit(changes, message):
    with pytest.raises(offbeat.InputError, match=message):
        offbeat.Recorder("recorded").add(**BATCHES["lengths"] | changes)
    assert not list(Path("recorded").iterdir())
