"""Some consecutive rows of a table, whatever file they came from, and their cells as numbers."""

import functools
import math
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from offbeat.errors import InputError

DecimalMark = Literal[".", ",", None]
BadRowHook = Callable[[InputError], None]
"""Hears of a row that cannot be read. If it returns, the row is skipped."""

_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_BLANKS = {"", "na", "n/a", "#n/a", "null", "none", "-"}
_SPACES = str.maketrans({"\u2212": "-", "\u00a0": None, "\u202f": None, " ": None, "'": None, "\u2019": None})
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+([.,]\d*)?") for mark in ".,"}


def canonical(name: Any) -> str:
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
    decimal_mark: DecimalMark = "."
    """None if the file does not show whether 1,234 is one or a thousand."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The columns' names as the file has them."""
    is_all_text: bool = False
    """Whether the format has no types, so that numbers come as text too."""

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
        return self._floats(self.columns[name], name, np.arange(1, len(self) + 1))

    def lists(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """A column whose cells are lists of numbers: all of them end to end as float64, and each one's length."""
        cells = self.columns[name]
        if isinstance(cells, np.ndarray) and cells.ndim == 2:
            lengths = np.full(len(cells), cells.shape[1])
            return self._floats(cells.ravel(), name, lengths.cumsum()), lengths
        if not set(map(type, cells)) <= {list, np.ndarray}:
            cells = [self._as_list(cell, name, row) for row, cell in enumerate(cells)]
        lengths = np.fromiter(map(len, cells), np.int64, len(cells))
        if isinstance(cells[0], np.ndarray):
            return self._floats(np.concatenate(cells), name, lengths.cumsum()), lengths
        flat: list[Any] = functools.reduce(list.__iadd__, cells, [])
        try:  # twice as fast as NumPy's own conversion
            packed = struct.Struct(f"{len(flat)}d").pack(*flat)
        except (struct.error, OverflowError):
            return self._floats(flat, name, lengths.cumsum()), lengths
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
            return inside[1].replace(",", " ").split()  # as pandas or NumPy prints one
        raise self.refuse(row, f"{name} is {cell!r:.60}, but should be a list of numbers.")

    def _floats(self, cells: Any, name: str, row_ends: np.ndarray) -> np.ndarray:
        try:
            if isinstance(cells, np.ndarray) and cells.ndim == 1 and cells.dtype.kind in "biuf":
                return cells.astype(np.float64)
            quick = cells
            if self.decimal_mark == ",":
                if "." in (joined := "\n".join(cells)):
                    raise ValueError
                quick = joined.replace(",", ".").split("\n")
            if len(quick) == len(cells):
                return np.fromiter(map(float, quick), np.float64, len(quick))
        except (TypeError, ValueError, OverflowError):
            pass
        values = np.empty(len(cells))
        for index, cell in enumerate(cells):
            try:
                values[index] = _number(cell, self.decimal_mark)
            except ValueError as error:
                row = int(np.searchsorted(row_ends, index, side="right"))
                raise self.refuse(row, f"{self.spelled(name)} holds {cell!r:.60}, {error}.") from None
        return values


def _number(cell: Any, mark: DecimalMark) -> float:
    if cell is None:
        return math.nan
    if isinstance(cell, str):
        cell = cell.translate(_SPACES).strip().lower()
        if cell in _BLANKS or cell in _WORDS:
            return _WORDS.get(cell, math.nan)
        if mark is None and _GROUPED[","].fullmatch(cell):
            raise ValueError("where the comma could mark decimals or thousands; save numbers with a decimal point")
        thousands = "." if mark == "," else ","
        if _GROUPED[thousands].fullmatch(cell):
            cell = cell.replace(thousands, "")
        cell = cell.replace(",", ".")
    try:
        return float(cell if np.ndim(cell) == 0 else None)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        raise ValueError("which is not a number") from None
