"""`Inspection`: how a DATA argument is read, and what looks wrong with it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from offbeat.data.demos.config import InferenceConfig
from offbeat.data.demos.file_table import FileTable
from offbeat.data.demos.logs import Logs
from offbeat.data.demos.outcomes import read_end_flags
from offbeat.data.demos.reading import Reading
from offbeat.data.large_arrays import row_chunks
from offbeat.envs.layout import Layout
from offbeat.envs.spaces import Categories, space_to_json
from offbeat.pages.markup import format_count

_RARE_ACTION_COUNT = 10
_TINY_PROBABILITY = 1e-4


@dataclass(frozen=True)
class ColumnSummary:
    name: str
    role: str
    shape: tuple[int, ...] = ()
    low: float | None = None
    high: float | None = None
    words: tuple[str, ...] = ()
    """Of a column of categories."""


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """What `inspect` found. A row is one action, and a value that the data does not give is None."""

    format: str
    rows: int
    episodes: int
    kind: str
    """episodic, continuing or bandit"""
    observation_shape: list[int]
    """A category counts as one column, and several fields as one vector."""
    action_space: dict[str, Any]
    total_reward: float | None
    returns: dict[str, float] | None
    """The `mean`, `std`, `min` and `max` over whole episodes."""
    terminated: int | None
    truncated: int | None
    log_probabilities: bool
    total_log_probability: float | None
    named: dict[str, Any]
    """The columns that the user has named, by role."""
    categories: list[int]
    """How many words each observed column of text has."""
    action_names: list[str] | None
    columns: list[ColumnSummary]
    warnings: list[str] = field(default_factory=list)


def inspect_logs(reading: Reading, logs: Logs, config: InferenceConfig) -> Inspection:
    dataset, outcomes, tables = reading.dataset, logs.outcomes, reading.tables
    flags, has_rewards = list(map(read_end_flags, tables)), not np.isnan(logs.rewards).any()
    terminated = int(outcomes.terminated.sum()) if all(own.terminated is not None for own in flags) else None
    truncated = int(outcomes.truncated.sum()) if all(own.truncated is not None for own in flags) else None
    if logs.kind == "bandit" and not outcomes.done.any():
        terminated, truncated = len(logs.rows), 0
    returns = logs.returns()[logs.is_whole]
    statistics = {name: float(getattr(returns, name)()) for name in ("mean", "std", "min", "max") if len(returns)}

    obs_leaves, action_space = dataset.obs_layout.leaves, dataset.action_layout.space
    obs_size = sum(math.prod(leaf.shape) for leaf in obs_leaves)
    columns = list(_summarise_columns(tables))
    return Inspection(
        format=tables[0].source.format,
        rows=len(logs.rows),
        episodes=len(logs.rows) if logs.kind == "bandit" else dataset.counts["episodes"],
        kind=logs.kind,
        observation_shape=list(obs_leaves[0].shape) if len(obs_leaves) == 1 and obs_leaves[0].shape else [obs_size],
        action_space=_describe_space(dataset.action_layout),
        total_reward=float(logs.rewards.sum()) if has_rewards else None,
        returns=statistics if has_rewards and statistics else None,
        terminated=terminated,
        truncated=truncated,
        log_probabilities=dataset.logp_sampler is not None,
        total_log_probability=None if dataset.logp_sampler is None else float(dataset.logp_sampler.sum()),
        named=_named_columns(config),
        categories=[len(leaf.space.names) for leaf in obs_leaves if isinstance(leaf.space, Categories)],
        action_names=list(action_space.names) if isinstance(action_space, Categories) else None,
        columns=columns,
        warnings=list(_warnings(logs, columns)),
    )


def _describe_space(layout: Layout) -> dict[str, Any]:
    """Its type and size. A Box's bounds are only the data's range, which its columns show."""
    if isinstance(layout.space, Categories):
        return {"type": "Discrete", "n": len(layout.space.names)}
    description = space_to_json(layout.space)
    has_offset = bool(np.any(description.get("start", 0)))
    return {
        key: value
        for key, value in description.items()
        if key not in ("dtype", "low", "high") and (key != "start" or has_offset)
    }


def _named_columns(config: InferenceConfig) -> dict[str, Any]:
    def shown(name: str) -> str | int:
        return int(name) if name.isascii() and name.isdigit() else name

    named: dict[str, Any] = {"obs": list(map(shown, config.obs))} if config.obs else {}
    if config.action:
        named["action"] = list(map(shown, config.action)) if len(config.action) > 1 else shown(config.action[0])
    return named | {role: shown(name) for role, name in config.columns_by_role.items()}


def _summarise_columns(tables: list[FileTable]) -> Iterator[ColumnSummary]:
    """The first file's columns, each with its range in all the files that have it."""
    table = tables[0]
    roles = {
        **dict.fromkeys(table.roles.obs, "observation"),
        **dict.fromkeys(table.roles.action, "action"),
        **dict.fromkeys(table.roles.mask, "action mask"),
        **{
            name: f"{role} flag" if role in ("start", "end") else role
            for name, role in table.roles.metadata_roles.items()
        },
        **dict.fromkeys(table.roles.probabilities, "logger's probability"),
        **dict.fromkeys(table.roles.next_obs.values(), "next observation"),
    }
    for name, role in roles.items():
        original = table.original_name(name)
        if name in table.words or name in table.labels:
            yield ColumnSummary(original, role, words=tuple(table.words.get(name, ())))
        else:
            low, high = _range([other for other in tables if name in other.columns], name)
            yield ColumnSummary(original, role, table.columns[name].shape[1:], low, high)
    for name in (*table.roles.ignored, *table.source.unread):
        yield ColumnSummary(table.original_name(name), "ignored")


def _range(tables: list[FileTable], name: str) -> tuple[float | None, float | None]:
    low, high = math.inf, -math.inf
    for table in tables:
        for rows in row_chunks(table.columns[name]):
            values = table.columns[name][rows]
            values = values[~table.is_bad[rows]] if table.is_bad[rows].any() else values
            if values.size:
                low, high = np.fmin(low, np.fmin.reduce(values, None)), np.fmax(high, np.fmax.reduce(values, None))
    return (float(low), float(high)) if -math.inf < low <= high < math.inf else (None, None)


def _warnings(logs: Logs, columns: list[ColumnSummary]) -> Iterator[str]:
    for column in columns:
        is_constant = len(column.words) == 1 or (column.low is not None and column.low == column.high)
        if is_constant and column.role in ("observation", "action"):
            yield f"The {column.role}'s column {column.name!r} never changes."
    if np.isnan(logs.rewards).any():
        yield "There is no reward, so only `clone` can use this data. --reward-column names one."
    elif logs.kind != "episodic" or not logs.terminated.any():
        if logs.rewards.min() == logs.rewards.max():
            yield f"Every reward is {logs.rewards[0]:g}, so no action can be told to be better than another."
    elif not logs.rewards.any():
        yield "Every reward is 0, so no action can be told to be better than another."

    if logs.kind == "episodic" and (partial := int((~logs.is_whole).sum())):
        yield f"The returns leave out {format_count(partial, 'episode')} that the log has only a part of."
    if with_gaps := int(logs.has_gaps.sum()):
        yield f"Steps are missing or out of order in {format_count(with_gaps, 'episode')}."
    yield from _action_warnings(logs)


def _action_warnings(logs: Logs) -> Iterator[str]:
    dataset, layout = logs.dataset, logs.dataset.action_layout
    if layout.options:
        _, choices = layout.flatten(dataset.actions)
        options = choices + layout.choice_offsets[:-1] - layout.n_continuous
        counts = np.bincount(options.ravel(), minlength=layout.options)
        if rare := int((counts < min(_RARE_ACTION_COUNT, len(logs.rows) / 100 / layout.options + 1e-9)).sum()):
            yield f"Of the action's {layout.options:,} options, {rare:,} were taken seldom or never."
    if dataset.logp_sampler is not None and not layout.n_continuous:
        if not dataset.logp_sampler.any():
            yield "The logger was deterministic, so the data cannot show what another action would have earned."
        elif (smallest := math.exp(dataset.logp_sampler.min())) < _TINY_PROBABILITY:
            yield f"An action has the probability {smallest:.2g}, so its importance weight can outweigh all others."
