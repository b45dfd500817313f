"""Reading what an environment returns: observations, numbers in `info`, and frames."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from offbeat.envs.layout import Layout, Leaf, Leaves
from offbeat.envs.vec_env import InvalidEnvValue
from offbeat.errors import InputError, notify

_DEFAULT_RENDER_FPS = 30


def store_observation(layout: Layout, batch: Leaves, index: int, obs: Any, env_name: str) -> None:
    """Copy one observation into a row of the batch. One that does not fit the space raises InvalidEnvValue."""
    try:
        if (first_leaf := layout.leaves[0]).path:
            for leaf, array, value in zip(layout.leaves, batch, layout.split(obs), strict=True):
                store_leaf(leaf, array, index, value)
        else:
            store_leaf(first_leaf, batch[0], index, obs)
    except InputError as error:
        raise InvalidEnvValue(index, str(error), env_name) from None
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        description = f"the observation {obs!r:.200} does not fit {layout.space} ({error!r})"
        raise InvalidEnvValue(index, description, env_name) from error


def store_leaf(leaf: Leaf, batch: np.ndarray, index: int, value: Any) -> None:
    """Do `batch[index] = value`, but raise InputError where NumPy would silently broadcast, round or wrap."""
    if type(value) is np.ndarray and value.shape == leaf.shape and value.dtype is leaf.dtype:
        batch[index] = value
        return
    if type(value) is int and not leaf.shape:
        batch[index] = value
        return

    array = np.asarray(value)
    is_scalar_for_vector = leaf.shape == (1,) and not array.shape
    if array.shape != leaf.shape and not is_scalar_for_vector:
        raise InputError(f"{leaf.name} has shape {array.shape}, but its space says {leaf.shape}")
    if leaf.dtype.kind == "f":
        batch[index] = array
        return

    with np.errstate(invalid="ignore"):
        batch[index] = array.astype(leaf.dtype)
    if (batch[index] != array).any():
        raise InputError(describe_lossy_cast(leaf, array))


def describe_lossy_cast(leaf: Leaf, value: np.ndarray) -> str:
    return f"{leaf.name} is {value!s:.200}, which {leaf.space} cannot hold"


def render_frame(env: Any) -> tuple[Any, float]:
    frame = env.render() if getattr(env, "render_mode", None) == "rgb_array" else None
    return frame, env.metadata.get("render_fps") or _DEFAULT_RENDER_FPS


def call_if_callable(attribute: Any) -> Any:
    return attribute() if callable(attribute) else attribute


def read_success(read_number: Callable[[Any, str], Any], info: Any) -> Any:
    """`info["is_success"]`, or NaN. The user did not ask for this key, so a bad value is no reason to stop."""
    try:
        return read_number(info, "is_success")
    except InputError:
        notify("info['is_success'] is not a single number, so no success rate is logged.")
        return math.nan


def info_number(info: Mapping[str, Any] | None, key: str) -> float:
    """`info[key]` as a float, or NaN if it is absent."""
    value = info.get(key) if info else None
    try:
        return math.nan if value is None else float(np.asarray(value).item())
    except (TypeError, ValueError):
        raise InputError(f"info[{key!r}] is {value!r:.80}, but only single numbers can be logged.") from None
