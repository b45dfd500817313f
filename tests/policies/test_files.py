"""A damaged or foreign policy file is refused, with the cause."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import offbeat
from offbeat import storage


def test_any_flipped_bit_or_cut_is_noticed(run):
    whole, rng = (run / "policy.safetensors").read_bytes(), np.random.default_rng(0)
    for position in rng.choice(len(whole), 300, replace=False):
        flipped = bytearray(whole)
        flipped[position] ^= 1 << rng.integers(8)
        for content in (flipped, whole[:position]):
            Path("bad.safetensors").write_bytes(content)
            with pytest.raises(offbeat.InputError, match=r"bad\.safetensors"):
                offbeat.load("bad.safetensors")


def test_a_pickle_is_never_opened(cli):
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("sprung"),)

    Path("model.pkl").write_bytes(pickle.dumps(Trap()))
    result = cli("eval", "model.pkl", "--env", "CartPole-v1")
    assert result.status == 2
    assert "model.pkl is no offbeat policy" in result.err
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "offbeat did not write it"),
        ({"offbeat": json.dumps({"format": 99})}, "format version 99.*Upgrade"),
    ],
)
def test_foreign_and_newer_files(metadata, message):
    safetensors.numpy.save_file({"weight": np.zeros(1)}, "other.safetensors", metadata)
    with pytest.raises(offbeat.InputError, match=message):
        offbeat.load("other.safetensors")


def test_a_checkpoint_is_not_a_policy(run):
    with pytest.raises(offbeat.InputError, match="kind 'checkpoint'"):
        offbeat.load(run / "checkpoint.safetensors")


def test_a_failed_write_leaves_the_old_file():
    path = Path("kept.txt")
    path.write_text("old")
    with pytest.raises(ZeroDivisionError), storage.replacing(path) as scratch:
        scratch.write_text("half")
        raise ZeroDivisionError
    assert [(entry.name, entry.read_text()) for entry in Path().iterdir()] == [("kept.txt", "old")]
