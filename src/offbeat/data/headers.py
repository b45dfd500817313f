"""Finds the header among the first rows of a CSV file or a worksheet, and names the columns."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from offbeat.data.blocks import canonical_name
from offbeat.data.numbers import MISSING_VALUES, is_number
from offbeat.errors import InputError

UNNAMED_COLUMN = re.compile(r"unnamed_column_\d+")
"""The canonical name of a column that has values, but no name in the header."""
_ROWS_TO_COMPARE = 20


@dataclass(frozen=True)
class Header:
    """Where a table's header is."""

    row_index: int
    has_r_row_names: bool = False
    """Whether the rows begin with a label that the header has no cell for, as R writes them."""


def filled_width(row: Sequence[str]) -> int:
    """The number of cells up to the last one that is not blank."""
    return next((index + 1 for index in reversed(range(len(row))) if row[index].strip(" \t\x1a\xa0")), 0)


def find_header(rows: list[list[str]]) -> Header:
    """Find the first row that names about as many columns as the data has. Titles above it fill fewer cells."""
    filled_counts = [sum(bool(cell.strip()) for cell in row) for row in rows]
    frequencies = Counter(count for count in filled_counts if count)
    typical_count = max(frequencies, key=lambda count: (frequencies[count], count), default=0)

    def is_wide_enough(index: int) -> bool:
        # The first names may be missing: pandas gives its index none.
        reaches_last_column = filled_counts[index] >= 2 and filled_width(rows[index]) >= typical_count
        return filled_counts[index] >= typical_count or reaches_last_column

    index = next(filter(is_wide_enough, range(len(rows))))

    # If that row is already data, the header may be a narrower row above it.
    above = next((row for row in reversed(range(index)) if filled_counts[row]), None)
    if above is not None and starts_with_data(rows[index:]) and not any(map(is_number, rows[above])):
        if _has_r_row_names(rows[above], rows[index:]):
            return Header(above, has_r_row_names=True)
        if filled_counts[above] >= 2 and filled_counts[above] > typical_count / 2:
            return Header(above)  # it lacks a name, so its rows will be refused as too wide
    return Header(index)


def starts_with_data(rows: list[list[str]]) -> bool:
    """Whether the first row is no header: it has numbers, and has them wherever the rows below it do."""
    first_row = [cell.strip() for cell in rows[0]]
    numbers = list(filter(is_number, first_row))
    if not numbers:
        return False
    if len(numbers) == sum(map(bool, first_row)):
        return True
    if len(numbers) > 1 and numbers == list(map(str, range(len(numbers)))):  # pandas numbers unnamed columns
        return False

    rows_below = [row for row in rows[1 : 1 + _ROWS_TO_COMPARE] if filled_width(row)]
    text_columns = [column for column, cell in enumerate(first_row) if not _is_numeric_or_missing(cell)]
    has_text_over_numbers = any(
        is_number(row[column]) for column in text_columns for row in rows_below if column < len(row)
    )
    return bool(rows_below) and not has_text_over_numbers


def missing_header_error(where: str, *, takes_positions: bool = False) -> InputError:
    positions = ", or name the columns by position from 0, as in --obs 0,1,2 --action 3" if takes_positions else ""
    return InputError(
        f"{where}: expected a header that names the columns, but found numbers, as in the rows below. "
        f"Add a first row of names{positions}."
    )


def numbers_its_columns(row: Sequence[str]) -> bool:
    """Whether the row is the header that pandas gives to columns without names."""
    cells = [cell.strip() for cell in row if cell.strip()]
    return len(cells) > 2 and cells == list(map(str, range(len(cells))))


def column_names(header: Sequence[str], where: str) -> list[str]:
    """The header's names, without comment marks and trailing blanks. A repeated name is refused."""
    names = [cell.lstrip("#\ufeff").strip() for cell in header[: filled_width(header)]]
    repeated = [name for name, count in Counter(map(canonical_name, names)).items() if name and count > 1]
    if repeated:
        raise InputError(f"{where}: two columns are called {repeated[0]!r}. Rename or remove one.")
    return names


def rows_to_columns(names: list[str], rows: Sequence[Sequence[Any]]) -> tuple[dict[str, Any], dict[str, str]]:
    """Transpose rows. Returns each column's cells and its original name, both by canonical name."""
    return name_columns(names, zip(*rows, strict=True))


def name_columns(names: list[str], cells_by_column: Iterable[Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """As `rows_to_columns`. An unnamed column is left out if it is empty, or if it is an index at the left."""
    index_columns = len(list(itertools.takewhile(lambda name: not name, names)))
    columns, original_names = {}, {}
    for position, (name, cells) in enumerate(zip(names, cells_by_column, strict=True)):
        if not name:
            is_data = _has_fraction if position < index_columns else _is_filled
            is_index = position < index_columns and getattr(cells, "dtype", None) == "int64"
            if is_index or not any(map(is_data, cells)):
                continue
            name = f"unnamed column {position + 1}"
        key = canonical_name(name)
        columns[key], original_names[key] = cells, name
    return columns, original_names


def _has_r_row_names(header: list[str], rows: list[list[str]]) -> bool:
    rows = [row for row in rows if filled_width(row)]
    labels = [row[0].strip() for row in rows]
    # Rows that begin with a counter and end with a cell too many would look the same.
    begins_with_a_counter = re.fullmatch(r"t|time|timestamp|step|index|id|frame|row", canonical_name(header[0]))
    return (
        sum(len(row) == len(header) + 1 for row in rows) >= 0.9 * len(rows)
        and len(set(labels)) == len(labels)
        and not any(map(_has_fraction, labels))
        and (not begins_with_a_counter or all(len(row) > 1 and row[1].strip().isdigit() for row in rows))
    )


def _is_numeric_or_missing(cell: str) -> bool:
    return is_number(cell) or cell.lower() in MISSING_VALUES or cell.lower() == "nan"


def _is_filled(cell: Any) -> bool:
    return bool(str(cell).strip())


def _has_fraction(cell: Any) -> bool:
    return bool(re.fullmatch(r"\s*[-+]?\d*[.,]\d*[1-9]\d*(e[-+]?\d+)?\s*", str(cell)))
