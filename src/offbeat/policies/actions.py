"""Converting between a policy's raw actions and the environment's.

A continuous column with two finite bounds maps [-1, 1] onto them, and any other is passed on unscaled. Both are then
clipped, and rounded if the Box holds integers. A discrete action's index gets its space's `start` added.
"""

from collections.abc import Callable

import numpy as np

from offbeat.envs.layout import Layout, Leaf, Leaves
from offbeat.errors import InputError, notify

# Simulators often write the largest float for "no bound", and stretching [-1, 1] to that is useless.
MAX_FINITE_BOUND = 1e9
_MIN_OBVIOUS_INFINITY = 1e18
# Beyond this, float32 cannot tell a sample from the mean well enough for its log-probability.
_MAX_UNSCALED_OFFSET = 1e5


class ActionMap:
    """Converts batches of actions between the policy's raw form and the action space's.

    `env_layout` has other bounds and dtypes that the actions must also keep to.
    """

    def __init__(self, layout: Layout, env_layout: Layout | None = None) -> None:
        self._layout = layout
        self._converters = [
            _box_converter(leaf, env_leaf) if leaf.is_continuous else _discrete_converter(leaf, layout.n_continuous)
            for leaf, env_leaf in zip(layout.leaves, (env_layout or layout).leaves, strict=True)
        ]

    def to_env(self, raw: np.ndarray) -> Leaves:
        """Convert raw actions, (batch size, action columns), to new arrays that the environment accepts."""
        return [convert(raw) for convert in self._converters]

    def to_raw(self, actions: Leaves) -> np.ndarray:
        """Convert the environment's actions to raw ones: float32, (batch size, action columns)."""
        continuous, discrete = self._layout.flatten(actions)
        for leaf in self._layout.leaves:
            if leaf.is_continuous:
                centre, radius = centre_and_radius(leaf)
                continuous[:, leaf.columns] = (continuous[:, leaf.columns] - centre) / np.where(radius, radius, 1)
        return np.concatenate([continuous, discrete], axis=1, dtype=np.float32)


def centre_and_radius(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """For each column of a Box, the terms of `action = raw * radius + centre`. An unscaled one has 0 and 1."""
    low, high = bounds(leaf)
    is_scaled = _is_scaled(leaf)
    low, high = np.where(is_scaled, low, -1.0), np.where(is_scaled, high, 1.0)
    return (high + low) / 2, (high - low) / 2


def nearest_to_zero(layout: Layout) -> np.ndarray:
    """For each continuous column, the raw action nearest to 0 that its bounds do not clip."""
    nearest = np.zeros(layout.n_continuous)
    for leaf in layout.leaves:
        if leaf.is_continuous:
            nearest[leaf.columns] = np.where(_is_scaled(leaf), 0.0, np.clip(0.0, *bounds(leaf)))
    return nearest


def raw_bounds(layout: Layout) -> np.ndarray:
    """(2, continuous columns), float32: the raw actions beyond which the environment's are clipped."""
    limits = np.zeros((2, layout.n_continuous), np.float32)
    for leaf in layout.leaves:
        if leaf.is_continuous:
            unscaled = np.clip(bounds(leaf), -_MIN_OBVIOUS_INFINITY, _MIN_OBVIOUS_INFINITY)
            limits[:, leaf.columns] = np.where(_is_scaled(leaf), [[-1.0], [1.0]], unscaled)
    return limits


def check_explorable(layout: Layout) -> None:
    """Refuse or warn of a huge unscaled Box, whose exploration in steps of about 1 would be lost in its range."""
    if np.abs(nearest_to_zero(layout)).max(initial=0) > _MAX_UNSCALED_OFFSET:
        raise InputError(
            f"The action space {layout.space} lies far from 0, and lacks two bounds within {MAX_FINITE_BOUND:g} to "
            "scale it by. Give it such bounds, in a larger unit if need be."
        )
    for leaf in layout.leaves:
        is_unscaled = leaf.is_continuous and not _is_scaled(leaf).all()
        if is_unscaled and np.abs(bounds(leaf)).max() < _MIN_OBVIOUS_INFINITY:
            notify(
                f"{leaf.name} has a bound beyond {MAX_FINITE_BOUND:g}, which is taken to mean that it has none, so "
                "it is explored in steps of about 1. If the bound is real, use a larger unit."
            )


def first_unbounded(layout: Layout) -> Leaf | None:
    """The first Box that has a column without two bounds to map [-1, 1] onto."""
    return next((leaf for leaf in layout.leaves if leaf.is_continuous and not _is_scaled(leaf).all()), None)


def off_policy_algo_for(layout: Layout) -> str | None:
    """The off-policy algorithm that can act in this space, if either can."""
    if not layout.n_continuous:
        return "dqn"
    return None if layout.options or first_unbounded(layout) else "sac"


def _is_scaled(leaf: Leaf) -> np.ndarray:
    """For each column of a Box, whether it has two bounds to map [-1, 1] onto."""
    return np.abs(bounds(leaf)).max(axis=0) <= MAX_FINITE_BOUND


def centres_and_radii(layout: Layout) -> np.ndarray:
    """(2, continuous columns): `centre_and_radius` of every Box, with 1 for a radius of 0."""
    boxes = [centre_and_radius(leaf) for leaf in layout.leaves if leaf.is_continuous]
    centre, radius = np.concatenate([np.empty((2, 0)), *boxes], axis=1)
    return np.array([centre, np.where(radius, radius, 1)])


def change_of_bounds(old: Layout, new: Layout) -> tuple[np.ndarray, np.ndarray]:
    """The scale and shift that turn raw actions for `old` into those that mean the same for `new`."""
    old_centre, old_radius = centres_and_radii(old)
    new_centre, new_radius = centres_and_radii(new)
    return old_radius / new_radius, (old_centre - new_centre) / new_radius


def bounds(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """A Box's lower and upper bounds, as flat float64 arrays."""
    return leaf.space.low.astype(np.float64).ravel(), leaf.space.high.astype(np.float64).ravel()


def _box_converter(leaf: Leaf, env_leaf: Leaf) -> Callable[[np.ndarray], np.ndarray]:
    centre, radius = centre_and_radius(leaf)
    low, high = bounds(env_leaf)
    columns, shape, dtype = leaf.columns, (-1, *leaf.shape), env_leaf.dtype

    def convert(raw: np.ndarray) -> np.ndarray:
        values = np.minimum(np.maximum(raw[:, columns] * radius + centre, low), high)
        return (values if dtype.kind == "f" else np.rint(values)).astype(dtype).reshape(shape)

    return convert


def _discrete_converter(leaf: Leaf, n_continuous: int) -> Callable[[np.ndarray], np.ndarray]:
    first, last = n_continuous + leaf.columns.start, n_continuous + leaf.columns.stop
    shape, dtype, starts = (-1, *leaf.shape), leaf.dtype, leaf.starts
    if not leaf.shape and not starts.any():
        return lambda raw: raw[:, first].astype(dtype)  # a plain Discrete, at a quarter of the cost
    return lambda raw: (raw[:, first:last].astype(np.int64) + starts).astype(dtype).reshape(shape)
