"""Reads a DATA argument into an `OfflineDataset`: it parses the files, fits them to the spaces, and joins them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from offbeat.data.demos import fitting, outcomes, outliers, summary
from offbeat.data.demos.config import DemoConfig
from offbeat.data.demos.dataset import OfflineDataset, Outcomes
from offbeat.data.demos.episodes import RowAnnotations, annotate_rows
from offbeat.data.demos.file_matching import read_tables
from offbeat.data.demos.file_table import BadRows, FileTable
from offbeat.data.demos.probabilities import read_probabilities
from offbeat.data.demos.splitting import join_valid_rows, split_and_weight
from offbeat.data.large_arrays import concatenate
from offbeat.data.limits import check_dataset_size, explain_memory_errors
from offbeat.envs.layout import Layout, Leaves, is_image, make_layout
from offbeat.envs.vec_env import MASK_KEY
from offbeat.errors import InputError, notify
from offbeat.policies.spec import PolicySpec

READING_RULES = 2
"""The version of the reading rules. A cloning run stores it, since it resumes only if its files give the same rows."""


@dataclass(frozen=True)
class Reading:
    """A dataset, with the tables that it was made from and their rows' annotations."""

    dataset: OfflineDataset
    tables: list[FileTable]
    annotations: list[RowAnnotations]


def was_read_as_format_1(run_config: Mapping[str, Any]) -> bool:
    """Whether a cloning run, given its config.json, read its data by the rules of format 1."""
    return "reading_rules" not in run_config


def read_demonstrations(
    data: Any,
    config: DemoConfig,
    layouts: tuple[Layout, Layout] | None = None,
    start: PolicySpec | None = None,
    **options: bool,
) -> OfflineDataset:
    """The observations and actions, for cloning. The arguments are those of `read_data`."""
    return read_data(data, config, layouts, start, **options).dataset


def read_transitions(
    data: Any,
    config: DemoConfig,
    layouts: tuple[Layout, Layout],
    start: PolicySpec | None,
    *,
    reads_masks: bool,
    needs_rewards: bool,
    time_limit: int | None,
) -> OfflineDataset:
    """Demonstrations with their outcomes, for the replay buffer of an environment with this time limit."""
    reading = read_data(data, config, layouts, start, reads_masks=reads_masks, reads_outcomes=True)
    if needs_rewards:
        require_rewards(reading.tables, "a replay buffer needs", ", or clone the data and give the clone as --init")
    terminated = [
        outcomes.terminations_under_time_limit(table, rows.episode, time_limit)
        for table, rows in zip(reading.tables, reading.annotations, strict=True)
    ]
    assert reading.dataset.outcomes is not None
    return replace(
        reading.dataset,
        outcomes=reading.dataset.outcomes._replace(terminated=join_valid_rows(reading.tables, terminated)),
    )


def require_rewards(tables: Sequence[FileTable], who_needs: str, alternative: str = "") -> None:
    for table in tables:
        if not table.names_with_role("reward"):
            raise InputError(
                f"{table.source.name} has no `reward` column, and {who_needs} rewards. Name it with "
                f"--reward-column{alternative}."
            )


@explain_memory_errors
def read_data(
    data: Any,
    config: DemoConfig,
    layouts: tuple[Layout, Layout] | None = None,
    start: PolicySpec | None = None,
    *,
    reads_masks: bool = True,
    are_layouts_inferred: bool = False,
    is_format_1: bool = False,
    reads_outcomes: bool = False,
    reads_probabilities: bool = False,
) -> Reading:
    """Read, check, split and weight the data.

    `layouts` are the environment's observation and action layouts; without them, the spaces are inferred.
    `start` is a policy that will go on learning or be evaluated, whose columns the data must have.
    `are_layouts_inferred` is for a run that resumes, so that it finds the same bad rows as when it inferred them.
    `is_format_1` gives the rows that a format-1 run learned from, even where the files are now read better.
    `reads_outcomes` adds rewards, next observations, and the ends that the files' flags state.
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
        reads_probabilities=reads_probabilities,
    )
    if not is_format_1:
        infers_spaces = are_layouts_inferred if layouts else start is None or start.is_inferred
        _reject_outliers(tables, config, infers_spaces=infers_spaces)
    annotations = [annotate_rows(table) for table in tables]
    summary.notify_of_doubtful_columns(tables, annotations, config, is_new_policy=start is None)

    obs_layout, action_layout = layouts or _infer_layouts(tables, start, config)
    _check_feature_size(obs_layout, sum(len(table) for table in tables if not table.source.is_streamed))
    tables = [_order_columns(table, obs_layout, action_layout) for table in tables]
    tables = [fitting.with_categories_of(table, table.roles.obs, obs_layout) for table in tables]
    tables = [fitting.with_categories_of(table, table.roles.action, action_layout) for table in tables]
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
    logp, option_probabilities = zip(
        *(read_probabilities(table, action_layout, own) for table, own in zip(tables, actions, strict=True)),
        strict=True,
    )

    # Every bad row is known by now.
    dataset_split = split_and_weight(tables, annotations, config, bad_rows, needs_training_rows=not reads_probabilities)
    clipped_rows = int(join_valid_rows(tables, is_clipped).sum())
    if clipped_rows:
        noun = "row" if clipped_rows == 1 else "rows"
        notify(f"Clipped the actions of {clipped_rows:,} {noun} to {action_layout.space}.")

    first_table = tables[0]
    lines = (
        *summary.describe_files(tables, annotations),
        *summary.describe_spaces(first_table, obs_layout, action_layout, are_inferred=not layouts),
        dataset_split.summary,
    )
    dataset = OfflineDataset(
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
        summary=lines,
        counts=dataset_split.counts | {"clipped_rows": clipped_rows},
        outcomes=_join_outcomes(tables, annotations, obs, given_next) if reads_outcomes else None,
        logp_sampler=_join_if_all_have(tables, logp),
        option_probabilities=_join_if_all_have(tables, option_probabilities),
    )
    return Reading(dataset, tables, annotations)


def _reject_outliers(tables: list[FileTable], config: DemoConfig, *, infers_spaces: bool) -> None:
    for table in tables:
        outliers.reject_summary_rows(table)
        outliers.reject_invalid_flags(table)
    if infers_spaces and tables[0].source.action_space is None and config.action_type == "auto":
        outliers.reject_outlying_actions(tables)


def _infer_layouts(tables: list[FileTable], start: PolicySpec | None, config: DemoConfig) -> tuple[Layout, Layout]:
    if start is not None and not start.is_inferred:
        return start.obs, start.action
    action_space = fitting.infer_action_space(tables, start.action.space if start else None, config)
    obs_layout = start.obs if start else make_layout(fitting.infer_observation_space(tables), "observation")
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
) -> Outcomes:
    parts = [
        outcomes.read_outcomes(table, rows.episode, _time_steps(table), table_obs, table_next)
        for table, rows, table_obs, table_next in zip(tables, annotations, obs, given_next, strict=True)
    ]
    *columns, final_obs = zip(*parts, strict=True)
    joined_final_obs = [concatenate(list(leaves)) for leaves in zip(*final_obs, strict=True)]
    return Outcomes._make([*(join_valid_rows(tables, arrays) for arrays in columns), joined_final_obs])


def _join_if_all_have(tables: list[FileTable], arrays: Sequence[np.ndarray | None]) -> np.ndarray | None:
    given = [array for array in arrays if array is not None]
    if given and len(given) < len(tables):
        name = next(table.source.name for table, array in zip(tables, arrays, strict=True) if array is None)
        notify(f"{name} lacks probabilities that other files have, so those are not used.")
    return join_valid_rows(tables, given) if len(given) == len(tables) else None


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
    names = table.names_with_role("step") + table.names_with_role("time")
    return table.columns[names[0]] if names else np.arange(len(table))
