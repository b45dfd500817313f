"""`OfflineDataset`, and a view of it with stacked frames, as a policy would have observed it."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from offbeat.envs.layout import Layout, Leaves
from offbeat.policies.inputs import SequenceChunks
from offbeat.policies.preprocessing import ObsPreprocessor

TRAIN, VALIDATION, UNUSED = range(3)
"""The splits that an example can be in."""


class Outcomes(NamedTuple):
    """What followed each row's action."""

    rewards: np.ndarray
    terminated: np.ndarray
    continues: np.ndarray
    """Whether the next row, by episode and time, is the very next step."""
    has_next: np.ndarray
    """Whether `next_obs` is known: from that row, or from columns of its own."""
    next_obs: Leaves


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
    """Only if they were asked for."""

    def indices(self, split: int) -> np.ndarray:
        """The indices of the transitions in a split."""
        return np.flatnonzero(self.split == split)

    def fingerprint(self) -> str:
        """A hash of what is learned from. Checkpoints store it, to detect changed data on resuming."""
        digest = hashlib.sha256()
        masks = [] if self.masks is None else [self.masks]
        for array in (*self.obs, *self.actions, self.weights, self.split, *masks):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


class FrameStackView:
    """A dataset's preprocessed observations. Frames are stacked on demand, so that each image is stored once."""

    def __init__(self, dataset: OfflineDataset, preprocessor: ObsPreprocessor) -> None:
        self.preprocessor = preprocessor
        self._dataset = dataset
        self._frames = preprocessor.to_frames(dataset.obs)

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
        dataset = self._dataset
        order = np.lexsort((dataset.time, dataset.episode))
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
