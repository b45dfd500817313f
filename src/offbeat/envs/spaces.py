"""Gymnasium spaces to JSON and back, so that a policy file needs no pickle; and the text fields in them."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from offbeat.errors import InputError

_MAX_NAMES_SHOWN = 8


def word_key(word: str) -> str:
    """A word without its case, Unicode form and final point. A single letter keeps its case."""
    normalised = unicodedata.normalize("NFKC", word).strip()
    return normalised if len(normalised) < 2 else normalised.casefold().removesuffix(".")


class Categories(spaces.Discrete):
    """A choice among words, such as a log's column of text holds. Its index is its place in `names`."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(len(names))
        self.names = tuple(names)
        self._indices = {word_key(name): index for index, name in enumerate(self.names)}

    def __repr__(self) -> str:
        shown = [*map(repr, self.names[:_MAX_NAMES_SHOWN]), *["..."] * (len(self.names) > _MAX_NAMES_SHOWN)]
        return f"Categories({', '.join(shown)})"

    def contains(self, x: Any) -> bool:
        return self.index_of(x) is not None if isinstance(x, str) else super().contains(x)

    def index_of(self, word: str) -> int | None:
        return self._indices.get(word_key(word))

    def to_indices(self, values: Any) -> np.ndarray:
        """Replace each name by its index. A number that is no name is an index already."""

        def index(value: Any) -> Any:
            found = self.index_of(str(value))
            if found is None and isinstance(value, str):
                raise ValueError(f"{str(value)!r:.60} is not among {self}")
            return value if found is None else found

        cells = np.asarray(values, object)
        return np.array(list(map(index, cells.ravel())), np.float64).reshape(cells.shape)

    def to_names(self, indices: Any) -> Any:
        """A name for an index, or an array of names for an array."""
        return np.array(self.names, object)[indices]


def is_text(space: spaces.Space) -> bool:
    # MiniGrid's MissionSpace is not a Text, but declares a string dtype.
    return isinstance(space, spaces.Text) or (space.dtype is not None and space.dtype.kind in "US")


def without_text(space: spaces.Space) -> spaces.Space:
    """The space without its text fields, at any depth."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, without_text(field)) for key, field in space.spaces.items() if not is_text(field)])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(without_text(field) for field in space.spaces if not is_text(field))
    return space


def space_to_json(space: spaces.Space) -> dict[str, Any]:
    """Describe a space in strict JSON. Of a text space, only the fact that it is one is kept."""
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "fields": [[key, space_to_json(field)] for key, field in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "fields": [space_to_json(field) for field in space.spaces]}
    if isinstance(space, spaces.Box):
        bounds = {"low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
        return {"type": "Box", "shape": list(space.shape), "dtype": str(space.dtype), **bounds}
    if isinstance(space, Categories):
        return {"type": "Categories", "names": list(space.names)}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        ranges = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", "dtype": str(space.dtype), **ranges}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if is_text(space):
        return {"type": "Text"}
    raise InputError(f"offbeat cannot describe the space {space}.")


def space_from_json(description: dict[str, Any]) -> spaces.Space:
    """Rebuild the space that `space_to_json` described."""
    match description:
        case {"type": "Dict", "fields": fields}:
            return spaces.Dict([(key, space_from_json(field)) for key, field in fields])
        case {"type": "Tuple", "fields": fields}:
            return spaces.Tuple(space_from_json(field) for field in fields)
        case {"type": "Box", "shape": shape, "dtype": dtype, "low": low, "high": high}:
            low = np.broadcast_to(np.array(low, dtype), shape)
            high = np.broadcast_to(np.array(high, dtype), shape)
            return spaces.Box(low, high, dtype=dtype)
        case {"type": "Categories", "names": names}:
            return Categories(names)
        case {"type": "Discrete", "n": n, "start": start}:
            return spaces.Discrete(n, start=start)
        case {"type": "MultiDiscrete", "dtype": dtype, "nvec": nvec, "start": start}:
            return spaces.MultiDiscrete(nvec, dtype=dtype, start=start)
        case {"type": "MultiBinary", "n": n}:
            return spaces.MultiBinary(n)
        case {"type": "Text"}:
            return spaces.Text(1)
    raise ValueError(f"unknown space {description}")


def _bound_to_json(bound: np.ndarray) -> Any:
    """A Box's bound as nested lists, or as one number if all are equal. JSON has no infinity, so that is a string."""
    if bound.size and (bound == bound.flat[0]).all():
        bound = np.asarray(bound.flat[0])
    values = bound.astype(object)
    values[bound == np.inf] = "inf"
    values[bound == -np.inf] = "-inf"
    return values.tolist()
