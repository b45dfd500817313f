"""Nested Gymnasium spaces, flattened into a list of leaves, and which of those leaves are images.

Observations and actions share one flat form. A Box leaf becomes *continuous* columns. A Discrete, MultiDiscrete or
MultiBinary leaf becomes *choices*: categorical variables, each stored as the zero-based index of one of its *options*.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from offbeat.envs.spaces import Categories, is_text
from offbeat.errors import InputError

MIN_IMAGE_SIDE = 16
MAX_IMAGE_CHANNELS = 12

KeyPath = tuple[Any, ...]
"""The Dict keys and Tuple indices that lead from the root of a space to a leaf."""
Leaves = list[np.ndarray]
"""One array for each of a layout's leaves, all with the same leading axes."""


@dataclass(frozen=True, slots=True)
class Leaf:
    """A Box, Discrete, MultiDiscrete or MultiBinary within a nested space."""

    name: str
    """The expression that selects it, for messages: `observation['arm'][0]`."""
    path: KeyPath
    space: Any
    shape: tuple[int, ...]
    dtype: np.dtype
    is_continuous: bool
    columns: slice
    """Its position among the layout's continuous columns, or among its choices."""
    sizes: np.ndarray
    """The number of options of each of its choices."""
    starts: np.ndarray
    """The value that the environment uses for each choice's first option."""


@dataclass(frozen=True, eq=False)
class Layout:
    """A space as a list of leaves. It converts between the environment's nested values and flat arrays."""

    role: str
    """Either "observation" or "action"."""
    space: spaces.Space
    leaves: tuple[Leaf, ...]
    skipped: tuple[str, ...]
    """The names of text fields, which no network reads."""

    @cached_property
    def n_continuous(self) -> int:
        return sum(math.prod(leaf.shape) for leaf in self.leaves if leaf.is_continuous)

    @cached_property
    def choice_sizes(self) -> np.ndarray:
        """The number of options of each choice."""
        return np.concatenate([np.empty(0, np.int64), *(leaf.sizes for leaf in self.leaves)])

    @cached_property
    def choice_offsets(self) -> np.ndarray:
        """(choices + 1,): where each choice's options begin in a vector of length `width`, followed by `width`."""
        return self.n_continuous + np.concatenate([[0], np.cumsum(self.choice_sizes)]).astype(np.int64)

    @cached_property
    def width(self) -> int:
        """The length of a flat vector: the continuous columns, then each choice one-hot."""
        return int(self.choice_offsets[-1])

    @cached_property
    def options(self) -> int:
        """The number of options of all choices together, which is the length of an action mask."""
        return self.width - self.n_continuous

    @cached_property
    def signature(self) -> list[tuple[Any, ...]]:
        """A value that is equal for two layouts if one network fits both."""
        return [(leaf.path, leaf.shape, leaf.sizes.tolist(), leaf.starts.tolist()) for leaf in self.leaves]

    def feature_columns(self, leaf: Leaf) -> slice:
        """Where the leaf lies in a flat vector of length `width`."""
        columns, offsets = leaf.columns, self.choice_offsets
        return columns if leaf.is_continuous else slice(int(offsets[columns.start]), int(offsets[columns.stop]))

    @cached_property
    def has_categories(self) -> bool:
        return any(isinstance(leaf.space, Categories) for leaf in self.leaves)

    def with_names(self, batch: Leaves) -> Leaves:
        """The batch with each category's index replaced by its name."""
        pairs = zip(self.leaves, batch, strict=True)
        return [leaf.space.to_names(array) if isinstance(leaf.space, Categories) else array for leaf, array in pairs]

    def zeros(self, *leading: int) -> Leaves:
        return [np.zeros((*leading, *leaf.shape), leaf.dtype) for leaf in self.leaves]

    def split(self, tree: Any) -> list[Any]:
        """The leaves of a nested value or batch, neither converted nor checked."""
        values = []
        for leaf in self.leaves:
            value = tree
            for key in leaf.path:
                value = value[key]
            values.append(value)
        return values

    def split_checked(self, tree: Any, *, batched: bool) -> Leaves:
        """The leaves of a nested value as float64 arrays with a batch axis. A wrong key or shape raises InputError."""
        try:
            values = [
                leaf.space.to_indices(value) if isinstance(leaf.space, Categories) else np.asarray(value, np.float64)
                for leaf, value in zip(self.leaves, self.split(tree), strict=True)
            ]
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"The {self.role} does not have the form of {self.space}: {type(error).__name__}: {error}."
            ) from error

        batch_shape = values[0].shape[:1] if batched else ()
        lacks_batch_axis = batched and not batch_shape
        for leaf, value in zip(self.leaves, values, strict=True):
            is_scalar_for_vector = leaf.shape == (1,) and value.shape == batch_shape
            if lacks_batch_axis or not (value.shape == (*batch_shape, *leaf.shape) or is_scalar_for_vector):
                expected = f"a batch axis followed by {leaf.shape}" if batched else leaf.shape
                raise InputError(f"{leaf.name} has shape {value.shape}, but its space says {expected}.")

        batch_size = batch_shape[0] if batched else 1
        return [value.reshape(batch_size, *leaf.shape) for leaf, value in zip(self.leaves, values, strict=True)]

    def check_fits_space(self, tree: Any) -> None:
        """Raise InputError unless one value has the space's keys and shapes, and whole numbers in integer leaves."""
        for leaf, value in zip(self.leaves, self.split_checked(tree, batched=False), strict=True):
            if leaf.dtype.kind != "f" and not np.array_equal(value, np.rint(value)):
                raise InputError(f"{leaf.name} is {value[0]}, but its space, {leaf.space}, holds whole numbers.")

    def join(self, values: list[Any]) -> Any:
        """Nest one value for each leaf, as the space is nested. It is the inverse of `split`."""
        return _nest(self.space, iter(values)) if self.leaves[0].path else values[0]

    def unbatch(self, batch: Leaves) -> list[Any]:
        """One nested value for each item of the batch, with a plain int for a Discrete."""
        if not self.leaves[0].path:
            return _unbatch_leaf(self.leaves[0], batch[0])
        items_by_leaf = [_unbatch_leaf(leaf, array) for leaf, array in zip(self.leaves, batch, strict=True)]
        return [self.join(list(item)) for item in zip(*items_by_leaf, strict=True)]

    def flatten(self, batch: Leaves) -> tuple[np.ndarray, np.ndarray]:
        """A batch as float64 values (batch, n_continuous) and zero-based int64 indices (batch, choices)."""
        batch_size = len(batch[0])
        continuous = np.empty((batch_size, self.n_continuous))
        choices = np.empty((batch_size, len(self.choice_sizes)), np.int64)
        for leaf, array in zip(self.leaves, batch):  # noqa: B905 (runs at every step)
            flat = array if array.ndim == 2 else array.reshape(batch_size, math.prod(leaf.shape))
            if leaf.is_continuous:
                continuous[:, leaf.columns] = flat
            else:
                choices[:, leaf.columns] = flat - leaf.starts
        return continuous, choices

    def first_invalid(self, batch: Leaves) -> tuple[int, str] | None:
        """The batch index and a description of the first non-finite number or out-of-range choice, if any."""
        problems = []
        for leaf, array in zip(self.leaves, batch, strict=True):
            if leaf.is_continuous:
                is_valid = np.isfinite(array)
            else:
                option = array - leaf.starts.reshape(leaf.shape)
                is_valid = (option >= 0) & (option < leaf.sizes.reshape(leaf.shape)) & (option % 1 == 0)
            if not is_valid.all():
                index, *element = np.argwhere(~is_valid)[0].tolist()
                outside = "" if leaf.is_continuous else f", outside {leaf.space}"
                problems.append((index, f"{leaf.name}{element or ''} is {array[index, *element]}{outside}"))
        return min(problems, default=None)


def make_layout(space: spaces.Space, role: str) -> Layout:
    """Flatten `space`, whose `role` is "observation" or "action"."""
    leaves: list[Leaf] = []
    text_fields = []
    n_continuous = n_choices = 0
    for path, subspace in _leaf_spaces(space, ()):
        name = role + "".join(f"[{key!r}]" for key in path)
        if role == "observation" and is_text(subspace):
            text_fields.append(name)
            continue

        sizes, starts = _choice_sizes_and_starts(subspace, name)
        is_continuous = isinstance(subspace, spaces.Box)
        if is_continuous:
            columns = slice(n_continuous, n_continuous + math.prod(subspace.shape))
            n_continuous = columns.stop
        else:
            columns = slice(n_choices, n_choices + math.prod(subspace.shape))
            n_choices = columns.stop
        leaf = Leaf(
            name=name,
            path=path,
            space=subspace,
            shape=subspace.shape,
            dtype=subspace.dtype,
            is_continuous=is_continuous,
            columns=columns,
            sizes=np.asarray(sizes, np.int64).ravel(),
            starts=np.asarray(starts, np.int64).ravel(),
        )
        leaves.append(leaf)

    if n_continuous + n_choices == 0:
        raise InputError(f"The {role} space {space} holds no numbers. Give it a Box or a Discrete field.")
    return Layout(role, space, tuple(leaves), tuple(text_fields))


def _choice_sizes_and_starts(space: spaces.Space, name: str) -> tuple[Any, Any]:
    if isinstance(space, spaces.Box):
        return [], []
    if isinstance(space, spaces.Discrete):
        return space.n, space.start
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec, space.start
    if isinstance(space, spaces.MultiBinary):
        return np.full(space.shape, 2), np.zeros(space.shape)
    if isinstance(space, spaces.Sequence):
        raise InputError(
            f"{name} is {space}, whose length varies. Wrap the environment so that it pads the sequence to a fixed "
            "length, in a Dict with a MultiBinary that flags the real entries."
        )
    raise InputError(
        f"{name} is {space}, which offbeat cannot handle. Wrap the environment so that it uses Box, "
        "Discrete, MultiDiscrete and MultiBinary, in any nesting of Dict and Tuple."
    )


def _leaf_spaces(space: spaces.Space, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            yield from _leaf_spaces(child, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, child in enumerate(space.spaces):
            yield from _leaf_spaces(child, (*path, index))
    else:
        yield path, space


def _nest(space: spaces.Space, values: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _nest(child, values) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_nest(child, values) for child in space.spaces)
    return "" if is_text(space) else next(values)


def _unbatch_leaf(leaf: Leaf, array: np.ndarray) -> list[Any]:
    if leaf.shape:
        return list(array)
    return [np.array(value) for value in array] if leaf.is_continuous else array.tolist()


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
