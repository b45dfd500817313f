"""One file's demonstrations as arrays, and the vetting of its rows."""

import bisect
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from offbeat.data.blocks import AmbiguousNumber, Block, canonical_name
from offbeat.data.demos.formats import DataSource
from offbeat.data.demos.limit import check_size
from offbeat.data.demos.roles import Roles
from offbeat.data.demos.vocabulary import follows_the_action, has_role
from offbeat.data.limits import check_columns, too_deep
from offbeat.data.tables import EmptyTable
from offbeat.errors import InputError
from offbeat.settings import DEEPEST_NESTING

_LABELS = ("episode", "level", "split")
_LARGEST_FLOAT32 = np.float64(np.finfo(np.float32).max)


@dataclass
class BadRows:
    """Refuses the first bad row, or counts them all if they are to be dropped."""

    drops: bool
    dropped: int = 0
    first: str = ""

    def add(self, error: InputError, rows: int = 1) -> None:
        if not self.drops:
            raise InputError(f"{error} Mend it, or go on without such rows with --drop-bad-rows.") from None
        self.dropped, self.first = self.dropped + rows, self.first or str(error)


@dataclass(frozen=True)
class FileTable:
    source: DataSource
    roles: Roles
    columns: dict[str, np.ndarray]
    """Numbers, with a row first. For episode, level and split, indices into `labels`."""
    labels: dict[str, list[str]]
    origins: list[Block]
    """Each block's places, without its cells."""
    faults: BadRows
    is_bad: np.ndarray = field(repr=False)
    has_float_actions: bool = False
    """Whether they are written as 14.0 rather than as 14."""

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


def read_file_table(
    source: DataSource, assign: Callable[[Block], Roles], faults: BadRows, is_needed: Callable[[str], bool] = has_role
) -> FileTable:
    """`is_needed` says whether a field would have been used, had the first rows had it."""
    blocks = map(unnested, source.blocks)
    first = next(blocks, None)
    if first is None:
        raise EmptyTable(f"{source.name} is empty: it has no rows of data.")
    roles = assign(first)
    numberings: dict[str, dict[str, int]] = {name: {} for name, role in roles.notes.items() if role in _LABELS}
    shapes = {name: usual_shape(first, name) for name in (*roles.obs, *roles.action, *roles.mask, *roles.notes)}
    pieces, size, observed = defaultdict(list), 0, set(roles.obs)
    origins: list[Block] = []
    for block in itertools.chain([first], blocks):
        if late := [name for name in block.columns if name not in first.columns and is_needed(name)]:
            raise first.refuse(
                0,
                f"the field {block.spelled(late[0])!r} is missing, though later rows have it. Give it in every row, "
                "or in none.",
            )
        block = replace(block, columns={name: block.columns.get(name, [None] * len(block)) for name in shapes})
        for name, shape in shapes.items():
            if name in numberings:
                # Each sheet of a workbook counts its own episodes.
                is_apart = roles.notes[name] == "episode" and source.format == "table" and block.file != first.file
                pieces[name].append(_numbered(block.columns[name], numberings[name], f" of {block.file}" * is_apart))
            else:
                pieces[name].append(_numbers(block, name, shape, faults, is_observed=name in observed))
            size += pieces[name][-1].nbytes
        if block.rows_in_file and not origins:
            check_size(size * block.rows_in_file / len(block), source.name)
        check_size(size, f"{source.name}, up to {block.unit} {block.places[-1]},")
        places: Any = block.places if isinstance(block.places, range) else np.array(block.places)
        origins.append(replace(block, columns={}, places=places, decimal_marks={}))

    columns = {name: _joined(pieces.pop(name)) for name in shapes}
    for name in roles.notes:
        if columns[name].size != sum(map(len, origins)):
            raise InputError(f"{source.name}: {name} should be a single value in each row.")
        columns[name] = columns[name].ravel()
    labels = {name: list(numbering) for name, numbering in numberings.items()}
    is_bad = np.zeros(sum(map(len, origins)), bool)
    has_float_actions = any(_is_written_as_float(first.columns[name][:1]) for name in roles.action)
    sheet = FileTable(source, roles, columns, labels, origins, faults, is_bad, has_float_actions)
    for name in columns:
        _reject_holes(sheet, name)
    return sheet


def _is_written_as_float(cell: Any) -> bool:
    while isinstance(cell, list | tuple | np.ndarray) and len(cell):
        cell = cell[0]
    if isinstance(cell, str):
        return bool(re.search(r"\d\.|\de|^[^\[]*\d,", cell))
    return isinstance(cell, float | np.floating)


def _joined(pieces: list[np.ndarray]) -> np.ndarray:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _reject_holes(sheet: FileTable, name: str) -> None:
    values, column = sheet.columns[name], f"column {sheet.spelled(name)!r}"
    if name in sheet.labels:
        sheet.reject(np.array([not label for label in sheet.labels[name]])[values], lambda _: f"{column} is empty.")
    elif values.dtype.kind == "f" and not (
        -_LARGEST_FLOAT32 <= values.min(initial=0) <= values.max(initial=0) <= _LARGEST_FLOAT32
    ):
        holes = ~(np.abs(values) <= _LARGEST_FLOAT32).reshape(len(values), -1).all(axis=1)
        sheet.reject(holes, lambda _: f"{column} is empty, or is not a finite number.")


def unnested(block: Block) -> Block:
    """A column of objects becomes a column for each field that any of them has."""
    columns: dict[str, Any] = {}
    spellings = dict(block.spellings)

    def spread(spelling: str, cells: Any, depth: int) -> Iterator[tuple[str, Any]]:
        is_numeric = isinstance(cells, np.ndarray) and cells.dtype != object
        sample = None if is_numeric else next((cell for cell in cells if cell is not None), None)
        if not isinstance(sample, dict):
            yield spelling, cells
            return
        if depth >= DEEPEST_NESTING:
            raise too_deep(block.file)
        objects = [cell if isinstance(cell, dict) else {} for cell in cells]
        # An `info` may have other keys in every row.
        is_unread = follows_the_action(canonical_name(spelling), ())
        keys = sample if is_unread else dict.fromkeys(itertools.chain.from_iterable(objects))
        check_columns(len(columns) + len(keys), block.file)
        for key in keys:
            yield from spread(f"{spelling}.{key}", [cell.get(key) for cell in objects], depth + 1)

    if block.is_all_text:
        return block
    for name, cells in block.columns.items():
        for spelling, inner in spread(block.spelled(name), cells, 0):
            columns[canonical_name(spelling)], spellings[canonical_name(spelling)] = inner, spelling
    return replace(block, columns=columns, spellings=spellings)


def _numbered(cells: Any, numbering: dict[str, int], suffix: str) -> np.ndarray:
    """Labels are numbered as they first appear, so that how they are spelled cannot change the result."""
    cells = cells.ravel().tolist() if isinstance(cells, np.ndarray) else cells
    texts = [cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell) for cell in cells]
    labels = {text: _label(text) for text in dict.fromkeys(texts)}
    numbers = {text: numbering.setdefault(label and label + suffix, len(numbering)) for text, label in labels.items()}
    return np.fromiter(map(numbers.__getitem__, texts), np.int32, len(texts))


def _label(text: str) -> str:
    label = text.strip().lower()
    whole, _, decimals = label.replace(",", ".").partition(".")
    return "" if label in ("none", "nan") else whole if whole.isdigit() and decimals in ("0", "00") else label


def usual_shape(block: Block, name: str) -> tuple[int, ...]:
    cells = block.columns[name]
    if isinstance(cells, np.ndarray) and cells.dtype != object:
        return cells.shape[1:]
    if not any(isinstance(cell, list | np.ndarray) or (isinstance(cell, str) and "[" in cell) for cell in cells[:50]):
        return ()
    shapes = Counter(row.shape[1:] for row in _each_row(block, name, range(min(len(block), 50))) if row is not None)
    return shapes.most_common(1)[0][0] if shapes else ()


def _numbers(block: Block, name: str, shape: tuple[int, ...], faults: BadRows, *, is_observed: bool) -> np.ndarray:
    """(rows, *shape). Where bad rows are dropped, theirs are NaN."""
    try:
        return _parsed(block, name, shape)
    except AmbiguousNumber as error:
        raise InputError(f"{error} Or name the decimal mark: --decimal point or --decimal comma.") from None
    except InputError as error:
        if not faults.drops:
            hint = " If that column is no part of the observation, leave it out with --obs." * is_observed
            faults.add(InputError(f"{error}{hint}"))
        elif (
            is_observed
            and len(block) > 1
            and not any(row is not None for row in _each_row(block, name, range(len(block))))
        ):
            raise InputError(f"{error} No row has a number there, so leave the column out with --obs.") from None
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
