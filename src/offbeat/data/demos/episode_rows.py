"""Detects tables whose rows each hold an episode, as lists or stacked arrays, and explodes them into a row per step.

A column is "per-step" if, in most rows, it is a list with an entry for each action, and perhaps a final one more.
"""

import contextlib
import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from offbeat.data.blocks import BadRowHook, Block
from offbeat.data.demos import cell_arrays
from offbeat.data.demos.file_table import is_typed_array
from offbeat.data.demos.heuristics import EPISODE_LENGTH, suggested_role
from offbeat.data.demos.roles import Roles
from offbeat.errors import notify

_SAMPLE_ROWS = 50
# A list shorter than these is likelier to be one action's components than an episode's steps.
_MIN_EPISODE_STEPS = 5
_MIN_STEPS_OF_DISCRETE_SCALARS = 8
_MIN_STEPS_OF_CONTINUOUS_SCALARS = 64

_ListColumns = dict[str, list[Any]]
"""For each per-step column, each row's list or array, or None if the cell is neither."""


def holds_episodes(block: Block, roles: Roles, action_width: int | None, *, is_only_row: bool) -> bool:
    """Whether the lists in each row run over steps. Raises if they could as well be the components of one step.

    `action_width` is that of the action space, if it is known. `is_only_row` says that all the data is this one row.
    """
    actions = _sample_lists(block, roles.action[0])
    lengths = [len(action) for action in actions if action is not None]
    if len(lengths) <= len(actions) / 2 or max(lengths) < 2:
        return False
    if is_only_row and action_width is None and lengths[0] >= _MIN_EPISODE_STEPS:  # an object of whole columns
        return True
    per_step = _per_step_columns(block, roles.action[0])
    if per_step.isdisjoint(roles.obs) or not per_step.issuperset(roles.action):
        return False

    if action_width is not None:
        steps = len(next(filter(None, actions)))
        return action_width == sum(_entry_size(block, name, steps) for name in roles.action)

    observations = [_sample_lists(block, name) for name in roles.obs if name in per_step]
    pairs = zip(observations[0], actions, strict=True)
    lengths_vary_together = len({len(action) for obs, action in pairs if action and _is_per_step(obs, action)}) > 1
    if lengths_vary_together:
        return True

    per_step_roles = set(map(suggested_role, per_step))
    per_row_roles = {suggested_role(name) for name in block.columns if name not in per_step}
    if "step" in per_row_roles:
        return False
    if per_step_roles & {"reward", "start", "end", "step", "episode"}:
        return True
    if any(name not in per_step and block.holds_lists(name) for name in roles.obs) or _repeats_episode_label(block):
        return False
    has_step_scalars = bool(per_row_roles & {"reward", "start", "end"})
    return _is_shaped_like_episodes(block, roles, observations, max(lengths), has_step_scalars=has_step_scalars)


def _is_shaped_like_episodes(
    block: Block, roles: Roles, observations: list[list[Any]], steps: int, *, has_step_scalars: bool
) -> bool:
    """Decide by shapes alone, or raise. `has_step_scalars`: a row has one reward or end flag, as a step would."""
    first_observations = [next(filter(None, cells)) for cells in observations]
    first_actions = next(filter(None, _sample_lists(block, roles.action[0])))
    has_feature_axis = any(isinstance(entries[0], list | np.ndarray | dict) for entries in first_observations)

    if has_feature_axis:  # like (steps, features)
        is_array = is_typed_array(block.columns[roles.action[0]])
        has_final_observation = len(first_observations[0]) > len(first_actions)
        if has_step_scalars and is_array:
            return False
        if steps < _MIN_EPISODE_STEPS and (has_step_scalars or has_final_observation):
            return False
        if not (has_step_scalars or is_array):
            return True
    else:
        are_discrete = all(str(action).removesuffix(".0").isdigit() for action in first_actions)
        is_unlike_joints = are_discrete or len(observations) > 1
        min_steps = _MIN_STEPS_OF_DISCRETE_SCALARS if is_unlike_joints else _MIN_STEPS_OF_CONTINUOUS_SCALARS
        if has_step_scalars or steps < min_steps:
            return False
    raise block.error_at(
        0,
        f"{block.original_name(roles.action[0])!r} has {steps} entries, and so has the observation. That could be an "
        f"episode of {steps} steps, or one step whose action has {steps} parts. Say which with --each-row episode or "
        "--each-row step, or give --env.",
    )


def explode_episodes(
    blocks: Iterator[Block], roles: Roles, on_bad_row: BadRowHook, *, keeps_outcomes: bool
) -> Iterator[Block]:
    """Yield blocks with a row for each step, without final observations and padding.

    Each original row becomes an episode, unless there is an episode column. With `keeps_outcomes`, final
    observations stay as next observations, and a row's end flags go to its last step.
    """
    first_block = next(blocks)
    per_step = _per_step_columns(first_block, roles.action[0])
    if not per_step.issuperset(roles.action) or per_step.isdisjoint(roles.obs):
        problem = "its observations and actions are not lists of one length, as an episode's would be."
        raise first_block.error_at(0, f"{problem} Fix them or, if the row is one step, use --each-row step.")
    required = per_step & {*roles.obs, *roles.action}

    peeked = list(itertools.islice(blocks, 1))
    has_episode_column = any(suggested_role(name) == "episode" for name in first_block.columns)
    adds_episode_column = not has_episode_column and (len(first_block) > 1 or bool(peeked))

    rows_before = padding_steps = 0
    for block in itertools.chain([first_block], peeked, blocks):
        lists = {name: list(map(_as_list, block.columns[name])) for name in per_step if name in block.columns}
        length_name = next((name for name in block.columns if _is_length(name) and name not in per_step), None)
        stated_lengths = np.full(len(block), np.nan) if length_name is None else block.numbers(length_name)

        lengths = []
        for row, stated_length in enumerate(stated_lengths):
            steps = _count_steps(block, row, lists, roles.action[0], required, on_bad_row)
            length = int(stated_length) if 0 <= stated_length <= steps else _unpadded_length(steps, lists, row, roles)
            lengths.append(length)
            padding_steps += steps - length

        if sum(lengths):
            columns = _explode_columns(block, lists, lengths)
            if adds_episode_column:
                _check_no_early_ends(block, columns, lengths)
                columns["episode"] = np.repeat(rows_before + np.arange(len(block)), lengths)
            if keeps_outcomes:
                columns = _outcome_columns(block, lists, lengths, roles) | columns
            row_numbers = np.repeat(block.row_numbers, lengths).tolist()
            yield replace(block, row_numbers=row_numbers, columns=columns, rows_in_file=None)
        rows_before += len(block)
    if padding_steps:
        notify(f"{first_block.file}: left out {padding_steps:,} steps of padding at the ends of episodes.")


def _count_steps(
    block: Block, row: int, lists: _ListColumns, action_name: str, required: set[str], on_bad_row: BadRowHook
) -> int:
    """The number of actions in the row. A row whose required lists differ in length is bad, and has 0."""
    actions = lists[action_name][row] if action_name in lists else None
    for name in sorted(required):
        if name not in lists or not _is_per_step(lists[name][row], actions):
            problem = f"{block.original_name(name)!r} should be a list with an entry for each action, as in other rows."
            on_bad_row(block.error_at(row, problem))
            return 0
    return 0 if actions is None else len(actions)


def _unpadded_length(steps: int, lists: _ListColumns, row: int, roles: Roles) -> int:
    """The row's number of steps, less trailing ones that are all zeros or whose observation is all NaN."""
    observations = [lists[name][row] for name in roles.obs if name in lists]
    while steps > 1:
        try:
            last_obs = np.concatenate([np.ravel(np.array(entries[steps - 1], np.float64)) for entries in observations])
            last_action = np.array(lists[roles.action[0]][row][steps - 1], np.float64)
        except (TypeError, ValueError, OverflowError):
            break
        # Among integer states, such as a grid's, a state of zeros is no padding.
        is_zero_padding = not last_obs.any() and not last_action.any() and _starts_with_fractions(observations)
        if not (is_zero_padding or np.isnan(last_obs).all()):
            break
        steps -= 1
    return steps


def _starts_with_fractions(observations: list[Any]) -> bool:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return any((np.array(entries[0], np.float64) % 1).any() for entries in observations)
    return False


def _explode_columns(block: Block, lists: _ListColumns, lengths: list[int]) -> dict[str, Any]:
    """Concatenate the per-step columns, and repeat the others for each step. Per-row flags and lengths are dropped."""
    columns: dict[str, Any] = {}
    for name, cells in block.columns.items():
        role = suggested_role(name)
        if name in lists and is_typed_array(cells):
            columns[name] = np.concatenate([entries[:length] for entries, length in zip(cells, lengths, strict=True)])
        elif name in lists:
            columns[name] = []
            for entries, length in zip(lists[name], lengths, strict=True):
                padded = itertools.chain(() if entries is None else entries, itertools.repeat(None))
                columns[name].extend(itertools.islice(padded, length))
        elif role == "reward":  # the episode's return, which goes to its last step
            columns[name] = []
            for episode_return, length in zip(cells, lengths, strict=True):
                if length:
                    columns[name] += [0] * (length - 1) + [episode_return]
        elif role in ("start", "end", "step") or _is_length(name):
            continue
        elif is_typed_array(cells):
            columns[name] = cells.repeat(lengths, axis=0)
        else:
            columns[name] = [cell for cell, length in zip(cells, lengths, strict=True) for _ in range(length)]
    return columns


def _outcome_columns(block: Block, lists: _ListColumns, lengths: list[int], roles: Roles) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    rows = np.flatnonzero(lengths)
    for name in roles.obs:
        if name in lists and all(len(lists[name][row]) > len(lists[roles.action[0]][row]) for row in rows):
            columns[f"next_{name}"] = [entry for row in rows for entry in lists[name][row][1 : lengths[row] + 1]]
    for name, cells in block.columns.items():
        if name not in lists and suggested_role(name) == "end":
            flag_name = "done" if name == "terminal" else name  # imitation sets it at a time limit too
            columns[flag_name] = [flag for row in rows for flag in (*[0] * (lengths[row] - 1), cells[row])]
    return columns


def _check_no_early_ends(block: Block, columns: dict[str, Any], lengths: list[int]) -> None:
    """Refuse an end flag before a row's last step, as in a vector environment's (steps, environments) buffer."""
    row_ends = np.cumsum(lengths)
    for name, cells in columns.items():
        if suggested_role(name) == "end" and is_typed_array(cells) and np.isin(cells, (0, 1)).all():
            is_early_end = cells.reshape(len(cells), -1).any(axis=1)
            is_early_end[row_ends - 1] = False
            if is_early_end.any():
                raise block.error_at(
                    int(np.searchsorted(row_ends, is_early_end.argmax(), side="right")),
                    f"{block.original_name(name)!r} marks an end before the row's last step, so the arrays are not "
                    "(episodes, steps). Save them with a row for each step.",
                )


def _per_step_columns(block: Block, action_name: str) -> set[str]:
    actions = _sample_lists(block, action_name)
    return {
        name
        for name in block.columns
        if block.holds_lists(name) and sum(map(_is_per_step, _sample_lists(block, name), actions)) > len(actions) / 2
    }


def _is_per_step(entries: Any, actions: Any) -> bool:
    return entries is not None and actions is not None and len(entries) - len(actions) in (0, 1)


def _repeats_episode_label(block: Block) -> bool:
    samples = (cells[:_SAMPLE_ROWS] for name, cells in block.columns.items() if suggested_role(name) == "episode")
    return any(len(set(map(str, labels))) < len(labels) for labels in samples)


def _entry_size(block: Block, name: str, steps: int) -> int:
    """How many numbers an entry has, in the column's first list of `steps` entries."""
    entries = next((entries for entries in _sample_lists(block, name) if entries and len(entries) == steps), [0])
    return math.prod(np.array(entries[0], object).shape)


def _sample_lists(block: Block, name: str) -> list[list[Any] | None]:
    cells = map(_as_list, block.columns[name][:_SAMPLE_ROWS])
    return [None if cell is None else list(cell) for cell in cells]


def _as_list(cell: Any) -> Any:
    """The cell as a list or an array, parsed if it is text in brackets. None for anything else."""
    if isinstance(cell, str) and cell.lstrip().startswith("[") and cell.rstrip().endswith("]"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
        if cell.count("[") > 1:
            return cell_arrays.to_array(cell).tolist() or None
        return cell.strip()[1:-1].replace(",", " ").split()
    return cell if isinstance(cell, list) or (isinstance(cell, np.ndarray) and cell.ndim) else None


def _is_length(name: str) -> bool:
    return bool(EPISODE_LENGTH.fullmatch(name))
