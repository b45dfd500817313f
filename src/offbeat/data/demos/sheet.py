"""One file's demonstrations as arrays, and the vetting of its rows."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from offbeat.data.blocks import Block, canonical
from offbeat.data.demos.formats import Source
from offbeat.data.demos.limit import check_size
from offbeat.data.demos.roles import Roles, has_role
from offbeat.errors import InputError

_LABELS = ("episode", "level", "split")
_LARGEST_FLOAT32 = np.float64(np.finfo(np.float32).max)


@dataclass
class Faults:
    """Refuses the first bad row, or counts them all if they are to be dropped."""

    drops: bool
    dropped: int = 0
    first: str = ""

    def add(self, error: InputError, rows: int = 1) -> None:
        if not self.drops:
            raise InputError(f"{error} Mend it, or go on without such rows with --drop-bad-rows.") from None
        self.dropped, self.first = self.dropped + rows, self.first or str(error)


@dataclass(frozen=True)
class Sheet:
    source: Source
    roles: Roles
    columns: dict[str, np.ndarray]
    """Numbers, with a row first. For episode, level and split, indices into `labels`."""
    labels: dict[str, list[str]]
    origins: list[Block]
    """Each block's places, without its cells."""
    faults: Faults
    is_bad: np.ndarray = field(repr=False)

    def __len__(self) -> int:
        return len(self.is_bad)

    def spelled(self, name: str) -> str:
        return self.origins[0].spelled(name)

    def where(self, row: int) -> str:
        firsts = [0, *itertools.accumulate(map(len, self.origins))]
        block = bisect.bisect_right(firsts, row) - 1
        return self.origins[block].where(row - firsts[block])

    def notes(self, role: str) -> list[str]:
        return [name for name, own in self.roles.notes.items() if own == role]

    def note(self, role: str) -> np.ndarray | None:
        return next((self.columns[name] for name in self.notes(role)), None)

    def reject(self, rows: np.ndarray, problem: Callable[[int], str]) -> None:
        if (rows := rows & ~self.is_bad).any():
            first = int(rows.argmax())
            self.faults.add(InputError(f"{self.where(first)}: {problem(first)}"), int(rows.sum()))
            self.is_bad[rows] = True


def read_sheet(source: Source, assign: Callable[[Block], Roles], faults: Faults) -> Sheet:
    blocks = map(_unnested, source.blocks)
    first = next(blocks, None)
    if first is None:
        raise InputError(f"{source.name} is empty: it has no rows of data.")
    roles = assign(first)
    numberings: dict[str, dict[str, int]] = {name: {} for name, role in roles.notes.items() if role in _LABELS}
    shapes = {name: _usual_shape(first, name) for name in (*roles.obs, *roles.action, *roles.mask, *roles.notes)}
    pieces, origins, size = defaultdict(list), [], 0
    for block in itertools.chain([first], blocks):
        if late := [name for name in block.columns if name not in first.columns and has_role(name)]:
            raise first.refuse(0, f"the field {late[0]!r} is missing, though later rows have it. Give it in every row.")
        block = replace(block, columns={name: block.columns.get(name, [None] * len(block)) for name in shapes})
        for name, shape in shapes.items():
            if name in numberings:
                pieces[name].append(_numbered(block.columns[name], numberings[name]))
            else:
                pieces[name].append(_numbers(block, name, shape, faults, is_observed=name in roles.obs))
            size += pieces[name][-1].nbytes
        check_size(size, f"{source.name}, up to {block.unit} {block.places[-1]},")
        places: Any = block.places if isinstance(block.places, range) else np.array(block.places)
        origins.append(replace(block, columns={}, places=places))

    columns = {name: _joined(pieces.pop(name)) for name in shapes}
    for name in roles.notes:
        if columns[name].size != sum(map(len, origins)):
            raise InputError(f"{source.name}: {name} should be a single value in each row.")
        columns[name] = columns[name].ravel()
    labels = {name: list(numbering) for name, numbering in numberings.items()}
    sheet = Sheet(source, roles, columns, labels, origins, faults, np.zeros(sum(map(len, origins)), bool))
    for name in columns:
        _reject_holes(sheet, name)
    return sheet


def _joined(pieces: list[np.ndarray]) -> np.ndarray:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _reject_holes(sheet: Sheet, name: str) -> None:
    values, column = sheet.columns[name], f"column {sheet.spelled(name)!r}"
    if name in sheet.labels:
        sheet.reject(np.array([not label for label in sheet.labels[name]])[values], lambda _: f"{column} is empty.")
    elif values.dtype.kind == "f" and not (
        -_LARGEST_FLOAT32 <= values.min(initial=0) <= values.max(initial=0) <= _LARGEST_FLOAT32
    ):
        holes = ~(np.abs(values) <= _LARGEST_FLOAT32).reshape(len(values), -1).all(axis=1)
        sheet.reject(holes, lambda _: f"{column} is empty, or is not a finite number.")


def _unnested(block: Block) -> Block:
    """A column of objects becomes a column for each of their fields."""
    columns, spellings = {}, dict(block.spellings)

    def spread(spelling: str, cells: Any) -> Iterator[tuple[str, Any]]:
        is_numeric = isinstance(cells, np.ndarray) and cells.dtype != object
        sample = None if is_numeric else next((cell for cell in cells if cell is not None), None)
        if not isinstance(sample, dict):
            yield spelling, cells
        for key in sample if isinstance(sample, dict) else ():
            yield from spread(
                f"{spelling}.{key}", [cell.get(key) if isinstance(cell, dict) else None for cell in cells]
            )

    for name, cells in block.columns.items():
        for spelling, inner in spread(block.spelled(name), cells):
            columns[canonical(spelling)], spellings[canonical(spelling)] = inner, spelling
    return replace(block, columns=columns, spellings=spellings)


def _numbered(cells: Any, numbering: dict[str, int]) -> np.ndarray:
    """Labels are numbered as they first appear, so that how they are spelled cannot change the result."""
    cells = cells.ravel().tolist() if isinstance(cells, np.ndarray) else cells
    texts = [cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell) for cell in cells]
    numbers = {text: numbering.setdefault(_label(text), len(numbering)) for text in dict.fromkeys(texts)}
    return np.fromiter(map(numbers.__getitem__, texts), np.int32, len(texts))


def _label(text: str) -> str:
    label = text.strip().lower()
    whole, _, decimals = label.replace(",", ".").partition(".")
    return "" if label in ("none", "nan") else whole if whole.isdigit() and decimals in ("0", "00") else label


def _usual_shape(block: Block, name: str) -> tuple[int, ...]:
    cells = block.columns[name]
    if isinstance(cells, np.ndarray) and cells.dtype != object:
        return cells.shape[1:]
    shapes = Counter(row.shape[1:] for row in _each_row(block, name, range(min(len(block), 50))) if row is not None)
    return shapes.most_common(1)[0][0] if shapes else ()


def _numbers(block: Block, name: str, shape: tuple[int, ...], faults: Faults, *, is_observed: bool) -> np.ndarray:
    """(rows, *shape). Where bad rows are dropped, theirs are NaN."""
    try:
        return _parsed(block, name, shape)
    except InputError as error:
        if not faults.drops:
            hint = " If that column is no part of the observation, leave it out with --obs." * is_observed
            faults.add(InputError(f"{error}{hint}"))
    hole = np.full((1, *shape), np.nan)
    rows = _each_row(block, name, range(len(block)))
    return np.concatenate([row if row is not None and row.shape == hole.shape else hole for row in rows])


def _each_row(block: Block, name: str, rows: Iterable[int]) -> Iterator[np.ndarray | None]:
    for row in rows:
        cell = block.columns[name][row : row + 1]
        try:
            yield _parsed(replace(block, places=block.places[row : row + 1], columns={name: cell}), name, None)
        except InputError:
            yield None


def _parsed(block: Block, name: str, shape: tuple[int, ...] | None) -> np.ndarray:
    """Every row must have `shape`, if that is given."""
    cells = block.columns[name]
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf" and shape in (None, cells.shape[1:]):
        return cells
    if shape == () or (shape is None and not block.holds_lists(name)):
        return block.numbers(name)
    if shape is None or len(shape) > 1:
        rows = [_nested(cell) for cell in cells]
        if all(row.ndim > 1 and shape in (None, row.shape) for row in rows):
            return np.stack(rows)
        if shape is not None:
            row = next(index for index, row in enumerate(rows) if row.shape != shape)
            raise block.refuse(
                row, f"column {block.spelled(name)!r} is not numbers of shape {shape}, as other rows are."
            )
    values, lengths = block.lists(name)
    if shape is not None and (wrong := np.flatnonzero(lengths != shape[0])).size:
        problem = f"column {block.spelled(name)!r} has {lengths[wrong[0]]} numbers, but other rows have {shape[0]}."
        raise block.refuse(int(wrong[0]), problem)
    return values.reshape(len(block), lengths[0])


def _nested(cell: Any) -> np.ndarray:
    try:
        return np.array(list(cell), np.float64)
    except (TypeError, ValueError, OverflowError):
        return np.empty(0)
