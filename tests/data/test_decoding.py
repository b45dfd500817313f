"""Settings and tables are read in the encoding that they were saved in."""

import json
import random

import pytest

from offbeat.decoding import decode

ALPHABETS = ["éñüßÅ", "😀🚀👍🏽", "中文かな한글", "€™©§±µ°→…“”\u200b", "дΩ٣אก"]


def random_text(rng, alphabet):
    return "".join(rng.choice(alphabet if rng.random() < 0.4 else 'ab/\\{}": ,1') for _ in range(rng.randint(1, 20)))


@pytest.mark.parametrize("alphabet", [*ALPHABETS, "".join(ALPHABETS)], ids=range(6))
def test_valid_utf_8_is_never_read_as_windows_1252(alphabet):
    rng = random.Random(0)
    for _ in range(100):
        text = random_text(rng, alphabet)
        config = json.dumps({"data": [f"/home/{text}/demos.csv"], "seed": 0}, ensure_ascii=False)
        for sample in (text, config, f"# coding: cp1252\n{text}"):
            assert decode(sample.encode()) == sample


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_short_files_in_other_encodings(encoding):
    rng = random.Random(0)
    for _ in range(100):
        text = f"Größe,{random_text(rng, 'é€°µüñ')}\n"
        assert decode(text.encode(encoding)) == text


def test_bytes_that_are_valid_in_no_encoding():
    assert decode(b"a,\x81\n") is None
