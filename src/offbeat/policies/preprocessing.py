"""What a policy does to observations before a network reads them: images become bytes, and frames are stacked.

The result is what the policy *sees*: the other leaves in their own dtype and order, then the images, each
(frames, height, width, channels). With one frame and no image, that is the observation itself.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from offbeat.envs.images import channel_last, image_shape, is_image
from offbeat.envs.layout import Layout, Leaf, Leaves

LUMINANCE = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True)
class Preprocessing:
    frames: int = 1
    images: bool = True
    image_size: int | None = None
    """An image's longer sides are scaled down to this."""
    atari: bool = False
    """Images turn grey, and a game is stepped as `offbeat.envs.atari` says."""


@dataclass(frozen=True, eq=False)
class ImageField:
    """An image leaf, and how it is shrunk."""

    leaf: Leaf
    shape: tuple[int, ...]
    """(height, width, channels), afterwards."""

    @cached_property
    def gain(self) -> float:
        return 255 / float(self.leaf.space.high.max())

    @cached_property
    def turns_grey(self) -> bool:
        return self.shape[2] < image_shape(self.leaf)[2]

    @cached_property
    def scalers(self) -> tuple[np.ndarray, np.ndarray] | None:
        """`rows @ image @ columns` is the smaller image."""
        (height, width, _), (rows, columns, _) = image_shape(self.leaf), self.shape
        return None if (height, width) == (rows, columns) else (_areas(rows, height), _areas(columns, width).T.copy())

    def shrunk(self, values: np.ndarray) -> np.ndarray:
        pixels = channel_last(values, self.leaf)
        if pixels.dtype == np.uint8 and pixels.shape[1:] == self.shape and self.gain == 1:
            return pixels
        result = np.empty((len(values), *self.shape), np.uint8)
        for index, own in enumerate(pixels):  # one by one, which stays in the cache
            own = own.astype(np.float32)
            own = (own.reshape(-1, 3) @ LUMINANCE).reshape(*own.shape[:2], 1) if self.turns_grey else own
            if self.scalers is not None:
                own = (self.scalers[0] @ own.transpose(2, 0, 1) @ self.scalers[1]).transpose(1, 2, 0)
            result[index] = np.rint((own * np.float32(self.gain)).clip(0, 255))
        return result


class ObsPreprocessor:
    def __init__(self, obs: Layout, preprocessing: Preprocessing) -> None:
        self.obs, self.frames = obs, preprocessing.frames
        is_picture = [preprocessing.images and is_image(leaf) for leaf in obs.leaves]
        self.order = sorted(range(len(obs.leaves)), key=is_picture.__getitem__)
        """For each leaf that is seen, its place in the observation."""
        leaves = [obs.leaves[index] for index in self.order]
        self.image_fields = [_picture(leaf, preprocessing) for leaf in itertools.compress(obs.leaves, is_picture)]
        self.is_identity = self.frames == 1 and not self.image_fields
        self.vectors = _stacked_layout(obs, leaves[: len(leaves) - len(self.image_fields)], self.frames)
        images = (
            replace(own.leaf, shape=(self.frames, *own.shape), dtype=np.dtype(np.uint8)) for own in self.image_fields
        )
        self.seen = replace(obs, leaves=(*self.vectors.leaves, *images))

    def frames_of(self, obs: Leaves) -> Leaves:
        """n observations, in the order and the form in which each of their frames is seen."""
        leaves, vectors = [obs[index] for index in self.order], len(self.vectors.leaves)
        return [*leaves[:vectors], *map(ImageField.shrunk, self.image_fields, leaves[vectors:])]

    def see(self, obs: Leaves, earlier: Leaves | None, first: np.ndarray) -> Leaves:
        """`earlier` is what was seen a step ago. An episode's `first` observation stands in for those before it."""
        if self.is_identity:
            return obs
        seen = []
        for index, (frame, leaf) in enumerate(zip(self.frames_of(obs), self.seen.leaves, strict=True)):
            stack = np.empty((len(frame), self.frames, *frame.shape[1:]), frame.dtype)
            if earlier is None or self.frames == 1:
                stack[:] = frame[:, None]
            else:
                stack[:, :-1], stack[:, -1] = earlier[index][:, 1:], frame
                stack[first] = frame[first, None]
            seen.append(stack.reshape(len(frame), *leaf.shape))
        return seen

    def flatten(self, seen: Leaves) -> tuple[np.ndarray, np.ndarray]:
        """All but the images, as `Layout.flatten` gives them."""
        return self.vectors.flatten(seen)

    def images(self, seen: Leaves) -> tuple[np.ndarray, ...]:
        return tuple(seen[len(self.vectors.leaves) :])


def _picture(leaf: Leaf, preprocessing: Preprocessing) -> ImageField:
    height, width, channels = image_shape(leaf)
    sides = (min(side, preprocessing.image_size or side) for side in (height, width))
    return ImageField(leaf, (*sides, 1 if preprocessing.atari and channels == 3 else channels))


def _areas(new: int, old: int) -> np.ndarray:
    """(new, old): the share of each new pixel that each old one covers."""
    edges, pixels = np.arange(new + 1)[:, None] * old / new, np.arange(old)
    overlaps = np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)
    return (overlaps.clip(0) * new / old).astype(np.float32)


def _stacked_layout(obs: Layout, leaves: list[Leaf], frames: int) -> Layout:
    stacked, used = [], {True: 0, False: 0}
    for leaf in leaves:
        shape, first = (frames, *leaf.shape) if frames > 1 else leaf.shape, used[leaf.is_continuous]
        used[leaf.is_continuous] += math.prod(shape)
        sizes, starts = np.tile(leaf.sizes, frames), np.tile(leaf.starts, frames)
        stacked.append(
            replace(leaf, shape=shape, columns=slice(first, used[leaf.is_continuous]), sizes=sizes, starts=starts)
        )
    return replace(obs, leaves=tuple(stacked))
