"""From an environment's observations and rewards to the world model's inputs.

DreamerV3 needs no running normaliser, since symlog suits most numbers as they are. But symlog keeps tiny numbers
tiny, and flattens those that are huge or far from 0. Only such numbers are shifted and scaled here.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from offbeat.envs.layout import Layout, Leaves, image_shape, is_channel_first, is_image
from offbeat.policies.preprocessing import ImageField
from offbeat.storage import Tensors

IMAGE_SIZES = (16, 32, 64)

# In symlog units, a range must be at least this wide, and this times the square of its distance from 0.
_MIN_SYMLOG_WIDTH = 0.05
_MAX_UNSCALED_MAGNITUDE = 100.0
_RADIUS = 2.0
# A scaled entry is fitted again once its range is this many times what it was.
_MAX_RANGE_GROWTH = 2.0
# Smaller rewards are lost between two-hot bins, and the returns of larger ones overflow the bins. A small cost per
# step, before any goal is reached, is within this range.
_MIN_UNSCALED_REWARD = 1e-3
_MAX_UNSCALED_REWARD = 1e6
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False)
class ObsScaling:
    """The change of units `(x - centre) / radius`, in float64, for each entry of an observation's vector part."""

    centre: np.ndarray
    radius: np.ndarray

    @staticmethod
    def identity(width: int) -> "ObsScaling":
        return ObsScaling(np.zeros(width), np.ones(width))

    @property
    def is_scaled(self) -> np.ndarray:
        return (self.centre != 0) | (self.radius != 1)

    def apply(self, vectors: np.ndarray) -> np.ndarray:
        """Scale, and only then round to float32, which may have too few digits for the original numbers."""
        scaled = (vectors - self.centre) / self.radius
        return scaled.clip(-_MAX_FLOAT32, _MAX_FLOAT32).astype(np.float32)

    def invert(self, scaled: np.ndarray) -> np.ndarray:
        return scaled * self.radius + self.centre

    def refit(self, low: np.ndarray, high: np.ndarray, *, is_untrained: bool) -> "ObsScaling":
        """A scaling for entries that range from `low` to `high`. All are made 4 wide, unless wider and symlog suits.

        A change of units undoes what has been learned about an entry. So once the networks are trained, its scaling
        changes only if they cannot resolve it, or if its range has outgrown the scaling.
        """
        centre = low / 2 + high / 2
        radius = high / 2 - low / 2
        is_constant = radius == 0
        suits_symlog = ~_is_narrow_in_symlog(low, high) & (radius <= _MAX_UNSCALED_MAGNITUDE)
        # An entry that is mostly 0, as in a one-hot vector, stays so.
        new_centre = np.where((low <= 0) & (high >= 0) | suits_symlog & (radius >= _RADIUS), 0, centre)
        # A constant may turn out to be a flag, of 0 or 1.
        stretched = np.where(is_constant, 0.5, radius) / _RADIUS
        new_radius = np.where(suits_symlog, np.minimum(stretched, 1), stretched)

        is_unresolved = _is_narrow_in_symlog(self.apply(low), self.apply(high)) & ~is_constant
        is_outgrown = self.is_scaled & (radius > _MAX_RANGE_GROWTH * _RADIUS * self.radius)
        changes = is_untrained | is_unresolved | is_outgrown
        return ObsScaling(np.where(changes, new_centre, self.centre), np.where(changes, new_radius, self.radius))

    def to_tensors(self) -> Tensors:
        """The arrays to save, of which the identity has none."""
        return {"scaling.centre": self.centre, "scaling.radius": self.radius} if self.is_scaled.any() else {}

    @staticmethod
    def from_tensors(saved: Tensors, width: int) -> "ObsScaling":
        if not any(name.startswith("scaling.") for name in saved):
            return ObsScaling.identity(width)
        return ObsScaling(saved["scaling.centre"].reshape(width), saved["scaling.radius"].reshape(width))


def _is_narrow_in_symlog(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    low = np.sign(low) * np.log1p(np.abs(low))
    high = np.sign(high) * np.log1p(np.abs(high))
    return high - low < _MIN_SYMLOG_WIDTH * np.maximum(1, np.square((low + high) / 2))


def refit_reward_unit(unit: float, max_abs_reward: float) -> float:
    """The number to divide rewards by. The current `unit` is kept for as long as it suits the largest reward."""
    if max_abs_reward == 0 or _MIN_UNSCALED_REWARD <= max_abs_reward / unit <= _MAX_UNSCALED_REWARD:
        return unit
    return 1.0 if _MIN_UNSCALED_REWARD <= max_abs_reward <= _MAX_UNSCALED_REWARD else max_abs_reward


class ObsArrays(NamedTuple):
    """N observations as the world model reads them. A part that the space lacks has a last axis of size 0."""

    vector: np.ndarray
    """(N, vector_width): all real numbers but the images', scaled."""
    discrete: np.ndarray
    """(N, discrete dimensions): class indices, from 0."""
    image: np.ndarray
    """(N, resolution, resolution, channels): all images' bytes, stacked along the channels."""


class ObsPreprocessor:
    """Converts a space's observations to the form that the replay buffer stores, and from that to `ObsArrays`."""

    def __init__(self, layout: Layout, max_resolution: int) -> None:
        self.layout = layout
        leaves = dict(enumerate(layout.leaves))
        image_shapes = {i: image_shape(leaf) for i, leaf in leaves.items() if is_image(leaf)}
        self._vector_indices = [i for i, leaf in leaves.items() if leaf.is_continuous and i not in image_shapes]
        self._discrete_indices = [i for i, leaf in leaves.items() if not leaf.is_continuous]
        self.vector_width = sum(math.prod(leaves[i].shape) for i in self._vector_indices)
        self.discrete_sizes: list[int] = layout.choice_sizes.tolist()

        self.has_images = bool(image_shapes)
        self.channels = sum(shape[2] for shape in image_shapes.values())
        self.resolution = 0
        if self.has_images:
            longest_side = max(max(shape[:2]) for shape in image_shapes.values())
            self.resolution = min([max_resolution, *(side for side in IMAGE_SIZES if side >= longest_side)])
        self.image_fields = {
            i: ImageField(leaves[i], (self.resolution, self.resolution, shape[2])) for i, shape in image_shapes.items()
        }

    def vector_names(self) -> list[str]:
        """A name for each entry of the vector part, such as `observation['gauge'][1]`."""
        leaves = [self.layout.leaves[i] for i in self._vector_indices]
        return [f"{leaf.name}{list(index) or ''}" for leaf in leaves for index in np.ndindex(leaf.shape)]

    def to_stored(self, obs: Leaves) -> Leaves:
        """Copy N observations, with each image resized to (N, resolution, resolution, channels) bytes."""
        stored = []
        for i, (values, leaf) in enumerate(zip(obs, self.layout.leaves, strict=True)):
            if i in self.image_fields:
                stored.append(np.array(self.image_fields[i].resize(values), order="C"))
            else:
                stored.append(values.astype(leaf.dtype))
        return stored

    def from_stored(self, stored: Leaves) -> Leaves:
        """Give stored images back their space's axis order and range, though not their original size."""
        obs = list(stored)
        for i in self.image_fields:
            leaf, pixels = self.layout.leaves[i], stored[i]
            if len(leaf.shape) == 2:
                pixels = pixels[..., 0]
            elif is_channel_first(leaf):
                pixels = np.moveaxis(pixels, 3, 1)
            obs[i] = (pixels * (leaf.space.high.max() / 255)).astype(leaf.dtype)
        return obs

    def vector_range(self, stored: Leaves) -> np.ndarray:
        """(2, vector_width): the minimum and maximum of each entry of the vector part, over N stored observations."""
        ranges = [np.array([stored[i].min(axis=0), stored[i].max(axis=0)]).reshape(2, -1) for i in self._vector_indices]
        return _concatenate(ranges, (2,), np.float64)

    def model_inputs(self, stored: Leaves, scaling: ObsScaling) -> ObsArrays:
        """Gather N stored observations into new arrays for the encoder."""
        count = len(stored[0])
        vectors = [stored[i].reshape(count, -1) for i in self._vector_indices]
        classes = [stored[i].reshape(count, -1) - self.layout.leaves[i].starts for i in self._discrete_indices]
        images = [stored[i] for i in self.image_fields]
        return ObsArrays(
            vector=scaling.apply(_concatenate(vectors, (count,), np.float64)),
            discrete=_concatenate([part.astype(np.int64) for part in classes], (count,), np.int64),
            image=_concatenate(images, (count, self.resolution, self.resolution), np.uint8),
        )


def _concatenate(parts: list[np.ndarray], leading_shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Concatenate along the last axis, which has size 0 if there are no parts."""
    return np.concatenate([np.empty((*leading_shape, 0), dtype), *parts], axis=-1, dtype=dtype)
