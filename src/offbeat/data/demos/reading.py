"""Reads a DATA argument into an `OfflineDataset`, with notices and a summary of how it was understood."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from offbeat.data.demos import fitting, outcomes, outliers
from offbeat.data.demos.config import DemoConfig
from offbeat.data.demos.dataset import OfflineDataset, Outcomes
from offbeat.data.demos.episodes import RowAnnotations, annotate_rows, has_episodes
from offbeat.data.demos.file_matching import read_tables
from offbeat.data.demos.file_table import BadRows, FileTable
from offbeat.data.demos.splitting import join_valid_rows, split_and_weight
from offbeat.data.folders import abbreviate_names
from offbeat.data.limits import check_dataset_size, explain_memory_errors
from offbeat.envs.layout import Layout, Leaves, is_image, make_layout
from offbeat.envs.vec_env import MASK_KEY
from offbeat.errors import notify
from offbeat.policies.spec import PolicySpec

READING_RULES = 2
"""The version of the reading rules. A cloning run stores it, since it resumes only if its files give the same rows."""
_MAX_FILES_DESCRIBED = 5
_CLOCK_SAMPLE_ROWS = 10_001


def was_read_as_format_1(run_config: Mapping[str, Any]) -> bool:
    """Whether a cloning run, given its config.json, read its data by the rules of format 1."""
    return "reading_rules" not in run_config


@explain_memory_errors
def read_demonstrations(
    data: Any,
    config: DemoConfig,
    layouts: tuple[Layout, Layout] | None = None,
    start: PolicySpec | None = None,
    *,
    reads_masks: bool = True,
    are_layouts_inferred: bool = False,
    is_format_1: bool = False,
    reads_outcomes: bool = False,
    time_limit: int | None = None,
) -> OfflineDataset:
    """Read, check, split and weight demonstrations.

    `layouts` are the environment's observation and action layouts; without them, the spaces are inferred.
    `start` is a policy that will go on learning, whose columns the data must have.
    `are_layouts_inferred` is for a run that resumes, so that it finds the same bad rows as when it inferred them.
    `is_format_1` gives the rows that a format-1 run learned from, even where the files are now read better.
    `reads_outcomes` adds rewards, ends and next observations. `time_limit` is the environment's, if it is known.
    """
    bad_rows = BadRows(config.drop_bad_rows)
    tables = read_tables(
        data,
        config,
        layouts=layouts,
        start=start,
        bad_rows=bad_rows,
        is_format_1=is_format_1,
        reads_next_obs=reads_outcomes,
    )
    if not is_format_1:
        infers_spaces = are_layouts_inferred if layouts else start is None or start.is_inferred
        _reject_outliers(tables, config, infers_spaces=infers_spaces)
    annotations = [annotate_rows(table) for table in tables]
    _notify_of_doubtful_columns(tables, annotations, config, is_new_policy=start is None)

    obs_layout, action_layout = layouts or _infer_layouts(tables, start, config)
    _check_feature_size(obs_layout, sum(map(len, tables)))
    tables = [_order_columns(table, obs_layout, action_layout) for table in tables]
    obs = [fitting.fit_to_layout(table, table.roles.obs, obs_layout)[0] for table in tables]
    actions, is_clipped = [], []
    for table in tables:
        leaves, clipped = fitting.fit_to_layout(table, table.roles.action, action_layout, clips=config.clip_actions)
        actions.append(leaves)
        is_clipped.append(clipped)
    masks = [
        fitting.read_action_masks(table, obs_layout, table_obs, action_layout, table_actions) if reads_masks else None
        for table, table_obs, table_actions in zip(tables, obs, actions, strict=True)
    ]

    given_next = [outcomes.read_next_obs(table, obs_layout) for table in tables]

    # Every bad row is known by now.
    dataset_split = split_and_weight(tables, annotations, config, bad_rows)
    clipped_rows = int(join_valid_rows(tables, is_clipped).sum())
    if clipped_rows:
        noun = "row" if clipped_rows == 1 else "rows"
        notify(f"Clipped the actions of {clipped_rows:,} {noun} to {action_layout.space}.")

    first_table = tables[0]
    summary = (
        *_describe_files(tables, annotations),
        *_describe_spaces(first_table, obs_layout, action_layout, are_inferred=not layouts),
        dataset_split.summary,
    )
    return OfflineDataset(
        obs_layout=obs_layout,
        action_layout=action_layout,
        obs_columns=tuple(map(first_table.original_name, first_table.roles.obs)),
        action_columns=tuple(map(first_table.original_name, first_table.roles.action)),
        action_names=tuple(first_table.component_names(first_table.roles.action)),
        obs=_join_leaves(tables, obs),
        actions=_join_leaves(tables, actions),
        masks=_join_masks(tables, masks, action_layout),
        weights=dataset_split.weights,
        split=dataset_split.split,
        episode=dataset_split.episode,
        time=join_valid_rows(tables, list(map(_time_steps, tables))),
        summary=summary,
        counts=dataset_split.counts | {"clipped_rows": clipped_rows},
        outcomes=_join_outcomes(tables, annotations, obs, given_next, time_limit) if reads_outcomes else None,
    )


def _reject_outliers(tables: list[FileTable], config: DemoConfig, *, infers_spaces: bool) -> None:
    for table in tables:
        outliers.reject_summary_rows(table)
        outliers.reject_invalid_flags(table)
    if infers_spaces and tables[0].source.action_space is None and config.action_type == "auto":
        outliers.reject_outlying_actions(tables)


def _infer_layouts(tables: list[FileTable], start: PolicySpec | None, config: DemoConfig) -> tuple[Layout, Layout]:
    if start is not None and not start.is_inferred:
        return start.obs, start.action
    action_space = fitting.infer_action_space(tables, start.action.space if start else None, config.action_type)
    obs_layout = start.obs if start else make_layout(fitting.infer_observation_space(tables[0]), "observation")
    return obs_layout, make_layout(action_space, "action")


def _check_feature_size(obs_layout: Layout, row_count: int) -> None:
    """Check the size of the network's inputs: float32 features, and images as bytes."""
    pixels = sum(math.prod(leaf.shape) for leaf in obs_layout.leaves if is_image(leaf))
    bytes_per_row = 4 * (obs_layout.width - pixels) + pixels
    check_dataset_size(bytes_per_row * row_count, "The observations, as the network reads them,")


def _order_columns(table: FileTable, obs_layout: Layout, action_layout: Layout) -> FileTable:
    """The table with its observation and action columns in the order of the spaces."""
    roles = table.roles
    obs_names = roles.obs
    space_includes_mask = any(leaf.path[:1] == (MASK_KEY,) for leaf in obs_layout.leaves)
    if space_includes_mask and not any(MASK_KEY in name for name in roles.obs):
        obs_names = roles.obs + roles.mask

    obs = fitting.order_by_space_keys(table, obs_names, obs_layout)
    action = fitting.order_by_space_keys(table, roles.action, action_layout)
    used = {*obs, *action}
    ignored = [*roles.ignored, *(name for name in roles.obs + roles.action if name not in used)]
    return replace(table, roles=replace(roles, obs=obs, action=action, ignored=ignored))


def _join_leaves(tables: list[FileTable], leaves_by_table: list[Leaves]) -> Leaves:
    return [join_valid_rows(tables, parts) for parts in zip(*leaves_by_table, strict=True)]


def _join_outcomes(
    tables: list[FileTable],
    annotations: list[RowAnnotations],
    obs: list[Leaves],
    given_next: list[tuple[Leaves, np.ndarray] | None],
    time_limit: int | None,
) -> Outcomes:
    parts = [
        outcomes.read_outcomes(table, rows.episode, _time_steps(table), table_obs, table_next, time_limit)
        for table, rows, table_obs, table_next in zip(tables, annotations, obs, given_next, strict=True)
    ]
    *columns, next_obs = zip(*parts, strict=True)
    return Outcomes._make(
        [*(join_valid_rows(tables, arrays) for arrays in columns), _join_leaves(tables, list(next_obs))]
    )


def _join_masks(tables: list[FileTable], masks: list[np.ndarray | None], action_layout: Layout) -> np.ndarray | None:
    """The masks of all the tables. In a table without any, every action is legal."""
    if all(mask is None for mask in masks):
        return None
    filled = [
        np.ones((len(table), action_layout.options), bool) if mask is None else mask
        for table, mask in zip(tables, masks, strict=True)
    ]
    return join_valid_rows(tables, filled)


def _time_steps(table: FileTable) -> np.ndarray:
    step = table.column_with_role("step")
    return np.arange(len(table)) if step is None else step


def _notify_of_doubtful_columns(
    tables: list[FileTable], annotations: list[RowAnnotations], config: DemoConfig, *, is_new_policy: bool
) -> None:
    table = tables[0]
    if doubtful := [table.original_name(name) for name in table.roles.doubtful]:
        notify(
            f"{table.source.name}: not observed, since each looks like a clock or like something that is known only "
            f"after the action: {abbreviate_names(doubtful)}. --obs can pick them."
        )
    if is_new_policy and not config.obs and (rising := _evenly_rising_columns(table, annotations[0].episode)):
        notify(
            f"{table.source.name}: the observation has {abbreviate_names(rising)}, which rises evenly and so looks "
            "like a clock. A policy may learn the time instead of the task; --obs can leave it out."
        )
    weighted_tables = [table for table in tables if table.names_with_role("weight")]
    uses_weights = config.weights == "given"
    if weighted_tables and (uses_weights or not config.obs):
        _notify_of_weight_column(weighted_tables, is_used=uses_weights)


def _evenly_rising_columns(table: FileTable, episode: np.ndarray) -> list[str]:
    """The observed columns that rise by about the same amount in every step, as a clock does."""
    episode_continues = np.diff(episode[:_CLOCK_SAMPLE_ROWS]) == 0
    if episode_continues.sum() < 20:
        return []
    rising = []
    for name in table.roles.obs:
        if table.columns[name].ndim > 1:
            continue
        increments = np.diff(table.columns[name][:_CLOCK_SAMPLE_ROWS].astype(np.float64))[episode_continues]
        if np.mean(increments > 0) > 0.9:
            low, high = np.quantile(increments, [0.05, 0.95])
            if 0 < low <= high < 1.5 * low:
                rising.append(table.original_name(name))
    return rising


def _notify_of_weight_column(tables: list[FileTable], *, is_used: bool) -> None:
    """Say how a `weight` column was taken, since its values cannot show whether it is a loss weight or a mass."""
    weights = join_valid_rows(tables, [table.columns[table.names_with_role("weight")[0]] for table in tables])
    if (weights != 1).any():
        column = tables[0].original_name(tables[0].names_with_role("weight")[0])
        use = "is taken as each row's weight in the loss, unless --weights is uniform" if is_used else "is unused"
        notify(
            f"{tables[0].source.name}: the column {column!r}, which runs from {weights.min():g} to {weights.max():g}, "
            f"{use}. If it is a measurement, pick it with --obs."
        )


def _describe_files(tables: list[FileTable], annotations: list[RowAnnotations]) -> list[str]:
    shown = len(tables) if len(tables) <= _MAX_FILES_DESCRIBED else 1
    lines = []
    for table, table_annotations in zip(tables[:shown], annotations[:shown], strict=True):
        lines += describe_file(table, table_annotations)
    if others := tables[shown:]:
        lines.append(f"And {len(others):,} more files, with {sum(map(len, others)):,} rows.")
    return lines


def describe_file(table: FileTable, annotations: RowAnnotations) -> list[str]:
    """Two lines for the user: the file's format and size, and its columns by role."""
    size = f"{len(table):,} rows"
    if has_episodes(table):
        _, first_rows = np.unique(annotations.episode, return_index=True)
        size += f" in {len(first_rows):,} episodes"
        if table.names_with_role("reward"):
            size += f", mean return {annotations.episode_return[first_rows].mean():,.4g}"

    roles = table.roles
    groups = {
        "Observation": roles.obs,
        "Action": roles.action,
        "Recognised": [*roles.metadata_roles, *roles.mask, *roles.next_obs.values()],
        "Ignored": [*roles.ignored, *table.source.unread],
    }
    sentences = [
        f"{title}: {_list_names(list(map(table.original_name, names)))}." for title, names in groups.items() if names
    ]
    return [f"{table.source.name}: {table.source.format}, {size}.", " ".join(sentences)]


def _describe_spaces(table: FileTable, obs_layout: Layout, action_layout: Layout, *, are_inferred: bool) -> list[str]:
    """The spaces and, for one that has several leaves, which columns went to each."""
    origin = " (inferred)" if are_inferred else ""
    lines = [f"Observation space{origin}: {obs_layout.space}. Action space{origin}: {action_layout.space}."]
    for layout, names in ((obs_layout, table.roles.obs), (action_layout, table.roles.action)):
        if len(layout.leaves) > 1:
            components = iter(table.component_names(names))
            sentences = [
                f"{leaf.name}: {_list_names(list(itertools.islice(components, math.prod(leaf.shape))))}."
                for leaf in layout.leaves
            ]
            lines.append(" ".join(sentences))
    return lines


def _list_names(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 24 else [*names[:20], f"and {len(names) - 20} more"])
