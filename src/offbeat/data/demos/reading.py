"""From a DATA argument to rows that are ready to learn from, and an account of what was understood."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from offbeat.data.blocks import Block, canonical
from offbeat.data.demos import episodes, fitting, formats, roles, weighting
from offbeat.data.demos.config import DemoConfig
from offbeat.data.demos.episodes import TRAIN, UNUSED, VALIDATION
from offbeat.data.demos.limit import check_size
from offbeat.data.demos.sheet import Faults, Sheet, read_sheet
from offbeat.envs.layout import Layout, Leaves, layout_of
from offbeat.errors import InputError, notify
from offbeat.policies.spec import PolicySpec
from offbeat.seeds import Stream, generator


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
    weights: np.ndarray
    split: np.ndarray
    account: tuple[str, ...]
    """What was understood, a sentence to a line."""
    counts: dict[str, int]

    def rows(self, split: int) -> np.ndarray:
        return np.flatnonzero(self.split == split)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for array in (*self.obs, *self.actions, self.weights, self.split):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def read_demonstrations(
    data: Any, config: DemoConfig, layouts: tuple[Layout, Layout] | None = None, start: PolicySpec | None = None
) -> Demos:
    """`layouts` are the environment's. `start` is a policy that will go on learning, and that has its own columns."""
    faults = Faults(config.drop_bad_rows)
    sheets = _read_sheets(data, config, start, faults)
    marks = [episodes.marks_of(sheet) for sheet in sheets]
    for sheet, own in zip(sheets, marks, strict=True):
        _warn(sheet, own)
    obs_layout, action_layout = layouts or _inferred(sheets, start)
    check_size(4 * obs_layout.width * sum(map(len, sheets)), "The observations, as the network reads them,")
    sheets = [_ordered(sheet, obs_layout, action_layout) for sheet in sheets]
    obs = [fitting.fitted(sheet, sheet.roles.obs, obs_layout)[0] for sheet in sheets]
    acted = [fitting.fitted(sheet, sheet.roles.action, action_layout, clips=config.clip_actions) for sheet in sheets]

    def sound(parts: Sequence[np.ndarray]) -> np.ndarray:
        kept = [part[~sheet.is_bad] if sheet.is_bad.any() else part for sheet, part in zip(sheets, parts, strict=True)]
        return kept[0] if len(kept) == 1 else np.concatenate(kept)

    numbering: dict[str, int] = {}
    level = sound([episodes.levels_of(sheet, numbering) for sheet in sheets])
    firsts = np.cumsum([0, *(own.episode.max() + 1 for own in marks[:-1])])
    joined = episodes.Marks(
        sound([own.episode + first for own, first in zip(marks, firsts, strict=True)]),
        *(sound([getattr(own, name) for own in marks]) for name in ("split", "weight", "episode_return")),
    )
    if not (joined.split == TRAIN).any():
        raise InputError(f"No row is left to train on. {faults.first or 'Mark some as `train` in the split column.'}")
    if config.weights == "return":
        _require_returns(sheets)
    split, how = _split(joined, level, config, sound([np.full(len(own), episodes.has_episodes(own)) for own in sheets]))
    counts = {"rows": len(split), "episodes": len(np.unique(joined.episode))}
    counts |= {f"{name}_rows": int((split == code).sum()) for code, name in enumerate(("train", "validation", "test"))}
    counts |= {"dropped_rows": faults.dropped, "clipped_rows": int(sound([clipped for _, clipped in acted]).sum())}
    if faults.dropped:
        notify(f"Dropped {faults.dropped:,} bad row{'s' * (faults.dropped > 1)}. The first: {faults.first}")
    if clipped := counts["clipped_rows"]:
        notify(f"Clipped the actions of {clipped:,} row{'s' * (clipped > 1)} to {action_layout.space}.")

    origin = "" if layouts else " (inferred)"
    account = (
        *(line for sheet, own in zip(sheets, marks, strict=True) for line in _described(sheet, own)),
        f"Observation space{origin}: {obs_layout.space}. Action space{origin}: {action_layout.space}.",
        *_keys(sheets[0], sheets[0].roles.obs, obs_layout),
        *_keys(sheets[0], sheets[0].roles.action, action_layout),
        f"{counts['train_rows']:,} rows to train on and {counts['validation_rows']:,} to validate on ({how}). "
        f"Weights: {config.weights}.",
    )
    return Demos(
        obs_layout,
        action_layout,
        tuple(map(sheets[0].spelled, sheets[0].roles.obs)),
        tuple(map(sheets[0].spelled, sheets[0].roles.action)),
        tuple(fitting.cell_names(sheets[0], sheets[0].roles.action)),
        [sound(parts) for parts in zip(*obs, strict=True)],
        [sound(parts) for parts in zip(*(leaves for leaves, _ in acted), strict=True)],
        _weights(replace(joined, split=split), level, config),
        split,
        account,
        counts,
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
    obs, action = fitting.ordered(sheet, own.obs, obs_layout), fitting.ordered(sheet, own.action, action_layout)
    ignored = [*own.ignored, *(name for name in own.obs + own.action if name not in obs + action)]
    return replace(sheet, roles=replace(own, obs=obs, action=action, ignored=ignored))


def _require_returns(sheets: list[Sheet]) -> None:
    for sheet in sheets:
        if not sheet.notes("reward") or not (episodes.has_episodes(sheet) or len(sheets) > 1):
            lacking = "an `episode` column or end flags" if sheet.notes("reward") else "a `reward` column"
            raise InputError(f"--weights return compares episodes' returns, but {sheet.source.name} lacks {lacking}.")


def _split(
    marks: episodes.Marks, level: np.ndarray, config: DemoConfig, is_marked: np.ndarray
) -> tuple[np.ndarray, str]:
    """`is_marked` flags the rows whose files mark their episodes."""
    if (marks.split == VALIDATION).any():
        return marks.split, "as given"
    split, rows = marks.split.copy(), np.flatnonzero(marks.split == TRAIN)
    weights, rng = _weights(marks, level, config)[rows], generator(config.seed, Stream.SPLIT)
    blocks, is_marked = weighting.blocks(len(rows)), is_marked[rows]
    choices = [("contiguous blocks", blocks, np.zeros_like(blocks))]
    if is_marked.any():
        how = "whole episodes" + ", and blocks where there are none" * (not is_marked.all())
        choices.insert(0, (how, np.where(is_marked, marks.episode[rows], -1 - blocks), level[rows]))
    for how, groups, levels in choices if config.validation else ():
        if (chosen := weighting.held_out(groups, levels, weights, config.validation, rng)) is not None:
            split[rows[chosen]] = VALIDATION
            return split, how
    return split, "none held out"


def _weights(marks: episodes.Marks, level: np.ndarray, config: DemoConfig) -> np.ndarray:
    weights, is_train = np.ones(len(level)), marks.split == TRAIN
    if config.weights == "given":
        weights = marks.weight
    elif config.weights == "balanced":
        for rows in filter(np.any, (is_train, marks.split == VALIDATION)):
            weights[rows] = weighting.balanced(marks.episode[rows], level[rows])
    elif config.weights == "return":
        rows = marks.split != UNUSED
        weights[rows] = weighting.by_return(marks.episode[rows], level[rows], marks.episode_return[rows])
        weights /= weights[is_train].mean()
    weights = weights.astype(np.float32)
    for name, code in (("training", TRAIN), ("validation", VALIDATION)):
        if (marks.split == code).any() and not weights[marks.split == code].any():
            raise InputError(f"Every {name} row has the weight 0. Mend the weight column, or use --weights uniform.")
    return weights


def _described(sheet: Sheet, marks: episodes.Marks) -> list[str]:
    size = f"{len(sheet):,} rows"
    if episodes.has_episodes(sheet):
        returns = marks.episode_return[np.unique(marks.episode, return_index=True)[1]]
        size += f" in {len(returns):,} episodes" + f", mean return {returns.mean():,.4g}" * bool(sheet.notes("reward"))
    own = sheet.roles
    columns = {"Observation": own.obs, "Action": own.action, "Recognised": list(own.notes), "Ignored": own.ignored}
    told = [f"{role}: {_some([sheet.spelled(name) for name in names])}." for role, names in columns.items() if names]
    return [f"{sheet.source.name}: {sheet.source.format}, {size}.", " ".join(told)]


def _keys(sheet: Sheet, columns: list[str], layout: Layout) -> list[str]:
    """For a tree of spaces, which columns went where."""
    cells = iter(fitting.cell_names(sheet, columns))
    told = [f"{leaf.name}: {_some([next(cells) for _ in np.ndindex(leaf.shape)])}." for leaf in layout.leaves]
    return [" ".join(told)] if len(told) > 1 else []


def _some(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 24 else [*names[:20], f"and {len(names) - 20} more"])
