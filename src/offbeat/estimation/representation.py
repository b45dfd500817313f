"""Learns the features of state and action on which fitted Q evaluation is linear.

One network learns, by temporal differences, each target policy's discounted return and discounted time left, at
several discounts. It also predicts the reward, the termination and the change in the state. Its outputs are the
features, so a linear fit can correct and combine them for any horizon.
"""

from collections.abc import Sequence

import numpy as np

from offbeat.estimation import supervised
from offbeat.estimation.episodes import Episodes
from offbeat.estimation.mlp import BATCH_SIZE, MLP
from offbeat.estimation.targets import Target

_HIDDEN = (128, 128)
_LEARNING_RATE, _TAU = 2e-3, 0.05
_MIN_UPDATES, _MAX_UPDATES, _EPOCHS = 1500, 8000, 30
_DISCOUNTS = np.array([0.9, 0.97, 0.99], np.float32)
_VALUE_GAIN = 2.0
_MAX_PREDICTED_FEATURES = 64


def fit_representation(
    episodes: Episodes, targets: Sequence[Target], transitions: np.ndarray, rng: np.random.Generator
) -> MLP:
    """Train on these transitions."""
    n_inputs = episodes.features.shape[1] + episodes.action_layout.width
    rewards = ((episodes.rewards - episodes.rewards.mean()) / (episodes.rewards.std() or 1)).astype(np.float32)

    def inputs(rows: np.ndarray) -> np.ndarray:
        return episodes.inputs(episodes.state[rows], episodes.actions[rows])

    if not episodes.has_next[transitions].any():

        def squared_error(outputs: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            errors = outputs - rewards[rows, None]
            return np.square(errors[:, 0]), errors

        mlp = MLP((n_inputs, *_HIDDEN, 1), rng)
        supervised.fit(mlp, inputs, squared_error, transitions, rng)
        return mlp

    transitions = transitions[(episodes.has_next | episodes.terminated)[transitions]]
    next_state, continues = episodes.state + episodes.has_next, episodes.has_next[:, None]
    predictions = _one_step_predictions(episodes, rewards)
    # Each policy has an output for the reward and one for staying alive, at each discount. All are of about unit size.
    discounts = np.tile(_DISCOUNTS, 2)
    pays = (
        np.column_stack([rewards, np.ones_like(rewards)]).repeat(len(_DISCOUNTS), axis=1)
        * (1 - discounts)
        * _VALUE_GAIN
    )
    n_predictions, n_values = predictions.shape[1], len(discounts)
    mlp = MLP((n_inputs, *_HIDDEN, n_predictions + len(targets) * n_values), rng)

    n_updates = int(np.clip(_EPOCHS * len(transitions) // BATCH_SIZE, _MIN_UPDATES, _MAX_UPDATES))
    shares = np.array_split(np.arange(BATCH_SIZE), len(targets))
    value_columns = (
        n_predictions + n_values * np.arange(len(targets)).repeat(list(map(len, shares)))[:, None] + np.arange(n_values)
    )
    for update in range(n_updates):
        rows = transitions[rng.integers(len(transitions), size=BATCH_SIZE)]
        following = next_state[rows]
        next_actions = np.concatenate(
            [_sample(target, following[share], rng) for target, share in zip(targets, shares, strict=True)]
        )
        next_outputs = mlp.forward(episodes.inputs(following, next_actions), uses_target=True)
        returns = pays[rows] + continues[rows] * discounts * np.take_along_axis(next_outputs, value_columns, axis=1)

        outputs = mlp.forward(inputs(rows))
        grads = np.zeros_like(outputs)
        grads[:, :n_predictions] = (outputs[:, :n_predictions] - predictions[rows]) / np.sqrt(n_predictions)
        np.put_along_axis(grads, value_columns, np.take_along_axis(outputs, value_columns, axis=1) - returns, axis=1)
        mlp.step(grads, _LEARNING_RATE * (1 - update / n_updates), _TAU)
    return mlp


def _one_step_predictions(episodes: Episodes, rewards: np.ndarray) -> np.ndarray:
    """(transitions, columns): the reward, the termination, and the standardised change in some of the features."""
    features = episodes.features[:, :: -(-episodes.features.shape[1] // _MAX_PREDICTED_FEATURES)]
    changes = features[episodes.state + episodes.has_next] - features[episodes.state]
    return np.column_stack([rewards, episodes.terminated, (changes / (changes.std(axis=0) + 1e-6)).clip(-5, 5)]).astype(
        np.float32
    )


def _sample(target: Target, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if target.probabilities.shape[1] == 1:
        return target.actions[states, 0]
    cumulative = target.probabilities[states].cumsum(axis=1)
    return target.actions[states, (cumulative <= rng.random((len(states), 1)) * cumulative[:, -1:]).sum(axis=1)]
