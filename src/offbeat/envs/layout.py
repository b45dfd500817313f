"""A tree of spaces, flattened.

Observations and actions share one flat form. Box leaves are *continuous* columns. Discrete,
MultiDiscrete and MultiBinary leaves are *choices*: columns that each hold an index from 0.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from offbeat.envs.spaces import is_text
from offbeat.errors import InputError

Path = tuple[Any, ...]
Leaves = list[np.ndarray]
"""One array for each of a layout's leaves, all with the same leading axes."""


@dataclass(frozen=True, slots=True)
class Leaf:
    name: str
    """How a user would index it: `observation['arm'][0]`."""
    path: Path
    space: Any
    shape: tuple[int, ...]
    dtype: np.dtype
    is_continuous: bool
    columns: slice
    """Its place among the continuous columns, or among the choices."""
    sizes: np.ndarray
    """The number of options of each of its choices."""
    starts: np.ndarray
    """The environment's value for each choice's index 0."""


@dataclass(frozen=True, eq=False)
class Layout:
    role: str
    space: spaces.Space
    leaves: tuple[Leaf, ...]
    skipped: tuple[str, ...]
    """The names of text fields, which no network reads."""

    @cached_property
    def n_continuous(self) -> int:
        return sum(math.prod(leaf.shape) for leaf in self.leaves if leaf.is_continuous)

    @cached_property
    def choice_sizes(self) -> np.ndarray:
        return np.concatenate([np.empty(0, np.int64), *(leaf.sizes for leaf in self.leaves)])

    @cached_property
    def choice_offsets(self) -> np.ndarray:
        """Where each choice's options begin in a row of `width` numbers, and where the last one's end."""
        return self.n_continuous + np.concatenate([[0], np.cumsum(self.choice_sizes)]).astype(np.int64)

    @cached_property
    def width(self) -> int:
        """The continuous columns, then one column for each option of each choice."""
        return int(self.choice_offsets[-1])

    @cached_property
    def options(self) -> int:
        """Of all the choices together."""
        return self.width - self.n_continuous

    @cached_property
    def signature(self) -> list[tuple[Any, ...]]:
        """Equal for two layouts that one network can serve."""
        return [(leaf.path, leaf.shape, leaf.sizes.tolist(), leaf.starts.tolist()) for leaf in self.leaves]

    def zeros(self, *leading: int) -> Leaves:
        return [np.zeros((*leading, *leaf.shape), leaf.dtype) for leaf in self.leaves]

    def split(self, tree: Any) -> list[Any]:
        """The leaves of one value or of a batch, as they are."""
        values = []
        for leaf in self.leaves:
            value = tree
            for key in leaf.path:
                value = value[key]
            values.append(value)
        return values

    def split_checked(self, tree: Any, *, batched: bool) -> Leaves:
        """Like `split`, but verifies fields and shapes, and returns arrays with a leading batch axis."""
        try:
            values = [np.asarray(value, dtype=np.float64) for value in self.split(tree)]
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"The {self.role} does not have the form of {self.space}: {type(error).__name__}: {error}."
            ) from error
        leading = values[0].shape[:1] if batched else ()
        for leaf, value in zip(self.leaves, values, strict=True):
            is_bare_number = leaf.shape == (1,) and value.shape == leading
            if (value.shape != (*leading, *leaf.shape) and not is_bare_number) or (batched and not leading):
                wanted = f"a batch axis followed by {leaf.shape}" if batched else leaf.shape
                raise InputError(f"{leaf.name} has shape {value.shape}, but its space says {wanted}.")
        rows = leading or (1,)
        return [value.reshape(*rows, *leaf.shape) for leaf, value in zip(self.leaves, values, strict=True)]

    def check_storable(self, tree: Any) -> None:
        """Raise unless one value has the space's form, with whole numbers wherever it declares integers."""
        for leaf, value in zip(self.leaves, self.split_checked(tree, batched=False), strict=True):
            if leaf.dtype.kind != "f" and not np.array_equal(value, np.rint(value)):
                raise InputError(f"{leaf.name} is {value[0]}, but its space, {leaf.space}, holds whole numbers.")

    def join(self, values: list[Any]) -> Any:
        """The inverse of `split`."""
        return _fill(self.space, iter(values)) if self.leaves[0].path else values[0]

    def unbatch(self, batch: Leaves) -> list[Any]:
        """One tree for each row, with a plain int for a Discrete."""
        if not self.leaves[0].path:
            return _rows(self.leaves[0], batch[0])
        columns = [_rows(leaf, array) for leaf, array in zip(self.leaves, batch, strict=True)]
        return [self.join(list(row)) for row in zip(*columns, strict=True)]

    def flatten(self, batch: Leaves) -> tuple[np.ndarray, np.ndarray]:
        """Leaves of n rows as float64 (n, n_continuous) and int64 (n, choices) indices from 0."""
        rows = len(batch[0])
        continuous = np.empty((rows, self.n_continuous))
        choices = np.empty((rows, len(self.choice_sizes)), np.int64)
        for leaf, array in zip(self.leaves, batch):  # noqa: B905 (runs at every step)
            flat = array if array.ndim == 2 else array.reshape(rows, math.prod(leaf.shape))
            if leaf.is_continuous:
                continuous[:, leaf.columns] = flat
            else:
                choices[:, leaf.columns] = flat - leaf.starts
        return continuous, choices

    def first_invalid(self, batch: Leaves) -> tuple[int, str] | None:
        """The first row holding a non-finite number or an impossible choice, and what is wrong with it."""
        faults = []
        for leaf, array in zip(self.leaves, batch, strict=True):
            if leaf.is_continuous:
                sound = np.isfinite(array)
            else:
                index = array - leaf.starts.reshape(leaf.shape)
                sound = (index >= 0) & (index < leaf.sizes.reshape(leaf.shape)) & (index % 1 == 0)
            if not sound.all():
                row, *element = np.argwhere(~sound)[0].tolist()
                outside = "" if leaf.is_continuous else f", outside {leaf.space}"
                faults.append((row, f"{leaf.name}{element or ''} is {array[row, *element]}{outside}"))
        return min(faults, default=None)


def make_layout(space: spaces.Space, role: str) -> Layout:
    """Flatten `space`, whose `role` is "observation" or "action"."""
    leaves, skipped = [], []
    used = {True: 0, False: 0}
    for path, node in _walk(space, ()):
        name = role + "".join(f"[{key!r}]" for key in path)
        if role == "observation" and is_text(node):
            skipped.append(name)
            continue
        sizes, starts = (np.asarray(numbers, np.int64).ravel() for numbers in _choices(node, name))
        is_continuous = isinstance(node, spaces.Box)
        first = used[is_continuous]
        used[is_continuous] += math.prod(node.shape)
        columns = slice(first, used[is_continuous])
        leaves.append(Leaf(name, path, node, node.shape, node.dtype, is_continuous, columns, sizes, starts))
    if not any(used.values()):
        raise InputError(f"The {role} space {space} holds no numbers. Give it a Box or a Discrete field.")
    return Layout(role, space, tuple(leaves), tuple(skipped))


def _choices(space: spaces.Space, name: str) -> tuple[Any, Any]:
    if isinstance(space, spaces.Box):
        return [], []
    if isinstance(space, spaces.Discrete):
        return space.n, space.start
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec, space.start
    if isinstance(space, spaces.MultiBinary):
        return np.full(space.shape, 2), np.zeros(space.shape)
    raise InputError(
        f"{name} is {space}, which offbeat cannot handle. Wrap the environment so that it uses Box, "
        "Discrete, MultiDiscrete and MultiBinary, in any nesting of Dict and Tuple."
    )


def _walk(space: spaces.Space, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from _walk(child, (*path, key))
    else:
        yield path, space


def _fill(space: spaces.Space, values: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _fill(child, values) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_fill(child, values) for child in space.spaces)
    return "" if is_text(space) else next(values)


def _rows(leaf: Leaf, array: np.ndarray) -> list[Any]:
    if leaf.shape:
        return list(array)
    return [np.array(value) for value in array] if leaf.is_continuous else array.tolist()
