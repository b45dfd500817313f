"""Packed sequences, which lie end to end in one row: checking their lengths, and sums within each."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from offbeat.errors import InputError
from offbeat.mismatch.arrays import Array, convert_like, to_numpy


def packed_lengths(
    lengths: Array | None, cu_seqlens: Array | None, total: int, at_least: int | None = None
) -> np.ndarray:
    """Each sequence's length, from either description. They add up to `total`, or to `at_least` before any padding."""
    if lengths is not None and cu_seqlens is not None:
        counts = packed_lengths(lengths, None, total, at_least)
        if not np.array_equal(counts, packed_lengths(None, cu_seqlens, total, at_least)):
            raise InputError("lengths and cu_seqlens disagree. Give one.")
        return counts
    name = "cu_seqlens" if lengths is None else "lengths"
    try:
        values = to_numpy(cu_seqlens if lengths is None else lengths).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a row of whole numbers, outside any traced function.") from error
    counts = np.diff(values) if lengths is None and values.ndim == 1 else values
    if counts.ndim != 1 or not ((counts >= 0) & (counts == np.rint(counts))).all():
        raise InputError(f"{name} must be a row of whole numbers that {'rise from 0' if lengths is None else 'count'}.")
    if not (total if at_least is None else at_least) <= counts.sum() <= total:
        raise InputError(f"{name} gives {counts.sum():,.0f} tokens, but {total:,} are packed.")
    return counts.astype(np.int64)


@dataclass(frozen=True)
class Padded:
    """Sums over the sequences of an (N, T) array. Each result broadcasts to that shape."""

    xp: Any

    def cumulative_sum(self, values: Array) -> Array:
        return self.xp.cumulative_sum(values, axis=1)

    def sum(self, values: Array) -> Array:
        return self.xp.sum(values, axis=1, keepdims=True)

    def broadcast(self, sequence_values: Array) -> Array:
        return sequence_values[:, None]


@dataclass(frozen=True)
class Packed:
    """As `Padded`, for a (1, tokens) array."""

    xp: Any
    lengths: np.ndarray

    def cumulative_sum(self, values: Array) -> Array:
        """A scan by doubling. Differences of one running sum would lose precision, and spread an infinity."""
        positions = np.arange(self.lengths.sum()) - np.repeat(self.lengths.cumsum() - self.lengths, self.lengths)
        positions = convert_like(self.xp, positions.astype(np.int32), values)
        for shift in (1 << power for power in range(int(self.lengths.max() - 1).bit_length())):
            values = values + self.xp.where(positions >= shift, self.xp.roll(values, shift, axis=1), 0.0)
        return values

    def sum(self, values: Array) -> Array:
        return self._take(self.cumulative_sum(values), self.lengths.cumsum() - 1)

    def broadcast(self, sequence_values: Array) -> Array:
        return self._take(sequence_values[None], np.arange(len(self.lengths)))

    def _take(self, row: Array, index_by_sequence: np.ndarray) -> Array:
        return self.xp.take(row, convert_like(self.xp, np.repeat(index_by_sequence, self.lengths), row), axis=1)
