"""Reads JSON Lines and JSON: an object for each row, or a data frame in one of pandas's layouts."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from offbeat.data.blocks import BadRowHook, Block, ReadOptions, canonical_name
from offbeat.data.limits import check_column_count, nesting_error
from offbeat.data.text import MAX_LINE_BYTES, LineBatches, notify_of_cut_off_line
from offbeat.errors import InputError
from offbeat.settings import MAX_NESTING_DEPTH, check_nesting

_ROWS_PER_BLOCK = 4096
_WIDE_ROW_FIELDS = 100
_MIN_WIDE_ROWS_PER_BLOCK = 32
_LONG_LINE_BYTES = 8 << 20
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_ORIENT_SPLIT_KEYS = {"columns", "index", "data", "index_names", "column_names"}
_NOT_AN_INDEX, _CONTAINS_NUMBERS, _STARTS_WITH_NUMBERS = range(3)

_cached_canonical_name = functools.lru_cache(4096)(canonical_name)


class _ParsedRows(NamedTuple):
    """Consecutive JSON values, with the number of each one's line or row."""

    unit: str
    row_numbers: Sequence[int]
    rows: list[Any]


def read_json(
    batches: LineBatches, name: str, is_wanted: Callable[[str], bool], on_bad_row: BadRowHook, options: ReadOptions
) -> Iterator[Block]:
    """Read JSON Lines or one JSON document, whichever the first two lines show it to be."""
    peeked: list[list[bytes]] = []
    first_lines: list[bytes] = []
    while len(first_lines) < 2 and (batch := next(batches, None)):
        peeked.append(batch)
        first_lines += [line.strip() for line in batch if line.strip()][:2]
    batches = itertools.chain(peeked, batches)

    # In a document that is spread over lines, the first line does not close an object, nor the second open one.
    is_json_lines = (
        len(first_lines) > 1
        and first_lines[0].startswith(b"{")
        and (first_lines[0].endswith(b"}") or first_lines[1].startswith(b"{"))
    )
    if is_json_lines:
        parts = _parse_json_lines(batches, name, on_bad_row, options)
    else:
        parts = _parse_document(batches, name, options)
    for parsed in parts:
        yield _make_block(parsed, name, is_wanted)


def _parse_json_lines(
    batches: LineBatches, name: str, on_bad_row: BadRowHook, options: ReadOptions
) -> Iterator[_ParsedRows]:
    # An invalid line is held back until another follows it, since a last line may just be cut off.
    suspect: tuple[int, InputError] | None = None

    def parse_line_by_line(batch: list[bytes], line_numbers: range) -> _ParsedRows:
        nonlocal suspect
        valid_line_numbers, rows = [], []
        for line_number, line in zip(line_numbers, batch, strict=True):
            if not line.strip(b" \t\n\x1a"):
                continue
            if suspect:
                on_bad_row(suspect[1])
                suspect = None
            try:
                rows.append(_parse(line.rstrip().removesuffix(b",")))  # a line copied out of a list keeps its comma
                valid_line_numbers.append(line_number)
            except json.JSONDecodeError as error:
                problem = f"not valid JSON ({error.msg}, at character {error.pos + 1})."
                bad_row = InputError(f"{name}, line {line_number}: {problem}")
                if options.is_format_1 or _may_be_cut_off(line.rstrip(), error):
                    suspect = line_number, bad_row
                else:
                    on_bad_row(bad_row)
        return _ParsedRows("line", valid_line_numbers, rows)

    line_numbers = range(1, 1)
    for batch in _merge_batches_of_wide_rows(batches):
        line_numbers = range(line_numbers.stop, line_numbers.stop + len(batch))
        rows = None if suspect else _parse_all_quickly(batch)
        parsed = _ParsedRows("line", line_numbers, rows) if rows else parse_line_by_line(batch, line_numbers)
        if parsed.rows:
            if _may_be_too_deep(b"".join(batch)):
                _check_depth(parsed, name)
            yield parsed
    if suspect:
        notify_of_cut_off_line(name, suspect[0])


def _parse_all_quickly(lines: list[bytes]) -> list[Any] | None:
    try:
        return list(map(orjson.loads, lines))
    except orjson.JSONDecodeError:
        return None


def _merge_batches_of_wide_rows(batches: LineBatches) -> LineBatches:
    """Join batches that have few rows of many fields, since every block has an overhead for each column."""
    merged: list[bytes] = []
    for batch in batches:
        merged += batch
        last_line = merged[-1]
        if (
            len(merged) >= _MIN_WIDE_ROWS_PER_BLOCK
            or last_line.count(b'":') < _WIDE_ROW_FIELDS
            or len(last_line) > _LONG_LINE_BYTES
        ):
            yield merged
            merged = []
    if merged:
        yield merged


def _may_be_cut_off(line: bytes, error: json.JSONDecodeError) -> bool:
    """Whether a line could be invalid JSON only because its end is missing."""
    ran_out = error.pos >= len(error.doc) > 0 or error.msg.startswith("Unterminated")
    return ran_out or not line.endswith((b"}", b"},"))


def _may_be_too_deep(text: bytes | bytearray) -> bool:
    """Count brackets, which is far quicker than walking the values. Brackets inside strings can raise a false alarm."""
    characters = np.frombuffer(text, np.uint8)
    candidates = characters[characters >= ord("[")]  # which leaves out numbers, faster than `translate` would
    brackets = np.frombuffer(candidates.tobytes().translate(None, _ALL_BUT_BRACKETS), np.uint8)
    is_opening = (brackets == ord("[")) | (brackets == ord("{"))
    depth = np.where(is_opening, np.int8(1), np.int8(-1)).cumsum(dtype=np.int32)
    return bool((depth - np.minimum.accumulate(depth)).max(initial=0) >= MAX_NESTING_DEPTH)


def _check_depth(parsed: _ParsedRows, name: str) -> None:
    for row_number, row in zip(parsed.row_numbers, parsed.rows, strict=True):
        try:
            check_nesting(row, MAX_NESTING_DEPTH + 1)
        except RecursionError:
            raise nesting_error(f"{name}, {parsed.unit} {row_number}") from None


def _parse_document(batches: LineBatches, name: str, options: ReadOptions) -> Iterator[_ParsedRows]:
    """Parse one document: a list of rows, an object that wraps such a list, a data frame, or a single row."""
    text = bytearray()
    for batch in batches:
        text += b"".join(batch)
        if len(text) > MAX_LINE_BYTES:
            raise InputError(f"{name} is one JSON document of over {MAX_LINE_BYTES >> 30} GiB. Save it as JSON Lines.")
    try:
        document = _parse(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{name}, line {error.lineno}: not valid JSON ({error.msg}).") from error
    may_be_too_deep = _may_be_too_deep(text)
    del text

    if isinstance(document, dict):
        as_single_row = _ParsedRows("line", [1], [document])
        if may_be_too_deep:
            _check_depth(as_single_row, name)
        rows = None if options.is_format_1 else _data_frame_rows(document)
        if rows is None:
            rows = _wrapped_rows(document)
        if rows is None:
            yield as_single_row
            return
    else:
        rows = document
        if may_be_too_deep:
            _check_depth(_ParsedRows("row", range(1, len(document) + 1), document), name)

    for start in range(0, len(rows), _ROWS_PER_BLOCK):
        block_rows = rows[start : start + _ROWS_PER_BLOCK]
        yield _ParsedRows("row", range(start + 1, start + 1 + len(block_rows)), block_rows)


def _parse(text: bytes | bytearray) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        try:  # unlike orjson, the json module writes and reads NaN and Infinity
            return json.loads(text.decode().lstrip("\ufeff"))
        except json.JSONDecodeError:
            raise
        except (RecursionError, ValueError):
            problem = f"a number too long, or nested too deeply: the limit is {MAX_NESTING_DEPTH} levels"
            raise json.JSONDecodeError(problem, "", 0) from None


def _make_block(parsed: _ParsedRows, name: str, is_wanted: Callable[[str], bool]) -> Block:
    unit, row_numbers, rows = parsed
    if set(map(type, rows)) != {dict}:
        row_number = next(number for number, row in zip(row_numbers, rows, strict=True) if not isinstance(row, dict))
        raise InputError(f'{name}, {unit} {row_number}: expected an object with named fields, as in {{"x": 1}}.')
    keys = list(dict.fromkeys(itertools.chain.from_iterable(rows)))
    check_column_count(len(keys), name)

    columns: dict[str, Any] = {}
    for key in keys:
        column = _cached_canonical_name(key)
        cells = [row.get(key) for row in rows] if is_wanted(column) else None
        if cells is not None and column in columns:  # rows that spell one name differently
            pairs = list(zip(columns[column], cells, strict=True))
            clashes = [number for number, pair in zip(row_numbers, pairs, strict=True) if None not in pair]
            if clashes:
                where = f"{name}, {unit} {clashes[0]}"
                raise InputError(f"{where}: two fields are called {column!r}. Rename or remove one.")
            cells = [earlier if cell is None else cell for earlier, cell in pairs]
        columns[column] = cells
    original_names = {_cached_canonical_name(key): key for key in reversed(keys)}
    return Block(name, unit, row_numbers, columns, original_names)


def _wrapped_rows(document: dict[str, Any]) -> list[Any] | None:
    """The rows of the document's only list, if it is of objects. Each row gains the fields beside that list."""
    lists = [value for value in document.values() if isinstance(value, list) and value]
    if len(lists) != 1 or not isinstance(lists[0][0], dict):
        return None
    shared_fields = {key: value for key, value in document.items() if value is not lists[0]}
    return [shared_fields | row if isinstance(row, dict) else row for row in lists[0]]


def _data_frame_rows(document: dict[str, Any]) -> list[Any] | None:
    """The rows of a document that `DataFrame.to_json` or `to_dict` could have written, or else None."""
    data, names = document.get("data"), document.get("columns")
    if isinstance(data, list) and document.keys() == {"schema", "data"}:
        return _orient_table_rows(document["schema"], data)
    if isinstance(data, list) and isinstance(names, list) and document.keys() <= _ORIENT_SPLIT_KEYS:
        return _orient_split_rows(list(map(str, names)), data)

    values = list(document.values())
    if values and all(isinstance(value, dict) and value for value in values):
        return _orient_columns_or_index_rows(document)
    if _are_text_columns(values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return None


def _orient_table_rows(schema: Any, rows: list[Any]) -> list[Any]:
    if isinstance(schema, dict) and schema.get("primaryKey") == ["index"]:
        for row in rows:
            if isinstance(row, dict):
                row.pop("index", None)
    return rows


def _orient_split_rows(names: list[str], rows: list[Any]) -> list[Any] | None:
    if len(set(names)) != len(names) or not all(type(row) is list and len(row) == len(names) for row in rows):
        return None
    return [dict(zip(names, row, strict=True)) for row in rows]


def _orient_columns_or_index_rows(document: dict[str, dict[str, Any]]) -> list[Any] | None:
    """The rows of an object of objects. Its index is the side whose keys look more like one, or else the longer."""
    inner_keys = dict.fromkeys(key for value in document.values() for key in value)
    outer_likeness, inner_likeness = _index_likeness(document), _index_likeness(inner_keys)
    is_full_grid = len(document) > 1 and all(len(value) == len(inner_keys) for value in document.values())
    is_mostly_filled = 2 * sum(map(len, document.values())) > len(document) * len(inner_keys)
    has_numeric_index = _STARTS_WITH_NUMBERS in (outer_likeness, inner_likeness)
    if not (is_full_grid or (has_numeric_index and is_mostly_filled)):
        return None

    if (outer_likeness, len(document)) >= (inner_likeness, len(inner_keys)):
        return [document[key] for key in _index_order(document)]
    return [{name: column.get(key) for name, column in document.items()} for key in _index_order(inner_keys)]


def _index_likeness(keys: Collection[str]) -> int:
    if all(re.match(r"[-(\[]?\d", key) for key in keys):
        return _STARTS_WITH_NUMBERS
    return _CONTAINS_NUMBERS if all(re.search(r"\d", key) for key in keys) else _NOT_AN_INDEX


def _index_order(keys: Collection[str]) -> list[str]:
    """The keys as given, or in numeric order if their writer sorted them as text, with "10" before "2"."""
    is_sorted_as_text = all(re.fullmatch(r"\d{1,18}", key) for key in keys) and list(keys) == sorted(keys)
    return sorted(keys, key=int) if is_sorted_as_text else list(keys)


def _are_text_columns(values: list[Any]) -> bool:
    """Whether these are lists of one length, with text or messages and no floats.

    Lists of floats stay the cells of one row, since they may be one sequence or one episode.
    """
    if not values or not all(isinstance(value, list) and value and len(value) == len(values[0]) for value in values):
        return False
    first_items = [value[0][0] if isinstance(value[0], list) and value[0] else value[0] for value in values]
    has_text = any(isinstance(item, str) for item in first_items)
    has_messages = any(
        isinstance(value[0], list) and isinstance(item, dict) for value, item in zip(values, first_items, strict=True)
    )
    if not (has_text or has_messages):
        return False
    return not any(isinstance(cell, float) for cells in (first_items, *values) for cell in cells)
