"""Uses a column of times where it shows what no other column does: that rows are out of order, or episodes restart."""

import contextlib
import re
import warnings
from dataclasses import replace

import numpy as np

from offbeat.data.blocks import Block
from offbeat.data.demos.roles import Roles
from offbeat.errors import InputError

_TIME = re.compile(
    r"(\w+_)?(t|ts|time|time_?stamp|time_?step|date|datetime|tick|frame)(_(s|ms|sec|seconds|utc|index))?"
)
_MIN_SHARE_OUT_OF_ORDER = 0.2


def with_clock(roles: Roles, block: Block) -> Roles:
    """The roles with an ignored clock as the "time" that orders the rows, or as the "step" that marks episodes."""
    names_by_role = {role: name for name, role in reversed(roles.metadata_roles.items())}
    marks_by_order = "episode" not in names_by_role and bool(names_by_role.keys() & {"start", "end"})
    if "step" in names_by_role or marks_by_order or len(block) < 3:
        return roles
    labels = (
        np.array(block.columns[names_by_role["episode"]], str) if "episode" in names_by_role else np.zeros(len(block))
    )
    order = labels.argsort(kind="stable")
    is_pair = labels[order][1:] == labels[order][:-1]

    for name in filter(_TIME.fullmatch, roles.ignored):
        times = read_times(block, name)[order]
        falls = is_pair & (np.diff(times) < 0)
        if np.isnan(times).any() or not falls.any():
            continue
        if falls.sum() >= _MIN_SHARE_OUT_OF_ORDER * is_pair.sum() and not _restarts(times, falls):
            if "end" in names_by_role and _ends_in_row_order(block, names_by_role["end"], order, is_pair):
                continue  # it counts down
            role = "time"
        elif "episode" not in names_by_role and _restarts(times, falls):
            role = "step"
        else:
            continue
        ignored, doubtful = ([other for other in names if other != name] for names in (roles.ignored, roles.doubtful))
        return replace(roles, metadata_roles=roles.metadata_roles | {name: role}, ignored=ignored, doubtful=doubtful)
    return roles


def read_times(block: Block, name: str) -> np.ndarray:
    """A column of numbers, or of ISO dates as microseconds. It is all NaN if it is neither."""
    cells = block.columns[name]
    if getattr(cells, "dtype", np.dtype(object)).kind != "M":
        with contextlib.suppress(InputError):
            return block.numbers(name)
    with contextlib.suppress(ValueError, TypeError), warnings.catch_warnings(action="ignore"):  # about time zones
        dates = np.array(cells, "datetime64[us]")
        return np.where(np.isnat(dates), np.nan, dates.astype(np.float64))
    return np.full(len(block), np.nan)


def _restarts(times: np.ndarray, falls: np.ndarray) -> bool:
    """Whether it falls only back to where it began."""
    return bool((times[1:][falls] == times[0]).all() and times[0] == times.min())


def _ends_in_row_order(block: Block, name: str, order: np.ndarray, is_pair: np.ndarray) -> bool:
    is_set = read_times(block, name)[order] > 0
    return bool(is_set.any() and not (is_set[:-1] & is_pair).any())
