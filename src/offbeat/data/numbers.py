"""Parses numbers as people write them, and infers each column's decimal mark."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

DecimalMark = Literal[".", ","]
ColumnMark = DecimalMark | Literal["unknown", "separator"]
"""A column's decimal mark, or why it has none. "unknown": in 1.234 or 1,234 the mark could be for thousands.
"separator": 1,5 could be two numbers."""

MISSING_VALUES = frozenset(("", "na", "n/a", "#n/a", "null", "none", "-"))
_BOOLEANS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_NUMBER = re.compile(r"[-+\u2212]?[\d.,]*\d[.,]?(e[-+]?\d+)?", re.IGNORECASE)
# Spaces, apostrophes and underscores, which may group thousands.
_SPACER = re.compile(r"[ \u00a0\u2009\u202f'\u2019_]")
_GROUPED_BY_SPACER = re.compile(rf"[-+]?[1-9]\d{{0,2}}({_SPACER.pattern}\d{{3}})+([.,]\d*)?")
_GROUPED_BY_MARK = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+([.,]\d*)?") for mark in ".,"}
_MAX_NUMBER_LENGTH = 60
_MIN_CELLS_TO_SUSPECT_GROUPING = 10


def _whole_cell(pattern: str) -> re.Pattern[str]:
    """Match a whole cell, with any sign, among cells that are joined with newlines."""
    return re.compile(rf"^ *[-+\u2212]? ?(?:{pattern}) *$", re.MULTILINE | re.IGNORECASE)


def _proof_of_decimal_mark(mark: str, other_mark: str) -> re.Pattern[str]:
    """Match cells in which `mark` cannot group thousands, or `other_mark` must. The examples are for a point."""
    grouped = rf"\d{{1,3}}(?:(?:\{other_mark}|{_SPACER.pattern})\d{{3}})+"
    by_whole_part = rf"(?:0*|\d{{4,}}|{grouped})\{mark}\d+"  # 0.573, 1952.573, 1,952.573
    by_fraction = rf"\d+\{mark}(?:\d\d?|\d{{4,}}|\d*e[-+]?\d+)"  # 1.5, 1.5731, 1.573e3
    by_repeated_groups = rf"\d{{1,3}}(?:\{other_mark}\d{{3}}){{2,}}"  # 1,952,000
    return _whole_cell(f"{by_whole_part}|{by_fraction}|{by_repeated_groups}")


_PROVES_MARK = {".": _proof_of_decimal_mark(".", ","), ",": _proof_of_decimal_mark(",", ".")}
_AMBIGUOUS = {mark: _whole_cell(rf"[1-9]\d{{0,2}}\{mark}\d{{3}}") for mark in ".,"}
_SMALL_INTEGER = _whole_cell(r"[1-9]\d\d?")


class AmbiguousMark(ValueError):
    """A cell is one number if its point or comma marks decimals, and another if not."""


def is_number(cell: str) -> bool:
    """Whether the text looks like a number, with either decimal mark."""
    return bool(_NUMBER.fullmatch(cell.strip()))


def parse_number(cell: Any, mark: ColumnMark, *, joins_digits: bool = False) -> float:
    """A cell's value, or NaN if it is empty. A ValueError's message completes the sentence "x holds CELL, ...".

    `joins_digits` reads "1 1" as 11, as format-1 runs did.
    """
    if cell is None:
        return math.nan
    if isinstance(cell, str):
        cell = cell.replace("\u2212", "-").strip().strip("'").lower()
        cell = re.sub(r"^([-+])\s+", r"\1", cell)
        if joins_digits or _GROUPED_BY_SPACER.fullmatch(cell):
            cell = _SPACER.sub("", cell)
        if cell in MISSING_VALUES:
            return math.nan
        if cell in _BOOLEANS:
            return _BOOLEANS[cell]
        parts = _SPACER.split(cell)
        if len(parts) > 1 and all(_NUMBER.fullmatch(part) for part in parts if part):
            raise ValueError("which is not one number. Give each its own column, or write a list as [1, 2]")
        cell = _to_decimal_point(cell, mark)

    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if np.ndim(cell) == 0:
            return float(cell)
    raise ValueError("which is not a number")


def _to_decimal_point(cell: str, mark: ColumnMark) -> str:
    """Rewrite a number with a decimal point, and without thousands separators."""
    if mark == "separator" and "," in cell:
        raise AmbiguousMark(
            "where the comma could mark decimals or part two numbers, since other columns have decimal points. "
            "Save numbers with a decimal point, and lists as [1, 2]"
        )
    for character, name in ((".", "point"), (",", "comma")):
        if _AMBIGUOUS[character].fullmatch(cell):
            if mark == "unknown":
                raise AmbiguousMark(
                    f"where the {name} could mark decimals or thousands. Save it without thousands separators"
                )
            return cell.replace(character, "." if mark == character else "")
    for character in ".,":
        if _GROUPED_BY_MARK[character].fullmatch(cell) and cell[-1] != character:
            cell = cell.replace(character, "")
            break
    return cell.replace(",", ".")


@dataclass
class _MarkEvidence:
    """What one column's cells have shown so far about its decimal mark."""

    proven: set[str] = field(default_factory=set)
    """The marks that some cell proves to be decimal."""
    ambiguous_counts: dict[str, int] = field(default_factory=dict)
    """For each mark, the number of cells like 1.573."""
    has_small_integers: bool = False
    """Whether there are cells like 952, which suggest that 1.573 is an integer too."""
    assumed: ColumnMark | None = None
    """The mark that the first ambiguous cells were read with."""

    def add(self, joined_cells: str) -> None:
        for mark, other_mark in ((".", ","), (",", ".")):
            may_prove = mark in joined_cells or (other_mark in joined_cells and other_mark not in self.proven)
            if may_prove and mark not in self.proven and _PROVES_MARK[mark].search(joined_cells):
                self.proven.add(mark)
        if self.proven:
            return

        self.has_small_integers = self.has_small_integers or bool(_SMALL_INTEGER.search(joined_cells))
        for mark in ".,":
            if mark in joined_cells and (count := len(_AMBIGUOUS[mark].findall(joined_cells))):
                self.ambiguous_counts[mark] = self.ambiguous_counts.get(mark, 0) + count


class DecimalMarkDetector:
    """Infers each column's decimal mark from its cells, or else from the other columns', a block at a time."""

    def __init__(self, separator: str = "") -> None:
        self._separator = separator
        self._evidence: dict[str, _MarkEvidence] = defaultdict(_MarkEvidence)

    def update(self, text_columns: Mapping[str, Iterable[str]]) -> dict[str, ColumnMark]:
        """Take in the next block's text cells, and return the marks to read that block with."""
        for name, cells in text_columns.items():
            first_cell = next(filter(None, cells), "")
            if 0 < len(first_cell) <= _MAX_NUMBER_LENGTH:
                self._evidence[name].add("\n".join(cells))
        proven_in_file = {mark for evidence in self._evidence.values() for mark in evidence.proven}

        marks = {}
        for name, evidence in self._evidence.items():
            marks[name] = self._infer_mark(evidence, proven_in_file)
            if evidence.ambiguous_counts:
                evidence.assumed = evidence.assumed or marks[name]
                if marks[name] != evidence.assumed:  # earlier rows were read the other way
                    marks[name] = "unknown"
        return marks

    def has_decimal_points(self, name: str) -> bool:
        """Whether the column's cells so far have settled that."""
        return self._evidence[name].proven == {"."} or self._evidence[name].assumed == "."

    def _infer_mark(self, column: _MarkEvidence, proven_in_file: set[str]) -> ColumnMark:
        if column.proven == {","}:
            return "separator" if self._separator == "," and "." in proven_in_file else ","
        if column.proven == {"."} or not (column.proven or column.ambiguous_counts):
            return "."
        if column.proven or len(column.ambiguous_counts) > 1 or len(proven_in_file) > 1:
            return "unknown"

        # The column's only marked cells are like 1.573, so the rest of the file must decide.
        ((mark, count),) = column.ambiguous_counts.items()
        if mark in proven_in_file:
            # A program that drops the zeros of 952.000 would have dropped some others too.
            if column.has_small_integers and count >= _MIN_CELLS_TO_SUSPECT_GROUPING:
                return "unknown"
            return "." if mark == "." else ","
        if proven_in_file == {"."}:
            return "." if column.has_small_integers or self._separator != ";" else "unknown"
        if proven_in_file == {","}:
            return "," if column.has_small_integers else "unknown"
        return "." if mark == "." and not column.has_small_integers and self._separator != ";" else "unknown"


def format_1_decimal_mark(rows: list[list[str]], separator: str) -> DecimalMark:
    """The one mark that a format-1 run used for a whole file, by a vote among its first rows."""
    numbers = " ".join(cell for row in rows for cell in row if is_number(cell))

    def votes(mark: str) -> int:
        return len(re.findall(rf"(?<!\d)0?\{mark}\d|\d{{4}}\{mark}\d|\{mark}(\d\d?|\d{{4,}})(?![\d.,])", numbers))

    points, commas = votes("."), votes(",")
    if points or commas:
        return "." if points >= commas else ","
    return "," if separator == ";" and "," in numbers else "."
