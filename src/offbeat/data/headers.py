"""Which of a sheet's first rows is its header, and what the columns are called."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from offbeat.data.blocks import canonical_name
from offbeat.data.numbers import BLANKS, NUMBER
from offbeat.errors import InputError

UNNAMED = re.compile(r"unnamed_column_\d+")
"""The canonical name of a column that has cells, but none in the header."""
_ROWS_TO_COMPARE = 20


@dataclass(frozen=True)
class Header:
    index: int
    """Among the rows."""
    lacks_row_names: bool = False
    """R names every column but the first, which labels the rows."""


def filled_width(row: Sequence[str]) -> int:
    """Up to the last cell that holds something."""
    return next((index + 1 for index in reversed(range(len(row))) if row[index].strip(" \t\x1a\xa0")), 0)


def is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell.strip()))


def find_header(rows: list[list[str]]) -> Header:
    """The first row that names about as many columns as the data has. Titles above it fill fewer."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    counts = Counter(count for count in filled if count)
    usual = max(counts, key=lambda count: (counts[count], count), default=0)
    # The first names may be missing: pandas gives its index none.
    reaches = [count >= 2 and filled_width(row) >= usual for count, row in zip(filled, rows, strict=True)]
    index = next(index for index, count in enumerate(filled) if count >= usual or reaches[index])
    above = next((row for row in reversed(range(index)) if filled[row]), None)
    if above is not None and reads_as_data(rows[index:]) and not any(map(is_number, rows[above])):
        if _has_row_names(rows[above], rows[index:]):
            return Header(above, lacks_row_names=True)
        if filled[above] >= 2 and filled[above] > usual / 2:  # it lacks a name, and its rows will be too wide
            return Header(above)
    return Header(index)


def reads_as_data(rows: list[list[str]]) -> bool:
    """Whether the first row has numbers, and has them wherever the rows below it do."""
    first = [cell.strip() for cell in rows[0]]
    numbers = list(filter(is_number, first))
    if not numbers or len(numbers) == sum(map(bool, first)):
        return bool(numbers)
    if len(numbers) > 1 and numbers == list(map(str, range(len(numbers)))):  # pandas numbers what has no name
        return False
    below = [row for row in rows[1 : 1 + _ROWS_TO_COMPARE] if filled_width(row)]
    words = (column for column, cell in enumerate(first) if not _is_numeric_or_empty(cell))
    return bool(below) and not any(is_number(row[column]) for column in words for row in below if column < len(row))


def no_header(where: str) -> InputError:
    return InputError(
        f"{where}: expected a header that names the columns, but found numbers, as in the rows below. "
        "Add a first row of names."
    )


def column_names(header: Sequence[str], where: str) -> list[str]:
    names = [cell.lstrip("#\ufeff").strip() for cell in header[: filled_width(header)]]
    repeated = [column for column, count in Counter(map(canonical_name, names)).items() if column and count > 1]
    if repeated:
        raise InputError(f"{where}: two columns are called {repeated[0]!r}. Rename or remove one.")
    return names


def named_columns(names: list[str], rows: Sequence[Sequence[Any]]) -> dict[str, Sequence[Any]]:
    """By their names as spelled. Unnamed ones are left out if they are empty, or are an index at the left."""
    leading = len(list(itertools.takewhile(lambda name: not name, names)))
    columns: dict[str, Sequence[Any]] = {}
    for index, (name, cells) in enumerate(zip(names, zip(*rows, strict=True), strict=True)):
        if name:
            columns[name] = cells
        elif any(map(_has_fraction if index < leading else _is_filled, cells)):
            columns[f"unnamed column {index + 1}"] = cells
    return columns


def _has_row_names(header: list[str], rows: list[list[str]]) -> bool:
    rows = [row for row in rows if filled_width(row)]
    labels = [row[0].strip() for row in rows]
    # Rows that begin with a counter and end with a cell too many would look the same.
    begins_with_a_counter = re.fullmatch(r"t|time|timestamp|step|index|id|frame|row", canonical_name(header[0]))
    return (
        sum(len(row) == len(header) + 1 for row in rows) >= 0.9 * len(rows)
        and len(set(labels)) == len(labels)
        and not any(map(_has_fraction, labels))
        and (not begins_with_a_counter or all(row[1:2] and row[1].strip().isdigit() for row in rows))
    )


def _is_numeric_or_empty(cell: str) -> bool:
    return is_number(cell) or cell.lower() in BLANKS or cell.lower() == "nan"


def _is_filled(cell: Any) -> bool:
    return bool(str(cell).strip())


def _has_fraction(cell: Any) -> bool:
    return bool(re.fullmatch(r"\s*[-+]?\d*[.,]\d*[1-9]\d*(e[-+]?\d+)?\s*", str(cell)))
