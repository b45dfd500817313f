"""Raw actions to the environment's, and back.

A continuous column with two bounds maps [-1, 1] onto them. Any other is passed on as it is. Both are
then clipped, and rounded if the Box holds integers. A choice gets its space's start added.
"""

from collections.abc import Callable

import numpy as np

from offbeat.envs.layout import Layout, Leaf, Leaves
from offbeat.errors import InputError, notify

# Simulators often write the largest float for "no bound", and stretching [-1, 1] to that is useless.
LARGEST_REAL_BOUND = 1e9
_LEAST_SURE_INFINITY = 1e18
# Beyond this, float32 cannot tell a sample from the mean well enough for its log-probability.
_FARTHEST_UNSCALED_RANGE = 1e5


class ActionMap:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._converters = [
            _to_box(leaf) if leaf.is_continuous else _to_choices(leaf, layout.n_continuous) for leaf in layout.leaves
        ]

    def to_env(self, raw: np.ndarray) -> Leaves:
        """(n, action columns) to new arrays that the environment accepts."""
        return [convert(raw) for convert in self._converters]

    def to_raw(self, actions: Leaves) -> np.ndarray:
        continuous, choices = self._layout.flatten(actions)
        for leaf in self._layout.leaves:
            if leaf.is_continuous:
                centre, radius = centre_and_radius(leaf)
                continuous[:, leaf.columns] = (continuous[:, leaf.columns] - centre) / np.where(radius, radius, 1)
        return np.concatenate([continuous, choices], axis=1, dtype=np.float32)


def centre_and_radius(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    low, high = bounds(leaf)
    bounded = _is_scaled(leaf)
    low, high = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
    return (high + low) / 2, (high - low) / 2


def nearest_to_zero(layout: Layout) -> np.ndarray:
    """For each continuous column, the raw action nearest to 0 that its bounds do not clip."""
    nearest = np.zeros(layout.n_continuous)
    for leaf in layout.leaves:
        if leaf.is_continuous:
            nearest[leaf.columns] = np.where(_is_scaled(leaf), 0.0, np.clip(0.0, *bounds(leaf)))
    return nearest


def check_explorable(layout: Layout) -> None:
    """An unscaled action is explored in steps of about 1, which are lost in a huge range."""
    if np.abs(nearest_to_zero(layout)).max(initial=0) > _FARTHEST_UNSCALED_RANGE:
        raise InputError(
            f"The action space {layout.space} lies far from 0, and lacks two bounds within {LARGEST_REAL_BOUND:g} to "
            "scale it by. Give it such bounds, in a larger unit if need be."
        )
    for leaf in layout.leaves:
        if leaf.is_continuous and not _is_scaled(leaf).all() and np.abs(bounds(leaf)).max() < _LEAST_SURE_INFINITY:
            notify(
                f"{leaf.name} has a bound beyond {LARGEST_REAL_BOUND:g}, which is taken to mean that it has none, so "
                "it is explored in steps of about 1. If the bound is real, use a larger unit."
            )


def _is_scaled(leaf: Leaf) -> np.ndarray:
    return np.abs(bounds(leaf)).max(axis=0) <= LARGEST_REAL_BOUND


def change_of_bounds(old: Layout, new: Layout) -> tuple[np.ndarray, np.ndarray]:
    """The scale and shift that turn raw actions for `old` into those that mean the same for `new`."""

    def of_columns(layout: Layout) -> np.ndarray:
        boxes = [centre_and_radius(leaf) for leaf in layout.leaves if leaf.is_continuous]
        centre, radius = np.concatenate([np.empty((2, 0)), *boxes], axis=1)
        return np.array([centre, np.where(radius, radius, 1)])

    (old_centre, old_radius), (centre, radius) = of_columns(old), of_columns(new)
    return old_radius / radius, (old_centre - centre) / radius


def bounds(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    return leaf.space.low.astype(np.float64).ravel(), leaf.space.high.astype(np.float64).ravel()


def _to_box(leaf: Leaf) -> Callable[[np.ndarray], np.ndarray]:
    (centre, radius), (low, high) = centre_and_radius(leaf), bounds(leaf)
    columns, shape, dtype = leaf.columns, (-1, *leaf.shape), leaf.dtype

    def convert(raw: np.ndarray) -> np.ndarray:
        values = np.minimum(np.maximum(raw[:, columns] * radius + centre, low), high)
        return (values if dtype.kind == "f" else np.rint(values)).astype(dtype).reshape(shape)

    return convert


def _to_choices(leaf: Leaf, first_choice: int) -> Callable[[np.ndarray], np.ndarray]:
    first, last = first_choice + leaf.columns.start, first_choice + leaf.columns.stop
    shape, dtype, starts = (-1, *leaf.shape), leaf.dtype, leaf.starts
    if not leaf.shape and not starts.any():
        return lambda raw: raw[:, first].astype(dtype)  # the usual Discrete, at a quarter of the cost
    return lambda raw: (raw[:, first:last].astype(np.int64) + starts).astype(dtype).reshape(shape)
