import contextlib
import csv
import gzip
import io
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offbeat import InputError
from offbeat.data.tables import read_blocks


def columns(content):
    Path("table").write_bytes(content.encode() if isinstance(content, str) else content)
    blocks = list(read_blocks("table"))
    return {name: np.concatenate([block.numbers(name) for block in blocks]).tolist() for name in blocks[0].columns}


@pytest.mark.parametrize(
    "text",
    [
        "a,b c\n1.5,-2000\n0,1\n",
        "sep=;\nA;B C\n1,5;-2.000,0\n0;1\n",
        'a,b c\n"1,5",-2000\n0,1\n',
        'a,b c\n1.5,"-2,000"\nfalse,TRUE\n',
        "a\tb c\n1,5\t\u22122\u00a0000\n0\t1\n",
        "Log of trial 3, morning\n\n a | B-C \n 1.5 | -2e3 \n|\n 0 | 1 \n",
        ",a,b_c\n0,1.5,-2000\n1,0,1\n",
        "Demos, rig 4, March\n,,a,b_c\n0,0,1.5,-2000\n0,1,0,1\n",
        "a,b c,,\r1.5,-2000,,\r,,,\r0,1,,\r",
        "# a,b c\n1.5,-2000\n# a,b c\n0,1\n\x1a",
        '{"A": 1.5, "b c": "-2000"}\n{"a": false, "B_C": 1}',
    ],
)
def test_as_people_save_them(text):
    assert columns(text) == {"a": [1.5, 0], "b_c": [-2000, 1]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('a,b\n1,2\n"1,234",5\n', "line 3: a holds '1,234', where the comma could mark decimals or thousands"),
        ("1,2\n3,4\n", "line 1: expected a header"),
        ("a,A\n1,2\n", "two columns are called 'a'"),
        ("[1, 2]", "row 1: expected an object"),
        ("[" * 100_000, "nested too deeply"),
        (b"\x89HDF\x00\x00\x01\x02", "no table"),
    ],
    ids=range(6),
)
def test_refusals(text, message):
    with pytest.raises(InputError, match=message):
        columns(text)


@given(
    values=st.lists(st.tuples(st.floats(allow_nan=False), st.floats(-1, 1)), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t"),
    mark=st.sampled_from(".,"),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]),
)
def test_what_the_csv_module_writes_comes_back(values, separator, mark, line_end, encoding):
    values, text = [(0.5, 0.5), *values], io.StringIO(newline="")
    rows = [("x", "é"), *([repr(value).replace(".", mark) for value in row] for row in values)]
    csv.writer(text, delimiter=separator, lineterminator=line_end).writerows(rows)
    assert columns(text.getvalue().encode(encoding)) == dict(
        zip("xé", map(list, zip(*values, strict=True)), strict=True)
    )


@settings(max_examples=300)
@given(st.text('ab1.,;"\n\r\t{}[]: \x00é', max_size=40))
@pytest.mark.filterwarnings("ignore:.*cut off")
def test_any_text_is_read_or_refused(text):
    with contextlib.suppress(InputError):
        assert len({len(cells) for cells in columns(text).values()}) <= 1


@pytest.mark.parametrize("line", ["{},0\r\n".format, lambda n: json.dumps({"n": n}) + "\r\n"])
def test_line_numbers_hold_across_blocks(line):
    header = "n,m\r\n" if line(0)[0] == "0" else "\r\n"
    text = header + "".join(map(line, range(60_000)))
    assert columns(text)["n"] == list(range(60_000))
    with pytest.raises(InputError, match="line 60002: n holds 'x'"):
        columns(text + line("x"))


def test_a_gzip_file_that_was_cut_gives_what_it_has():
    whole = gzip.compress("".join(json.dumps({"n": n}) + "\n" for n in range(5000)).encode())
    with pytest.warns(UserWarning, match="cut off"):
        found = columns(whole[: len(whole) // 2])["n"]
    assert found == list(range(len(found)))
    assert len(found) > 1000
