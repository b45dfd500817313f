"""Some consecutive rows of a table, whatever file they came from, and their cells as numbers."""

import array
import contextlib
import functools
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from offbeat.data.numbers import AmbiguousMark, ColumnMark, number_in
from offbeat.errors import InputError

BadRowHook = Callable[[InputError], None]
"""Hears of a row that cannot be read. If it returns, the row is skipped."""


class AmbiguousNumber(InputError):
    """It is the whole column that is in doubt, so leaving out rows is no cure."""


@dataclass(frozen=True)
class Rules:
    """What a reader is told about a file, instead of working it out."""

    decimal_mark: Literal[".", ",", None] = None
    is_format_1: bool = False
    """Read it as a run of that format did, mistakes included, since a run resumes only on the same rows."""


def canonical_name(name: Any) -> str:
    """A column's name, less the differences of case and spacing that people do not mean."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


@dataclass(frozen=True)
class Block:
    file: str
    unit: str
    """What `places` counts: "line" or "row"."""
    places: Sequence[int]
    columns: Mapping[str, Any]
    """By canonical name, a cell for each row: text, a JSON value or an array. None stands for no cell."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The columns' names as the file has them."""
    is_all_text: bool = False
    """Whether the format has no types, so that numbers come as text too."""
    decimal_marks: Mapping[str, ColumnMark] = field(default_factory=dict)
    """As each column's text shows it. A point, for a column that is not here."""
    rules: Rules = Rules()
    rows_in_file: int | None = None
    """Where the format states it."""

    def __len__(self) -> int:
        return len(self.places)

    def spelled(self, name: str) -> str:
        return self.spellings.get(name, name)

    def where(self, row: int) -> str:
        return f"{self.file}, {self.unit} {self.places[row]}"

    def refuse(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.where(row)}: {problem}")

    def numbers(self, name: str) -> np.ndarray:
        """A column of single numbers, as float64. An empty cell is NaN."""
        mark = self.rules.decimal_mark or self.decimal_marks.get(name, ".")
        return self._floats(self.columns[name], name, np.arange(1, len(self) + 1), mark)

    def lists(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """A column whose cells are lists of numbers: all of them end to end as float64, and each one's length."""
        cells = self.columns[name]
        mark = (self.rules.is_format_1 and self.rules.decimal_mark) or "."  # in a list, commas part the numbers
        if isinstance(cells, np.ndarray) and cells.ndim == 2:
            lengths = np.full(len(cells), cells.shape[1])
            return self._floats(cells.ravel(), name, lengths.cumsum(), mark), lengths
        if not set(map(type, cells)) <= {list, np.ndarray}:
            cells = [self._as_list(cell, name, row) for row, cell in enumerate(cells)]
        lengths = np.fromiter(map(len, cells), np.int64, len(cells))
        if isinstance(cells[0], np.ndarray):
            return self._floats(np.concatenate(cells), name, lengths.cumsum(), mark), lengths
        flat: list[Any] = functools.reduce(list.__iadd__, cells, [])
        try:  # twice as fast as NumPy's own conversion
            packed = struct.Struct(f"{len(flat)}d").pack(*flat)
        except (struct.error, OverflowError):
            return self._floats(flat, name, lengths.cumsum(), mark), lengths
        return np.frombuffer(packed), lengths

    def holds_lists(self, name: str) -> bool:
        cell = next((cell for cell in self.columns[name] if cell is not None), None)
        return isinstance(cell, list | np.ndarray) or (isinstance(cell, str) and cell.lstrip().startswith("["))

    def _as_list(self, cell: Any, name: str, row: int) -> Any:
        if isinstance(cell, list | np.ndarray):
            return cell
        if cell is None:
            raise self.refuse(row, f"the field {name!r} is missing.")
        if isinstance(cell, str) and (inside := re.fullmatch(r"\s*\[(.*)\]\s*", cell, re.DOTALL)):
            if "," in inside[1] and re.search(r"\d\s+[-+]?\d", inside[1]) and not self.rules.is_format_1:
                raise self.refuse(row, f"{name} is {cell!r:.60}. Use decimal points in a list, as in [1.5, 2].")
            return inside[1].replace(",", " ").split()  # as pandas or NumPy prints one
        raise self.refuse(row, f"{name} is {cell!r:.60}, but should be a list of numbers.")

    def _floats(self, cells: Any, name: str, row_ends: np.ndarray, mark: ColumnMark) -> np.ndarray:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            return _plain_floats(cells, mark)
        values = np.empty(len(cells))
        for index, cell in enumerate(cells):
            try:
                values[index] = number_in(cell, mark, joins_digits=self.rules.is_format_1)
            except ValueError as error:
                row = int(np.searchsorted(row_ends, index, side="right"))
                kind = AmbiguousNumber if isinstance(error, AmbiguousMark) else InputError
                raise kind(f"{self.where(row)}: {self.spelled(name)} holds {cell!r:.60}, {error}.") from None
        return values


def _plain_floats(cells: Any, mark: ColumnMark) -> np.ndarray:
    """Quickly, or an error if any cell needs a closer look."""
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
