"""Demonstrations as a policy would have seen them: with stacked frames, and in the order of their episodes."""

from functools import cached_property

import numpy as np

from offbeat.data.demos.reading import OfflineDataset
from offbeat.envs.layout import Leaves
from offbeat.policies.inputs import SequenceChunks
from offbeat.policies.preprocessing import ObsPreprocessor


class FrameStackView:
    def __init__(self, demos: OfflineDataset, preprocessor: ObsPreprocessor) -> None:
        self._demos, self.preprocessor = demos, preprocessor
        self._frames = preprocessor.frames_of(demos.obs)

    def seen(self, rows: np.ndarray, leaves: slice = slice(None)) -> Leaves:
        """Stacks are made on demand, so that each image is held once."""
        stacks = rows if self.preprocessor.frames == 1 else self._stacks[rows]
        pairs = list(zip(self._frames, self.preprocessor.seen.leaves, strict=True))[leaves]
        return [frames[stacks].reshape(len(rows), *leaf.shape) for frames, leaf in pairs]

    def vectors(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `Layout.flatten` gives them."""
        layout = self.preprocessor.vectors
        return layout.flatten(self.seen(rows, slice(len(layout.leaves))) or [rows])

    def images(self, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(self.seen(rows, slice(len(self.preprocessor.vectors.leaves), None)))

    def chunks(self, longest: int) -> SequenceChunks:
        return SequenceChunks.cut(*self._episodes, longest)

    @cached_property
    def _episodes(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows in order, and the places where an episode begins. One begins anew where the split changes."""
        demos = self._demos
        order = np.lexsort((demos.time, demos.episode))
        return order, np.append(True, (np.diff(demos.episode[order]) != 0) | (np.diff(demos.split[order]) != 0))

    @cached_property
    def _stacks(self) -> np.ndarray:
        """(rows, frames): the rows whose observations each one sees, oldest first."""
        (order, is_first), places = self._episodes, np.arange(len(self._demos.split))
        began = np.maximum.accumulate(np.where(is_first, places, 0))
        stacks = np.empty((len(order), self.preprocessor.frames), np.int64)
        stacks[order] = order[np.maximum(places[:, None] + np.arange(1 - self.preprocessor.frames, 1), began[:, None])]
        return stacks
