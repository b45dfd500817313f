"""The table reader accepts files as people and programs save them, and refuses ambiguous or oversized ones."""

import contextlib
import csv
import gzip
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import offbeat
from offbeat import InputError
from offbeat.data import limits
from offbeat.data.blocks import ReadOptions
from offbeat.data.tables import read_blocks
from offbeat.language.prompts import read_prompts


def read_columns(content, **options):
    Path("table").write_bytes(content.encode() if isinstance(content, str) else content)
    blocks = list(read_blocks("table", options=ReadOptions(**options)))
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
        "a,b c\n1.5,-2_000\n0,1\n",
        "a;b c\n1,5;-2'000\n0;1\n",
        "a b_c\n1.5 -2000\n0 1\n",
        "Run 3 of 7\na b_c\n1.5 -2000\n0 1\n",
        "# trial 3 of 4, by hand\n# a b_c\n  1.500e+00   -2.000e+03\n  0.000e+00    1.000e+00\n# the end\n",
        "# a b_c\n1.5\t-2000\n0\t1\n",
        "# a,b_c\n1.5,-2000\n0,1\n# the end\n",
        '"a" "b c"\n"1" 1,5 -2000\n"2" 0 1\n',
        "a\tb c\nfirst\t1.5\t-2000\nsecond\t0\t1\n",
        "a,,b c\n1.5,,-2000\n0, ,1\n",
        '{"a": {"0": 1.5, "1": 0}, "b c": {"0": -2000, "1": 1}}',
        '{"0": {"a": 1.5, "b c": -2000}, "1": {"a": 0, "b c": 1}}',
        '{"columns": ["a", "b c"], "index": [0, 1], "data": [[1.5, -2000], [0, 1]]}',
        '{"schema": {"primaryKey": ["index"]}, "data": [{"index": 0, "a": 1.5, "b c": -2000}, {"a": 0, "b c": 1}]}',
    ],
)
def test_every_dialect_gives_the_same_columns(text):
    assert read_columns(text) == {"a": [1.5, 0], "b_c": [-2000, 1]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('a,b\n1,2\n"1,234",5\n', "line 3: a holds '1,234', where the comma could mark decimals or thousands"),
        ("1,2\n3,4\n", "line 1: expected a header"),
        ("a,A\n1,2\n", "two columns are called 'a'"),
        ("[1, 2]", "row 1: expected an object"),
        ("[" * 100_000, "nested too deeply"),
        (b"\x89HDF\x00\x00\x01\x02", "no table"),
        ("a,b\n1,2\n".encode("utf-16-le"), "saved as UTF-8"),
        (b"a,b\n1,\x81\n", "saved as UTF-8"),
        *(
            (f"a,b\n{cell},1\n", "line 2: a holds .* not one number")
            for cell in ("1 1", "0.5 3", "1_1", "1'1", "12 3456")
        ),
        ('{"a": "1_1"}\n{"a": 2}\n', "line 1: a holds '1_1'"),
        ('{"a": 2}\n{"a": "1_1"}\n', "line 2: a holds '1_1'"),
        ('a,b\n0.5,"1,0"\n0.5,"0,1"\n', "line 2: b holds '1,0', where the comma could mark decimals or part two"),
        ("img/0.png,0.5,1\nimg/1.png,0.25,0\n", "line 1: expected a header"),
        ("1.5 2\n3 4\n", "line 1: expected a header"),
        ("a b c\n1 2 3\n4 5\n6 7 8\n9 1 2\n", "line 3: 2 cells, but the header names 3"),
        ("t,a\n0,0.5,7\n1,0.25,8\n2,0.5,9\n", "line 2: 3 cells, but the header names 2"),
        ('{"a": 1}\n{"a": 2,}\n', "line 2: not valid JSON"),
        ('{"a": 1}\n{"a": [2,]}', "line 2: not valid JSON"),
        ('"a,b\n1,2\n3,4\n', "a quote in or above the header"),
        ('a,b,c\n1,2,3\n"4,5\n6,7,8\n', "line 3: a quote opens a cell and does not close it"),
        ('a,b\nx,"y\nx,y\nx,y\nx,y"\n', "line 2: a quote opens a cell of 4 lines"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_an_invalid_table_is_refused_with_its_cause(text, message):
    with pytest.raises(InputError, match=message):
        read_columns(text)


@given(
    values=st.lists(st.tuples(st.floats(allow_nan=False), st.floats(-1, 1)), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t"),
    mark=st.sampled_from(".,"),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_what_the_csv_module_writes_comes_back(values, separator, mark, line_end, encoding):
    values, text = [(0.5, 0.5), *values], io.StringIO(newline="")
    rows = [("x", "é"), *([repr(value).replace(".", mark) for value in row] for row in values)]
    csv.writer(text, delimiter=separator, lineterminator=line_end).writerows(rows)
    assert read_columns(text.getvalue().encode(encoding)) == dict(
        zip("xé", map(list, zip(*values, strict=True)), strict=True)
    )


@settings(max_examples=300)
@given(st.text('ab1.,;"\n\r\t{}[]: \x00é', max_size=40))
@pytest.mark.filterwarnings("ignore:.*cut off")
def test_any_text_is_read_or_refused(text):
    with contextlib.suppress(InputError):
        assert len({len(cells) for cells in read_columns(text).values()}) <= 1


@pytest.mark.parametrize("line", ["{},0\r\n".format, lambda n: json.dumps({"n": n}) + "\r\n"])
def test_line_numbers_hold_across_blocks(line):
    header = "n,m\r\n" if line(0)[0] == "0" else "\r\n"
    text = header + "".join(map(line, range(60_000)))
    assert read_columns(text)["n"] == list(range(60_000))
    with pytest.raises(InputError, match="line 60002: n holds 'x'"):
        read_columns(text + line("x"))


def test_a_gzip_file_that_was_cut_gives_what_it_has():
    whole = gzip.compress("".join(json.dumps({"n": n}) + "\n" for n in range(5000)).encode())
    with pytest.warns(UserWarning, match="cut off"):
        values_read = read_columns(whole[: len(whole) // 2])["n"]
    assert values_read == list(range(len(values_read)))
    assert len(values_read) > 1000


def read_rows(text):
    Path("table").write_text(text)
    return [
        row for block in read_blocks("table") for row in zip(block.row_numbers, *block.columns.values(), strict=True)
    ]


@pytest.mark.parametrize("separator", ",\t;")
@pytest.mark.parametrize(
    "notes",
    [
        {20: '"oops'},
        {0: '"'},
        {299: '"oops'},
        {5: '"', 250: '"'},
        {5: '"', 6: '"'},
        {7: '"big', 9: '5"'},
        {7: '"a', 8: '"b'},
    ],
    ids=str,
)
def test_a_stray_quote_swallows_no_rows(notes, separator):
    rows = [(str(row), notes.get(row, "ok"), str(row % 2)) for row in range(300)]
    text = "".join(separator.join(row) + "\n" for row in [("n", "note", "action"), *rows])
    assert read_rows(text) == [(line, *row) for line, row in enumerate(rows, 2)]


@settings(max_examples=200)
@given(
    texts=st.lists(st.text('a1,\t"\n', max_size=12).map("x{}".format), min_size=1, max_size=5),
    separator=st.sampled_from(",\t"),
)
@example(texts=["x,1,1\n"], separator=",")
def test_text_that_is_quoted_properly_comes_back(texts, separator):
    rows, text = [('say "hello"', "1", "2"), *((cell, "3", "4") for cell in texts)], io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([("prompt", "a", "b"), *rows])
    assert [row[1:] for row in read_rows(text.getvalue())] == rows


def test_stray_quotes_far_apart_in_a_file_that_also_quotes_properly_are_refused():
    notes = {0: '"a, b"', 5: '"', 50: '"'}
    with pytest.raises(offbeat.InputError, match="line 7: a quote opens a cell of 46 lines"):
        read_rows("n,note,action\n" + "".join(f"{row},{notes.get(row, 'ok')},1\n" for row in range(60)))


def test_the_audit_and_prompts_are_read_by_the_same_rules():
    tokens = "".join(f"{n // 10}\t{n % 10}\t-1.5\t-1.25\t{chr(34) if n in (13, 77) else 'w'}\n" for n in range(100))
    Path("dump.tsv").write_text("sequence\tposition\tlogp_train\tlogp_sampler\ttoken\n" + tokens)
    assert offbeat.audit("dump.tsv").tokens == 100
    for name, text in {
        "a.csv": 'prompt,answer\n"Hi,1\nWhat is 1 + 1,2\n',
        "b.json": '{"prompt": ["\\"Hi", "What is 1 + 1"], "answer": [1, 2]}',
        "c.json": '{"prompt": {"0": "\\"Hi", "1": "What is 1 + 1"}, "answer": {"0": 1, "1": 2}}',
    }.items():
        Path(name).write_text(text)
        values_read = [(prompt.text, prompt.columns["answer"]) for prompt in read_prompts(name)]
        assert values_read == [('"Hi', 1), ("What is 1 + 1", 2)]
    assert [row[1] for row in read_rows("prompt\n1 2 3\n4 5 6\n")] == ["1 2 3", "4 5 6"]


@pytest.mark.parametrize(
    "text",
    [
        *(f"a{separator}b\n1.573{separator}0\n952{separator}1\n" for separator in ";,\t "),
        "a;b\n1,573;0\n952;1\n",
        "a;b\n1.573;0\n2.952;1\n",
        "a;b\n6.246;3,98\n8.126;1,90\n",
        "a;b\n6,246;3.98\n8,126;1.90\n",
        "a,b\n" + "1.573,0.5\n" * 20 + "952,0.5\n",
        '{"a": "1,573"}\n{"a": "952"}\n',
    ],
)
def test_a_mark_that_could_be_for_thousands_is_refused_until_it_is_named(text):
    with pytest.raises(InputError, match=r"a holds .* could mark decimals or thousands"):
        read_columns(text)
    readings = sorted(read_columns(text, decimal_mark=mark)["a"][0] for mark in ".,")
    assert readings[0] < 10 and readings[1] == round(1000 * readings[0])


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("a;b\n1.573;0,5\n952;1\n", 1573),
        ("a;b\n1.573;0\n1.952.000;1\n", 1573),
        ("a;b\n1,573;0\n0,952;1\n", 1.573),
        ("a;b\n1.573;3,98\n0.952;1\n", 1.573),
        ("a,b\n1.573,0\n2.952,1\n", 1.573),
        ('a,b\n"1,573",0.5\n952,1\n', 1573),
        ("a;b\n" + "1,573;0\n" * 1000 + "1,5;0\n", 1.573),
    ],
    ids=range(7),
)
def test_other_cells_show_the_decimal_mark(text, first):
    assert read_columns(text)["a"][0] == first


def test_an_unnamed_column_is_kept_unless_it_is_an_index():
    assert read_columns(",a,,b\n0,1,2,3\n") == {"a": [1], "unnamed_column_3": [2], "b": [3]}
    assert read_columns(",a,b\n0.5,1,2\n") == {"unnamed_column_1": [0.5], "a": [1], "b": [2]}


def test_an_index_that_was_sorted_as_text_is_put_in_order():
    by_text = {str(n): n for n in range(12)}
    assert read_columns(json.dumps({"a": by_text, "b": by_text}, sort_keys=True))["a"] == list(range(12))


@pytest.mark.parametrize("separator", ",; ")
def test_the_limit_on_columns(separator):
    names = separator.join(f"c{index}" for index in range(limits.MAX_COLUMNS + 1))
    with pytest.raises(InputError, match="131,073 columns or more, and the limit is 131,072"):
        read_columns(f"{names}\n{separator.join('0' * (limits.MAX_COLUMNS + 1))}\n")


def test_the_limits_on_what_a_file_expands_to(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES_AT_ANY_RATIO", 100_000)
    varied = "a,b\n" + "".join(f"{n},{n * n}\n" for n in range(20_000))
    assert len(read_columns(gzip.compress(varied.encode()))["a"]) == 20_000
    with zipfile.ZipFile(book := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/workbook.xml", b" " * 1_000_000)
    for content in (gzip.compress(b"a,b\n" + b"1,2\n" * 1_000_000), gzip.compress(b"a" * 4_000_000), book.getvalue()):
        with pytest.raises(InputError, match="over 200 times its size"):
            read_columns(content)
    monkeypatch.setattr(limits, "MAX_EXPANDED_BYTES", 200_000)
    with pytest.raises(InputError, match="the limit for a compressed table"):
        read_columns(gzip.compress(varied.encode()))


@pytest.mark.parametrize("depth", [65, 990, 5000])
@pytest.mark.parametrize("form", ['{"a": 1}\n%s\n', "%s\n%s\n", "[%s]", "%s"])
@pytest.mark.parametrize("brackets", [('{"a": ', "}"), ("[", "]")])
def test_the_limit_on_depth(depth, form, brackets):
    row = '{"a": ' + brackets[0] * depth + "1" + brackets[1] * depth + "}"
    with pytest.raises(InputError, match=r"nested.* 64"):
        read_columns(form.replace("%s", row))


def test_brackets_in_text_are_not_depth():
    assert len(read_rows((json.dumps({"a": "[" * 200}) + "\n") * 2)) == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("header", ["n,note\n", ""], ids=["CSV", "JSON Lines"])
def test_the_first_accent_may_come_late_in_a_large_file(encoding, header):
    notes = ["plain"] * 50_000 + ["Größe 5 €", "plain", "café"]
    line = "{},{}" if header else '{{"n": {}, "note": "{}"}}'
    Path("table").write_text(header + "\n".join(line.format(*row) for row in enumerate(notes)), encoding)
    assert [note for block in read_blocks("table") for note in block.columns["note"]] == notes


@pytest.mark.parametrize("cut", range(1, 4))
def test_a_cut_in_mid_character_does_not_garble_the_lines_above(cut):
    Path("table").write_bytes('{"note": "café"}\n{"note": "😁'.encode()[:-cut])
    with pytest.warns(UserWarning, match="line 2: the last line is cut off"):
        assert [block.columns["note"] for block in read_blocks("table")] == [["café"]]
