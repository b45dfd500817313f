"""Tables whose rows each hold a whole episode, as lists or as stacked arrays, spread into a row for each step."""

import contextlib
import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from offbeat.data.blocks import BadRowHook, Block
from offbeat.data.demos import vocabulary
from offbeat.data.demos.roles import Roles
from offbeat.errors import notify

_SAMPLE_ROWS = 50
# Lists shorter than these are likelier to be an action's parts than an episode's steps.
_SHORT_EPISODE, _FEW_PARTS, _MOST_JOINTS = 5, 8, 64


def holds_episodes(block: Block, roles: Roles, action_width: int | None, *, is_only_row: bool) -> bool:
    """Whether the lists in each row run over steps.

    `action_width` is that of the action space, if it is known. `is_only_row` says that all the data is this one row.
    """
    actions = _sample(block, roles.action[0])
    lengths = [len(action) for action in actions if action is not None]
    if len(lengths) <= len(actions) / 2 or max(lengths) < 2:
        return False
    if is_only_row and action_width is None and lengths[0] >= _SHORT_EPISODE:  # whole columns, and not one step
        return True
    along = _along_the_actions(block, roles.action[0])
    if along.isdisjoint(roles.obs) or not along.issuperset(roles.action):
        return False
    steps, first_action = max(lengths), next(filter(None, actions))
    if action_width is not None:
        return action_width * len(first_action) == sum(_size(block, name, len(first_action)) for name in roles.action)
    listed, single = _roles_by_form(block, along)
    observed = [_sample(block, name) for name in roles.obs if name in along]
    pairs = zip(observed[0], actions, strict=True)
    if (
        len({len(action) for obs, action in pairs if action and _is_along(obs, action)}) > 1
    ):  # the lengths vary together
        return True
    if "step" in single:
        return False
    if listed & {"reward", "start", "end", "step", "episode"}:
        return True
    if any(name not in along and block.holds_lists(name) for name in roles.obs) or _repeats_an_episode(block):
        return False
    return _is_shaped_like_episodes(block, roles, observed, steps, bool(single & {"reward", "start", "end"}))


def _is_shaped_like_episodes(
    block: Block, roles: Roles, observed: list[list[Any]], steps: int, has_single_marks: bool
) -> bool:
    """`has_single_marks` says that a row has one reward or end flag, as a step would."""
    firsts = [next(filter(None, cells)) for cells in observed]
    first_action = next(filter(None, _sample(block, roles.action[0])))
    is_array = _is_array(block.columns[roles.action[0]])
    if any(isinstance(first[0], list | np.ndarray | dict) for first in firsts):  # like (steps, features)
        has_final_observation = len(firsts[0]) > len(first_action)
        if (has_single_marks and is_array) or (steps < _SHORT_EPISODE and (has_single_marks or has_final_observation)):
            return False
        if not (has_single_marks or is_array):
            return True
    else:
        are_choices = all(str(part).removesuffix(".0").isdigit() for part in first_action)
        if has_single_marks or steps < (_FEW_PARTS if are_choices or len(observed) > 1 else _MOST_JOINTS):
            return False
    raise block.refuse(
        0,
        f"{block.spelled(roles.action[0])!r} has {steps} entries, and so has the observation. That could be an "
        f"episode of {steps} steps, or one step whose action has {steps} parts. Say which with --each-row episode or "
        "--each-row step, or give --env.",
    )


def by_steps(blocks: Iterator[Block], roles: Roles, on_bad_row: BadRowHook) -> Iterator[Block]:
    """A final observation and padding are left out. A row is an episode, unless a column says which steps are."""
    first = next(blocks)
    along = _along_the_actions(first, roles.action[0])
    if not along.issuperset(roles.action) or along.isdisjoint(roles.obs):
        problem = "its observations and actions are not lists of one length, as an episode's would be."
        raise first.refuse(0, f"{problem} Mend them or, if the row is one step, use --each-row step.")
    is_labelled = any(_role_of(name) == "episode" for name in first.columns)
    following = next(blocks, None)
    needs_labels = not is_labelled and (len(first) > 1 or following is not None)
    needed = {*roles.obs, *roles.action}
    rows_before = padding = 0
    for block in itertools.chain([first], [following] if following else [], blocks):
        lists = {name: list(map(_as_list, block.columns[name])) for name in along if name in block.columns}
        stated = next((block.numbers(name) for name in block.columns if _is_length(name) and name not in along), None)
        counts = []
        for row in range(len(block)):
            steps = _steps_in(block, row, lists, roles.action[0], needed & along, on_bad_row)
            counts.append(_without_padding(steps, None if stated is None else stated[row], lists, row, roles))
            padding += steps - counts[-1]
        if sum(counts):
            columns = _spread(block, lists, counts)
            if needs_labels:
                _check_ends(block, columns, counts)
                columns["episode"] = np.repeat(rows_before + np.arange(len(block)), counts)
            yield replace(block, places=np.repeat(block.places, counts).tolist(), columns=columns, rows_in_file=None)
        rows_before += len(block)
    if padding:
        notify(f"{first.file}: left out {padding:,} steps of padding at the ends of episodes.")


def _steps_in(
    block: Block, row: int, lists: dict[str, list[Any]], action: str, needed: set[str], on_bad_row: BadRowHook
) -> int:
    """0 for a row whose lists do not go together."""
    actions = lists[action][row] if action in lists else None
    for name in sorted(needed):
        if name not in lists or not _is_along(lists[name][row], actions):
            problem = f"{block.spelled(name)!r} should be a list with an entry for each action, as in other rows."
            on_bad_row(block.refuse(row, problem))
            return 0
    return 0 if actions is None else len(actions)


def _without_padding(steps: int, stated: float | None, lists: dict[str, list[Any]], row: int, roles: Roles) -> int:
    if stated is not None and 0 <= stated <= steps:
        return int(stated)
    observed = [lists[name][row] for name in roles.obs if name in lists]
    while steps > 1:
        try:
            last = np.concatenate([np.ravel(np.array(cells[steps - 1], np.float64)) for cells in observed])
            action = np.array(lists[roles.action[0]][row][steps - 1], np.float64)
        except (TypeError, ValueError, OverflowError):
            break
        # A state that is all zeros is no padding if the episode has other whole-numbered states, as a grid's has.
        is_zeros = not last.any() and not action.any() and _has_fractions(observed)
        if not (is_zeros or np.isnan(last).all()):
            break
        steps -= 1
    return steps


def _has_fractions(observed: list[Any]) -> bool:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return any((np.array(cells[0], np.float64) % 1).any() for cells in observed)
    return False


def _spread(block: Block, lists: dict[str, list[Any]], counts: list[int]) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for name, cells in block.columns.items():
        if name in lists and _is_array(cells):
            columns[name] = np.concatenate([steps[:count] for steps, count in zip(cells, counts, strict=True)])
        elif name in lists:
            padded = (itertools.chain(() if steps is None else steps, itertools.repeat(None)) for steps in lists[name])
            columns[name] = [
                step for steps, n in zip(padded, counts, strict=True) for step in itertools.islice(steps, n)
            ]
        elif _role_of(name) == "reward":  # the episode's whole reward
            columns[name] = [c if step == n - 1 else 0 for c, n in zip(cells, counts, strict=True) for step in range(n)]
        elif _role_of(name) not in ("start", "end", "step") and not _is_length(name):
            repeated = (cell for cell, count in zip(cells, counts, strict=True) for _ in range(count))
            columns[name] = cells.repeat(counts, axis=0) if _is_array(cells) else list(repeated)
    return columns


def _check_ends(block: Block, columns: dict[str, Any], counts: list[int]) -> None:
    """A vector environment's buffer is (steps, environments), and padding may repeat an episode's last step."""
    for name, cells in columns.items():
        if _role_of(name) == "end" and _is_array(cells) and np.isin(cells, (0, 1)).all():
            is_early = cells.reshape(len(cells), -1).any(axis=1)
            is_early[np.cumsum(counts) - 1] = False
            if is_early.any():
                raise block.refuse(
                    int(np.searchsorted(np.cumsum(counts), is_early.argmax(), side="right")),
                    f"{block.spelled(name)!r} marks an end before the row's last step, so the arrays are not "
                    "(episodes, steps). Save them with a row for each step.",
                )


def _along_the_actions(block: Block, action: str) -> set[str]:
    """The columns that in most rows have an entry for each action."""
    actions = _sample(block, action)
    return {
        name
        for name in block.columns
        if block.holds_lists(name) and sum(map(_is_along, _sample(block, name), actions)) > len(actions) / 2
    }


def _is_along(cell: Any, actions: Any) -> bool:
    return cell is not None and actions is not None and len(cell) - len(actions) in (0, 1)


def _roles_by_form(block: Block, along: set[str]) -> tuple[set[str | None], set[str | None]]:
    """The roles of the columns that are lists along the actions, and of those that are not."""
    return set(map(_role_of, along)), {_role_of(name) for name in block.columns if name not in along}


def _repeats_an_episode(block: Block) -> bool:
    labels = (cells[:_SAMPLE_ROWS] for name, cells in block.columns.items() if _role_of(name) == "episode")
    return any(len(set(map(str, cells))) < len(cells) for cells in labels)


def _size(block: Block, name: str, steps: int) -> int:
    """How many numbers the column's first cell of that many entries has."""
    cell = next((cell for cell in _sample(block, name) if cell and len(cell) == steps), [0])
    return steps * math.prod(np.array(cell[0], object).shape)


def _sample(block: Block, name: str) -> list[list[Any] | None]:
    cells = map(_as_list, block.columns[name][:_SAMPLE_ROWS])
    return [None if cell is None else list(cell) for cell in cells]


def _as_list(cell: Any) -> Any:
    if isinstance(cell, str) and cell.lstrip().startswith("[") and cell.rstrip().endswith("]"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
        return None if cell.count("[") > 1 else cell.strip()[1:-1].replace(",", " ").split()
    return cell if isinstance(cell, list) or (isinstance(cell, np.ndarray) and cell.ndim) else None


def _is_array(cells: Any) -> bool:
    return isinstance(cells, np.ndarray) and cells.dtype != object


def _is_length(name: str) -> bool:
    return bool(vocabulary.EPISODE_LENGTH.fullmatch(name))


def _role_of(name: str) -> str | None:
    return vocabulary.NOTE_OF.get(name) or vocabulary.synonym_of(name)
