"""Numbers as people write them, and which mark a file's columns use for decimals."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

ColumnMark = Literal[".", ",", "unknown", "separator"]
"""A decimal mark; or that 1.234 and 1,234 could be one or a thousand; or that 1,5 could be two numbers."""

NUMBER = re.compile(r"[-+\u2212]?[\d.,]*\d[.,]?(e[-+]?\d+)?", re.IGNORECASE)
BLANKS = frozenset(("", "na", "n/a", "#n/a", "null", "none", "-"))
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_SPACES = re.compile(r"[ \u00a0\u2009\u202f'\u2019_]")
_SPACED = re.compile(rf"[-+]?[1-9]\d{{0,2}}({_SPACES.pattern}\d{{3}})+([.,]\d*)?")
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+([.,]\d*)?") for mark in ".,"}
_LONGEST_NUMBER = 60
_MANY_CELLS = 10


def _whole_cell(pattern: str) -> re.Pattern[str]:
    """For cells that are joined with newlines."""
    return re.compile(rf"^ *[-+\u2212]? ?(?:{pattern}) *$", re.MULTILINE | re.IGNORECASE)


def _proof_of(mark: str, other: str) -> re.Pattern[str]:
    """Cells in which `mark` cannot be for thousands, or `other` must be."""
    groups = rf"\d{{1,3}}(?:(?:\{other}|{_SPACES.pattern})\d{{3}})+"
    return _whole_cell(
        rf"(?:0*|\d{{4,}}|{groups})\{mark}\d+|\d+\{mark}(?:\d\d?|\d{{4,}}|\d*e[-+]?\d+)|\d{{1,3}}(?:\{other}\d{{3}}){{2,}}"
    )


_PROOF = {".": _proof_of(".", ","), ",": _proof_of(",", ".")}
_AMBIGUOUS = {mark: _whole_cell(rf"[1-9]\d{{0,2}}\{mark}\d{{3}}") for mark in ".,"}
_UNDER_A_THOUSAND = _whole_cell(r"[1-9]\d\d?")


class AmbiguousMark(ValueError):
    """A cell that is one number if its mark is for decimals, and another if not."""


def number_in(cell: Any, mark: ColumnMark, *, joins_digits: bool = False) -> float:
    """NaN for an empty cell. The ValueError for any other that is no number completes a sentence about it."""
    if cell is None:
        return math.nan
    if isinstance(cell, str):
        cell = cell.replace("\u2212", "-").strip().strip("'").lower()
        cell = re.sub(r"^([-+])\s+", r"\1", cell)
        if joins_digits or _SPACED.fullmatch(cell):
            cell = _SPACES.sub("", cell)
        if cell in BLANKS or cell in _WORDS:
            return _WORDS.get(cell, math.nan)
        if len(parts := _SPACES.split(cell)) > 1 and all(map(NUMBER.fullmatch, filter(None, parts))):
            raise ValueError("which is not one number. Give each its own column, or write a list as [1, 2]")
        cell = _with_a_point(cell, mark)
    try:
        return float(cell if np.ndim(cell) == 0 else None)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        raise ValueError("which is not a number") from None


def _with_a_point(cell: str, mark: ColumnMark) -> str:
    if mark == "separator" and "," in cell:
        raise AmbiguousMark(
            "where the comma could mark decimals or part two numbers, since other columns have decimal points. "
            "Save numbers with a decimal point, and lists as [1, 2]"
        )
    for character, name in ((".", "point"), (",", "comma")):
        if _AMBIGUOUS[character].fullmatch(cell):
            if mark == "unknown":
                raise AmbiguousMark(
                    f"where the {name} could mark decimals or thousands. Save it without marks for thousands"
                )
            return cell.replace(character, "." if mark == character else "")
    for character in ".,":
        if _GROUPED[character].fullmatch(cell) and cell[-1] != character:
            cell = cell.replace(character, "")
            break
    return cell.replace(",", ".")


@dataclass
class _Evidence:
    """What a column's cells have shown so far."""

    proven: set[str] = field(default_factory=set)
    ambiguous: dict[str, int] = field(default_factory=dict)
    """For each mark, the cells like 1.573."""
    has_unmarked: bool = False
    """Whether there are cells like 952, which is how numbers under a thousand look beside 1.573."""
    assumed: ColumnMark | None = None

    def add(self, text: str) -> None:
        for mark, other in (".,", ",."):
            may_prove = mark in text or (other in text and other not in self.proven)
            if may_prove and mark not in self.proven and _PROOF[mark].search(text):
                self.proven.add(mark)
        if not self.proven:
            self.has_unmarked = self.has_unmarked or bool(_UNDER_A_THOUSAND.search(text))
            for mark in ".,":
                if mark in text and (count := len(_AMBIGUOUS[mark].findall(text))):
                    self.ambiguous[mark] = self.ambiguous.get(mark, 0) + count


class DecimalMarks:
    """Works out each column's mark from its own cells, or else from the other columns', a block at a time."""

    def __init__(self, separator: str = "") -> None:
        self._separator = separator
        self._columns: dict[str, _Evidence] = defaultdict(_Evidence)

    def of(self, columns: Mapping[str, Iterable[str]]) -> dict[str, ColumnMark]:
        """`columns` has the text cells of the next block."""
        for name, cells in columns.items():
            if 0 < len(next(filter(None, cells), "")) <= _LONGEST_NUMBER:
                self._columns[name].add("\n".join(cells))
        in_file = {mark for evidence in self._columns.values() for mark in evidence.proven}
        marks = {}
        for name, evidence in self._columns.items():
            marks[name] = self._mark(evidence, in_file)
            if evidence.ambiguous:
                evidence.assumed = evidence.assumed or marks[name]
                if marks[name] != evidence.assumed:  # earlier rows were read the other way
                    marks[name] = "unknown"
        return marks

    def _mark(self, column: _Evidence, in_file: set[str]) -> ColumnMark:
        if column.proven == {","}:
            return "separator" if self._separator == "," and "." in in_file else ","
        if column.proven == {"."} or not (column.proven or column.ambiguous):
            return "."
        if column.proven or len(column.ambiguous) > 1 or len(in_file) > 1:
            return "unknown"
        ((mark, count),) = column.ambiguous.items()
        if mark in in_file:  # but a program that drops the zeros of 952.000 would have dropped some others too
            is_grouped = column.has_unmarked and count >= _MANY_CELLS
            return "unknown" if is_grouped else "." if mark == "." else ","
        if in_file == {"."}:
            return "." if column.has_unmarked or self._separator != ";" else "unknown"
        if in_file == {","}:
            return "," if column.has_unmarked else "unknown"
        return "." if mark == "." and not column.has_unmarked and self._separator != ";" else "unknown"


def format_1_mark(rows: list[list[str]], separator: str) -> Literal[".", ","]:
    """One mark for a whole file, by a vote among its first rows."""
    numbers = " ".join(cell for row in rows for cell in row if NUMBER.fullmatch(cell.strip()))
    points, commas = (
        len(re.findall(rf"(?<!\d)0?\{mark}\d|\d{{4}}\{mark}\d|\{mark}(\d\d?|\d{{4,}})(?![\d.,])", numbers))
        for mark in ".,"
    )
    if points or commas:
        return "." if points >= commas else ","
    return "," if separator == ";" and "," in numbers else "."
