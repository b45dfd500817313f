"""Which observations are images, and those as bytes with the channels last."""

import numpy as np

from offbeat.envs.layout import Layout, Leaf

SMALLEST_SIDE = 16
_MOST_CHANNELS = 12


def is_image(leaf: Leaf) -> bool:
    """A grid of pixels, channel first or last. A smaller or unbounded grid is read as a vector."""
    if not leaf.is_continuous or len(leaf.shape) not in (2, 3):
        return False
    height, width, channels = image_shape(leaf)
    is_pixels = (leaf.space.low == 0).all() and set(np.unique(leaf.space.high)) in ({1}, {255})
    return bool(is_pixels) and min(height, width) >= SMALLEST_SIDE and channels <= _MOST_CHANNELS


def image_scales(obs: Layout) -> list[float]:
    """Each leaf's brightest value, or 0 if it is no image."""
    return [float(leaf.space.high.max()) if is_image(leaf) else 0.0 for leaf in obs.leaves]


def is_channel_first(leaf: Leaf) -> bool:
    return len(leaf.shape) == 3 and leaf.shape[0] < leaf.shape[2]


def image_shape(leaf: Leaf) -> tuple[int, ...]:
    """(height, width, channels)"""
    return channel_last(np.empty((0, *leaf.shape)), leaf).shape[1:]


def channel_last(values: np.ndarray, leaf: Leaf) -> np.ndarray:
    return values[..., None] if len(leaf.shape) == 2 else np.moveaxis(values, 1 if is_channel_first(leaf) else 3, 3)
