"""The logger's probabilities, from a column of the action's probability, of its logarithm, or of every option's."""

from typing import NamedTuple

import numpy as np

from offbeat.data.demos.file_table import FileTable
from offbeat.envs.layout import Layout, Leaves
from offbeat.errors import InputError

# How far above 1 a probability that was saved with few digits may be, and how far from 1 their sum.
_TOLERANCE, _SUM_TOLERANCE = 1e-5, 0.02


class LoggerProbabilities(NamedTuple):
    logp_sampler: np.ndarray | None
    """(rows,), of the action that was taken. For a continuous one it is a log-density."""
    of_options: np.ndarray | None
    """(rows, options)"""


def read_probabilities(table: FileTable, layout: Layout, actions: Leaves) -> LoggerProbabilities:
    """Either is None if the table does not give it. A row whose probability is impossible is bad."""
    logp = of_options = None
    for name, form in table.roles.probabilities.items():
        values = table.matrix([name]).astype(np.float64)
        is_logarithm = form == "logarithm"
        if values.shape[1] == 1:
            own_logp = _checked_logp(table, name, values[:, 0], layout, is_logarithm=is_logarithm)
        elif values.shape[1] == layout.options and not layout.n_continuous:
            of_options = np.exp(values) if is_logarithm else values
            own_logp = _logp_of_chosen(table, name, of_options, layout, actions)
        elif values.shape[1] == layout.n_continuous + len(layout.choice_sizes):  # one for each part of the action
            own_logp = np.sum(
                [_checked_logp(table, name, part, layout, is_logarithm=is_logarithm) for part in values.T], axis=0
            )
        else:
            raise InputError(
                f"{table.source.name}: column {table.original_name(name)!r} has {values.shape[1]} probabilities in a "
                f"row, which fit neither the parts nor the options of {layout.space}. Name the column of the action's "
                "own with --probability-column."
            )
        if logp is None or is_logarithm:  # which keeps more digits of a small one
            logp = own_logp
    return LoggerProbabilities(logp, of_options)


def _checked_logp(table: FileTable, name: str, values: np.ndarray, layout: Layout, *, is_logarithm: bool) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        logp = values if is_logarithm else np.log(values)
    is_density = layout.n_continuous > 0
    rule = {
        (False, False): "a probability lies in (0, 1]",
        (False, True): "a density is finite and above 0",
        (True, False): "a log-probability is finite and at most 0",
        (True, True): "a log-density is finite",
    }[is_logarithm, is_density]
    is_valid = np.isfinite(logp) & (is_density | (logp <= _TOLERANCE))
    column = table.original_name(name)
    table.reject(~is_valid, lambda row: f"column {column!r} gives the action {values[row]:g}, but {rule}.")
    return logp if is_density else np.minimum(logp, 0)


def _logp_of_chosen(table: FileTable, name: str, of_options: np.ndarray, layout: Layout, actions: Leaves) -> np.ndarray:
    sums = np.add.reduceat(of_options, layout.choice_offsets[:-1], axis=1)
    is_valid = (np.abs(sums - 1) <= _SUM_TOLERANCE).all(axis=1) & (of_options >= 0).all(axis=1)
    column = table.original_name(name)
    table.reject(
        ~is_valid,
        lambda row: (
            f"column {column!r} holds {of_options[row].tolist()!r:.80}, which are not probabilities that add up to 1."
        ),
    )

    _, choices = layout.flatten([np.nan_to_num(leaf) for leaf in actions])
    options = choices.clip(0, layout.choice_sizes - 1) + layout.choice_offsets[:-1]  # bad rows may hold anything
    chosen = np.take_along_axis(of_options, options, axis=1).prod(axis=1)
    return _checked_logp(table, name, chosen, layout, is_logarithm=False)
