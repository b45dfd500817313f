"""Preprocessing observations for a network: resizing images, stacking frames, and normalising the other features.

`ObsPreprocessor`'s output has the other leaves first, in their original dtype and order, then the images, each uint8
(frames, height, width, channels). With one frame and no image, it is the observation itself.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from offbeat.envs.layout import Layout, Leaf, Leaves, channel_last, image_shape, is_image
from offbeat.ranks import ALONE, Ranks
from offbeat.storage import Tensors

FEATURE_CLIP = 10.0
# The floor on the standard deviation is relative to the mean, so that no unit is too small to learn from, while the
# rounding in a constant column stays near 0. The absolute floor only keeps a column of zeros finite.
MIN_RELATIVE_STD = 1e-12
MIN_STD = 1e-60
_FORMAT_1_VARIANCE_FLOOR = 1e-12
LUMINANCE = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True)
class Preprocessing:
    """The preprocessing settings that a policy file stores."""

    frames: int = 1
    images: bool = True
    image_size: int | None = None
    """Any side of an image that is longer than this is scaled down to it."""
    atari: bool = False
    """Images are converted to greyscale, and a game is stepped as `offbeat.envs.atari` says."""


@dataclass(frozen=True, eq=False)
class ImageField:
    """A leaf of the observation that is an image, and how it is resized."""

    leaf: Leaf
    shape: tuple[int, ...]
    """(height, width, channels) after preprocessing."""

    @cached_property
    def gain(self) -> float:
        """The factor that maps the leaf's values onto 0 to 255."""
        return 255 / float(self.leaf.space.high.max())

    @cached_property
    def converts_to_grey(self) -> bool:
        return self.shape[2] < image_shape(self.leaf)[2]

    @cached_property
    def resize_matrices(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The matrices that resize an image as `left @ image @ right`, or None if its size stays."""
        old_height, old_width, _ = image_shape(self.leaf)
        height, width, _ = self.shape
        if (height, width) == (old_height, old_width):
            return None
        return _area_weights(height, old_height), _area_weights(width, old_width).T.copy()

    def resize(self, values: np.ndarray) -> np.ndarray:
        """Convert a batch of images to uint8, channels last, in the target shape."""
        pixels = channel_last(values, self.leaf)
        if pixels.dtype == np.uint8 and pixels.shape[1:] == self.shape and self.gain == 1:
            return pixels
        result = np.empty((len(values), *self.shape), np.uint8)
        for index, image in enumerate(pixels):  # one by one, which stays in the cache
            image = image.astype(np.float32)
            if self.converts_to_grey:
                image = (image.reshape(-1, 3) @ LUMINANCE).reshape(*image.shape[:2], 1)
            if self.resize_matrices is not None:
                left, right = self.resize_matrices
                image = (left @ image.transpose(2, 0, 1) @ right).transpose(1, 2, 0)
            result[index] = np.rint((image * np.float32(self.gain)).clip(0, 255))
        return result


class ObsPreprocessor:
    """Resizes images and stacks frames, for batches of observations. The caller keeps the stacks."""

    def __init__(self, obs: Layout, preprocessing: Preprocessing) -> None:
        self.obs, self.frames = obs, preprocessing.frames
        vector_indices, image_indices = [], []
        for index, leaf in enumerate(obs.leaves):
            if preprocessing.images and is_image(leaf):
                image_indices.append(index)
            else:
                vector_indices.append(index)

        self.order = vector_indices + image_indices
        """For each leaf of the output, its index in the observation."""
        self.image_fields = [_image_field(obs.leaves[index], preprocessing) for index in image_indices]
        self.is_identity = self.frames == 1 and not self.image_fields
        self.vectors = _stacked_layout(obs, [obs.leaves[index] for index in vector_indices], self.frames)
        """The layout of the output's leaves that are not images."""
        image_leaves = [
            replace(image.leaf, shape=(self.frames, *image.shape), dtype=np.dtype(np.uint8))
            for image in self.image_fields
        ]
        self.output_layout = replace(obs, leaves=(*self.vectors.leaves, *image_leaves))
        """The layout of the whole output."""

    def to_frames(self, obs: Leaves) -> Leaves:
        """Convert a batch of observations to single frames: the leaves in the output's order, with images resized."""
        leaves, n_vectors = [obs[index] for index in self.order], len(self.vectors.leaves)
        return [*leaves[:n_vectors], *map(ImageField.resize, self.image_fields, leaves[n_vectors:])]

    def process(self, obs: Leaves, previous: Leaves | None, first: np.ndarray) -> Leaves:
        """Preprocess `obs` and push it onto the `previous` output. An episode's `first` observation fills its stack."""
        if self.is_identity:
            return obs
        stacks = []
        for index, (frame, leaf) in enumerate(zip(self.to_frames(obs), self.output_layout.leaves, strict=True)):
            stack = np.empty((len(frame), self.frames, *frame.shape[1:]), frame.dtype)
            if previous is None or self.frames == 1:
                stack[:] = frame[:, None]
            else:
                stack[:, :-1], stack[:, -1] = previous[index][:, 1:], frame
                stack[first] = frame[first, None]
            stacks.append(stack.reshape(len(frame), *leaf.shape))
        return stacks

    def flatten(self, stacked_obs: Leaves) -> tuple[np.ndarray, np.ndarray]:
        """The continuous and the discrete columns of everything but the images."""
        return self.vectors.flatten(stacked_obs)

    def images(self, stacked_obs: Leaves) -> tuple[np.ndarray, ...]:
        return tuple(stacked_obs[len(self.vectors.leaves) :])


def _image_field(leaf: Leaf, preprocessing: Preprocessing) -> ImageField:
    height, width, channels = image_shape(leaf)
    if preprocessing.image_size:
        height, width = min(height, preprocessing.image_size), min(width, preprocessing.image_size)
    if preprocessing.atari and channels == 3:
        channels = 1
    return ImageField(leaf, (height, width, channels))


def _area_weights(new_size: int, old_size: int) -> np.ndarray:
    """(new size, old size): the fraction of each new pixel that each old one covers."""
    edges, pixels = np.arange(new_size + 1)[:, None] * old_size / new_size, np.arange(old_size)
    overlaps = np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)
    return (overlaps.clip(0) * new_size / old_size).astype(np.float32)


def _stacked_layout(obs: Layout, leaves: list[Leaf], frames: int) -> Layout:
    """The layout of `leaves` once each holds `frames` observations."""
    stacked = []
    next_column = {True: 0, False: 0}  # continuous and discrete columns are counted apart
    for leaf in leaves:
        shape = (frames, *leaf.shape) if frames > 1 else leaf.shape
        start = next_column[leaf.is_continuous]
        stop = next_column[leaf.is_continuous] = start + math.prod(shape)
        sizes, starts = np.tile(leaf.sizes, frames), np.tile(leaf.starts, frames)
        stacked.append(replace(leaf, shape=shape, columns=slice(start, stop), sizes=sizes, starts=starts))
    return replace(obs, leaves=tuple(stacked))


@dataclass(frozen=True, eq=False)
class RunningMeanStd:
    """The running mean and variance of each column. It is immutable, so whoever holds one holds it frozen."""

    mean: np.ndarray
    var: np.ndarray
    count: int = 0
    saved_scale: np.ndarray | None = None
    """The scale in the file that this was read from, so that a stored policy acts as it did when it was saved."""

    @staticmethod
    def identity(n_columns: int) -> "RunningMeanStd":
        return RunningMeanStd(np.zeros(n_columns), np.ones(n_columns))

    def with_constants_unscaled(self) -> "RunningMeanStd":
        """For moments that will never be updated, so that a column which was constant stays small if it changes."""
        is_constant = np.sqrt(self.var) <= MIN_RELATIVE_STD * np.abs(self.mean)
        return RunningMeanStd(self.mean, np.where(is_constant, 1.0, self.var), self.count)

    @cached_property
    def scale(self) -> np.ndarray:
        """What each centred column is multiplied by: the reciprocal of its standard deviation."""
        if self.saved_scale is not None:
            return self.saved_scale
        return 1 / np.hypot(np.sqrt(self.var), MIN_RELATIVE_STD * np.abs(self.mean) + MIN_STD)

    def combine(self, batch: np.ndarray, ranks: Ranks = ALONE) -> "RunningMeanStd":
        """New statistics that also cover every rank's `batch`, (batch size, columns), by Chan's parallel formula."""
        batch_mean, batch_var, batch_size = mean_and_variance(batch, ranks)
        total = self.count + batch_size
        fraction, delta = batch_size / total, batch_mean - self.mean
        var = (1 - fraction) * self.var + fraction * batch_var + fraction * (1 - fraction) * delta**2
        return RunningMeanStd(self.mean + fraction * delta, var, total)

    def tensors(self) -> Tensors:
        return {"mean": self.mean, "var": self.var, "scale": self.scale, "count": np.array(self.count, np.int64)}

    @staticmethod
    def from_tensors(tensors: Tensors) -> "RunningMeanStd":
        scale = tensors["scale"] if "scale" in tensors else 1 / np.sqrt(tensors["var"] + _FORMAT_1_VARIANCE_FLOOR)
        return RunningMeanStd(tensors["mean"], tensors["var"], int(tensors["count"]), scale)


def mean_and_variance(batch: np.ndarray, ranks: Ranks = ALONE) -> tuple[np.ndarray, np.ndarray, int]:
    """Of each column of `batch`, (batch size, columns), joined with the other ranks'. Then the joined size."""
    sums = ranks.sum(np.append(np.einsum("ij->j", batch), len(batch)))
    mean, count = sums[:-1] / sums[-1], int(sums[-1])
    centred = batch - mean
    return mean, ranks.sum(np.einsum("ij,ij->j", centred, centred)) / count, count


def encode_features(
    layout: Layout, normaliser: RunningMeanStd | None, continuous: np.ndarray, discrete: np.ndarray
) -> np.ndarray:
    """The float32 (batch size, layout.width) features: normalised, clipped Box columns, then one-hot discrete ones."""
    result = np.zeros((len(continuous), layout.width), np.float32)
    if normaliser is not None:
        continuous = ((continuous - normaliser.mean) * normaliser.scale).clip(-FEATURE_CLIP, FEATURE_CLIP)
    result[:, : layout.n_continuous] = continuous
    if discrete.size:
        np.put_along_axis(result, discrete + layout.choice_offsets[:-1], 1.0, axis=1)
    return result
