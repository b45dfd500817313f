"""JSON Lines and JSON: an object to a row."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import orjson

from offbeat.data.blocks import BadRowHook, Block, canonical
from offbeat.data.text import LONGEST_LINE, decoded, skip_cut_off
from offbeat.errors import InputError

_canonical = functools.lru_cache(4096)(canonical)
_ROWS_A_BLOCK = 4096


def read_json(
    batches: Iterator[list[bytes]], name: str, wanted: Callable[[str], bool], on_bad_row: BadRowHook
) -> Iterator[Block]:
    seen: list[list[bytes]] = []
    opening: list[bytes] = []
    while len(opening) < 2 and (batch := next(batches, None)):
        seen.append(batch)
        opening += [line.strip() for line in batch if line.strip()][:2]
    # A document that is spread over lines does not have an object both close and open at a line's end.
    is_lines = len(opening) > 1 and opening[0][:1] == b"{" and (opening[0][-1:] == b"}" or opening[1][:1] == b"{")
    batches = itertools.chain(seen, batches)
    for unit, places, rows in _read_lines(batches, name, on_bad_row) if is_lines else _read_document(batches, name):
        yield _block(name, unit, places, rows, wanted)


def _read_lines(
    batches: Iterator[list[bytes]], name: str, on_bad_row: BadRowHook
) -> Iterator[tuple[str, Sequence[int], list[Any]]]:
    first, broken = 1, None
    for batch in batches:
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
        if rows:
            yield "line", places, rows
    if broken:
        skip_cut_off(name, broken[0])


def _read_document(batches: Iterator[list[bytes]], name: str) -> Iterator[tuple[str, Sequence[int], list[Any]]]:
    """A list of rows, an object that wraps one, or a single row."""
    text = bytearray()
    for batch in batches:
        text += b"".join(batch)
        if len(text) > LONGEST_LINE:
            raise InputError(f"{name} is one JSON document of over {LONGEST_LINE >> 30} GiB. Save it as JSON Lines.")
    try:
        document = _parse(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{name}, line {error.lineno}: not valid JSON ({error.msg}).") from error
    del text
    if isinstance(document, dict):
        inside = [value for value in document.values() if isinstance(value, list) and value]
        if len(inside) != 1 or not isinstance(inside[0][0], dict):
            yield "line", [1], [document]
            return
        shared = {key: value for key, value in document.items() if value is not inside[0]}
        document = [shared | row if isinstance(row, dict) else row for row in inside[0]]
    for start in range(0, len(document), _ROWS_A_BLOCK):
        rows = document[start : start + _ROWS_A_BLOCK]
        yield "row", range(start + 1, start + 1 + len(rows)), rows


def _parse(text: bytes | bytearray) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        try:  # Python's own json writes NaN and Infinity, and reads them
            return json.loads(decoded(text).lstrip("\ufeff"))
        except json.JSONDecodeError:
            raise
        except (RecursionError, ValueError):
            raise json.JSONDecodeError("nested too deeply, or a number too long", "", 0) from None


def _block(name: str, unit: str, places: Sequence[int], rows: list[Any], wanted: Callable[[str], bool]) -> Block:
    if set(map(type, rows)) != {dict}:
        stray = next(index for index, row in enumerate(rows) if not isinstance(row, dict))
        raise InputError(f"{name}, {unit} {places[stray]}: expected an object with named fields.")
    columns: dict[str, Any] = {}
    keys = list(dict.fromkeys(itertools.chain.from_iterable(rows)))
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
