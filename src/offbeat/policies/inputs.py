"""Rows as a network reads them, and for a network with memory, the pieces of episodes that they form."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from offbeat.storage import Tensors

_ROWS_A_PASS = 4096


@dataclass(frozen=True)
class NetworkInputs:
    features: np.ndarray
    """(n, width) float32: all but the images."""
    images: tuple[np.ndarray, ...] = ()
    """Each (n, frames, height, width, channels) bytes."""
    lengths: np.ndarray | None = None
    """With memory: the rows are pieces of these lengths, end to end, and each piece is consecutive steps."""
    memory: np.ndarray | None = None
    """(pieces, memory): the state before each piece."""

    def __len__(self) -> int:
        return len(self.features)

    @property
    def units(self) -> int:
        """What can be shuffled: pieces, or else rows."""
        return len(self if self.lengths is None else self.lengths)

    def rows(self, rows: np.ndarray | slice) -> "NetworkInputs":
        return NetworkInputs(self.features[rows], tuple(image[rows] for image in self.images))

    def take(self, units: np.ndarray) -> tuple["NetworkInputs", np.ndarray]:
        """Those units, and the rows that they hold."""
        if self.lengths is None or self.memory is None:
            return self.rows(units), units
        rows = spans((self.lengths.cumsum() - self.lengths)[units], self.lengths[units])
        return replace(self.rows(rows), lengths=self.lengths[units], memory=self.memory[units]), rows

    def tensors(self) -> Tensors:
        chunks = {} if self.lengths is None or self.memory is None else {"lengths": self.lengths, "memory": self.memory}
        return {"features": self.features, **{f"image.{i}": own for i, own in enumerate(self.images)}, **chunks}

    @staticmethod
    def from_tensors(saved: Tensors) -> "NetworkInputs":
        images = tuple(saved[f"image.{i}"] for i in range(sum(name.startswith("image.") for name in saved)))
        return NetworkInputs(saved["features"], images, saved.get("lengths"), saved.get("memory"))


Embed = Callable[[NetworkInputs], np.ndarray]
"""To the (n, width) that the actor and the critic read. Its last columns are the memory after each row."""


@dataclass(frozen=True)
class SequenceChunks:
    """Episodes, cut into pieces that are short enough to backpropagate through."""

    order: np.ndarray
    """The rows, episode by episode and in time."""
    lengths: np.ndarray
    depths: np.ndarray
    """How many pieces of its episode come before each."""

    @staticmethod
    def cut(order: np.ndarray, is_first: np.ndarray, longest: int) -> "SequenceChunks":
        """`is_first` flags the places in `order` where an episode begins."""
        places = np.arange(len(order))
        steps = places - np.maximum.accumulate(np.where(is_first, places, 0))
        starts = np.flatnonzero(steps % longest == 0)
        return SequenceChunks(order, np.diff(starts, append=len(order)), steps[starts] // longest)

    @cached_property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    @property
    def first_rows(self) -> np.ndarray:
        return self.order[self.starts]

    def rows(self, chunks: np.ndarray) -> np.ndarray:
        return self.order[spans(self.starts[chunks], self.lengths[chunks])]

    def inputs(
        self, chunks: np.ndarray, rows_of: Callable[[np.ndarray], NetworkInputs], memory: np.ndarray
    ) -> NetworkInputs:
        return replace(rows_of(self.rows(chunks)), lengths=self.lengths[chunks], memory=memory[chunks])

    def unroll(
        self,
        embed: Embed,
        rows_of: Callable[[np.ndarray], NetworkInputs],
        memory: np.ndarray,
        out: np.ndarray | None = None,
    ) -> None:
        """Fill in `memory` before every piece, from that before each episode's first, and `out` with the rows'."""
        by_depth = self.depths.argsort(kind="stable")
        size, is_followed = max(1, _ROWS_A_PASS // int(self.lengths.max())), np.append(self.depths[1:] > 0, False)
        for level in np.split(by_depth, np.flatnonzero(np.diff(self.depths[by_depth])) + 1):
            level = level[is_followed[level]] if out is None else level
            for chunks in (level[first : first + size] for first in range(0, len(level), size)):
                embedding = embed(self.inputs(chunks, rows_of, memory))
                after = embedding[self.lengths[chunks].cumsum() - 1, -memory.shape[1] :]
                memory[chunks[is_followed[chunks]] + 1] = after[is_followed[chunks]]
                if out is not None:
                    out[self.rows(chunks)] = embedding


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges of these starts and lengths, end to end."""
    return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())
