"""Gymnasium spaces as JSON and back, so that a policy file describes them without a pickle."""

from typing import Any

import numpy as np
from gymnasium import spaces

from offbeat.errors import InputError


def is_text(space: spaces.Space) -> bool:
    # MiniGrid's MissionSpace is no Text, but declares a string dtype.
    return isinstance(space, spaces.Text) or (space.dtype is not None and space.dtype.kind in "US")


def without_text(space: spaces.Space) -> spaces.Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, without_text(field)) for key, field in space.spaces.items() if not is_text(field)])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(without_text(field) for field in space.spaces if not is_text(field))
    return space


def space_to_json(space: spaces.Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {
            "type": "Dict",
            "fields": [[key, space_to_json(field)] for key, field in space.spaces.items()],
        }
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "fields": [space_to_json(field) for field in space.spaces]}
    if isinstance(space, spaces.Box):
        bounds = {"low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
        return {"type": "Box", "shape": list(space.shape), "dtype": str(space.dtype), **bounds}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        sizes = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", "dtype": str(space.dtype), **sizes}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if is_text(space):
        return {"type": "Text"}
    raise InputError(f"offbeat cannot describe the space {space}.")


def space_from_json(described: dict[str, Any]) -> spaces.Space:
    match described:
        case {"type": "Dict", "fields": fields}:
            return spaces.Dict([(key, space_from_json(field)) for key, field in fields])
        case {"type": "Tuple", "fields": fields}:
            return spaces.Tuple(space_from_json(field) for field in fields)
        case {"type": "Box", "shape": shape, "dtype": dtype, "low": low, "high": high}:
            low, high = (np.broadcast_to(np.array(bound, dtype), shape) for bound in (low, high))
            return spaces.Box(low, high, dtype=dtype)
        case {"type": "Discrete", "n": n, "start": start}:
            return spaces.Discrete(n, start=start)
        case {"type": "MultiDiscrete", "dtype": dtype, "nvec": nvec, "start": start}:
            return spaces.MultiDiscrete(nvec, dtype=dtype, start=start)
        case {"type": "MultiBinary", "n": n}:
            return spaces.MultiBinary(n)
        case {"type": "Text"}:
            return spaces.Text(1)
    raise ValueError(f"unknown space {described}")


def _bound_to_json(bound: np.ndarray) -> Any:
    """One value where all are equal. Infinities, which JSON lacks, become "inf" and "-inf"."""
    if bound.size and (bound == bound.flat[0]).all():
        bound = np.asarray(bound.flat[0])
    values = bound.astype(object)
    values[bound == np.inf], values[bound == -np.inf] = "inf", "-inf"
    return values.tolist()
