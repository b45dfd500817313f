"""From a DATA argument to rows that are ready to learn from, and an account of what was understood."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from offbeat.data.demos import episodes, fitting, masking, outliers
from offbeat.data.demos.config import DemoConfig
from offbeat.data.demos.file_table import BadRows, FileTable
from offbeat.data.demos.gathering import read_sheets
from offbeat.data.demos.limit import check_size, within_memory
from offbeat.data.demos.splitting import sound_rows, split_and_weight
from offbeat.data.folders import abbreviate_names
from offbeat.envs.images import is_image
from offbeat.envs.layout import Layout, Leaves, make_layout
from offbeat.envs.stepping import MASK_KEY
from offbeat.errors import notify
from offbeat.policies.spec import PolicySpec

READING_RULES = 2
"""A cloning run keeps this, since it resumes only if its files give the same rows again."""
_MOST_FILES_DESCRIBED = 5


@dataclass(frozen=True)
class OfflineDataset:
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
    summary: tuple[str, ...]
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


def was_read_as_format_1(record: Mapping[str, Any]) -> bool:
    """`record` is a cloning run's config.json."""
    return "reading_rules" not in record


@within_memory
def read_demonstrations(
    data: Any,
    config: DemoConfig,
    layouts: tuple[Layout, Layout] | None = None,
    start: PolicySpec | None = None,
    *,
    reads_masks: bool = True,
    are_layouts_inferred: bool = False,
    is_format_1: bool = False,
) -> OfflineDataset:
    """`layouts` are the environment's. `start` is a policy that will go on learning, and that has its own columns.

    `are_layouts_inferred` is for a run that resumes, so that it finds the same bad rows as when it inferred them.
    `is_format_1` gives the rows that a run of that format learned from, even where the files are now read better.
    """
    faults = BadRows(config.drop_bad_rows)
    sheets = read_sheets(data, config, layouts, start, faults, is_format_1=is_format_1)
    if not is_format_1:
        is_inferring = are_layouts_inferred if layouts else start is None or start.is_inferred
        _reject_odd_rows(sheets, config, is_inferring=is_inferring)
    marks = [episodes.marks_of(sheet) for sheet in sheets]
    _warn(sheets, marks, config, is_new_policy=start is None)
    obs_layout, action_layout = layouts or _inferred(sheets, start, config)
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

    sound, parts = partial(sound_rows, sheets), split_and_weight(sheets, marks, config, faults)
    counts = parts.counts | {"clipped_rows": int(sound([clipped for _, clipped in acted]).sum())}
    if clipped := counts["clipped_rows"]:
        notify(f"Clipped the actions of {clipped:,} row{'s' * (clipped > 1)} to {action_layout.space}.")

    origin = "" if layouts else " (inferred)"
    summary = (
        *_files_described(sheets, marks),
        f"Observation space{origin}: {obs_layout.space}. Action space{origin}: {action_layout.space}.",
        *_keys(sheets[0], sheets[0].roles.obs, obs_layout),
        *_keys(sheets[0], sheets[0].roles.action, action_layout),
        parts.summary,
    )
    return OfflineDataset(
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
        summary,
        counts,
    )


def _joined_masks(sheets: list[FileTable], masks: list[np.ndarray | None], action: Layout) -> np.ndarray | None:
    if all(own is None for own in masks):
        return None
    pairs = zip(sheets, masks, strict=True)
    return sound_rows(
        sheets, [np.ones((len(sheet), action.options), bool) if own is None else own for sheet, own in pairs]
    )


def _reject_odd_rows(sheets: list[FileTable], config: DemoConfig, *, is_inferring: bool) -> None:
    for sheet in sheets:
        outliers.reject_summaries(sheet)
        episodes.reject_odd_flags(sheet)
    if is_inferring and sheets[0].source.action_space is None and config.action_type == "auto":
        outliers.reject_lone_actions(sheets)


def _inferred(sheets: list[FileTable], start: PolicySpec | None, config: DemoConfig) -> tuple[Layout, Layout]:
    if start is not None and not start.is_inferred:
        return start.obs, start.action
    action = fitting.infer_action_space(sheets, start.action.space if start else None, config.action_type)
    obs = start.obs if start else make_layout(fitting.infer_observation_space(sheets[0]), "observation")
    return obs, make_layout(action, "action")


def _warn(sheets: list[FileTable], marks: list[episodes.Marks], config: DemoConfig, *, is_new_policy: bool) -> None:
    first = sheets[0]
    if doubtful := [first.spelled(name) for name in first.roles.doubtful]:
        notify(
            f"{first.source.name}: not observed, since each looks like a clock or like something that is known only "
            f"after the action: {abbreviate_names(doubtful)}. --obs can pick them."
        )
    if is_new_policy and not config.obs and (rising := episodes.evenly_rising(first, marks[0].episode)):
        notify(
            f"{first.source.name}: the observation has {abbreviate_names(rising)}, which rises evenly and so "
            "looks like a "
            "clock. A policy may learn the time instead of the task; --obs can leave it out."
        )
    weighted = [sheet for sheet in sheets if sheet.notes("weight")]
    if weighted and not (config.obs and config.weights != "given"):
        _mention_weights(weighted, is_used=config.weights == "given")


def _mention_weights(sheets: list[FileTable], *, is_used: bool) -> None:
    """No values can tell a row's weight in the loss from a load's weight on a scale."""
    weights = sound_rows(sheets, [sheet.columns[sheet.notes("weight")[0]] for sheet in sheets])
    if (weights != 1).any():
        column = sheets[0].spelled(sheets[0].notes("weight")[0])
        use = "is taken as each row's weight in the loss, unless --weights is uniform" if is_used else "is unused"
        notify(
            f"{sheets[0].source.name}: the column {column!r}, which runs from {weights.min():g} to {weights.max():g}, "
            f"{use}. If it is a measurement, pick it with --obs."
        )


def _ordered(sheet: FileTable, obs_layout: Layout, action_layout: Layout) -> FileTable:
    own = sheet.roles
    has_mask_field = any(leaf.path[:1] == (MASK_KEY,) for leaf in obs_layout.leaves)
    observed = own.obs + own.mask if has_mask_field and not any(MASK_KEY in name for name in own.obs) else own.obs
    obs, action = fitting.ordered(sheet, observed, obs_layout), fitting.ordered(sheet, own.action, action_layout)
    used = {*obs, *action}
    ignored = [*own.ignored, *(name for name in own.obs + own.action if name not in used)]
    return replace(sheet, roles=replace(own, obs=obs, action=action, ignored=ignored))


def _files_described(sheets: list[FileTable], marks: list[episodes.Marks]) -> list[str]:
    shown = len(sheets) if len(sheets) <= _MOST_FILES_DESCRIBED else 1
    lines = [line for pair in zip(sheets[:shown], marks[:shown], strict=True) for line in describe_file(*pair)]
    if sheets[shown:]:
        lines.append(f"And {len(sheets) - shown:,} more files, with {sum(map(len, sheets[shown:])):,} rows.")
    return lines


def describe_file(sheet: FileTable, marks: episodes.Marks) -> list[str]:
    size = f"{len(sheet):,} rows"
    if episodes.has_episodes(sheet):
        returns = marks.episode_return[np.unique(marks.episode, return_index=True)[1]]
        size += f" in {len(returns):,} episodes" + f", mean return {returns.mean():,.4g}" * bool(sheet.notes("reward"))
    own = sheet.roles
    columns = {
        "Observation": own.obs,
        "Action": own.action,
        "Recognised": [*own.notes, *own.mask],
        "Ignored": [*own.ignored, *sheet.source.unread],
    }
    told = [f"{role}: {_some([sheet.spelled(name) for name in names])}." for role, names in columns.items() if names]
    return [f"{sheet.source.name}: {sheet.source.format}, {size}.", " ".join(told)]


def _keys(sheet: FileTable, columns: list[str], layout: Layout) -> list[str]:
    """For a tree of spaces, which columns went where."""
    cells = iter(fitting.cell_names(sheet, columns))
    told = [f"{leaf.name}: {_some([next(cells) for _ in np.ndindex(leaf.shape)])}." for leaf in layout.leaves]
    return [" ".join(told)] if len(told) > 1 else []


def _some(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 24 else [*names[:20], f"and {len(names) - 20} more"])
