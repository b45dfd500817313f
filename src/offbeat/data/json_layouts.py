"""The rows of a JSON document: a list of them, an object that wraps one, or a data frame in pandas's layouts."""

import re
from collections.abc import Collection
from typing import Any

_KEYS_OF_A_SPLIT_FRAME = {"columns", "index", "data", "index_names", "column_names"}


def wrapped_rows(document: dict[str, Any]) -> list[Any] | None:
    """The one list of objects in it, each with the fields that stand beside that list."""
    inside = [value for value in document.values() if isinstance(value, list) and value]
    if len(inside) != 1 or not isinstance(inside[0][0], dict):
        return None
    shared = {key: value for key, value in document.items() if value is not inside[0]}
    return [shared | row if isinstance(row, dict) else row for row in inside[0]]


def frame_rows(document: dict[str, Any]) -> list[Any] | None:
    """None unless it is a whole table, by columns or by an index."""
    data, values = document.get("data"), list(document.values())
    if isinstance(data, list) and document.keys() == {"schema", "data"}:  # orient="table"
        is_indexed = isinstance(document["schema"], dict) and document["schema"].get("primaryKey") == ["index"]
        for row in data:
            if is_indexed and isinstance(row, dict):
                row.pop("index", None)
        return data
    names = document.get("columns")
    if isinstance(data, list) and isinstance(names, list) and document.keys() <= _KEYS_OF_A_SPLIT_FRAME:
        names = list(map(str, names))  # orient="split"
        is_sound = len(set(names)) == len(names) and all(type(row) is list and len(row) == len(names) for row in data)
        return [dict(zip(names, row, strict=True)) for row in data] if is_sound else None
    if values and all(isinstance(value, dict) and value for value in values):
        return _rows_of_objects(document)
    if _is_text_by_columns(values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return None


def _rows_of_objects(document: dict[str, dict[str, Any]]) -> list[Any] | None:
    """orient="columns" or "index": the rows are the side whose keys are more like numbers, or else the longer one."""
    inner = dict.fromkeys(key for value in document.values() for key in value)
    is_grid = len(document) > 1 and all(len(value) == len(inner) for value in document.values())
    outer_rank, inner_rank = _likeness_to_an_index(document), _likeness_to_an_index(inner)
    is_mostly_filled = 2 * sum(map(len, document.values())) > len(document) * len(inner)
    if not (is_grid or (2 in (outer_rank, inner_rank) and is_mostly_filled)):
        return None
    if (outer_rank, len(document)) >= (inner_rank, len(inner)):
        return [document[key] for key in _in_order(document)]
    return [{name: column.get(key) for name, column in document.items()} for key in _in_order(inner)]


def _likeness_to_an_index(keys: Collection[str]) -> int:
    return sum(all(re.match(pattern, key) for key in keys) for pattern in (r"\D*\d", r"[-(\[]?\d"))


def _in_order(keys: Collection[str]) -> list[str]:
    """A writer that sorts keys puts "10" before "2"."""
    is_sorted_as_text = all(re.fullmatch(r"\d{1,18}", key) for key in keys) and list(keys) == sorted(keys)
    return sorted(keys, key=int) if is_sorted_as_text else list(keys)


def _is_text_by_columns(values: list[Any]) -> bool:
    """Lists of real numbers are left as one row's cells, since they may be one sequence or one episode."""
    if not values or not all(isinstance(value, list) and value and len(value) == len(values[0]) for value in values):
        return False
    firsts = [value[0][0] if isinstance(value[0], list) and value[0] else value[0] for value in values]
    has_text = any(isinstance(first, str) for first in firsts) or any(
        isinstance(value[0], list) and isinstance(first, dict) for value, first in zip(values, firsts, strict=True)
    )
    return has_text and not any(isinstance(cell, float) for cells in (firsts, *values) for cell in cells)
