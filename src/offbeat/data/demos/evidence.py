"""Whether a column's values fit the role that its name suggests. A tank has a level, and a server a timeout."""

import contextlib
from functools import cached_property

import numpy as np

from offbeat.data.blocks import Block
from offbeat.data.demos import vocabulary
from offbeat.data.numbers import number_in

FLAG_CODES = (0, 1, 2, 3)
"""Some logs give each kind of end its own small code."""
_FEW_ROWS = 20
_MOST_ROWS = 4096
_MOST_LEVELS = 20


class Evidence:
    """From a table's first rows. A few odd cells do not decide: they are bad rows."""

    def __init__(self, block: Block) -> None:
        self._block = block

    def fits(self, name: str, role: str) -> bool:
        values = self.numbers(name)
        if values is None:  # a list
            return role == "reward" and name in vocabulary.NOTE_OF
        finite = values[np.isfinite(values)]
        if len(finite) <= len(values) / 2:  # text
            return name in vocabulary.NOTE_OF or (role == "episode" and self._is_filled(name))
        is_fractional = np.mean(finite != np.rint(finite)) > 0.1
        if role in ("start", "end"):
            return _are_flags(finite)
        if role == "step":
            return self.counts(name)
        if role == "level":
            return not (is_fractional or self._wanders(values))
        if role == "episode":
            return not (is_fractional and len(np.unique(finite)) > len(finite) / 2)
        if role == "split":
            return not is_fractional and len(np.unique(finite)) <= _MOST_LEVELS
        if role == "weight":
            return np.sum(finite < 0) <= max(1, 0.05 * len(finite))
        return True

    def counts(self, name: str) -> bool:
        """Whether it runs one way until it starts again, as a clock or a counter does, even in shuffled rows."""
        values = self.numbers(name)
        if values is None:
            return False
        is_finite = np.isfinite(values)
        if is_finite.sum() <= len(values) / 2:  # a date, or a time of day
            return True
        before, after = self._neighbours(values)
        lowest = values[is_finite].min()
        if np.array_equal(before, after):  # episodes of one step, or a setting that each episode has
            return not len(before) or not values[is_finite].any()
        falls = (after < before) & (after != lowest)
        rises = (after > before) & (before != lowest)
        if min(falls.sum(), rises.sum()) <= 0.05 * np.sum(after != before):
            return True
        steps = (after - before)[after > before]
        if len(steps) >= 0.75 * len(before) and np.quantile(steps, 0.75) < 1.5 * np.quantile(steps, 0.25):
            return True
        # Shuffled, it still takes every whole number from its lowest up, and the lowest in each episode.
        distinct = np.unique(values[is_finite])
        if lowest not in (0, 1) or not np.array_equal(distinct, lowest + np.arange(len(distinct))):
            return False
        pairs = np.unique(np.column_stack([self._labels, values])[is_finite], axis=0)
        return len(pairs) >= 0.98 * is_finite.sum()

    def numbers(self, name: str) -> np.ndarray | None:
        """NaN for a cell that is no number. None for a column of lists."""
        cells = self._block.columns[name][:_MOST_ROWS]
        if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf":
            return cells.ravel().astype(np.float64) if cells.size == len(cells) else None
        values = np.full(len(cells), np.nan)
        mark = self._block.rules.decimal_mark or self._block.decimal_marks.get(name, ".")
        holds_lists = self._block.holds_lists(name)
        for row, cell in enumerate(cells):
            if holds_lists and isinstance(cell, str):
                cell = cell.strip(" []").replace(",", " ").split()
            if holds_lists and isinstance(cell, list | np.ndarray):
                if len(cell) != 1:
                    return None
                cell = cell[0]
            with contextlib.suppress(ValueError):
                values[row] = number_in(cell, mark)
        return values

    def holds_numbers(self, name: str) -> bool:
        values = self.numbers(name)
        return values is None or bool(np.isfinite(values).any())

    def _is_filled(self, name: str) -> bool:
        return all(cell is not None and str(cell).strip() for cell in self._block.columns[name][:_MOST_ROWS])

    def _wanders(self, values: np.ndarray) -> bool:
        """A game's level stays for a while, and then jumps or rises. A gauge changes often, or drifts both ways."""
        before, after = self._neighbours(values)
        changes = (after - before)[after != before]
        if len(before) < _FEW_ROWS or min(np.sum(changes > 0), np.sum(changes < 0)) < 0.1 * len(changes) + 1:
            return False
        distinct = np.unique(before)
        drifts = len(distinct) > _MOST_LEVELS / 2 and np.median(np.abs(changes)) <= np.ptp(distinct) / 10
        return bool(drifts or len(changes) > 0.2 * len(before))

    def _neighbours(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each value and the next one in its episode, as far as episodes are marked."""
        order, is_inside = self._succession
        before, after = values[order][:-1], values[order][1:]
        is_sound = is_inside & np.isfinite(before) & np.isfinite(after)
        return before[is_sound], after[is_sound]

    @cached_property
    def _labels(self) -> np.ndarray:
        for name in self._named("episode"):
            if self.fits(name, "episode"):
                return np.unique(list(map(str, self._block.columns[name][:_MOST_ROWS])), return_inverse=True)[1]
        return np.zeros(min(len(self._block), _MOST_ROWS), np.int64)

    @cached_property
    def _succession(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows by episode, and whether each but the last is followed by one of the same episode."""
        order = self._labels.argsort(kind="stable")
        is_inside = np.diff(self._labels[order]) == 0
        for role, rows in (("end", order[:-1]), ("start", order[1:])):
            for name in self._named(role):
                if (flags := self.numbers(name)) is not None and _are_flags(flags):
                    is_inside &= flags[rows] == 0
        return order, is_inside

    def _named(self, role: str) -> list[str]:
        return [name for name, named_for in self._roles.items() if named_for == role]

    @cached_property
    def _roles(self) -> dict[str, str | None]:
        return {name: vocabulary.NOTE_OF.get(name) or vocabulary.synonym_of(name) for name in self._block.columns}


def _are_flags(values: np.ndarray) -> bool:
    is_code = np.isin(values, FLAG_CODES)
    return bool(np.sum(~np.isin(values, (0, 1))) <= 0.1 * len(values) or (is_code.all() and np.mean(values == 0) > 0.7))
