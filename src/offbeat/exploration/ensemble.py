"""The ensemble over states, whose disagreement is the exploration bonus of Dreamer, SAC and DQN.

Its members are linear in random Fourier features of the state (Rahimi and Recht, 2007), each with a random prior
(Osband et al., 2018). Fitted exactly, they are draws from a Gaussian process's posterior. Their variance is about 1 at
a new state and 1 / (n + 1) after n visits, free of an optimiser's noise. It does not depend on what they are fitted to
predict, so no target is needed, and a random outcome cannot raise it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from threadpoolctl import ThreadpoolController

from offbeat.envs.layout import Layout, Leaves
from offbeat.exploration.bonus import disagreement_columns
from offbeat.policies import matmul
from offbeat.policies.preprocessing import encode_features

FEATURES = 512
MEMBERS = 64
# The features' length scales run between these shares of the usual distance between two states.
LENGTH_SCALES = (0.1, 0.5)
_MIN_TRANSITIONS_BETWEEN_SOLVES, _MAX_SOLVES_PER_DOUBLING = 64, 1024
_GROWTH_BETWEEN_REFITS = 1.25
_MAX_NUMBERS_FOR_UNITS = 2**24
_CHUNK_SIZE = 4096
# In standard deviations. It is also how far away a change puts an entry that had never changed.
_CLIP = 10.0


class StateTransitions(NamedTuple):
    """N transitions. Discrete parts of states and actions are one-hot, after the continuous ones."""

    states: np.ndarray
    actions: np.ndarray
    next_states: np.ndarray


def state_vectors(layout: Layout, obs: Leaves) -> np.ndarray:
    """(N, layout.width), in float64, since a reading may vary by far less than its size."""
    continuous, discrete = layout.flatten(obs)
    return np.hstack([continuous, encode_features(layout, None, 0 * continuous, discrete)[:, layout.n_continuous :]])


def action_vectors(layout: Layout, raw_actions: np.ndarray) -> np.ndarray:
    """(N, layout.width), from continuous columns that are followed by the indices of discrete options."""
    continuous, discrete = raw_actions[:, : layout.n_continuous], raw_actions[:, layout.n_continuous :]
    return encode_features(layout, None, continuous.clip(-1, 1), discrete.astype(np.int64))


def predictability(transitions: StateTransitions) -> np.ndarray:
    """For each entry of the next state, the share of its variance that is linear in the state and the action."""
    inputs = np.hstack([transitions.states, transitions.actions], dtype=np.float64)
    inputs, targets = inputs - inputs.mean(axis=0), transitions.next_states - transitions.next_states.mean(axis=0)
    cross = inputs.T @ targets
    explained = (cross * np.linalg.solve(inputs.T @ inputs + np.eye(inputs.shape[1]), cross)).sum(axis=0)
    total = np.square(targets).sum(axis=0)
    return np.divide(explained, total, out=np.ones_like(total), where=total > 1e-9)


class StateEnsemble:
    """Has a set of members for each discrete option. It is never saved, but fitted again from the replay buffer."""

    def __init__(self, state_width: int, action: Layout, rng: np.random.Generator) -> None:
        self._action, self._columns, self._rng = action, disagreement_columns(action), rng
        # Each of these frequencies has a cosine and a sine.
        length_scales = np.geomspace(*LENGTH_SCALES, FEATURES // 2)
        self._directions = np.tile(rng.standard_normal((state_width, FEATURES // 2)) / length_scales, 2)
        self._phases = np.repeat(np.array([0, math.pi / 2], np.float32), FEATURES // 2)
        self._priors = rng.standard_normal((FEATURES, MEMBERS))

        self._mean, self._std = np.zeros(state_width), np.ones(state_width)
        self._frequencies = self._directions.astype(np.float32)
        self._precisions = np.tile(np.eye(FEATURES), (self._columns, 1, 1))
        self._members = np.tile(self._priors, self._columns).astype(np.float32)
        self._positions: np.ndarray | int = 0
        self._count_at_refit = 0
        self._blas = ThreadpoolController().select(user_api="blas")

    def update(
        self,
        positions: np.ndarray,
        find: Callable[[Any], tuple[np.ndarray, np.ndarray]],
        read: Callable[[np.ndarray, np.ndarray], StateTransitions],
    ) -> None:
        """Catch up with a replay buffer, if that is due. Whenever it has grown by a share, fit afresh in new units.

        `positions` counts what each environment has added to the buffer. `find(earlier positions)` gives the
        environment and the position of each stored transition since then, which `read` takes.
        """
        count, earlier_count = positions.sum(), np.sum(self._positions)
        interval = min(
            max(_MIN_TRANSITIONS_BETWEEN_SOLVES, earlier_count // _MAX_SOLVES_PER_DOUBLING), 1 + earlier_count // 8
        )
        if count - earlier_count < interval:
            return
        refits = count >= _GROWTH_BETWEEN_REFITS * self._count_at_refit
        envs, found = find(0 if refits else self._positions)
        if not len(envs):
            return

        with self._blas.limit(limits=1):  # its threads would fight torch's, and the kernels', for the cores
            if refits:
                sample = self._rng.permutation(len(envs))[: _MAX_NUMBERS_FOR_UNITS // len(self._mean)]
                self._fit_units(read(envs[sample], found[sample]))
                self._precisions[:], self._count_at_refit = np.eye(FEATURES), count
            is_changed = np.full(self._columns, refits)
            for start in range(0, len(envs), _CHUNK_SIZE):
                is_changed |= self._add(read(envs[start : start + _CHUNK_SIZE], found[start : start + _CHUNK_SIZE]))
            for column in np.flatnonzero(is_changed).tolist():
                self._solve(column)
        self._positions = positions.copy()

    def disagreement(self, states: np.ndarray) -> np.ndarray:
        """(N, columns): the members' variance about each discrete option in each state, from 0 to 1."""
        deviations = _affine(self._features(states), self._members, np.empty(0, np.float32))
        deviations = deviations.reshape(len(states), self._columns, MEMBERS)
        return np.minimum(np.einsum("ncm,ncm->nc", deviations, deviations) / MEMBERS, 1)

    def of_actions(self, disagreement: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The (...) disagreement about encoded actions: the mean over the options that each one takes."""
        taken = self._columns_taken(actions)
        return np.asarray((disagreement * taken).sum(axis=-1) / np.maximum(taken.sum(axis=-1), 1))

    def _columns_taken(self, actions: np.ndarray) -> np.ndarray:
        if self._columns == 1:
            return np.ones((*actions.shape[:-1], 1), bool)
        return actions[..., self._action.n_continuous :] > 0

    def _fit_units(self, transitions: StateTransitions) -> None:
        """Standardise each entry, and weight it by its predictability, so that noise does not make a state look new."""
        states, actions, next_states = transitions
        self._mean = states.mean(axis=0, dtype=np.float64)
        # The floor keeps rounding error from counting as a change.
        self._std = np.maximum(states.std(axis=0, dtype=np.float64), 1e-12 * np.abs(self._mean) + 1e-30)
        standardised = StateTransitions(self._standardise(states), actions, self._standardise(next_states))
        weights = predictability(standardised)
        usual_distance = math.sqrt(2 * np.square(weights) @ standardised.states.var(axis=0)) or 1.0
        self._frequencies = (self._directions * weights[:, None] / usual_distance).astype(np.float32)

    def _standardise(self, states: np.ndarray) -> np.ndarray:
        return np.asarray(((states - self._mean) / self._std).clip(-_CLIP, _CLIP), np.float32, order="C")

    def _features(self, states: np.ndarray) -> np.ndarray:
        """(N, FEATURES), each row of norm 1."""
        angles = _affine(self._standardise(states), self._frequencies, self._phases)
        return np.asarray(np.cos(angles, out=angles) * np.float32(math.sqrt(2 / FEATURES)))

    def _add(self, transitions: StateTransitions) -> np.ndarray:
        """Add each transition's features to the precision matrices of its options. Returns which ones have changed."""
        features, taken = (
            self._features(transitions.states).astype(np.float64),
            self._columns_taken(transitions.actions),
        )
        for column in np.flatnonzero(is_changed := taken.any(axis=0)):
            chosen = features[taken[:, column]]
            self._precisions[column] += chosen.T @ chosen
        return np.asarray(is_changed)

    def _solve(self, column: int) -> None:
        """With the precision I + sum(features features^T) = L L^T, a member deviates from the mean by L^-T prior."""
        factor = scipy.linalg.cholesky(self._precisions[column], lower=True, check_finite=False)
        deviations = scipy.linalg.solve_triangular(factor, self._priors, trans="T", lower=True, check_finite=False)
        self._members[:, column * MEMBERS : (column + 1) * MEMBERS] = deviations


def _affine(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    out = np.empty((len(x), weight.shape[1]), np.float32)
    matmul.affine(x, weight[None], bias, out)
    return out
