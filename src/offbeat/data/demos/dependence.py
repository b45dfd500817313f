"""Tests whether a log's rows follow from one another, which tells a continuing process from one-step decisions."""

from typing import NamedTuple

import numpy as np

from offbeat.data.demos.dataset import OfflineDataset
from offbeat.envs.layout import Layout, Leaves

MIN_ROWS = 30
_MAX_ROWS, _MAX_COLUMNS = 20_000, 64
_SIGNIFICANCE = 1e-5
# The shares of a column's variance that must be explained, since a long log makes any trifle significant.
_MIN_SHARE_BY_OBSERVATION, _MIN_SHARE_BY_ACTION = 0.1, 0.01
_MIN_UNUSUAL_VALUES = 10


class Dependence(NamedTuple):
    """What helps a linear regression to predict some column of the next row's observation."""

    on_observation: bool
    on_action: bool
    """Beyond what the observation explains."""


def next_row_dependence(dataset: OfflineDataset) -> Dependence:
    rows = dataset.order[:_MAX_ROWS]
    obs = _columns(dataset.obs_layout, dataset.obs, rows)
    actions = _columns(dataset.action_layout, dataset.actions, rows)
    # A column that seldom changes could line up with a rare action by chance.
    targets = obs[1:, (obs != np.median(obs, axis=0)).sum(axis=0) >= _MIN_UNUSUAL_VALUES]
    constant = np.ones((len(targets), 1))
    fits = [
        _fit(np.hstack(inputs), targets)
        for inputs in ([constant], [constant, obs[:-1]], [constant, obs[:-1], actions[:-1]])
    ]
    return Dependence(
        _explains_more(fits[0], fits[1], _MIN_SHARE_BY_OBSERVATION),
        _explains_more(fits[1], fits[2], _MIN_SHARE_BY_ACTION),
    )


class _Fit(NamedTuple):
    squared_errors: np.ndarray
    degrees_of_freedom: int


def _columns(layout: Layout, leaves: Leaves, rows: np.ndarray) -> np.ndarray:
    """Some of the standardised continuous columns, and flags for the commonest options of each choice."""
    columns = []
    for leaf, values in zip(layout.leaves, leaves, strict=True):
        flat = values.reshape(len(values), -1)
        for column in flat[:, :: -(-flat.shape[1] // _MAX_COLUMNS)][rows].astype(np.float64).T:
            if leaf.is_continuous:
                columns.append((column - column.mean()) / (column.std() or 1))
            else:
                options, counts = np.unique(column, return_counts=True)
                columns += [column == option for option in options[np.argsort(-counts)[:_MAX_COLUMNS]]]
    return np.array(columns[: 4 * _MAX_COLUMNS], np.float64).T


def _fit(inputs: np.ndarray, targets: np.ndarray) -> _Fit:
    coefficients, _, rank, _ = np.linalg.lstsq(inputs.T @ inputs, inputs.T @ targets, rcond=1e-12)
    return _Fit(np.square(targets - inputs @ coefficients).sum(axis=0), len(inputs) - int(rank))


def _explains_more(smaller: _Fit, larger: _Fit, min_share: float) -> bool:
    """An F-test of nested regressions, for any of the targets."""
    from scipy.special import fdtrc

    added = smaller.degrees_of_freedom - larger.degrees_of_freedom
    has_error = smaller.squared_errors > 1e-9
    if added < 1 or larger.degrees_of_freedom < 1 or not has_error.any():
        return False
    share = (1 - larger.squared_errors[has_error] / smaller.squared_errors[has_error]).clip(0, 1 - 1e-12)
    p_values = fdtrc(added, larger.degrees_of_freedom, share / (1 - share) * larger.degrees_of_freedom / added)
    return bool(((share > min_share) & (p_values < _SIGNIFICANCE / len(share))).any())
