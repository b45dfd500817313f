"""Fitted Q evaluation (Le et al., 2019) with a linear Q-function, run for exactly the steps that an episode has."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from offbeat.estimation.bases import Basis, LinearModel
from offbeat.estimation.episodes import Episodes

RIDGES = (1.0, 10.0, 100.0, 1000.0)
"""The penalties to try in turn, until the values stay within what is possible."""
_NEGLIGIBLE = 1e-9
_MAX_SURVIVAL_ERROR = 0.15


class Forecast(NamedTuple):
    """What a linear model expects of an episode."""

    value: float
    survival: np.ndarray
    """(steps,): the discounted probability that the episode lasts until each step."""
    rewards: np.ndarray
    """(steps,): each step's share of the value."""
    occupancy: np.ndarray
    """The discounted sum of the expected features."""


class FittedValue(NamedTuple):
    forecast: Forecast
    jackknife: np.ndarray
    """The value without each group of episodes."""
    ridge: float
    is_stable: bool


def forecast(model: LinearModel, gamma: float, max_steps: int) -> Forecast:
    """Its value is the mean of V over first states after `max_steps` steps of fitted Q evaluation."""
    features, occupancy, backwards = model.start, np.zeros_like(model.start), gamma * model.transitions.T
    survival, rewards = [], []
    for _ in range(max_steps):
        occupancy += features
        survival.append(features @ model.constant)
        rewards.append(features @ model.rewards)
        features = backwards @ features
        if not _NEGLIGIBLE < np.abs(features).max() < 1 / _NEGLIGIBLE:
            break
    return Forecast(float(np.sum(rewards)), np.array(survival), np.array(rewards), occupancy)


def fit_value(basis: Basis, episodes: Episodes, groups: list[np.ndarray], gamma: float) -> FittedValue:
    """Fit on these groups of transitions, with the smallest ridge penalty that is stable."""
    for ridge in RIDGES:
        models = basis.models(groups, ridge)
        whole = forecast(next(models), gamma, episodes.max_steps)
        if is_stable := _is_possible(whole, episodes.rewards):
            break
    return FittedValue(
        whole, np.array([forecast(model, gamma, episodes.max_steps).value for model in models]), ridge, is_stable
    )


def fitted_values(
    basis: Basis, model: LinearModel, episodes: Episodes, transitions: np.ndarray, gamma: float
) -> np.ndarray:
    """(2, transitions): Q of each logged action and V of its state, for the steps that its episode has left."""
    values, steps_left = np.zeros((2, len(transitions))), episodes.max_steps - episodes.time[transitions]
    order = np.argsort(steps_left, kind="stable")
    bounds = np.searchsorted(steps_left[order], np.arange(1, episodes.max_steps + 2))
    for theta, start, stop in zip(_iterates(model, gamma), bounds, bounds[1:], strict=False):
        if stop > start:
            values[:, order[start:stop]] = basis.values(theta, transitions[order[start:stop]])
    most = np.abs(episodes.rewards).max() * steps_left
    return np.nan_to_num(values).clip(-most, most)


def _iterates(model: LinearModel, gamma: float) -> Iterator[np.ndarray]:
    theta = model.rewards
    while True:
        yield theta
        theta = (model.rewards + gamma * (model.transitions @ theta)).clip(-1e30, 1e30)


def _is_possible(predicted: Forecast, rewards: np.ndarray) -> bool:
    """Whether the chance of survival is a probability, and the value a sum of so many rewards like the logged ones."""
    survival, slack = predicted.survival, 0.05 * np.ptp(rewards) + 1e-6 * np.abs(rewards).max()
    if not -_MAX_SURVIVAL_ERROR <= survival.min() <= survival.max() <= 1 + _MAX_SURVIVAL_ERROR:
        return False
    return bool((rewards.min() - slack) * survival.sum() <= predicted.value <= (rewards.max() + slack) * survival.sum())
