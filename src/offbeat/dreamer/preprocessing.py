"""Observations as the world model takes them: one vector, some choices, and one stack of images."""

import math
from typing import NamedTuple

import numpy as np

from offbeat.dreamer.scaling import Scaling
from offbeat.envs.images import image_shape, is_channel_first, is_image
from offbeat.envs.layout import Layout, Leaves
from offbeat.policies.preprocessing import ImageField

IMAGE_SIZES = (16, 32, 64)


class Sensed(NamedTuple):
    """Each has the observations' leading axes. What a space lacks has a last axis of 0."""

    vector: np.ndarray
    choices: np.ndarray
    image: np.ndarray
    """(..., side, side, channels) bytes."""


class ObsPreprocessor:
    def __init__(self, layout: Layout, largest_side: int) -> None:
        self.layout = layout
        self.images = [index for index, leaf in enumerate(layout.leaves) if is_image(leaf)]
        self._vectors = [i for i, leaf in enumerate(layout.leaves) if leaf.is_continuous and i not in self.images]
        self._choices = [index for index, leaf in enumerate(layout.leaves) if not leaf.is_continuous]
        shapes = [image_shape(layout.leaves[index]) for index in self.images]
        longest = max((max(shape[:2]) for shape in shapes), default=0)
        self.side = min([largest_side, *(side for side in IMAGE_SIZES if side >= longest)]) if shapes else 0
        self._pictures = {
            index: ImageField(layout.leaves[index], (self.side, self.side, shape[2]))
            for index, shape in zip(self.images, shapes, strict=True)
        }
        self.channels = sum(shape[2] for shape in shapes)
        self.vector_width = sum(math.prod(layout.leaves[index].shape) for index in self._vectors)
        self.choice_sizes: list[int] = layout.choice_sizes.tolist()

    def vector_names(self) -> list[str]:
        leaves = [self.layout.leaves[index] for index in self._vectors]
        return [f"{leaf.name}{list(at) or ''}" for leaf in leaves for at in np.ndindex(leaf.shape)]

    def shrink(self, obs: Leaves) -> Leaves:
        """New arrays for n observations, with images as the replay keeps them: (n, side, side, channels) bytes."""
        return [
            np.array(self._pictures[index].shrunk(values), order="C")
            if index in self.images
            else values.astype(leaf.dtype)
            for index, (values, leaf) in enumerate(zip(obs, self.layout.leaves, strict=True))
        ]

    def unshrink(self, kept: Leaves) -> Leaves:
        """With images back in their own channel order and range, though still at the smaller size."""
        obs = list(kept)
        for index in self.images:
            leaf, pixels = self.layout.leaves[index], kept[index]
            pixels = (
                pixels[..., 0] if len(leaf.shape) == 2 else np.moveaxis(pixels, 3, 1 if is_channel_first(leaf) else 3)
            )
            obs[index] = (pixels * (leaf.space.high.max() / 255)).astype(leaf.dtype)
        return obs

    def extremes(self, kept: Leaves) -> np.ndarray:
        """(2, vector_width): each column's lowest and highest value over n observations."""
        parts = [np.array([kept[index].min(axis=0), kept[index].max(axis=0)]).reshape(2, -1) for index in self._vectors]
        return np.concatenate([np.empty((2, 0)), *parts], axis=1)

    def sense(self, kept: Leaves, leading: tuple[int, ...], scaling: Scaling) -> Sensed:
        """`kept` has been through `shrink`."""

        def joined(parts: list[np.ndarray], dtype: type, *shape: int) -> np.ndarray:
            return np.concatenate([np.empty((*leading, *shape, 0), dtype), *parts], axis=-1, dtype=dtype)

        choices = [kept[index].reshape(*leading, -1) - self.layout.leaves[index].starts for index in self._choices]
        return Sensed(
            scaling.apply(joined([kept[index].reshape(*leading, -1) for index in self._vectors], np.float64)),
            joined([part.astype(np.int64) for part in choices], np.int64),
            joined([kept[index] for index in self.images], np.uint8, self.side, self.side),
        )
