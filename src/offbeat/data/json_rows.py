"""JSON Lines and JSON: an object to a row."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import orjson

from offbeat.data.blocks import BadRowHook, Block, Rules, canonical_name
from offbeat.data.json_layouts import frame_rows, wrapped_rows
from offbeat.data.limits import check_columns, too_deep
from offbeat.data.text import LONGEST_LINE, notify_of_cut_off_line
from offbeat.errors import InputError
from offbeat.settings import DEEPEST_NESTING, check_nesting

_canonical = functools.lru_cache(4096)(canonical_name)
_ROWS_A_BLOCK = 4096
_MANY_FIELDS, _FEWEST_WIDE_ROWS, _LONG_LINE = 100, 32, 8 << 20
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def read_json(
    batches: Iterator[list[bytes]], name: str, wanted: Callable[[str], bool], on_bad_row: BadRowHook, rules: Rules
) -> Iterator[Block]:
    seen: list[list[bytes]] = []
    opening: list[bytes] = []
    while len(opening) < 2 and (batch := next(batches, None)):
        seen.append(batch)
        opening += [line.strip() for line in batch if line.strip()][:2]
    # A document that is spread over lines does not have an object both close and open at a line's end.
    is_lines = len(opening) > 1 and opening[0][:1] == b"{" and (opening[0][-1:] == b"}" or opening[1][:1] == b"{")
    batches = itertools.chain(seen, batches)
    parts = _read_lines(batches, name, on_bad_row, rules) if is_lines else _read_document(batches, name, rules)
    for unit, places, rows in parts:
        yield _block(name, unit, places, rows, wanted)


def _read_lines(
    batches: Iterator[list[bytes]], name: str, on_bad_row: BadRowHook, rules: Rules
) -> Iterator[tuple[str, Sequence[int], list[Any]]]:
    first, broken = 1, None
    for batch in _with_enough_rows(batches):
        places: Sequence[int] = range(first, first + len(batch))
        first += len(batch)
        try:
            rows = [] if broken else list(map(orjson.loads, batch))
        except orjson.JSONDecodeError:
            rows = []
        if not rows:
            numbered, places, rows = zip(places, batch, strict=True), [], []
            for place, line in numbered:
                if not line.strip(b" \t\n\x1a"):
                    continue
                if broken:  # it was not the last line after all
                    on_bad_row(InputError(f"{name}, line {broken[0]}: not valid JSON ({broken[1]})."))
                    broken = None
                try:
                    rows.append(_parse(line.rstrip().removesuffix(b",")))  # as when cut out of a list
                    places.append(place)
                except json.JSONDecodeError as error:
                    broken = place, f"{error.msg}, at character {error.pos + 1}"
                    if _is_whole(line.rstrip(), error) and not rules.is_format_1:
                        on_bad_row(InputError(f"{name}, line {place}: not valid JSON ({broken[1]})."))
                        broken = None
        if rows:
            if _may_be_deep(b"".join(batch)):
                _check_depth(rows, name, "line", places)
            yield "line", places, rows
    if broken:
        notify_of_cut_off_line(name, broken[0])


def _with_enough_rows(batches: Iterator[list[bytes]]) -> Iterator[list[bytes]]:
    """Each block costs something for each column, so rows of many fields must not come one at a time."""
    held: list[bytes] = []
    for batch in batches:
        held += batch
        if len(held) >= _FEWEST_WIDE_ROWS or held[-1].count(b'":') < _MANY_FIELDS or len(held[-1]) > _LONG_LINE:
            yield held
            held = []
    if held:
        yield held


def _is_whole(line: bytes, error: json.JSONDecodeError) -> bool:
    """Whether a line that is not valid JSON has a fault of its own, rather than being cut off."""
    ran_out = error.pos >= len(error.doc) > 0 or error.msg.startswith("Unterminated")
    return line.endswith((b"}", b"},")) and not ran_out


def _may_be_deep(text: bytes | bytearray) -> bool:
    """Far quicker than a walk through every number. Brackets inside strings make it only a suspicion."""
    brackets = np.frombuffer(text.translate(None, _NOT_BRACKETS), np.uint8)
    depth = np.where((brackets == ord("[")) | (brackets == ord("{")), np.int8(1), np.int8(-1)).cumsum(dtype=np.int32)
    return bool((depth - np.minimum.accumulate(depth)).max(initial=0) >= DEEPEST_NESTING)


def _check_depth(rows: list[Any], name: str, unit: str, places: Sequence[int]) -> None:
    for place, row in zip(places, rows, strict=True):
        try:
            check_nesting(row, DEEPEST_NESTING + 1)
        except RecursionError:
            raise too_deep(f"{name}, {unit} {place}") from None


def _read_document(
    batches: Iterator[list[bytes]], name: str, rules: Rules
) -> Iterator[tuple[str, Sequence[int], list[Any]]]:
    """A list of rows, an object that wraps one, a data frame, or a single row."""
    text = bytearray()
    for batch in batches:
        text += b"".join(batch)
        if len(text) > LONGEST_LINE:
            raise InputError(f"{name} is one JSON document of over {LONGEST_LINE >> 30} GiB. Save it as JSON Lines.")
    try:
        document = _parse(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{name}, line {error.lineno}: not valid JSON ({error.msg}).") from error
    may_be_deep = _may_be_deep(text)
    del text
    if isinstance(document, dict):
        if may_be_deep:
            _check_depth([document], name, "line", [1])
        table = None if rules.is_format_1 else frame_rows(document)
        table = wrapped_rows(document) if table is None else table
        if table is None:
            yield "line", [1], [document]
            return
        document = table
    elif may_be_deep:
        _check_depth(document, name, "row", range(1, len(document) + 1))
    for start in range(0, len(document), _ROWS_A_BLOCK):
        rows = document[start : start + _ROWS_A_BLOCK]
        yield "row", range(start + 1, start + 1 + len(rows)), rows


def _parse(text: bytes | bytearray) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        try:  # Python's own json writes NaN and Infinity, and reads them
            return json.loads(text.decode().lstrip("\ufeff"))
        except json.JSONDecodeError:
            raise
        except (RecursionError, ValueError):
            problem = f"a number too long, or nested too deeply: the limit is {DEEPEST_NESTING} levels"
            raise json.JSONDecodeError(problem, "", 0) from None


def _block(name: str, unit: str, places: Sequence[int], rows: list[Any], wanted: Callable[[str], bool]) -> Block:
    if set(map(type, rows)) != {dict}:
        stray = next(index for index, row in enumerate(rows) if not isinstance(row, dict))
        raise InputError(f'{name}, {unit} {places[stray]}: expected an object with named fields, as in {{"x": 1}}.')
    columns: dict[str, Any] = {}
    keys = list(dict.fromkeys(itertools.chain.from_iterable(rows)))
    check_columns(len(keys), name)
    for key in keys:
        column = _canonical(key)
        cells = [row.get(key) for row in rows] if wanted(column) else None
        if cells is not None and column in columns:  # rows that spell one name differently
            pairs = list(zip(columns[column], cells, strict=True))
            if both := [place for place, (old, new) in zip(places, pairs, strict=True) if None not in (old, new)]:
                raise InputError(f"{name}, {unit} {both[0]}: two fields are called {column!r}. Rename or remove one.")
            cells = [old if new is None else new for old, new in pairs]
        columns[column] = cells
    return Block(name, unit, places, columns, spellings={_canonical(key): key for key in reversed(keys)})
