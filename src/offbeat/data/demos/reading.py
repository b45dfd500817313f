"""From a DATA argument to rows that are ready to learn from, and an account of what was understood."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from offbeat.data.blocks import Block, canonical
from offbeat.data.demos import episodes, fitting, formats, masking, roles
from offbeat.data.demos.config import DemoConfig
from offbeat.data.demos.limit import check_size, within_memory
from offbeat.data.demos.partition import partition_of, sound_rows
from offbeat.data.demos.sheet import Faults, Sheet, read_sheet
from offbeat.envs.images import is_image
from offbeat.envs.layout import Layout, Leaves, layout_of
from offbeat.envs.masks import mask_leaves
from offbeat.errors import InputError, notify
from offbeat.policies.spec import PolicySpec


@dataclass(frozen=True)
class Demos:
    obs_layout: Layout
    action_layout: Layout
    obs_columns: tuple[str, ...]
    action_columns: tuple[str, ...]
    action_names: tuple[str, ...]
    """One for each number in an action."""
    obs: Leaves
    actions: Leaves
    masks: np.ndarray | None
    weights: np.ndarray
    split: np.ndarray
    episode: np.ndarray
    time: np.ndarray
    """Rises within an episode."""
    account: tuple[str, ...]
    """What was understood, a sentence to a line."""
    counts: dict[str, int]

    def rows(self, split: int) -> np.ndarray:
        return np.flatnonzero(self.split == split)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        masks = [] if self.masks is None else [self.masks]
        for array in (*self.obs, *self.actions, self.weights, self.split, *masks):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


@within_memory
def read_demonstrations(
    data: Any,
    config: DemoConfig,
    layouts: tuple[Layout, Layout] | None = None,
    start: PolicySpec | None = None,
    *,
    reads_masks: bool = True,
) -> Demos:
    """`layouts` are the environment's. `start` is a policy that will go on learning, and that has its own columns."""
    faults = Faults(config.drop_bad_rows)
    sheets = _read_sheets(data, config, start, faults)
    marks = [episodes.marks_of(sheet) for sheet in sheets]
    for sheet, own in zip(sheets, marks, strict=True):
        _warn(sheet, own)
    obs_layout, action_layout = layouts or _inferred(sheets, start)
    pixels = sum(math.prod(leaf.shape) for leaf in obs_layout.leaves if is_image(leaf))  # which stay bytes
    check_size(
        (4 * obs_layout.width - 3 * pixels) * sum(map(len, sheets)), "The observations, as the network reads them,"
    )
    sheets = [_ordered(sheet, obs_layout, action_layout) for sheet in sheets]
    obs = [fitting.fitted(sheet, sheet.roles.obs, obs_layout)[0] for sheet in sheets]
    acted = [fitting.fitted(sheet, sheet.roles.action, action_layout, clips=config.clip_actions) for sheet in sheets]
    masks = [
        masking.masks_of(sheet, obs_layout, own, action_layout, actions) if reads_masks else None
        for sheet, own, (actions, _) in zip(sheets, obs, acted, strict=True)
    ]

    sound, parts = partial(sound_rows, sheets), partition_of(sheets, marks, config, faults)
    counts = parts.counts | {"clipped_rows": int(sound([clipped for _, clipped in acted]).sum())}
    if clipped := counts["clipped_rows"]:
        notify(f"Clipped the actions of {clipped:,} row{'s' * (clipped > 1)} to {action_layout.space}.")

    origin = "" if layouts else " (inferred)"
    account = (
        *(line for sheet, own in zip(sheets, marks, strict=True) for line in described(sheet, own)),
        f"Observation space{origin}: {obs_layout.space}. Action space{origin}: {action_layout.space}.",
        *_keys(sheets[0], sheets[0].roles.obs, obs_layout),
        *_keys(sheets[0], sheets[0].roles.action, action_layout),
        parts.account,
    )
    return Demos(
        obs_layout,
        action_layout,
        tuple(map(sheets[0].spelled, sheets[0].roles.obs)),
        tuple(map(sheets[0].spelled, sheets[0].roles.action)),
        tuple(fitting.cell_names(sheets[0], sheets[0].roles.action)),
        [sound(own) for own in zip(*obs, strict=True)],
        [sound(own) for own in zip(*(leaves for leaves, _ in acted), strict=True)],
        _joined_masks(sheets, masks, action_layout),
        parts.weights,
        parts.split,
        parts.episode,
        sound([np.arange(len(own)) if (step := own.note("step")) is None else step for own in sheets]),
        account,
        counts,
    )


def _joined_masks(sheets: list[Sheet], masks: list[np.ndarray | None], action: Layout) -> np.ndarray | None:
    if all(own is None for own in masks):
        return None
    pairs = zip(sheets, masks, strict=True)
    return sound_rows(
        sheets, [np.ones((len(sheet), action.options), bool) if own is None else own for sheet, own in pairs]
    )


def _read_sheets(data: Any, config: DemoConfig, start: PolicySpec | None, faults: Faults) -> list[Sheet]:
    def assign(block: Block, obs: Sequence[str], action: Sequence[str], whose: str) -> roles.Roles:
        action = config.action or roles.to_follow(block, action, whose, is_action=True)
        return roles.assign(block, config.obs or roles.to_follow(block, obs, whose, is_action=False), action)

    earlier = (start.obs_columns, start.action_columns, "the starting policy") if start else ((), (), "")
    sheets: list[Sheet] = []
    for found in formats.locate(data):
        picked = {canonical(name) for name in (*config.obs, *config.action, *earlier[0], *earlier[1])}
        with formats.opened(found, picked, faults.add) as source:
            sheet = read_sheet(source, partial(assign, obs=earlier[0], action=earlier[1], whose=earlier[2]), faults)
        if not sheets:
            earlier = tuple(sheet.roles.obs), tuple(sheet.roles.action), source.name
        elif not (config.obs or config.action) and (more := roles.surplus(sheet.roles, sheets[0].roles)):
            raise InputError(f"{sheet.where(0)}: wrong width. It has {more[0]!r}, which {sheets[0].source.name} lacks.")
        sheets.append(sheet)
        check_size(sum(array.nbytes for own in sheets for array in own.columns.values()), "Together, the files")
    if not sheets:
        raise InputError("There is no data to read. Give at least one file.")
    return sheets


def _inferred(sheets: list[Sheet], start: PolicySpec | None) -> tuple[Layout, Layout]:
    if start is not None and not start.is_inferred:
        return start.obs, start.action
    action = fitting.infer_action_space(sheets, start.action.space if start else None)
    obs = start.obs if start else layout_of(fitting.infer_observation_space(sheets[0]), "observation")
    return obs, layout_of(action, "action")


def _warn(sheet: Sheet, marks: episodes.Marks) -> None:
    for clock in episodes.clocks(sheet, marks.episode):
        notify(
            f"{sheet.source.name}: the column {clock!r} looks like a clock, and is part of the observation. "
            "A policy may learn the time instead of the task; --obs can leave it out."
        )
    if episodes.has_measured_level(sheet):
        notify(f"{sheet.source.name}: `level` is taken as a label, but looks like a measurement. --obs can pick it.")


def _ordered(sheet: Sheet, obs_layout: Layout, action_layout: Layout) -> Sheet:
    own = sheet.roles
    observed = (
        own.obs + own.mask
        if mask_leaves(obs_layout) and not any("action_mask" in name for name in own.obs)
        else own.obs
    )
    obs, action = fitting.ordered(sheet, observed, obs_layout), fitting.ordered(sheet, own.action, action_layout)
    ignored = [*own.ignored, *(name for name in own.obs + own.action if name not in obs + action)]
    return replace(sheet, roles=replace(own, obs=obs, action=action, ignored=ignored))


def described(sheet: Sheet, marks: episodes.Marks) -> list[str]:
    size = f"{len(sheet):,} rows"
    if episodes.has_episodes(sheet):
        returns = marks.episode_return[np.unique(marks.episode, return_index=True)[1]]
        size += f" in {len(returns):,} episodes" + f", mean return {returns.mean():,.4g}" * bool(sheet.notes("reward"))
    own = sheet.roles
    columns = {
        "Observation": own.obs,
        "Action": own.action,
        "Recognised": [*own.notes, *own.mask],
        "Ignored": own.ignored,
    }
    told = [f"{role}: {_some([sheet.spelled(name) for name in names])}." for role, names in columns.items() if names]
    return [f"{sheet.source.name}: {sheet.source.format}, {size}.", " ".join(told)]


def _keys(sheet: Sheet, columns: list[str], layout: Layout) -> list[str]:
    """For a tree of spaces, which columns went where."""
    cells = iter(fitting.cell_names(sheet, columns))
    told = [f"{leaf.name}: {_some([next(cells) for _ in np.ndindex(leaf.shape)])}." for leaf in layout.leaves]
    return [" ".join(told)] if len(told) > 1 else []


def _some(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 24 else [*names[:20], f"and {len(names) - 20} more"])
