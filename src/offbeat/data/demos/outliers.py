"""Rows that are no demonstration: a spreadsheet's totals, and a lone action that would stretch an inferred space."""

from collections.abc import Sequence

import numpy as np

from offbeat.data.demos.file_table import FileTable
from offbeat.data.demos.fitting import cell_names, flat

_FEW_ROWS = 10
_MOST_LONE_ROWS = 3
_SUMMARY_ROWS = 2


def reject_summaries(sheet: FileTable) -> None:
    """Last rows in which each observed number and the action is its column's sum, or each is its mean."""
    names = [*sheet.roles.obs, *sheet.roles.action]
    if any(sheet.columns[name].ndim > 1 for name in names):
        return
    for end in range(len(sheet) - _SUMMARY_ROWS, len(sheet)):
        for row in range(end, len(sheet)) if end >= _FEW_ROWS // 2 else ():
            for word in ("sum", "mean"):
                if _summarises(sheet, names, row, end, word):
                    problem = f"the action is the {word} of its column, so this row is a summary and not a step."
                    sheet.reject(np.arange(len(sheet)) == row, lambda _, problem=problem: problem)  # type: ignore[misc]


def _summarises(sheet: FileTable, names: list[str], row: int, end: int, word: str) -> bool:
    if not any(sheet.columns[name][:end].any() for name in sheet.roles.action):
        return False
    if word == "sum" and all(_is_a_count(sheet.columns[name], row, end) for name in sheet.roles.action):
        return True  # whatever the other columns were summarised by
    is_telling = False
    for name in names:
        above, cell = sheet.columns[name][:end].astype(np.float64), float(sheet.columns[name][row])
        above = above[np.isfinite(above)]
        if not len(above):
            return False
        summary = above.sum() if word == "sum" else above.mean()
        if not abs(cell - summary) <= 0.005 * (abs(summary) if word == "sum" else above.std()) + 1e-9:
            return False
        # A step can be at the mean by chance, but not with an action between the only few that are ever taken.
        if word == "sum":
            is_telling |= not above.min() <= cell <= above.max()
        elif name in sheet.roles.action:
            is_telling |= bool((above % 1 == 0).all()) and cell % 1 != 0
    return is_telling


def _is_a_count(actions: np.ndarray, row: int, end: int) -> bool:
    above = actions[:end]
    return bool(actions[row] == above.sum() > 2 * above.max() + 2 and (above % 1 == 0).all())


def reject_lone_actions(sheets: Sequence[FileTable]) -> None:
    parts = [flat(sheet, sheet.roles.action) for sheet in sheets]
    if len({part.shape[1] for part in parts}) > 1:
        return  # that is told when they are fitted to a space
    values = np.concatenate([part[~sheet.is_bad] for sheet, part in zip(sheets, parts, strict=True)])
    if len(values) < _FEW_ROWS:
        return
    for column, name in enumerate(cell_names(sheets[0], sheets[0].roles.action)):
        if (usual := _usual_range(values[:, column].astype(np.float64))) is None:
            continue
        low, high = usual
        for sheet, part in zip(sheets, parts, strict=True):
            _reject_beyond(sheet, part[:, column], name, low, high)


def _reject_beyond(sheet: FileTable, actions: np.ndarray, name: str, low: float, high: float) -> None:
    sheet.reject(
        (actions < low) | (actions > high),
        lambda row: (
            f"column {name!r} holds {actions[row]:g}, far from the other actions, which run from {low:g} to {high:g}. "
            "It looks like a total or a code for a missing value; if it is real, give --env or --action-type."
        ),
    )


def _usual_range(actions: np.ndarray) -> tuple[float, float] | None:
    """Of all but a few actions that are far from the rest. None if none is."""
    lone = min(max(_MOST_LONE_ROWS, len(actions) // 100), len(actions) // _FEW_ROWS)
    core = np.partition(actions, [lone, len(actions) - 1 - lone])[lone : len(actions) - lone]
    low, high = core.min(), core.max()
    options = len(np.unique(core[:10_000])) if (core % 1 == 0).all() else None
    if options is not None and 2 * options > high - low and options <= len(core) / 2:  # choices, side by side
        reach = max(8, 3 * (high - low))
        if options == 1 and len(np.unique(actions)) > 2:  # an action that is mostly at rest
            return None
    else:
        reach = 10 * (high - low) if len(actions) >= 3 * _FEW_ROWS else np.inf
    is_near = (actions >= low - reach) & (actions <= high + reach)
    if is_near.all():
        return None
    low, high, far = actions[is_near].min(), actions[is_near].max(), actions[~is_near]
    is_apart = np.minimum(np.abs(far - low), np.abs(far - high)).min() > max(reach / 2, high - low)
    # Several different far values are a long tail.
    return (low, high) if is_apart and len(np.unique(far)) <= _MOST_LONE_ROWS else None
