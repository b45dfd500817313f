"""`OfflineDataset`, and a view of it with stacked frames, as a policy would have observed it."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from offbeat.data.large_arrays import compute_rows, row_chunks
from offbeat.envs.layout import Layout, Leaves
from offbeat.policies.inputs import SequenceChunks
from offbeat.policies.preprocessing import ImageField, ObsPreprocessor

TRAIN, VALIDATION, UNUSED = range(3)
"""The splits that an example can be in."""


class Outcomes(NamedTuple):
    """What followed each row's action."""

    rewards: np.ndarray
    """NaN where a file has none."""
    terminated: np.ndarray
    truncated: np.ndarray
    done: np.ndarray
    """Whether any end flag is set, even one that does not say which kind of end it is."""
    continues: np.ndarray
    """Whether the next row, by episode and time, is the very next step."""
    has_next: np.ndarray
    """Whether the next observation is known: from that row, or from columns of its own."""
    final_obs: Leaves
    """The next observations that are no row's: one for each row that `has_next` but does not continue."""


def episode_order(episode: np.ndarray, time: np.ndarray) -> np.ndarray:
    """The indices that sort rows by episode and time."""
    episode_steps = np.diff(episode)
    is_sorted = ((episode_steps > 0) | ((episode_steps == 0) & (np.diff(time) >= 0))).all()
    return np.arange(len(episode)) if is_sorted else np.lexsort((time, episode))


@dataclass(frozen=True, kw_only=True)
class OfflineDataset:
    """Demonstrations that are ready to learn from. Every array has an entry for each transition."""

    obs_layout: Layout
    action_layout: Layout
    obs_columns: tuple[str, ...]
    action_columns: tuple[str, ...]
    action_names: tuple[str, ...]
    """A name for each number in an action."""
    obs: Leaves
    actions: Leaves
    masks: np.ndarray | None
    weights: np.ndarray
    split: np.ndarray
    episode: np.ndarray
    time: np.ndarray
    """Orders the transitions within an episode."""
    summary: tuple[str, ...]
    """How the data was understood, as lines to show the user."""
    counts: dict[str, int]
    outcomes: Outcomes | None = None
    logp_sampler: np.ndarray | None = None
    """The logger's log-probability of each action, or its log-density in the action's own units."""
    option_probabilities: np.ndarray | None = None
    """(transitions, options), under the logger. These three are None unless they were asked for and are known."""

    @cached_property
    def order(self) -> np.ndarray:
        """The transitions by episode and time."""
        return episode_order(self.episode, self.time)

    @cached_property
    def next_index(self) -> np.ndarray:
        """For `observations`, the index of each transition's next observation, or of its own if that is unknown."""
        assert self.outcomes is not None
        continues, has_next, count = self.outcomes.continues, self.outcomes.has_next, len(self.order)
        index = np.arange(count)
        index[self.order] = np.where(continues[self.order], np.roll(self.order, -1), self.order)
        is_final = has_next & ~continues
        index[is_final] = count + np.arange(is_final.sum())
        return index

    def observations(self, indices: np.ndarray) -> Leaves:
        """The observations of these transitions. Indices past the last one count through the final observations."""
        is_final = indices >= len(self.episode)
        leaves = [leaf[np.where(is_final, 0, indices)] for leaf in self.obs]
        if is_final.any():
            assert self.outcomes is not None
            for leaf, final in zip(leaves, self.outcomes.final_obs, strict=True):
                leaf[is_final] = final[indices[is_final] - len(self.episode)]
        return leaves

    def indices(self, split: int) -> np.ndarray:
        """The indices of the transitions in a split."""
        return np.flatnonzero(self.split == split)

    def fingerprint(self) -> str:
        """A hash of what is learned from. Checkpoints store it, to detect changed data on resuming."""
        digest = hashlib.sha256()
        masks = [] if self.masks is None else [self.masks]
        outcomes = [] if self.outcomes is None else [*self.outcomes[:-1], *self.outcomes.final_obs, self.episode]
        for array in (*self.obs, *self.actions, self.weights, self.split, *masks, *outcomes):
            for rows in row_chunks(array):
                digest.update(np.ascontiguousarray(array[rows]).data)
        return digest.hexdigest()


class FrameStackView:
    """A dataset's preprocessed observations. Frames are stacked on demand, so that each image is stored once."""

    def __init__(self, dataset: OfflineDataset, preprocessor: ObsPreprocessor) -> None:
        self.preprocessor = preprocessor
        self._dataset = dataset
        leaves, n_vectors = [dataset.obs[index] for index in preprocessor.order], len(preprocessor.vectors.leaves)
        self._frames = [*leaves[:n_vectors], *map(_resized, preprocessor.image_fields, leaves[n_vectors:])]

    def observations(self, indices: np.ndarray, leaves: slice = slice(None)) -> Leaves:
        """The stacked observations of these transitions, or a slice of their leaves."""
        frame_indices = indices if self.preprocessor.frames == 1 else self._frame_indices[indices]
        pairs = list(zip(self._frames, self.preprocessor.output_layout.leaves, strict=True))[leaves]
        return [frames[frame_indices].reshape(len(indices), *leaf.shape) for frames, leaf in pairs]

    def vectors(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The continuous and the discrete parts of the observations that are not images, as from `Layout.flatten`."""
        layout = self.preprocessor.vectors
        leaves = self.observations(indices, slice(len(layout.leaves)))
        return layout.flatten(leaves or [indices])  # with no leaves, it still needs the batch size

    def images(self, indices: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(self.observations(indices, slice(len(self.preprocessor.vectors.leaves), None)))

    def chunks(self, max_length: int) -> SequenceChunks:
        """The episodes, cut into chunks for truncated BPTT."""
        return SequenceChunks.cut(*self._episode_order, max_length)

    @cached_property
    def _episode_order(self) -> tuple[np.ndarray, np.ndarray]:
        """The transitions sorted by episode and time, and which of them start an episode or a new split within one."""
        dataset, order = self._dataset, self._dataset.order
        is_boundary = (np.diff(dataset.episode[order]) != 0) | (np.diff(dataset.split[order]) != 0)
        return order, np.append(True, is_boundary)

    @cached_property
    def _frame_indices(self) -> np.ndarray:
        """(transitions, frames): the transitions in each one's stack, oldest first, padded with its episode's first."""
        order, is_start = self._episode_order
        positions = np.arange(len(order))
        episode_starts = np.maximum.accumulate(np.where(is_start, positions, 0))
        lags = np.arange(1 - self.preprocessor.frames, 1)
        frame_indices = np.empty((len(order), self.preprocessor.frames), np.int64)
        frame_indices[order] = order[np.maximum(positions[:, None] + lags, episode_starts[:, None])]
        return frame_indices


def _resized(image: ImageField, values: np.ndarray) -> np.ndarray:
    if np.shares_memory(image.resize(values[:1]), values[:1]):  # there is nothing to change
        return image.resize(values)
    return compute_rows(lambda rows: image.resize(values[rows]), len(values))
