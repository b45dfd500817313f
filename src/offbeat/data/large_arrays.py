"""Arrays that may be larger than memory. Past a size they live in a temporary file, which is mapped.

The file has no name, so the system removes it however the process ends.
"""

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import IO

import numpy as np

from offbeat.errors import InputError
from offbeat.host import memory_bytes

MAX_BYTES_IN_MEMORY = min(1 << 30, memory_bytes() / 16)
_BYTES_PER_CHUNK = 1 << 24


def row_chunks(array: np.ndarray, row_count: int | None = None) -> Iterator[slice]:
    """Slices of `row_count` rows like those of `array`, or of all its own, that each take a few megabytes."""
    total = len(array) if row_count is None else row_count
    step = max(1, _BYTES_PER_CHUNK // max(64, array.itemsize * math.prod(array.shape[1:])))
    return (slice(start, min(start + step, total)) for start in range(0, total, step))


def compute_rows(compute: Callable[[slice], np.ndarray], row_count: int) -> np.ndarray:
    """`compute(slice(0, row_count))`, evaluated in chunks and mapped if the result is large."""
    example = compute(slice(0, 1))
    if example.nbytes * row_count <= _BYTES_PER_CHUNK:
        return compute(slice(0, row_count))
    chunks = row_chunks(example, row_count)
    if example.nbytes * row_count <= MAX_BYTES_IN_MEMORY:
        result = np.empty((row_count, *example.shape[1:]), example.dtype)
        for rows in chunks:
            result[rows] = compute(rows)
        return result
    with tempfile.TemporaryFile() as file:
        for rows in chunks:
            _write(file, compute(rows))
        return _map(file, example.dtype, (row_count, *example.shape[1:]))


def take_rows(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """`array[indices]`."""
    return compute_rows(lambda rows: array[indices[rows]], len(indices))


def as_type(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return array if array.dtype == dtype else compute_rows(lambda rows: array[rows].astype(dtype), len(array))


def concatenate(parts: list[np.ndarray]) -> np.ndarray:
    """`np.concatenate`, without a copy if there is only one part."""
    if len(parts) == 1:
        return parts[0]
    if sum(part.nbytes for part in parts) <= MAX_BYTES_IN_MEMORY:
        return np.concatenate(parts)
    dtype = np.result_type(*{part.dtype for part in parts})
    with tempfile.TemporaryFile() as file:
        for part in parts:
            for rows in row_chunks(part):
                _write(file, part[rows].astype(dtype, copy=False))
        return _map(file, dtype, (sum(map(len, parts)), *parts[0].shape[1:]))


class GrowingColumns:
    """Columns that grow a block of rows at a time. After `spill`, they grow in a file, with a record for each row."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._blocks: list[dict[str, np.ndarray]] = []
        self._file: IO[bytes] | None = None
        self._record = np.dtype([])
        self._rows_in_file = 0

    def append(self, block: Mapping[str, np.ndarray]) -> None:
        self._blocks.append(dict(block))
        self.nbytes += sum(column.nbytes for column in block.values())

    def spill(self) -> None:
        """Move the rows so far to the file."""
        for block in self._blocks:
            record = np.dtype([(name, column.dtype, column.shape[1:]) for name, column in block.items()], align=True)
            if self._file is None or np.promote_types(self._record, record) != self._record:
                self._rewrite(record if self._file is None else np.promote_types(self._record, record))
            assert self._file is not None
            records = np.zeros(len(next(iter(block.values()))), self._record)
            for name, column in block.items():
                records[name] = column
            _write(self._file, records)
            self._rows_in_file += len(records)
        self._blocks.clear()

    def finish(self) -> dict[str, np.ndarray]:
        if self._file is None:
            return {name: concatenate([block.pop(name) for block in self._blocks]) for name in list(self._blocks[0])}
        self.spill()
        with self._file:
            records = _map(self._file, self._record, (self._rows_in_file,))
        return {name: records[name] for name in self._record.names or ()}

    def _rewrite(self, record: np.dtype) -> None:
        """Go on in a new file with this record, as when a column of integers turns out to have fractions."""
        file = tempfile.TemporaryFile()  # noqa: SIM115 (`finish` closes it)
        if self._file is not None:
            with self._file:
                earlier = _map(self._file, self._record, (self._rows_in_file,))
            for rows in row_chunks(earlier):
                _write(file, earlier[rows].astype(record))
        self._file, self._record = file, record


def _write(file: IO[bytes], array: np.ndarray) -> None:
    """Through the file and not through a mapping, where a full disk would kill the process."""
    try:
        file.write(np.ascontiguousarray(array).view(np.uint8).data)
        file.flush()
    except OSError as error:
        raise InputError(
            f"Data this large is kept in {tempfile.gettempdir()} while it is used, but writing there failed: "
            f"{error.strerror}. Set TMPDIR to a folder with more room."
        ) from error


def _map(file: IO[bytes], dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(np.memmap(file, dtype, "r+", shape=shape))
