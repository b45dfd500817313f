"""Raw actions to the environment's, and back.

A continuous column with two bounds maps [-1, 1] onto them. Any other is passed on as it is. Both are
then clipped, and rounded if the Box holds integers. A choice gets its space's start added.
"""

from collections.abc import Callable

import numpy as np

from offbeat.envs.layout import Layout, Leaf, Leaves

# Simulators often write the largest float for "no bound", and stretching [-1, 1] to that is useless.
LARGEST_REAL_BOUND = 1e9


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
    bounded = np.maximum(np.abs(low), np.abs(high)) <= LARGEST_REAL_BOUND
    low, high = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
    return (high + low) / 2, (high - low) / 2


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
