"""The states of a log: its rows' observations and then its final ones, with their histories, masks and features."""

from functools import cached_property

import numpy as np

from offbeat.data.demos.logs import Logs
from offbeat.envs.layout import Leaves
from offbeat.envs.masks import mask_from_obs
from offbeat.policies.preprocessing import ObsPreprocessor, Preprocessing, RunningMeanStd, encode_features

_IMAGE_SIZE = 16
_MAX_VALUES_FOR_MOMENTS = 1 << 23


class States:
    """Methods take indices into `OfflineDataset.observations`."""

    def __init__(self, logs: Logs, frames: int = 1) -> None:
        self.logs, self._dataset = logs, logs.dataset
        self.count = len(logs.rows) + len(logs.outcomes.final_obs[0])
        self._preprocessor = ObsPreprocessor(logs.dataset.obs_layout, Preprocessing(frames, image_size=_IMAGE_SIZE))

    @cached_property
    def has_next(self) -> np.ndarray:
        """For each transition, whether the next state is known, and with it any action mask that it has."""
        outcomes, dataset = self.logs.outcomes, self._dataset
        lacks_final_masks = dataset.masks is not None and self._observed_masks(np.zeros(1, np.int64)) is None
        return (outcomes.continues if lacks_final_masks else outcomes.has_next)[self.logs.rows]

    def masks(self, indices: np.ndarray) -> np.ndarray | None:
        """A final state without a mask, or without a legal action, allows every action."""
        masks = self._dataset.masks
        if masks is None:
            return None
        if (observed := self._observed_masks(indices)) is not None:
            return observed | ~observed.any(axis=1, keepdims=True)
        return masks[np.minimum(indices, len(masks) - 1)] | (indices >= len(masks))[:, None]

    def stacked(self, indices: np.ndarray, preprocessor: ObsPreprocessor) -> Leaves:
        """The observations as a policy with this preprocessing would have seen them."""
        history = [indices]
        while len(history) < preprocessor.frames:
            history.insert(0, self._previous[history[0]])
        frames = preprocessor.to_frames(self._dataset.observations(np.stack(history, axis=1).ravel()))
        leaves = zip(frames, preprocessor.output_layout.leaves, strict=True)
        return [values.reshape(len(indices), *leaf.shape) for values, leaf in leaves]

    def moments(self, indices: np.ndarray, preprocessor: ObsPreprocessor) -> RunningMeanStd:
        """Of the continuous columns, in a sample of these states. A constant column is centred, but not scaled."""
        pixels = sum(np.prod(image.leaf.shape) for image in preprocessor.image_fields)
        stride = 1 + len(indices) * (preprocessor.vectors.width + pixels) // _MAX_VALUES_FOR_MOMENTS
        continuous, _ = preprocessor.flatten(self.stacked(indices[:: stride | 1], preprocessor))
        return RunningMeanStd.identity(continuous.shape[1]).combine(continuous).with_constants_unscaled()

    def features(self, indices: np.ndarray) -> np.ndarray:
        """(states, width): standardised numbers, one-hot choices, and the pixels of images at a small size."""
        preprocessor, stacked = self._preprocessor, self.stacked(indices, self._preprocessor)
        vectors = encode_features(preprocessor.vectors, self._moments, *preprocessor.flatten(stacked))
        pixels = [image.reshape(len(indices), -1) / np.float32(255) for image in preprocessor.images(stacked)]
        return np.hstack([vectors, *pixels])

    def _observed_masks(self, indices: np.ndarray) -> np.ndarray | None:
        dataset = self._dataset
        return mask_from_obs(dataset.obs_layout, dataset.observations(indices), dataset.action_layout)

    @cached_property
    def _moments(self) -> RunningMeanStd:
        return self.moments(self.logs.rows, self._preprocessor)

    @cached_property
    def _previous(self) -> np.ndarray:
        """The state that led to each one, or itself if none did."""
        previous, rows = np.arange(self.count), np.flatnonzero(self.logs.outcomes.has_next)
        previous[self._dataset.next_index[rows]] = rows
        return previous
