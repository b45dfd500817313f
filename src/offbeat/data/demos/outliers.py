"""Rejects rows that are no demonstration: a spreadsheet's totals, invalid flags, and actions far from all others."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from offbeat.data.demos.file_table import FileTable
from offbeat.data.demos.heuristics import FLAG_CODES

_MAX_SUMMARY_ROWS = 2
_MIN_ROWS_ABOVE_SUMMARY = 5
_MIN_ROWS_PER_OUTLIER = 10
_MIN_ROWS_FOR_CONTINUOUS_OUTLIERS = 30
_MAX_OUTLIER_VALUES = 3
_MIN_DISCRETE_MARGIN = 8

_Statistic = Literal["sum", "mean"]


def reject_invalid_flags(table: FileTable) -> None:
    """Reject rows whose start or end flag is neither 0, 1 nor a small code."""

    def reject_in(name: str) -> None:
        flags = table.columns[name]
        table.reject(
            ~np.isin(flags, FLAG_CODES),
            lambda row: (
                f"column {table.original_name(name)!r} holds {flags[row]:g}, but as an episode flag it should be 0 "
                "or 1. If it is a measurement, pick it with --obs."
            ),
        )

    for name in (*table.names_with_role("start"), *table.names_with_role("end")):
        reject_in(name)


def reject_summary_rows(table: FileTable) -> None:
    """Reject last rows in which the observation and the action are their columns' sums, or their means."""
    if table.words or any(table.columns[name].ndim > 1 for name in (*table.roles.obs, *table.roles.action)):
        return

    def reject(row: int, statistic: _Statistic) -> None:
        problem = f"the action is the {statistic} of its column, so this row is a summary and not a step."
        table.reject(np.arange(len(table)) == row, lambda _: problem)

    for data_end in range(max(len(table) - _MAX_SUMMARY_ROWS, _MIN_ROWS_ABOVE_SUMMARY), len(table)):
        for row in range(data_end, len(table)):
            for statistic in ("sum", "mean"):
                if _is_summary(table, row, data_end, statistic):
                    reject(row, statistic)


def _is_summary(table: FileTable, row: int, data_end: int, statistic: _Statistic) -> bool:
    """Whether the row holds the statistic of the rows before `data_end`, and could not be a step by chance."""
    action_columns = [table.columns[name] for name in table.roles.action]
    if not any(column[:data_end].any() for column in action_columns):
        return False
    if statistic == "sum" and all(_is_integer_total(column[row], column[:data_end]) for column in action_columns):
        return True  # however the other columns were summarised

    is_implausible_step = False
    for name in (*table.roles.obs, *table.roles.action):
        cell = float(table.columns[name][row])
        above = table.columns[name][:data_end].astype(np.float64)
        above = above[np.isfinite(above)]
        if not len(above):
            return False
        summary = above.sum() if statistic == "sum" else above.mean()
        scale = abs(summary) if statistic == "sum" else above.std()
        if not abs(cell - summary) <= 0.005 * scale + 1e-9:
            return False
        if statistic == "sum":
            is_implausible_step |= not above.min() <= cell <= above.max()
        elif name in table.roles.action:
            # A step can be at the mean by chance, but not with a fractional action among integer ones.
            is_implausible_step |= bool((above % 1 == 0).all()) and cell % 1 != 0
    return is_implausible_step


def _is_integer_total(cell: float, above: np.ndarray) -> bool:
    return bool(cell == above.sum() > 2 * above.max() + 2 and (above % 1 == 0).all())


def reject_outlying_actions(tables: Sequence[FileTable]) -> None:
    """Reject a few actions that are far from all others, such as -999, since they would stretch an inferred space."""
    if tables[0].words.keys() & tables[0].roles.action:
        return
    actions_by_table = [table.matrix(table.roles.action) for table in tables]
    if len({actions.shape[1] for actions in actions_by_table}) > 1:
        return  # unequal widths are reported when the actions are fitted to a space
    pairs = list(zip(tables, actions_by_table, strict=True))
    valid_actions = np.concatenate([actions[~table.is_bad] for table, actions in pairs])
    if len(valid_actions) < _MIN_ROWS_PER_OUTLIER:
        return

    for index, name in enumerate(tables[0].component_names(tables[0].roles.action)):
        if inlier_range := _inlier_range(valid_actions[:, index].astype(np.float64)):
            for table, actions in pairs:
                _reject_outside(table, actions[:, index], name, *inlier_range)


def _reject_outside(table: FileTable, actions: np.ndarray, name: str, low: float, high: float) -> None:
    table.reject(
        (actions < low) | (actions > high),
        lambda row: (
            f"column {name!r} holds {actions[row]:g}, far from the other actions, which run from {low:g} to {high:g}. "
            "It looks like a total or a code for a missing value; if it is real, give --env or --action-type."
        ),
    )


def _inlier_range(actions: np.ndarray) -> tuple[float, float] | None:
    """The range of one action dimension without its outliers, or None if it has none."""
    count = len(actions)
    if np.ptp(actions) <= _MIN_DISCRETE_MARGIN and (actions == np.rint(actions)).all():
        return None
    trimmed = min(max(_MAX_OUTLIER_VALUES, count // 100), count // _MIN_ROWS_PER_OUTLIER)
    core = np.partition(actions, [trimmed, count - 1 - trimmed])[trimmed : count - trimmed]
    core_low, core_high = core.min(), core.max()
    core_span = core_high - core_low

    distinct = len(np.unique(core[:10_000])) if (core % 1 == 0).all() else None
    looks_discrete = distinct is not None and 2 * distinct > core_span and distinct <= len(core) / 2
    if looks_discrete:
        if distinct == 1 and len(np.unique(actions)) > 2:  # an action that is mostly at rest
            return None
        margin = max(_MIN_DISCRETE_MARGIN, 3 * core_span)
    else:
        margin = 10 * core_span if count >= _MIN_ROWS_FOR_CONTINUOUS_OUTLIERS else np.inf

    is_inlier = (actions >= core_low - margin) & (actions <= core_high + margin)
    if is_inlier.all():
        return None
    low, high = actions[is_inlier].min(), actions[is_inlier].max()
    outliers = actions[~is_inlier]
    gap = np.minimum(np.abs(outliers - low), np.abs(outliers - high)).min()
    is_long_tail = gap <= max(margin / 2, high - low) or len(np.unique(outliers)) > _MAX_OUTLIER_VALUES
    return None if is_long_tail else (low, high)
