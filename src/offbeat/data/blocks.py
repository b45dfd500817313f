"""`Block`: consecutive rows of a table in any file format, with methods that parse its columns as numbers."""

import array
import contextlib
import functools
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from offbeat.data.numbers import AmbiguousMark, ColumnMark, DecimalMark, parse_number
from offbeat.errors import InputError

BadRowHook = Callable[[InputError], None]
"""Called with the error of a row that cannot be read. If it returns instead of raising, the row is skipped."""


class AmbiguousNumber(InputError):
    """A column's decimal mark is ambiguous. That affects the whole column, so dropping rows is no cure."""


@dataclass(frozen=True)
class ReadOptions:
    """Overrides of what the table readers would otherwise infer."""

    decimal_mark: DecimalMark | None = None
    is_format_1: bool = False
    """Read the file as a format-1 run did, mistakes included, since a run resumes only on the same rows."""
    has_numbered_columns: bool = False
    """The user names columns by position, so a table of text needs no header."""
    is_label: Callable[[str], bool] | None = None
    """Which columns must keep their spelling. Only if this is given may a CSV file's others come as numbers."""


def canonical_name(name: Any) -> str:
    """A column's name in lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


@dataclass(frozen=True)
class Block:
    """Consecutive rows of a table, stored by column."""

    file: str
    unit: str
    """What `row_numbers` counts: "line" or "row"."""
    row_numbers: Sequence[int]
    """Each row's position in the file, for messages."""
    columns: Mapping[str, Any]
    """By canonical name, a cell for each row: text, a JSON value, an array, or None if it is missing."""
    original_names: Mapping[str, str] = field(default_factory=dict)
    """By canonical name, each column's name as the file has it."""
    is_all_text: bool = False
    """Whether the format has no types, so that numbers come as text too."""
    decimal_marks: Mapping[str, ColumnMark] = field(default_factory=dict)
    """Inferred from each column's text. A column that is not listed has decimal points."""
    options: ReadOptions = ReadOptions()
    rows_in_file: int | None = None
    """The file's total, if its format states it."""

    def __len__(self) -> int:
        return len(self.row_numbers)

    def original_name(self, name: str) -> str:
        return self.original_names.get(name, name)

    def where(self, row: int) -> str:
        """The row's location for a message, such as "demos.csv, line 3"."""
        return f"{self.file}, {self.unit} {self.row_numbers[row]}"

    def error_at(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.where(row)}: {problem}")

    def decimal_mark(self, name: str) -> ColumnMark:
        return self.options.decimal_mark or self.decimal_marks.get(name, ".")

    def numbers(self, name: str) -> np.ndarray:
        """Parse a column of scalars as float64. An empty cell is NaN."""
        row_ends = np.arange(1, len(self) + 1)
        return self._parse_floats(self.columns[name], name, row_ends, self.decimal_mark(name))

    def lists(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Parse a column of lists of numbers. Returns the lists concatenated as float64, and each list's length."""
        cells = self.columns[name]
        mark: DecimalMark = "."  # in a list, commas separate the numbers
        if self.options.is_format_1 and self.options.decimal_mark:
            mark = self.options.decimal_mark

        if isinstance(cells, np.ndarray) and cells.ndim == 2:
            lengths = np.full(len(cells), cells.shape[1])
            return self._parse_floats(cells.ravel(), name, lengths.cumsum(), mark), lengths
        if not set(map(type, cells)) <= {list, np.ndarray}:
            cells = [self._as_list(cell, name, row) for row, cell in enumerate(cells)]
        lengths = np.fromiter(map(len, cells), np.int64, len(cells))
        if isinstance(cells[0], np.ndarray):
            return self._parse_floats(np.concatenate(cells), name, lengths.cumsum(), mark), lengths

        flat: list[Any] = functools.reduce(list.__iadd__, cells, [])
        try:  # twice as fast as NumPy's conversion
            packed = struct.Struct(f"{len(flat)}d").pack(*flat)
        except (struct.error, OverflowError):
            return self._parse_floats(flat, name, lengths.cumsum(), mark), lengths
        return np.frombuffer(packed), lengths

    def holds_lists(self, name: str) -> bool:
        """Whether the column's first cell that is not missing is a list, an array, or text in brackets."""
        cell = next((cell for cell in self.columns[name] if cell is not None), None)
        return isinstance(cell, list | np.ndarray) or (isinstance(cell, str) and cell.lstrip().startswith("["))

    def _as_list(self, cell: Any, name: str, row: int) -> list[Any] | np.ndarray:
        if isinstance(cell, list | np.ndarray):
            return cell
        if cell is None:
            raise self.error_at(row, f"the field {name!r} is missing.")
        if isinstance(cell, str) and (match := re.fullmatch(r"\s*\[(.*)\]\s*", cell, re.DOTALL)):
            items = match[1]
            has_decimal_commas = "," in items and re.search(r"\d\s+[-+]?\d", items)
            if has_decimal_commas and not self.options.is_format_1:
                raise self.error_at(row, f"{name} is {cell!r:.60}. Use decimal points in a list, as in [1.5, 2].")
            return items.replace(",", " ").split()  # as pandas or NumPy prints a list
        raise self.error_at(row, f"{name} is {cell!r:.60}, but should be a list of numbers.")

    def _parse_floats(self, cells: Any, name: str, row_ends: np.ndarray, mark: ColumnMark) -> np.ndarray:
        """Parse flat cells as float64. `row_ends` is the index just past each row's cells, to locate an error."""
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            return parse_plain_floats(cells, mark)

        values = np.empty(len(cells))
        for index, cell in enumerate(cells):
            try:
                values[index] = parse_number(cell, mark, joins_digits=self.options.is_format_1)
            except ValueError as error:
                row = int(np.searchsorted(row_ends, index, side="right"))
                error_type = AmbiguousNumber if isinstance(error, AmbiguousMark) else InputError
                problem = f"{self.original_name(name)} holds {cell!r:.60}, {error}."
                raise error_type(f"{self.where(row)}: {problem}") from None
        return values


def parse_plain_floats(cells: Any, mark: ColumnMark) -> np.ndarray:
    """The fast path, which raises if any cell needs `parse_number`."""
    if isinstance(cells, np.ndarray) and cells.ndim == 1 and cells.dtype.kind in "biuf":
        return cells.astype(np.float64)
    if not (len(cells) and isinstance(cells[0], str)):
        return np.frombuffer(array.array("d", list(cells)))

    joined = "\n".join(cells)
    if "_" in joined or (mark != "." and "." in joined):  # float() reads 1_1 as 11
        raise ValueError
    texts = joined.replace(",", ".").split("\n") if mark == "," else cells
    if len(texts) != len(cells):
        raise ValueError
    return np.fromiter(map(float, texts), np.float64, len(texts))
