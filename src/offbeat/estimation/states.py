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
        outcomes = self.logs.outcomes
        return (outcomes.continues if self._has_separate_masks else outcomes.has_next)[self.logs.rows]

    @property
    def can_be_simulated(self) -> bool:
        """Whether an observation is a plain vector, which holds all that a policy is given."""
        return self._preprocessor.is_identity and not self._has_separate_masks

    @cached_property
    def _has_separate_masks(self) -> bool:
        return self._dataset.masks is not None and self.masks_in([leaf[:1] for leaf in self._dataset.obs]) is None

    def masks(self, indices: np.ndarray) -> np.ndarray | None:
        """A final state without a mask, or without a legal action, allows every action."""
        masks = self._dataset.masks
        if masks is None:
            return None
        if not self._has_separate_masks:
            return self.masks_in(self._dataset.observations(indices))
        return masks[np.minimum(indices, len(masks) - 1)] | (indices >= len(masks))[:, None]

    def masks_in(self, obs: Leaves) -> np.ndarray | None:
        """The masks that are part of these observations, if any are."""
        masks = mask_from_obs(self._dataset.obs_layout, obs, self._dataset.action_layout)
        return None if masks is None or self._dataset.masks is None else masks | ~masks.any(axis=1, keepdims=True)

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
        return self.encode(self.stacked(indices, self._preprocessor))

    def encode(self, stacked: Leaves) -> np.ndarray:
        """The features of observations that are already preprocessed."""
        preprocessor = self._preprocessor
        vectors = encode_features(preprocessor.vectors, self._moments, *preprocessor.flatten(stacked))
        pixels = [image.reshape(len(image), -1) / np.float32(255) for image in preprocessor.images(stacked)]
        return np.hstack([vectors, *pixels])

    @cached_property
    def _moments(self) -> RunningMeanStd:
        return self.moments(self.logs.rows, self._preprocessor)

    @cached_property
    def _previous(self) -> np.ndarray:
        """The state that led to each one, or itself if none did."""
        previous, rows = np.arange(self.count), np.flatnonzero(self.logs.outcomes.has_next)
        previous[self._dataset.next_index[rows]] = rows
        return previous
