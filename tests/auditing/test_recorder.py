"""`offbeat.Recorder`, which saves log-probabilities from inside another library's trainer."""

import json
import pickle
import random
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import python

import offbeat


def read_recorded_rows():
    return [json.loads(line) for file in Path("dumps").iterdir() for line in file.read_text().splitlines()]


@pytest.mark.parametrize(
    "array",
    [
        lambda rows: rows,
        np.float16,
        lambda rows: torch.tensor(rows, dtype=torch.bfloat16, requires_grad=True),
        lambda rows: [torch.tensor(row) for row in rows],
        lambda rows: jnp.asarray(rows, jnp.bfloat16),
    ],
)
def test_any_tensor_is_saved_without_its_masked_tokens(array):
    train, sampler, mask = [[-0.5, -1.0], [np.nan, -2.0]], [[-0.25, -1.5], [1.0, -3.0]], [[1, 1], [0, 1]]
    offbeat.Recorder("dumps").add(array(train), array(sampler), array(mask), step=torch.tensor(4))
    assert read_recorded_rows() == [
        {"logp_train": [-0.5, -1], "logp_sampler": [-0.25, -1.5], "step": 4},
        {"logp_train": [-2], "logp_sampler": [-3], "step": 4},
    ]


def test_subsampling_keeps_whole_sequences_and_leaves_the_global_rngs_alone():
    states = random.getstate(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()  # noqa: NPY002
    recorder, logp = offbeat.Recorder("dumps", max_sequences=5), -torch.arange(300.0).reshape(100, 3)
    for step in range(2):
        recorder.add(logp, logp - 1, step=step)
    rows = read_recorded_rows()
    assert [row["step"] for row in rows] == [0] * 5 + [1] * 5
    assert len({row["logp_train"][0] for row in rows}) > 5
    assert all(
        row["logp_train"] in logp.tolist() and row["logp_sampler"][0] == row["logp_train"][0] - 1 for row in rows
    )
    assert states == (random.getstate(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist())  # noqa: NPY002


def test_each_process_writes_a_separate_file_and_the_audit_reads_them_all():
    recorder = offbeat.Recorder("dumps")
    recorder.add([[-1, -2]], [[-1, -2]], step=0)
    code = f"import os, pickle; r = pickle.loads({pickle.dumps(recorder)!r}); child = os.fork()"
    python(code + "; r.add([[-1]], [[-1.5]], step=1); child and os.wait()")
    assert len(list(Path("dumps").iterdir())) == 3
    assert [(bin_.low, bin_.tokens, bin_.mean_gap) for bin_ in offbeat.audit("dumps").by_step] == [
        (0, 2, 0),
        (1, 2, 0.5),
    ]


@pytest.mark.parametrize("value", [np.nan, None, -np.inf])
def test_a_missing_value_keeps_its_place_and_is_counted(value):
    offbeat.Recorder("dumps").add([[-1, -2, -3]], [[-1.5, value, -3.5]])
    assert read_recorded_rows()[0]["logp_sampler"] == [-1.5, None, -3.5]
    result = offbeat.audit("dumps")
    assert (result.is_bug, result.missing_tokens, result.estimates["mean_gap"].value) == (False, 1, 0.5)


@pytest.mark.parametrize("shape", [(3, 4), (2, 5)])
def test_unequal_shapes_are_refused_and_write_nothing(shape):
    with pytest.raises(ValueError, match="Unequal"):
        offbeat.Recorder("dumps").add(torch.zeros(2, 4), torch.zeros(shape))
    assert read_recorded_rows() == []


@pytest.mark.parametrize(
    ("logp_train", "step", "message"), [(None, 1, "logp_train is None"), ([[-1.0]], np.arange(3), "one whole number")]
)
def test_a_missing_side_or_a_bad_step_is_named(logp_train, step, message):
    with pytest.raises(offbeat.InputError, match=message):
        offbeat.Recorder("logprobs").add(logp_train, [[-1.0]], step=step)
