"""Input that is too large or too deep is refused, in a process that has little memory to spare."""

import gzip
import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
from forks import finished
from mishaps import under_a_memory_cap, with_a_small_limit

READERS = {"audit": "audit {}", "clone": "clone {}", "tune": "tune absent --prompts {} --reward absent.py:it"}
ROW = b'{"logp_train": [-1], "logp_sampler": [-1], "prompt": "a", "x": 1, "action": 0, "more": %s}\n'


def assert_refused(result, message, status=2):
    assert (result.status, message in result.err, "Traceback" in result.err) == (status, True, False), result.err
    assert not list(Path().glob("runs/*"))


def bomb(opening, piece, megabytes):
    """A small gzip file, since its members may follow each other."""
    Path("bomb.gz").write_bytes(gzip.compress(opening) + gzip.compress(piece * (2**20 // len(piece))) * megabytes)
    return "bomb.gz"


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_a_file_that_does_not_fit_in_memory(reader):
    words = reader.format(bomb(b"[\n", ROW % b"1", 120)).split()
    assert_refused(finished(under_a_memory_cap, 100, *words), "not fit in memory")


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_a_file_that_expands_too_far_is_refused_unread(reader):
    words = reader.format(bomb(b"", ROW % b"1", 900)).split()
    assert_refused(finished(under_a_memory_cap, 100, *words), "expands to over 128 MiB")


@pytest.mark.parametrize(
    ("opening", "piece", "message"), [(b"a", b"a", "has a line of over"), (b"[\n", b"1,\n", "one JSON")]
)
def test_a_line_or_a_document_without_end(opening, piece, message):
    assert_refused(finished(with_a_small_limit, "audit", bomb(opening, piece, 120)), message)


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_an_array_that_claims_a_terabyte(reader):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": (2**37,)}
    )
    with zipfile.ZipFile("claim.npz", "w") as archive:
        for name in ("logp_train", "obs", "action"):
            archive.writestr(f"{name}.npy", header.getvalue())
    assert_refused(finished(under_a_memory_cap, 100, *reader.format("claim.npz").split()), "not fit in memory")


def test_demonstrations_and_settings_are_refused_by_their_size_unread():
    with Path("huge.csv").open("wb") as file:
        file.truncate(5 << 30)
    assert_refused(finished(under_a_memory_cap, 200, "clone", "huge.csv"), "the limit for demonstrations is 4 GiB")
    assert_refused(finished(under_a_memory_cap, 200, "train", "CartPole-v1", "--config", "huge.csv"), "over 64 MiB")


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_a_network_that_does_not_fit_in_memory(engine):
    words = ["train", "CartPole-v1", "--hidden", "100k,100k", "--engine", engine]
    assert_refused(finished(under_a_memory_cap, 1000, *words), "ran out of memory", status=1)


@pytest.mark.parametrize("depth", [70, 900, 100_000])
def test_deep_nesting(cli, depth):
    nested = "[" * depth + "]" * depth
    Path("deep.jsonl").write_bytes(ROW % nested.encode() * 2 + ROW % b"1")
    Path("deep.toml").write_text(f"[env_kwargs]\nit = {nested}")
    for words in (
        ["train", "CartPole-v1", "--metadata", f'{{"it": {nested}}}'],
        ["train", "CartPole-v1", "--config", "deep.toml"],
        READERS["tune"].format("deep.jsonl").split(),
    ):
        result = cli(*words)
        assert (result.status, "nested" in result.err) == (2, True), result.err
    assert cli("clone", "deep.jsonl").status == 2
