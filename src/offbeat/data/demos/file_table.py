"""`FileTable`: one file's demonstrations parsed into arrays, with a record of which rows are bad."""

import array
import bisect
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from offbeat.data import large_arrays
from offbeat.data.blocks import AmbiguousNumber, Block, canonical_name
from offbeat.data.demos import cell_arrays, clocks, words
from offbeat.data.demos.formats.source import DataSource
from offbeat.data.demos.heuristics import has_standard_role, is_outcome
from offbeat.data.demos.roles import Roles
from offbeat.data.limits import check_column_count, check_dataset_size, nesting_error
from offbeat.data.tables import EmptyTable
from offbeat.errors import InputError
from offbeat.settings import MAX_NESTING_DEPTH

_CATEGORICAL_ROLES = ("episode", "level", "split")
_MAX_FLOAT32 = np.float64(np.finfo(np.float32).max)
_SHAPE_SAMPLE_ROWS = 50


@dataclass
class BadRows:
    """Raises at the first bad row, or counts them all if they are to be dropped."""

    drops: bool
    dropped: int = 0
    first_message: str = ""

    def add(self, error: InputError, rows: int = 1) -> None:
        if not self.drops:
            raise InputError(f"{error} Fix it, or go on without such rows with --drop-bad-rows.") from None
        self.dropped += rows
        self.first_message = self.first_message or str(error)


@dataclass(frozen=True, kw_only=True)
class FileTable:
    """The columns of one file that have a role. Bad rows stay in the arrays, and are flagged in `is_bad`."""

    source: DataSource
    roles: Roles
    columns: dict[str, np.ndarray]
    """Each is (rows, ...). An episode, level or split column holds indices into `labels`."""
    labels: dict[str, list[str]]
    words: dict[str, list[str]]
    """For each column of categories, the words that its numbers are indices into. An empty cell is NaN."""
    origins: list[Block]
    """The blocks that the rows came from, without their cells, to locate a row in a message."""
    bad_rows: BadRows
    is_bad: np.ndarray = field(repr=False)
    has_float_actions: bool
    """Whether the actions are written as 14.0 rather than as 14."""

    def __len__(self) -> int:
        return len(self.is_bad)

    def original_name(self, name: str) -> str:
        return self.origins[0].original_name(name)

    def where(self, row: int) -> str:
        """The row's location for a message, such as "demos.csv, line 3"."""
        block_starts = [0, *itertools.accumulate(map(len, self.origins))]
        index = bisect.bisect_right(block_starts, row) - 1
        return self.origins[index].where(row - block_starts[index])

    def names_with_role(self, role: str) -> list[str]:
        return [name for name, assigned in self.roles.metadata_roles.items() if assigned == role]

    def column_with_role(self, role: str) -> np.ndarray | None:
        """The first metadata column that has this role, if any has."""
        return next((self.columns[name] for name in self.names_with_role(role)), None)

    def width(self, names: Iterable[str]) -> int:
        """How many numbers these columns hold in each row."""
        return sum(math.prod(self.columns[name].shape[1:]) for name in names)

    def matrix(self, names: Iterable[str]) -> np.ndarray:
        """These columns side by side, as (rows, width)."""
        parts = [self.columns[name].reshape(len(self), -1) for name in names]
        if len(parts) == 1:
            return parts[0]
        return large_arrays.compute_rows(lambda rows: np.concatenate([part[rows] for part in parts], 1), len(self))

    def component_names(self, names: Iterable[str]) -> list[str]:
        """A name for each column of `matrix(names)`, such as "obs[2]"."""
        widths = {self.original_name(name): self.width([name]) for name in names}
        return [name if width == 1 else f"{name}[{index}]" for name, width in widths.items() for index in range(width)]

    def finite_rows(self, name: str) -> np.ndarray:
        """Whether all of each row's numbers in this column are finite as float32."""
        values = self.columns[name].reshape(len(self), -1)
        return np.concatenate(
            [(np.abs(values[rows]) <= _MAX_FLOAT32).all(axis=1) for rows in large_arrays.row_chunks(values)]
        )

    def reject(self, is_invalid: np.ndarray, describe_problem: Callable[[int], str]) -> None:
        """Mark rows as bad, which raises unless bad rows are dropped. `describe_problem` is given the first one."""
        is_newly_bad = is_invalid & ~self.is_bad
        if is_newly_bad.any():
            row = int(is_newly_bad.argmax())
            self.bad_rows.add(InputError(f"{self.where(row)}: {describe_problem(row)}"), int(is_newly_bad.sum()))
            self.is_bad[is_newly_bad] = True


def read_file_table(
    source: DataSource,
    assign_roles: Callable[[Block], Roles],
    bad_rows: BadRows,
    is_needed: Callable[[str], bool] = has_standard_role,
    bytes_before: int = 0,
) -> FileTable:
    """Parse a source's blocks into arrays, with the roles and shapes that its first block shows.

    A field that only later blocks have is refused if `is_needed` says that it would have been used.
    `bytes_before` is what earlier files take.
    """
    blocks = map(flatten_objects, source.blocks)
    first_block = next(blocks, None)
    if first_block is None:
        raise EmptyTable(f"{source.name} is empty: it has no rows of data.")
    roles = assign_roles(first_block)
    observed = set(roles.obs)
    used_names = (*roles.obs, *roles.action, *roles.mask, *roles.metadata_roles)
    vocabularies: dict[str, dict[str, int]] = {name: {} for name in roles.categories}
    shapes = {
        name: () if name in vocabularies else cell_shape(first_block, name)
        for name in (*used_names, *roles.next_obs.values(), *roles.probabilities)
    }
    codes_by_label: dict[str, dict[str, int]] = {
        name: {} for name, role in roles.metadata_roles.items() if role in _CATEGORICAL_ROLES
    }

    def parse_column(block: Block, name: str) -> np.ndarray:
        if name in vocabularies:
            return words.encode(block, name, vocabularies[name])
        if roles.metadata_roles.get(name) == "time":
            return clocks.read_times(block, name)
        if name not in codes_by_label:
            return _parse_or_reject(block, name, shapes[name], bad_rows, is_observed=name in observed)
        # Each sheet of a workbook numbers its episodes afresh.
        is_later_sheet = source.format == "table" and block.file != first_block.file
        suffix = f" of {block.file}" if is_later_sheet and roles.metadata_roles[name] == "episode" else ""
        return _encode_labels(block.columns[name], codes_by_label[name], suffix)

    growing = large_arrays.GrowingColumns()
    origins: list[Block] = []
    for block in itertools.chain([first_block], blocks):
        _check_no_late_fields(block, first_block, is_needed)
        block = replace(block, columns={name: block.columns.get(name, [None] * len(block)) for name in shapes})
        growing.append({name: parse_column(block, name) for name in shapes})
        if not source.is_streamed:
            check_dataset_size(growing.nbytes, f"{source.name}, up to {block.unit} {block.row_numbers[-1]},")
        elif bytes_before + growing.nbytes > large_arrays.MAX_BYTES_IN_MEMORY:
            growing.spill()
        origins.append(_without_cells(block))

    row_count = sum(map(len, origins))
    columns = growing.finish()
    for name in roles.metadata_roles:
        if columns[name].size != row_count:
            raise InputError(f"{source.name}: {name} should be a single value in each row.")
        columns[name] = columns[name].ravel()

    table = FileTable(
        source=source,
        roles=roles,
        columns=columns,
        labels={name: list(codes) for name, codes in codes_by_label.items()},
        words={name: list(vocabulary) for name, vocabulary in vocabularies.items()},
        origins=origins,
        bad_rows=bad_rows,
        is_bad=np.zeros(row_count, bool),
        has_float_actions=any(_is_written_as_float(first_block.columns[name][:1]) for name in roles.action),
    )
    for name in dict.fromkeys(used_names):
        _reject_missing_values(table, name)
    return table


def _check_no_late_fields(block: Block, first_block: Block, is_needed: Callable[[str], bool]) -> None:
    for name in block.columns:
        if name not in first_block.columns and is_needed(name):
            problem = f"the field {block.original_name(name)!r} is missing, though later rows have it."
            raise first_block.error_at(0, f"{problem} Give it in every row, or in none.")


def _without_cells(block: Block) -> Block:
    """The block reduced to what locates its rows, stored compactly."""
    row_numbers = block.row_numbers
    if not isinstance(row_numbers, range):
        row_numbers = array.array("q", row_numbers)
    return replace(block, columns={}, row_numbers=row_numbers, decimal_marks={})


def _is_written_as_float(cell: Any) -> bool:
    while isinstance(cell, list | tuple | np.ndarray) and len(cell):
        cell = cell[0]
    if isinstance(cell, str):
        return bool(re.search(r"\d\.|\de|^[^\[]*\d,", cell))
    return isinstance(cell, float | np.floating)


def _reject_missing_values(table: FileTable, name: str) -> None:
    """Reject rows whose label is empty, or whose numbers are not finite as float32."""
    values = table.columns[name]
    column = f"column {table.original_name(name)!r}"
    if name in table.labels:
        is_empty_label = np.array([not label for label in table.labels[name]])
        table.reject(is_empty_label[values], lambda _: f"{column} is empty.")
    elif values.dtype.kind == "f":
        all_are_finite = -_MAX_FLOAT32 <= values.min(initial=0) <= values.max(initial=0) <= _MAX_FLOAT32
        if not all_are_finite:
            table.reject(
                ~table.finite_rows(name),
                lambda _: f"{column} is empty{'' if name in table.words else ', or is not a finite number'}.",
            )


def flatten_objects(block: Block) -> Block:
    """Replace each column of objects by a column for each of their fields, named as in `obs.position`."""
    if block.is_all_text:
        return block
    columns: dict[str, Any] = {}
    original_names = dict(block.original_names)

    def add_column(path: str, cells: Any, depth: int) -> None:
        first_cell = None if is_typed_array(cells) else next((cell for cell in cells if cell is not None), None)
        if not isinstance(first_cell, dict):
            columns[canonical_name(path)] = cells
            original_names[canonical_name(path)] = path
            return
        if depth >= MAX_NESTING_DEPTH:
            raise nesting_error(block.file)

        objects = [cell if isinstance(cell, dict) else {} for cell in cells]
        # An `info` is never read, and may have other keys in every row.
        keys = first_cell if is_outcome(canonical_name(path)) else dict.fromkeys(itertools.chain.from_iterable(objects))
        check_column_count(len(columns) + len(keys), block.file)
        for key in keys:
            add_column(f"{path}.{key}", [cell.get(key) for cell in objects], depth + 1)

    for name, cells in block.columns.items():
        add_column(block.original_name(name), cells, depth=0)
    return replace(block, columns=columns, original_names=original_names)


def is_typed_array(cells: Any) -> bool:
    return isinstance(cells, np.ndarray) and cells.dtype != object


def _encode_labels(cells: Any, codes_by_label: dict[str, int], suffix: str) -> np.ndarray:
    """Each cell's integer code. Codes go by first appearance, so that a label's spelling cannot change the result."""
    if is_typed_array(cells) and len(cells) > 1:  # an episode's rows are mostly adjacent, so encode each run once
        cells = cells.ravel()
        starts = np.flatnonzero(np.append(True, cells[1:] != cells[:-1]))
        return _encode_labels(cells[starts].tolist(), codes_by_label, suffix).repeat(np.diff(starts, append=len(cells)))
    cells = cells.ravel().tolist() if isinstance(cells, np.ndarray) else cells
    texts = [cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell) for cell in cells]
    codes_by_text = {}
    for text in dict.fromkeys(texts):
        label = _normalise_label(text)
        codes_by_text[text] = codes_by_label.setdefault(label + suffix if label else "", len(codes_by_label))
    return np.fromiter(map(codes_by_text.__getitem__, texts), np.int32, len(texts))


def _normalise_label(text: str) -> str:
    """The label in lower case, with 3.0 as 3. A missing value is empty."""
    label = text.strip().lower()
    if label in ("none", "nan"):
        return ""
    whole, _, decimals = label.replace(",", ".").partition(".")
    return whole if whole.isdigit() and decimals in ("0", "00") else label


def cell_shape(block: Block, name: str) -> tuple[int, ...]:
    """The most common shape among the column's first cells."""
    cells = block.columns[name]
    if is_typed_array(cells):
        return cells.shape[1:]
    sample = cells[:_SHAPE_SAMPLE_ROWS]
    if not any(isinstance(cell, list | np.ndarray) or (isinstance(cell, str) and "[" in cell) for cell in sample):
        return ()
    shapes = Counter(row.shape[1:] for row in _parse_row_by_row(block, name, len(sample)) if row is not None)
    return shapes.most_common(1)[0][0] if shapes else ()


def _parse_or_reject(
    block: Block, name: str, shape: tuple[int, ...], bad_rows: BadRows, *, is_observed: bool
) -> np.ndarray:
    """Parse a column as (rows, *shape). If bad rows are dropped, a cell that cannot be parsed is NaN."""
    try:
        return _parse(block, name, shape)
    except AmbiguousNumber as error:
        raise InputError(f"{error} Or name the decimal mark: --decimal point or --decimal comma.") from None
    except InputError as error:
        if not bad_rows.drops:
            hint = " If that column is no part of the observation, leave it out with --obs." if is_observed else ""
            bad_rows.add(InputError(f"{error}{hint}"))
        rows = list(_parse_row_by_row(block, name, len(block)))
        if is_observed and len(block) > 1 and all(row is None for row in rows):
            raise InputError(f"{error} No row has a number there, so leave the column out with --obs.") from None

    missing = np.full((1, *shape), np.nan)
    return np.concatenate([row if row is not None and row.shape == missing.shape else missing for row in rows])


def _parse_row_by_row(block: Block, name: str, row_count: int) -> Iterator[np.ndarray | None]:
    """Parse each of the column's first cells alone, as (1, ...) or as None if it is invalid."""
    for row in range(row_count):
        one_row = slice(row, row + 1)
        columns = {name: block.columns[name][one_row]}
        try:
            yield _parse(replace(block, row_numbers=block.row_numbers[one_row], columns=columns), name, shape=None)
        except InputError:
            yield None


def _parse(block: Block, name: str, shape: tuple[int, ...] | None) -> np.ndarray:
    """Parse a column as (rows, ...). Every cell must have `shape`, unless that is None."""
    cells = block.columns[name]
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf" and shape in (None, cells.shape[1:]):
        return cells
    if shape == () or (shape is None and not block.holds_lists(name)):
        return block.numbers(name)

    if shape is None or len(shape) > 1:
        arrays = [cell_arrays.to_array(cell) for cell in cells]
        if all(values.ndim > 1 and shape in (None, values.shape) for values in arrays):
            return np.stack(arrays)
        if shape is not None:
            row = next(row for row, values in enumerate(arrays) if values.shape != shape)
            problem = f"is not numbers of shape {shape}, as other rows are"
            raise block.error_at(row, f"column {block.original_name(name)!r} {problem}.")

    values, lengths = block.lists(name)
    if shape is not None and (lengths != shape[0]).any():
        row = int((lengths != shape[0]).argmax())
        problem = f"has {lengths[row]} numbers, but other rows have {shape[0]}"
        raise block.error_at(row, f"column {block.original_name(name)!r} {problem}.")
    return values.reshape(len(block), lengths[0])
