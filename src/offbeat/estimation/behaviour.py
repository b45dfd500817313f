"""A model of the logger, the behaviour policy: a clone with a spread that depends on the state."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from offbeat.estimation import supervised
from offbeat.estimation.episodes import Episodes
from offbeat.estimation.mlp import MLP
from offbeat.policies import distributions
from offbeat.policies.actions import raw_bounds

_HIDDEN = (128, 128)
_MIN_LOG_STD, _MAX_LOG_STD = -4.0, 1.0
"""In standard deviations of all the logged actions."""
_SPREAD_COEF = 0.05
_MAX_LOGGER_ERROR = 0.5
"""In standard deviations of the logged returns."""


class Behaviour(NamedTuple):
    """The logger's action distribution in a batch of states."""

    mean: np.ndarray
    std: np.ndarray
    """(states, continuous columns), of the raw action."""
    logp: np.ndarray
    """(states, options)"""


@dataclass(frozen=True)
class BehaviourModel:
    """Its outputs are those of a Gaussian and categorical actor, followed by the Gaussians' log standard deviations."""

    mlp: MLP
    episodes: Episodes

    def predict(self, features: np.ndarray, masks: np.ndarray | None) -> Behaviour:
        layout, (mean, std) = self.episodes.action_layout, self.episodes.action_moments
        outputs, n_continuous = self.mlp.predict(features), layout.n_continuous
        log_std = outputs[:, layout.width :].clip(_MIN_LOG_STD, _MAX_LOG_STD)
        logp = distributions.log_softmax(layout, outputs[:, : layout.width], masks)[:, n_continuous:]
        return Behaviour(outputs[:, :n_continuous] * std + mean, np.exp(log_std) * std, logp)

    def sample(self, features: np.ndarray, masks: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        """Raw actions."""
        layout, behaviour = self.episodes.action_layout, self.predict(features, masks)
        numbers = np.clip(
            behaviour.mean + behaviour.std * rng.standard_normal(behaviour.mean.shape), *raw_bounds(layout)
        )
        uniform = rng.random((len(features), len(layout.choice_sizes)))
        return np.hstack([numbers, distributions.sample_choices(layout, np.exp(behaviour.logp), uniform)])


def fit_behaviour(
    episodes: Episodes, transitions: np.ndarray, rng: np.random.Generator, conditions: np.ndarray | None = None
) -> BehaviourModel:
    """`conditions` has a row of further inputs for each episode, which the model then takes after the features."""
    layout, n_continuous = episodes.action_layout, episodes.action_layout.n_continuous

    def inputs(rows: np.ndarray) -> np.ndarray:
        features = episodes.features[episodes.state[rows]]
        return features if conditions is None else np.hstack([features, conditions[episodes.episode[rows]]])

    mlp = MLP((inputs(transitions[:1]).shape[1], *_HIDDEN, layout.width + n_continuous), rng)

    def loss(outputs: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The means follow the squared error, since a likelihood would let them neglect the states that are hard."""
        masks = None if episodes.masks is None else episodes.masks[episodes.state[rows]]
        logged = episodes.encode(episodes.actions[rows])
        predicted = distributions.log_softmax(layout, outputs[:, : layout.width], masks)
        errors, logp = predicted[:, :n_continuous] - logged[:, :n_continuous], predicted[:, n_continuous:]
        log_std = outputs[:, layout.width :]
        squared_z = np.square(errors) * np.exp(-2 * log_std.clip(_MIN_LOG_STD, _MAX_LOG_STD))
        log_std_grads = _SPREAD_COEF * (1 - squared_z).clip(-10, None) * (log_std > _MIN_LOG_STD) - _SPREAD_COEF * (
            log_std <= _MIN_LOG_STD
        )
        gaussian_losses = (squared_z.clip(None, 25) / 2 + log_std.clip(_MIN_LOG_STD, _MAX_LOG_STD)).sum(axis=1)
        losses = gaussian_losses - (logp * logged[:, n_continuous:]).sum(axis=1)
        return losses, np.hstack([errors, np.exp(logp) - logged[:, n_continuous:], log_std_grads])

    supervised.fit(mlp, inputs, loss, transitions, rng)
    return BehaviourModel(mlp, episodes)


def is_near_logged_return(estimate: float, returns: np.ndarray) -> bool:
    return bool(abs(estimate - returns.mean()) <= _MAX_LOGGER_ERROR * returns.std() + 0.05 * abs(returns.mean()))
