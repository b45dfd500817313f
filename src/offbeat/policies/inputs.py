"""Batches of observations as a network reads them, and the BPTT chunks that a recurrent network is trained on.

BPTT is backpropagation through time. A chunk is a run of consecutive steps of one episode.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from offbeat.storage import Tensors

_STEPS_PER_FORWARD_PASS = 4096


@dataclass(frozen=True)
class NetworkInputs:
    """The preprocessed observations of n steps. For a recurrent network, the steps are BPTT chunks, end to end."""

    features: np.ndarray
    """(n, width) float32: everything but the images."""
    images: tuple[np.ndarray, ...] = ()
    """Each is (n, frames, height, width, channels) uint8."""
    lengths: np.ndarray | None = None
    """(chunks,): the steps in each chunk, for a recurrent network."""
    memory: np.ndarray | None = None
    """(chunks, memory size): the hidden state before each chunk, for a recurrent network."""

    def __len__(self) -> int:
        return len(self.features)

    @property
    def n_sequences(self) -> int:
        """The number of independent sequences, which can be shuffled: chunks, or else single steps."""
        return len(self if self.lengths is None else self.lengths)

    def select(self, indices: np.ndarray | slice) -> "NetworkInputs":
        """The steps at `indices`, without any division into chunks."""
        return NetworkInputs(self.features[indices], tuple(image[indices] for image in self.images))

    def take_sequences(self, sequences: np.ndarray) -> tuple["NetworkInputs", np.ndarray]:
        """The given sequences, and the indices of their steps."""
        if self.lengths is None or self.memory is None:
            return self.select(sequences), sequences
        starts = self.lengths.cumsum() - self.lengths
        indices = concatenate_ranges(starts[sequences], self.lengths[sequences])
        return replace(self.select(indices), lengths=self.lengths[sequences], memory=self.memory[sequences]), indices

    def tensors(self) -> Tensors:
        tensors = {"features": self.features} | {f"image.{index}": image for index, image in enumerate(self.images)}
        if self.lengths is not None and self.memory is not None:
            tensors |= {"lengths": self.lengths, "memory": self.memory}
        return tensors

    @staticmethod
    def from_tensors(tensors: Tensors) -> "NetworkInputs":
        n_images = sum(name.startswith("image.") for name in tensors)
        images = tuple(tensors[f"image.{index}"] for index in range(n_images))
        return NetworkInputs(tensors["features"], images, tensors.get("lengths"), tensors.get("memory"))


Embed = Callable[[NetworkInputs], np.ndarray]
"""Computes the (n, width) input of the actor and the critic. Its last columns are any hidden state after each step."""

InputsAt = Callable[[np.ndarray], NetworkInputs]
"""Looks up the inputs of the steps at the given indices."""


@dataclass(frozen=True)
class SequenceChunks:
    """A division of episodes into chunks that are short enough to backpropagate through."""

    order: np.ndarray
    """The steps' indices, sorted by episode and then by time."""
    lengths: np.ndarray
    positions: np.ndarray
    """For each chunk, how many chunks of its episode come before it."""

    @staticmethod
    def cut(order: np.ndarray, is_first: np.ndarray, max_length: int) -> "SequenceChunks":
        """Cut episodes into chunks of at most `max_length`. `is_first` flags where in `order` an episode begins."""
        counter = np.arange(len(order))
        step_in_episode = counter - np.maximum.accumulate(np.where(is_first, counter, 0))
        starts = np.flatnonzero(step_in_episode % max_length == 0)
        return SequenceChunks(order, np.diff(starts, append=len(order)), step_in_episode[starts] // max_length)

    @cached_property
    def starts(self) -> np.ndarray:
        """Where in `order` each chunk begins."""
        return self.lengths.cumsum() - self.lengths

    @property
    def first_indices(self) -> np.ndarray:
        """The index of each chunk's first step."""
        return self.order[self.starts]

    def indices(self, chunks: np.ndarray) -> np.ndarray:
        """The indices of the given chunks' steps, end to end."""
        return self.order[concatenate_ranges(self.starts[chunks], self.lengths[chunks])]

    def inputs(self, chunks: np.ndarray, inputs_at: InputsAt, memory: np.ndarray) -> NetworkInputs:
        """The given chunks as a network's inputs. `memory` holds the hidden state before every chunk."""
        return replace(inputs_at(self.indices(chunks)), lengths=self.lengths[chunks], memory=memory[chunks])

    def unroll(self, embed: Embed, inputs_at: InputsAt, memory: np.ndarray, out: np.ndarray | None = None) -> None:
        """Run a recurrent network over whole episodes, and fill `memory` with the hidden state before every chunk.

        `memory` must already hold the state before each episode's first chunk. `out` gets every step's embedding.
        """
        chunks_per_pass = max(1, _STEPS_PER_FORWARD_PASS // int(self.lengths.max()))
        has_successor = np.append(self.positions[1:] > 0, False)

        # Every episode's first chunk runs in parallel, then every second one, and so on.
        by_position = self.positions.argsort(kind="stable")
        for group in np.split(by_position, np.flatnonzero(np.diff(self.positions[by_position])) + 1):
            if out is None:
                group = group[has_successor[group]]
            for start in range(0, len(group), chunks_per_pass):
                chunks = group[start : start + chunks_per_pass]
                embedding = embed(self.inputs(chunks, inputs_at, memory))
                final_memory = embedding[self.lengths[chunks].cumsum() - 1, -memory.shape[1] :]
                continues = has_successor[chunks]
                memory[chunks[continues] + 1] = final_memory[continues]
                if out is not None:
                    out[self.indices(chunks)] = embedding


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`range(start, start + length)` for each pair, end to end."""
    return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())
