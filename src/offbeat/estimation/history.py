"""Tests whether the observation is the whole state: whether the step before, or the time, adds to a prediction."""

import numpy as np

from offbeat.estimation.episodes import Episodes

_SIGNIFICANCE, _MIN_SHARE = 1e-4, 0.03
"""A dependence must be this unlikely by chance, and explain this share of some target's variance."""
_TIME_BINS = 3
_SHUFFLES, _MIN_Z_SCORE = 20, 5.0


def time_features(episodes: Episodes, time: np.ndarray) -> np.ndarray:
    """(steps, 2): how far on its episode is, and whether it is the last step that the time limit allows."""
    return np.column_stack([np.minimum(time / episodes.lengths.max(), 1), time + 1 == episodes.horizon])


def table_misses_history(episodes: Episodes, labels: np.ndarray) -> bool:
    """Whether, for the same state and action, what follows differs by the previous step or by the time."""
    if not episodes.has_next.any():
        return False
    cells = np.unique(np.column_stack([labels[episodes.state], episodes.actions]), axis=0, return_inverse=True)[
        1
    ].ravel()
    previous_cells = np.where(episodes.is_first[episodes.state], -1, np.roll(cells, 1))
    progress, is_last = time_features(episodes, episodes.time).T
    periods = np.where(is_last, _TIME_BINS, progress * _TIME_BINS).astype(np.int64)
    # Any scoring of the next states will show a change in their distribution.
    next_scores = np.random.default_rng(0).standard_normal(labels.max() + 1)[labels[episodes.state + episodes.has_next]]
    targets = (
        (episodes.rewards, np.ones(len(cells), bool)),
        (next_scores, episodes.has_next),
        (episodes.terminated, is_last == 0),
    )
    return any(
        splitting_helps(values[rows].astype(np.float64), cells[rows], split[rows])
        for values, rows in targets
        for split in (previous_cells + 1, periods)
    )


def explains_residuals(history: np.ndarray, residuals: np.ndarray) -> bool:
    """Whether a regression on `history` explains any column of a model's residuals, whose targets have variance 1."""
    inputs, residuals = history - history.mean(axis=0), residuals - residuals.mean(axis=0)
    coefficients, _, rank, _ = np.linalg.lstsq(inputs.T @ inputs, inputs.T @ residuals, rcond=1e-9)
    before, after = np.square(residuals).sum(axis=0), np.square(residuals - inputs @ coefficients).sum(axis=0)
    return any(
        _is_real_gain(*errors, len(inputs), int(rank), len(inputs) - 1 - int(rank))
        for errors in zip(before, after, strict=True)
    )


def splitting_helps(values: np.ndarray, groups: np.ndarray, split: np.ndarray) -> bool:
    """Whether, within a group, the mean of `values` differs by `split`. Both hold indices from 0."""

    def within(keys: np.ndarray) -> tuple[float, int]:
        _, index, counts = np.unique(keys, return_inverse=True, return_counts=True)
        return float(np.square(values - (np.bincount(index, values) / counts)[index]).sum()), len(counts)

    if not len(values) or not np.ptp(values):
        return False
    order = np.argsort(groups, kind="stable")
    values, groups, split = values[order], groups[order] * (split.max() + 1), split[order]
    (before, n_coarse), (after, n_fine) = within(groups), within(groups + split)
    if not _is_real_gain(before, after, len(values) * values.var(), n_fine - n_coarse, len(values) - n_fine):
        return False
    # Rare events and unequal variances fool an F-test, so the gain must also beat that of splits shuffled in a group.
    rng = np.random.default_rng(0)
    by_chance = [within(groups + split[np.argsort(groups + rng.random(len(groups)))])[0] for _ in range(_SHUFFLES)]
    return bool(after < np.mean(by_chance) - _MIN_Z_SCORE * np.std(by_chance))


def _is_real_gain(before: float, after: float, total: float, added: int, remaining: int) -> bool:
    """An F-test on squared errors, with `added` more parameters and `remaining` degrees of freedom."""
    from scipy.special import fdtrc

    if min(added, remaining) < 1 or before - after * (1 + added / remaining) < _MIN_SHARE * total:
        return False
    return bool(fdtrc(added, remaining, (before - after) / added / max(after / remaining, 1e-300)) < _SIGNIFICANCE)
