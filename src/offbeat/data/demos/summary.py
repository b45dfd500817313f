"""Tells the user how data was understood: a summary of its files and spaces, and notices of doubtful columns."""

import itertools
import math

import numpy as np

from offbeat.data.demos.config import DemoConfig
from offbeat.data.demos.episodes import RowAnnotations, has_episodes
from offbeat.data.demos.file_table import FileTable
from offbeat.data.demos.splitting import join_valid_rows
from offbeat.data.folders import abbreviate_names
from offbeat.envs.layout import Layout
from offbeat.errors import notify

_MAX_FILES_DESCRIBED = 5
_CLOCK_SAMPLE_ROWS = 10_001


def describe_files(tables: list[FileTable], annotations: list[RowAnnotations]) -> list[str]:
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
        "Recognised": [*roles.metadata_roles, *roles.mask, *roles.next_obs.values(), *roles.probabilities],
        "Ignored": [*roles.ignored, *table.source.unread],
    }
    sentences = [
        f"{title}: {_list_names(list(map(table.original_name, names)))}." for title, names in groups.items() if names
    ]
    return [f"{table.source.name}: {table.source.format}, {size}.", " ".join(sentences)]


def describe_spaces(table: FileTable, obs_layout: Layout, action_layout: Layout, *, are_inferred: bool) -> list[str]:
    """The spaces and, for one that has several leaves, which columns went to each."""
    origin = " (inferred)" if are_inferred else ""
    lines = [f"Observation space{origin}: {obs_layout.space}. Action space{origin}: {action_layout.space}."]
    for layout, names in ((obs_layout, table.roles.obs), (action_layout, table.roles.action)):
        if len(layout.leaves) > 1 and not layout.has_categories:
            components = iter(table.component_names(names))
            sentences = [
                f"{leaf.name}: {_list_names(list(itertools.islice(components, math.prod(leaf.shape))))}."
                for leaf in layout.leaves
            ]
            lines.append(" ".join(sentences))
    return lines


def _list_names(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 24 else [*names[:20], f"and {len(names) - 20} more"])


def notify_of_doubtful_columns(
    tables: list[FileTable], annotations: list[RowAnnotations], config: DemoConfig, *, is_new_policy: bool
) -> None:
    table = tables[0]
    if doubtful := [table.original_name(name) for name in table.roles.doubtful]:
        notify(
            f"{table.source.name}: not observed, since each looks like a clock or like something that is known only "
            f"after the action: {abbreviate_names(doubtful)}. --obs can pick them."
        )
    for name in table.names_with_role("time"):
        notify(f"{table.source.name}: the rows are out of order, and are sorted by {table.original_name(name)!r}.")
    if free_text := [table.original_name(name) for name in table.roles.free_text]:
        notify(
            f"{table.source.name}: not observed, since each holds dates or text that seldom repeats: "
            f"{abbreviate_names(free_text)}. --obs can pick them as categories."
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
