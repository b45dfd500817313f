"""A view of demonstrations as a policy would have observed them: with stacked frames, and in episode order."""

from functools import cached_property

import numpy as np

from offbeat.data.demos.reading import OfflineDataset
from offbeat.envs.layout import Leaves
from offbeat.policies.inputs import SequenceChunks
from offbeat.policies.preprocessing import ObsPreprocessor


class FrameStackView:
    """A dataset's preprocessed observations. Frames are stacked on demand, so that each image is stored once."""

    def __init__(self, dataset: OfflineDataset, preprocessor: ObsPreprocessor) -> None:
        self.preprocessor = preprocessor
        self._dataset = dataset
        self._frames = preprocessor.frames_of(dataset.obs)

    def seen(self, indices: np.ndarray, leaves: slice = slice(None)) -> Leaves:
        """The stacked observations of these transitions, or a slice of their leaves."""
        frame_indices = indices if self.preprocessor.frames == 1 else self._frame_indices[indices]
        pairs = list(zip(self._frames, self.preprocessor.seen.leaves, strict=True))[leaves]
        return [frames[frame_indices].reshape(len(indices), *leaf.shape) for frames, leaf in pairs]

    def vectors(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The continuous and the discrete parts of the observations that are not images, as from `Layout.flatten`."""
        layout = self.preprocessor.vectors
        leaves = self.seen(indices, slice(len(layout.leaves)))
        return layout.flatten(leaves or [indices])  # with no leaves, it still needs the batch size

    def images(self, indices: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(self.seen(indices, slice(len(self.preprocessor.vectors.leaves), None)))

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
