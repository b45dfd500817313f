"""The features that a linear Q-function reads: a table's one-hot cells, or a network's inputs and outputs.

With phi the features of a logged state and action, and psi their mean under the target policy in a state, one step of
fitted Q evaluation is a regression of `r + gamma psi(s') . theta` on phi. That is linear in theta, so a `LinearModel`
holds the regressions of r and of psi(s') for good, and any number of steps then costs nearly nothing.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from offbeat.estimation.episodes import Episodes
from offbeat.estimation.mlp import MLP
from offbeat.estimation.targets import Target

_MAX_TABLE_STATES, _MAX_TABLE_CELLS = 1000, 100_000
_MIN_VISITS_PER_STATE, _FEW_STATES = 20, 20
_ROWS_AT_ONCE, _MAX_INPUTS = 8192, 128


class LinearModel(NamedTuple):
    """One step of fitted Q evaluation is `theta = rewards + gamma * transitions @ theta`."""

    rewards: np.ndarray
    transitions: Any
    """A dense or a sparse matrix."""
    start: np.ndarray
    """The mean psi of the episodes' first states."""
    constant: np.ndarray
    """The theta of the function that is 1 everywhere."""


class Basis(Protocol):
    def models(self, groups: list[np.ndarray], ridge: float) -> Iterator[LinearModel]:
        """The model of all these groups of transitions, and then for the jackknife one without each group."""

    def values(self, theta: np.ndarray, transitions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Q of the logged actions, and V of their states."""


def _first_states(episodes: Episodes, transitions: np.ndarray) -> np.ndarray:
    is_start = (episodes.time[transitions] == 0) & episodes.is_whole[episodes.episode[transitions]]
    return episodes.state[transitions[is_start]]


def state_labels(episodes: Episodes) -> np.ndarray | None:
    """Each state's row in a table of Q-values, or None if there are too many states or actions for one."""
    features, layout = episodes.features, episodes.action_layout
    limit = min(_MAX_TABLE_STATES, max(_FEW_STATES, len(features) // _MIN_VISITS_PER_STATE))
    limit = min(limit, _MAX_TABLE_CELLS // math.prod(layout.choice_sizes.tolist()))
    if layout.n_continuous:
        return None
    labels: dict[bytes, int] = {}
    indices = np.empty(len(features), np.int64)
    for state, row in enumerate(features):
        indices[state] = labels.setdefault(row.tobytes(), len(labels))
        if len(labels) > limit:
            return None
    return indices


class TableBasis:
    """A cell for each state and action. One that was never logged pays the mean reward, and leads nowhere."""

    def __init__(self, episodes: Episodes, labels: np.ndarray, target: Target) -> None:
        sizes = episodes.action_layout.choice_sizes
        self._episodes, self._size = episodes, (labels.max() + 1) * sizes.prod()

        def cells(states: np.ndarray, raw_actions: np.ndarray) -> np.ndarray:
            return states * sizes.prod() + np.ravel_multi_index(
                tuple(np.moveaxis(raw_actions.astype(np.int64), -1, 0)), sizes
            )

        self._cells = cells(labels[episodes.state], episodes.actions)
        self._target_cells, self._probabilities = cells(labels[:, None], target.actions), target.probabilities

    def models(self, groups: list[np.ndarray], ridge: float) -> Iterator[LinearModel]:
        for visits, reward_sums, known, flows, start in _totals_and_jackknife([self._sums(rows) for rows in groups]):
            rewards = np.where(
                visits > 0, reward_sums / np.maximum(visits, 1), reward_sums.sum() / max(visits.sum(), 1)
            )
            transitions = sparse.diags(np.where(known > 0, 1 / np.maximum(known, 1), 0)) @ flows
            yield LinearModel(rewards, transitions, start / (start.sum() or 1), np.ones(self._size))

    def values(self, theta: np.ndarray, transitions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        states = self._episodes.state[transitions]
        return theta[self._cells[transitions]], (theta[self._target_cells[states]] * self._probabilities[states]).sum(
            axis=1
        )

    def visits(self, transitions: np.ndarray) -> np.ndarray:
        """How many of these transitions are in each cell."""
        return np.bincount(self._cells[transitions], minlength=self._size)

    def _sums(self, rows: np.ndarray) -> tuple[Any, ...]:
        episodes, size = self._episodes, self._size
        leading, first = rows[episodes.has_next[rows]], _first_states(episodes, rows)
        following = episodes.state[leading] + 1
        sources = self._cells[leading].repeat(self._probabilities.shape[1])
        flows = sparse.csr_matrix(
            (self._probabilities[following].ravel(), (sources, self._target_cells[following].ravel())), (size, size)
        )
        return (
            self.visits(rows),
            np.bincount(self._cells[rows], episodes.rewards[rows], size),
            self.visits(rows[(episodes.has_next | episodes.terminated)[rows]]),
            flows,
            np.bincount(self._target_cells[first].ravel(), self._probabilities[first].ravel(), size),
        )


@dataclass(frozen=True)
class NetworkBasis:
    """A network's inputs and outputs, centred, and then a 1, which the ridge penalty spares."""

    episodes: Episodes
    phi: np.ndarray
    """(transitions, features)"""
    psi: np.ndarray
    """(states, features), with NaN where the policy's action is unknown."""

    def models(self, groups: list[np.ndarray], ridge: float) -> Iterator[LinearModel]:
        constant = np.eye(self.phi.shape[1])[-1]
        for gram, reward_sums, known_gram, flows, start in _totals_and_jackknife([self._sums(rows) for rows in groups]):
            penalty = np.diag(ridge * (1 - constant) + 1e-9)
            rewards, transitions = (
                np.linalg.solve(gram + penalty, reward_sums),
                np.linalg.solve(known_gram + penalty, flows),
            )
            yield LinearModel(rewards, transitions, start / (start[-1] or 1), constant)

    def values(self, theta: np.ndarray, transitions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.phi[transitions] @ theta, self.psi[self.episodes.state[transitions]] @ theta

    def _sums(self, rows: np.ndarray) -> tuple[Any, ...]:
        episodes, phi = self.episodes, self.phi[rows].astype(np.float64)
        following = self.psi[episodes.state[rows] + episodes.has_next[rows]].astype(np.float64)
        leads_on = episodes.has_next[rows] & ~np.isnan(following[:, -1])
        unknown, gram = phi[~leads_on & ~episodes.terminated[rows]], phi.T @ phi
        start = self.psi[_first_states(episodes, rows)].sum(axis=0, dtype=np.float64)
        return (
            gram,
            phi.T @ episodes.rewards[rows],
            gram - unknown.T @ unknown,
            phi[leads_on].T @ following[leads_on],
            start,
        )


class NetworkFeatures:
    """Makes the bases of one network for several policies."""

    def __init__(self, episodes: Episodes, mlp: MLP) -> None:
        self._episodes, self._mlp = episodes, mlp
        uncentred = self._uncentred(episodes.state, episodes.actions)
        self._mean = uncentred.mean(axis=0)
        self._phi = self._centred(uncentred)

    def of_target(self, target: Target) -> NetworkBasis:
        uncentred = np.zeros((len(target.actions), len(self._mean)), np.float32)
        for actions, probabilities in zip(target.actions.swapaxes(0, 1), target.probabilities.T, strict=True):
            states = np.flatnonzero(probabilities > 0)
            uncentred[states] += probabilities[states, None].astype(np.float32) * self._uncentred(
                states, actions[states]
            )
        return NetworkBasis(self._episodes, self._phi, self._centred(uncentred))

    def of_logger(self) -> NetworkBasis:
        """The policy whose actions are the logged ones."""
        psi = np.full((len(self._episodes.features), self._phi.shape[1]), np.nan, np.float32)
        psi[self._episodes.state] = self._phi
        return NetworkBasis(self._episodes, self._phi, psi)

    def _uncentred(self, states: np.ndarray, raw_actions: np.ndarray) -> np.ndarray:
        parts = []
        for start in range(0, max(1, len(states)), _ROWS_AT_ONCE):
            inputs = self._episodes.inputs(
                states[start : start + _ROWS_AT_ONCE], raw_actions[start : start + _ROWS_AT_ONCE]
            )
            parts.append(np.hstack([inputs[:, -_MAX_INPUTS:], self._mlp.predict(inputs)]))
        return np.concatenate(parts)

    def _centred(self, uncentred: np.ndarray) -> np.ndarray:
        return np.column_stack([uncentred - self._mean, np.ones(len(uncentred), np.float32)])


def _totals_and_jackknife(sums_by_group: list[tuple[Any, ...]]) -> Iterator[list[Any]]:
    totals = [sum(parts[1:], parts[0]) for parts in zip(*sums_by_group, strict=True)]
    yield totals
    for own in sums_by_group:
        yield [total - part for total, part in zip(totals, own, strict=True)]
