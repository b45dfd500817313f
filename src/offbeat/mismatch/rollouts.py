"""What a dump may hold beside the log-probabilities: token ids, prompts, turns, workers and weight versions."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

UNKNOWN = -1
"""In place of a token id or a turn."""


@dataclass(frozen=True, eq=False)
class Ragged:
    """Rows of any lengths, concatenated."""

    values: np.ndarray
    lengths: np.ndarray

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def rows(self) -> np.ndarray:
        """Each value's row."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def row(self, index: int) -> np.ndarray:
        return self.values[self.starts[index] : self.starts[index] + self.lengths[index]]

    def take(self, indices: np.ndarray) -> "Ragged":
        """Select rows, in the order given."""
        lengths = self.lengths[indices]
        offsets = self.starts[indices] - (np.cumsum(lengths) - lengths)
        return Ragged(self.values[np.repeat(offsets, lengths) + np.arange(lengths.sum())], lengths)

    def filter(self, is_kept: np.ndarray) -> "Ragged":
        """Drop the values where `is_kept` is false. Every row remains."""
        kept_before = np.concatenate([[0], is_kept.cumsum()])
        return Ragged(self.values[is_kept], np.diff(kept_before[self.lengths.cumsum()], prepend=0))


@dataclass(frozen=True, eq=False)
class Rollouts:
    """Each field has a row or an entry for each sequence, or is None if the dump lacks it.

    Masked tokens stay, since they are context for the later ones.
    """

    mask: Ragged
    """True at the tokens whose log-probabilities count."""
    tokens: Ragged | None = None
    turns: Ragged | None = None
    prompts: Ragged | None = None
    workers: np.ndarray | None = None
    """Text, which is empty where the worker is unknown."""
    versions: np.ndarray | None = None
    """The version of the sampler's weights, or NaN."""

    @classmethod
    def of_lengths(cls, lengths: np.ndarray, **optional_fields: Any) -> "Rollouts":
        """Sequences in which every token counts."""
        return cls(Ragged(np.ones(lengths.sum(), bool), lengths), **optional_fields)

    def take(self, indices: np.ndarray) -> "Rollouts":
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: values.take(indices) for name, values in columns.items() if values is not None})

    def context(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """A sequence's ids from the start of its prompt to its last unmasked token, and where the unmasked ones are."""
        assert self.tokens is not None
        prompt = np.empty(0, np.int32) if self.prompts is None else self.prompts.row(index)
        positions = len(prompt) + np.flatnonzero(self.mask.row(index))
        return np.concatenate([prompt, self.tokens.row(index)])[: positions[-1] + 1], positions


def concatenate_rollouts(parts: Sequence[Rollouts]) -> Rollouts:
    """Join batches. A field that only some of them have is unknown in the others."""
    joined: dict[str, Any] = {}
    for name in (field.name for field in fields(Rollouts)):
        if all(getattr(part, name) is None for part in parts):
            continue
        columns: list[Any] = [
            _unknown(part, name) if getattr(part, name) is None else getattr(part, name) for part in parts
        ]
        if isinstance(columns[0], Ragged):
            values, lengths = zip(*((column.values, column.lengths) for column in columns), strict=True)
            joined[name] = Ragged(np.concatenate(values), np.concatenate(lengths))
        else:
            joined[name] = np.concatenate(columns)
    return Rollouts(**joined)


def _unknown(rollouts: Rollouts, name: str) -> Ragged | np.ndarray:
    lengths = rollouts.mask.lengths
    if name in ("workers", "versions"):
        return np.full(len(lengths), "" if name == "workers" else np.nan)
    lengths = 0 * lengths if name == "prompts" else lengths
    return Ragged(np.full(lengths.sum(), UNKNOWN, np.int32), lengths)
