"""Which leaves of an observation are images, and where their channels are."""

import numpy as np

from offbeat.envs.layout import Layout, Leaf

MIN_IMAGE_SIDE = 16
MAX_IMAGE_CHANNELS = 12


def is_image(leaf: Leaf) -> bool:
    """Whether the leaf is a grid of pixels in [0, 1] or [0, 255]. A small or unbounded grid counts as a vector."""
    if not leaf.is_continuous or len(leaf.shape) not in (2, 3):
        return False
    height, width, channels = image_shape(leaf)
    has_pixel_bounds = (leaf.space.low == 0).all() and set(np.unique(leaf.space.high)) in ({1}, {255})
    return bool(has_pixel_bounds) and min(height, width) >= MIN_IMAGE_SIDE and channels <= MAX_IMAGE_CHANNELS


def image_scales(obs: Layout) -> list[float]:
    """Each leaf's maximum pixel value, or 0 if it is not an image."""
    return [float(leaf.space.high.max()) if is_image(leaf) else 0.0 for leaf in obs.leaves]


def is_channel_first(leaf: Leaf) -> bool:
    return len(leaf.shape) == 3 and leaf.shape[0] < leaf.shape[2]


def image_shape(leaf: Leaf) -> tuple[int, ...]:
    """An image leaf's (height, width, channels)."""
    return channel_last(np.empty((0, *leaf.shape)), leaf).shape[1:]


def channel_last(values: np.ndarray, leaf: Leaf) -> np.ndarray:
    """A batch of the leaf's images, viewed as (batch, height, width, channels)."""
    if len(leaf.shape) == 2:
        return values[..., None]
    return np.moveaxis(values, 1, 3) if is_channel_first(leaf) else values
