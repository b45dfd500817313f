"""Reading a vector environment's `info`, which holds each key's values for all the copies together."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from offbeat.envs.readings import info_number

# Gymnasium's and Isaac Lab's name, and then ManiSkill's.
_FINAL_OBS_KEYS = ("final_obs", "final_observation")


def final_observations(info: Mapping[str, Any] | None) -> Any:
    """What a step that has also reset gives of the observations before that, or None."""
    return next((info[key] for key in _FINAL_OBS_KEYS if info and key in info), None)


def has_key(info: Mapping[str, Any], key: str, index: int) -> bool:
    """Whether environment `index` gave `key`. A vector info flags that under `_key`."""
    return key in info and (f"_{key}" not in info or bool(info[f"_{key}"][index]))


def numbers(info: Mapping[str, Any] | None, key: str, count: int) -> np.ndarray:
    """(count,): the number that each environment gave under `key`, or NaN. A lone number is every one's."""
    values = _own_numbers(info or {}, key, count)
    if info and "final_info" in info:  # for those, the outer entries describe the reset that followed
        return np.where(info["_final_info"], _own_numbers(info["final_info"], key, count), values)
    return values


def _own_numbers(info: Mapping[str, Any], key: str, count: int) -> np.ndarray:
    if key not in info:
        return np.full(count, np.nan)
    given = info[key]
    array = np.asarray(None if isinstance(given, Mapping | list | tuple) else given)
    if array.dtype.kind in "biuf" and array.size in (1, count):
        return np.where(info.get(f"_{key}", np.ones(count, bool)), array.ravel(), np.nan)
    each = given if isinstance(given, list | tuple) or array.ndim else [given] * count
    return np.array([info_number({key: each[i]}, key) if has_key(info, key, i) else np.nan for i in range(count)])
