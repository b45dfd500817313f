"""Fits what the estimators need, each time on other episodes than those that it is used on."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.linalg.cython_blas  # noqa: F401 (the kernels' BLAS, loaded now so that its threads can be limited)
from threadpoolctl import threadpool_limits

from offbeat.data.demos.logs import MIN_EPISODES
from offbeat.estimation import fqe, support
from offbeat.estimation.bases import Basis, NetworkFeatures, TableBasis, state_labels
from offbeat.estimation.behaviour import Behaviour, fit_behaviour
from offbeat.estimation.episodes import Episodes
from offbeat.estimation.history import table_misses_history
from offbeat.estimation.representation import fit_representation
from offbeat.estimation.rollouts import Rollouts, roll_out_targets
from offbeat.estimation.targets import Target
from offbeat.host import usable_cores
from offbeat.seeds import Stream, generator

JACKKNIFE_GROUPS = 16


@dataclass(frozen=True)
class Fold:
    """Flags for each episode: those that networks learn from, and those that an estimate is then made on."""

    train: np.ndarray
    test: np.ndarray


class FoldValue(NamedTuple):
    """Fitted Q evaluation on a fold's test episodes."""

    fitted: fqe.FittedValue
    logged: float
    logged_jackknife: np.ndarray
    logger_value: float
    """The same method's estimate for the logged actions, which should be near `logged`."""


@dataclass
class Fit:
    """All that was fitted for one target. Arrays are filled for the transitions of the held-out episodes."""

    is_tabular: bool
    folds: list[FoldValue]
    values: np.ndarray
    """(2, transitions): Q and V."""
    estimated_logp: np.ndarray
    """Of the logged actions, under a model of the logger."""
    share_outside: float = 0.0
    """For a table, the chance that an episode comes to an action that was never logged in its state. Otherwise, the
    share of logged states in which the target acts as the logger hardly ever does."""
    effective_episodes: float = np.inf
    """For a table, the effective sample size of the weights that it implicitly gives the transitions."""
    rollouts: Rollouts | None = None
    logger_rollouts: Rollouts | None = None


def fit_targets(episodes: Episodes, targets: Sequence[Target], gamma: float, seed: int) -> list[Fit]:
    """If all episodes are held out, each half is estimated with what the other taught (cross-fitting)."""
    rng, held_out = generator(seed, Stream.ESTIMATION, 1), episodes.is_held_out
    folds = [Fold(~held_out, held_out)]
    if held_out.all():
        is_odd = _ranks(episodes, held_out, rng) % 2 == 1
        folds = [Fold(is_odd, ~is_odd), Fold(~is_odd, is_odd)]
    folds = [fold for fold in folds if fold.train.any() and (fold.test & episodes.is_whole).any()]
    labels, count = state_labels(episodes), len(episodes.rewards)
    if labels is not None and table_misses_history(episodes, labels):
        labels = None
    fits = [Fit(labels is not None, [], np.zeros((2, count)), np.zeros(count)) for _ in targets]
    with threadpool_limits(1, user_api="blas"):
        if labels is not None:
            for fit, target in zip(fits, targets, strict=True):
                _fit_table(fit, TableBasis(episodes, labels, target), labels, episodes, folds, gamma, seed)
        else:
            _fit_networks(fits, targets, episodes, folds, gamma, seed)
    return fits


def _ranks(episodes: Episodes, is_chosen: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random order of the chosen episodes with the whole ones first, so that dealing them out is even in those."""
    ranks = np.empty(len(is_chosen), np.int64)
    ranks[np.lexsort((rng.random(len(ranks)), ~episodes.is_whole, ~is_chosen))] = np.arange(len(ranks))
    return ranks


def _fold_value(
    basis: Basis, logger: Basis, episodes: Episodes, test: np.ndarray, n_groups: int, gamma: float, seed: int
) -> FoldValue:
    is_scored = test & episodes.is_whole
    n_groups = min(n_groups, int(is_scored.sum()))
    group = np.where(test, _ranks(episodes, test, generator(seed, Stream.ESTIMATION, 2)) % n_groups, -1)
    groups = [np.flatnonzero(group[episodes.episode] == index) for index in range(n_groups)]
    fitted = fqe.fit_value(basis, episodes, groups, gamma)

    sums, counts = np.bincount(group[is_scored], episodes.returns(gamma)[is_scored]), np.bincount(group[is_scored])
    logged = sums.sum() / counts.sum()
    logger_value = fqe.forecast(next(logger.models(groups, fitted.ridge)), gamma, episodes.max_steps).value
    return FoldValue(fitted, logged, (sums.sum() - sums) / np.maximum(counts.sum() - counts, 1), logger_value)


def _fill_values(fit: Fit, basis: Basis, episodes: Episodes, fold: Fold, ridge: float, gamma: float) -> None:
    train, test = (np.flatnonzero(flags[episodes.episode]) for flags in (fold.train, fold.test))
    fit.values[:, test] = fqe.fitted_values(basis, next(basis.models([train], ridge)), episodes, test, gamma)


def _fit_table(
    fit: Fit, basis: TableBasis, labels: np.ndarray, episodes: Episodes, folds: list[Fold], gamma: float, seed: int
) -> None:
    """A table learns no features, so one fit uses all the held-out episodes."""
    logger = TableBasis(episodes, labels, _logged_actions(episodes, labels))
    fit.folds.append(_fold_value(basis, logger, episodes, episodes.is_held_out, 2 * JACKKNIFE_GROUPS, gamma, seed))
    for fold in folds:
        _fill_values(fit, basis, episodes, fold, 0.0, gamma)

    rows = np.flatnonzero(episodes.is_held_out[episodes.episode])
    visits, occupancy = basis.visits(rows), fit.folds[0].fitted.forecast.occupancy
    fit.share_outside = float(occupancy[visits == 0].sum())
    squared_weights = (np.square(occupancy[visits > 0]) / visits[visits > 0]).sum()
    fit.effective_episodes = float(occupancy.sum() / squared_weights) if squared_weights else 0.0
    logged_labels = labels[episodes.state[rows]]
    fit.estimated_logp[rows] = np.log(basis.values(visits, rows)[0] / np.bincount(logged_labels)[logged_labels])


def _logged_actions(episodes: Episodes, labels: np.ndarray) -> Target:
    """The logger as a target. In a final state it does what it did elsewhere in the same one."""
    by_label = np.zeros((labels.max() + 1, episodes.actions.shape[1]), np.float32)
    by_label[labels[episodes.state]] = episodes.actions
    actions = by_label[labels]
    actions[episodes.state] = episodes.actions
    return Target(actions[:, None], np.ones((len(labels), 1)), None)


def _fit_networks(
    fits: list[Fit], targets: Sequence[Target], episodes: Episodes, folds: list[Fold], gamma: float, seed: int
) -> None:
    def rows_and_rng(index: int, stream: int) -> tuple[np.ndarray, np.random.Generator]:
        return np.flatnonzero(folds[index].train[episodes.episode]), generator(seed, Stream.ESTIMATION, stream + index)

    with ThreadPoolExecutor(min(2, usable_cores())) as pool:
        representations = pool.map(
            lambda index: fit_representation(episodes, targets, *rows_and_rng(index, 3)), range(len(folds))
        )
        loggers = list(pool.map(lambda index: fit_behaviour(episodes, *rows_and_rng(index, 5)), range(len(folds))))
        has_dynamics = episodes.has_next.any() and episodes.horizon != 1 and episodes.is_whole.sum() >= MIN_EPISODES
        if has_dynamics and episodes.source.can_be_simulated and all(target.make_actor for target in targets):
            *results, logger_rollouts = roll_out_targets(episodes, targets, loggers[0], gamma, seed, pool)
            for fit, rollouts in zip(fits, results, strict=True):
                fit.rollouts, fit.logger_rollouts = rollouts, logger_rollouts
    n_tested = sum(episodes.lengths[fold.test].sum() for fold in folds)
    for fold, mlp, logger_model in zip(folds, representations, loggers, strict=True):
        test = np.flatnonzero(fold.test[episodes.episode])
        states, features = episodes.state[test], NetworkFeatures(episodes, mlp)
        logger = logger_model.predict(
            episodes.features[states], None if episodes.masks is None else episodes.masks[states]
        )
        for fit, target in zip(fits, targets, strict=True):
            basis = features.of_target(target)
            fit.folds.append(
                _fold_value(basis, features.of_logger(), episodes, fold.test, JACKKNIFE_GROUPS, gamma, seed)
            )
            if target.logp is not None:
                _fill_values(fit, basis, episodes, fold, fit.folds[-1].fitted.ridge, gamma)
            fit.share_outside += support.share_outside(episodes, target, test, logger).sum() / n_tested
            fit.estimated_logp[test] = _logp_of_logged(episodes, test, logger)


def _logp_of_logged(episodes: Episodes, transitions: np.ndarray, logger: Behaviour) -> np.ndarray:
    """Of the discrete part of each action."""
    one_hot = episodes.encode(episodes.actions[transitions])[:, episodes.action_layout.n_continuous :]
    return (logger.logp * one_hot).sum(axis=1)
