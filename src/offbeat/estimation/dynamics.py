"""A model of one step: from an observation and an action to the next observation, the reward and the termination.

An action's effect on the next observation stands far out from the noise, where its effect on a value often does not.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from offbeat.envs.layout import Layout, Leaves
from offbeat.estimation import supervised
from offbeat.estimation.episodes import Episodes
from offbeat.estimation.history import explains_residuals, time_features
from offbeat.estimation.mlp import MLP
from offbeat.policies.preprocessing import FEATURE_CLIP

_HIDDEN = (128, 128, 128)
_MAX_LEVELS, _MAX_WHOLE_LEVELS, _ROWS_TO_TEST_HISTORY = 8, 32, 20_000
_MIN_LOG_STD, _MAX_LOG_STD = -5.0, 2.0
_MEAN_COEF, _SPREAD_COEF, _RANGE_SLACK = 0.2, 0.02, 0.25
# Noise is judged apart for each power of e in the standard deviation, since it may be real in only some states.
_N_NOISE_BINS, _PRIOR_ROWS_OF_NOISE, _MAX_Z = int(_MAX_LOG_STD - _MIN_LOG_STD) + 1, 10, 3.0
_ERROR_OVER_UNSHARED = 4.0
"""Like networks err alike, so the variance of a model's error is several times that of its part that is not shared."""
_TERMINATION, _REWARD, _FINAL_REWARD, _FIRST_MEAN = range(4)
"""The outputs begin so, and go on with each number's mean and log standard deviation, and then the logits."""


@dataclass(frozen=True)
class StateSpace:
    """The logged observations as flat rows: the continuous columns, then the choices.

    A column that has few values, such as a contact's flag, is modelled as a choice among those levels.
    """

    layout: Layout
    logged: np.ndarray
    """(states, columns)"""

    @staticmethod
    def of(layout: Layout, obs: Leaves) -> "StateSpace":
        return StateSpace(layout, np.hstack(layout.flatten(obs)))

    @cached_property
    def is_whole(self) -> np.ndarray:
        """By column: whether it holds only whole numbers, as a count or a state's index does."""
        return np.array([np.array_equal(values, values.round()) for values in self.logged.T], bool)

    @cached_property
    def levels(self) -> dict[int, np.ndarray]:
        """By column."""
        limits = np.where(self.is_whole, _MAX_WHOLE_LEVELS, _MAX_LEVELS).astype(float)
        limits[self.layout.n_continuous :] = np.inf
        candidates = [
            column for column, values in enumerate(self.logged[:2000].T) if len(set(values)) <= limits[column]
        ]
        distinct = {column: np.unique(self.logged[:, column]) for column in candidates}
        return {column: values for column, values in distinct.items() if len(values) <= limits[column]}

    @cached_property
    def numbers(self) -> np.ndarray:
        """The other columns."""
        return np.setdiff1d(np.arange(self.logged.shape[1]), list(self.levels))

    @cached_property
    def bounds(self) -> np.ndarray:
        """(2, numbers): a little beyond the logged range, but for whole numbers, which a policy may use as indices."""
        low, high = self.logged[:, self.numbers].min(axis=0), self.logged[:, self.numbers].max(axis=0)
        slack = _RANGE_SLACK * (high - low) * ~self.is_whole[self.numbers]
        return np.array([low - slack, high + slack])

    def to_leaves(self, rows: np.ndarray) -> Leaves:
        continuous, choices = np.split(rows, [self.layout.n_continuous], axis=1)
        return [
            (continuous[:, leaf.columns] if leaf.is_continuous else choices[:, leaf.columns] + leaf.starts)
            .reshape(-1, *leaf.shape)
            .astype(leaf.dtype)
            for leaf in self.layout.leaves
        ]


class Dynamics:
    """Fitted to these transitions. It also reads the step before and the time, if its errors show that they matter."""

    def __init__(
        self, episodes: Episodes, space: StateSpace, transitions: np.ndarray, rng: np.random.Generator
    ) -> None:
        self._episodes, self._space = episodes, space
        numbers, has_next, terminated = space.logged[:, space.numbers], episodes.has_next, episodes.terminated
        changes = numbers[episodes.state + has_next] - numbers[episodes.state]
        self._change_mean, self._change_std = _moments(changes[has_next])
        self._reward_moments = np.array([_moments(episodes.rewards[flags]) for flags in (~terminated, terminated)])
        reward_mean, reward_std = self._reward_moments[terminated.astype(int)].T
        self._changes = ((changes - self._change_mean) / np.where(self._change_std, self._change_std, 1)).astype(
            np.float32
        )
        self._rewards = (episodes.rewards - reward_mean) / np.where(reward_std, reward_std, 1)
        self._next_levels = [
            np.searchsorted(values, space.logged[episodes.state + has_next, column])
            for column, values in space.levels.items()
        ]
        self._ever_terminates = terminated.any()
        # The logit begins at the base rate, which may be one in thousands.
        self._termination_bias = np.log((terminated.sum() + 1) / ((~terminated).sum() + 1))

        n_numbers = len(space.numbers)
        self._means, self._log_stds = (
            slice(_FIRST_MEAN, _FIRST_MEAN + n_numbers),
            slice(_FIRST_MEAN + n_numbers, _FIRST_MEAN + 2 * n_numbers),
        )
        ends = self._log_stds.stop + np.cumsum([0, *map(len, space.levels.values())])
        self._logits, self._n_outputs = list(map(slice, ends[:-1], ends[1:])), int(ends[-1])
        self._noise_scales = np.ones((_N_NOISE_BINS, n_numbers))
        inputs, previous = self._logged_inputs(np.arange(len(episodes.rewards)))
        self._step_std = (inputs - previous).std(axis=0) + np.float32(1e-3)

        self._reads_history = False
        self._mlp = self._fit(inputs, transitions, rng)
        sample = rng.choice(transitions, min(len(transitions), _ROWS_TO_TEST_HISTORY), replace=False)
        sample_history = self._history(inputs[sample], previous[sample], episodes.time[sample])
        if explains_residuals(sample_history, self._residuals(self._mlp.predict(inputs[sample]), sample)):
            self._reads_history = True
            self._mlp = self._fit(np.hstack([inputs, self._history(inputs, previous, episodes.time)]), transitions, rng)

    def remove_error_from_noise(self, other: "Dynamics", transitions: np.ndarray) -> None:
        """Sample only the noise that is the environment's, judging by transitions that neither model learned from.

        A fitted standard deviation covers the model's own error too, and sampling that would knock over a policy that
        balances. Real noise is the same in both models' errors. The rest is theirs, and is taken out.
        """
        (errors, log_stds), (other_errors, _) = self._change_errors(transitions), other._change_errors(transitions)
        z, other_z = (np.array([errors, other_errors]) * np.exp(-log_stds)).clip(-_MAX_Z, _MAX_Z)
        total, unshared = np.zeros((2, *self._noise_scales.shape))
        np.add.at(total, _noise_bins(log_stds), (z**2 + other_z**2) / 2)
        np.add.at(unshared, _noise_bins(log_stds), (z - other_z) ** 2 / 2)
        self._noise_scales = np.sqrt((1 - _ERROR_OVER_UNSHARED * unshared / (total + _PRIOR_ROWS_OF_NOISE)).clip(0))

    def draw_noise(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """For `step`: a normal draw for each number, and a Gumbel draw for each level, in their outputs' columns."""
        noise = np.zeros((count, self._n_outputs))
        noise[:, self._means] = rng.standard_normal((count, len(self._space.numbers)))
        noise[:, self._log_stds.stop :] = rng.gumbel(size=(count, self._n_outputs - self._log_stds.stop))
        return noise

    def step(
        self, rows: np.ndarray, inputs: np.ndarray, previous_inputs: np.ndarray, time: int, noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Sampled next observations, the expected rewards, and the probabilities of termination."""
        space, following = self._space, rows.copy()
        outputs = self._predict(inputs, previous_inputs, np.full(len(rows), time))
        log_stds = outputs[:, self._log_stds].clip(_MIN_LOG_STD, _MAX_LOG_STD)
        stds = np.exp(log_stds) * self._noise_scales[_noise_bins(log_stds)]
        changes = outputs[:, self._means] + stds * noise[:, self._means]
        numbers = np.clip(rows[:, space.numbers] + changes * self._change_std + self._change_mean, *space.bounds)
        following[:, space.numbers] = np.where(space.is_whole[space.numbers], numbers.round(), numbers)
        for (column, values), logits in zip(space.levels.items(), self._logits, strict=True):
            following[:, column] = values[(outputs[:, logits] + noise[:, logits]).argmax(axis=1)]

        stops = _sigmoid(outputs[:, _TERMINATION] + self._termination_bias) * self._ever_terminates
        rewards = outputs[:, [_REWARD, _FINAL_REWARD]] * self._reward_moments[:, 1] + self._reward_moments[:, 0]
        return following, (1 - stops) * rewards[:, 0] + stops * rewards[:, 1], stops

    def _logged_inputs(self, transitions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of the transitions, and those of the step before, which in an episode's first step are its own."""
        episodes = self._episodes
        before = transitions - ~episodes.is_first[episodes.state[transitions]]
        inputs, previous = (episodes.inputs(episodes.state[x], episodes.actions[x]) for x in (transitions, before))
        return inputs, previous

    def _predict(self, inputs: np.ndarray, previous: np.ndarray, time: np.ndarray) -> np.ndarray:
        if self._reads_history:
            inputs = np.hstack([inputs, self._history(inputs, previous, time)])
        return self._mlp.predict(inputs)

    def _change_errors(self, transitions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The errors in the standardised changes, and the log standard deviations that were predicted for them."""
        outputs = self._predict(*self._logged_inputs(transitions), self._episodes.time[transitions])
        log_stds = outputs[:, self._log_stds].clip(_MIN_LOG_STD, _MAX_LOG_STD)
        return outputs[:, self._means] - self._changes[transitions], log_stds

    def _fit(self, inputs: np.ndarray, transitions: np.ndarray, rng: np.random.Generator) -> MLP:
        mlp = MLP((inputs.shape[1], *_HIDDEN, self._n_outputs), rng)
        supervised.fit(mlp, inputs.__getitem__, self._loss, transitions, rng)
        # A mean error that is tiny in one step adds up over an episode.
        outputs, episodes = mlp.predict(inputs[transitions]), self._episodes
        terminated, has_next = episodes.terminated[transitions], episodes.has_next[transitions]
        reward_errors = outputs[:, _REWARD] - self._rewards[transitions]
        mlp.output_bias[_REWARD] -= _moments(reward_errors[~terminated])[0]
        mlp.output_bias[self._means] -= _moments((outputs[:, self._means] - self._changes[transitions])[has_next])[0]
        return mlp

    def _history(self, inputs: np.ndarray, previous: np.ndarray, time: np.ndarray) -> np.ndarray:
        """The last change in the observation, the last action, and the time. At first, `previous` is `inputs`."""
        n_features = self._episodes.features.shape[1]
        changes = ((inputs - previous) / self._step_std)[:, :n_features].clip(-FEATURE_CLIP, FEATURE_CLIP)
        last_actions = previous[:, n_features:] * (time > 0)[:, None]
        return np.hstack([changes, last_actions, time_features(self._episodes, time)], dtype=np.float32)

    def _residuals(self, outputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The errors in the reward, the termination and the next observation, on the scale of their targets."""
        grads, terminated = self._loss(outputs, rows)[1], self._episodes.terminated
        changes = (outputs[:, self._means] - self._changes[rows]) * self._episodes.has_next[rows, None]
        terminations = grads[:, _TERMINATION] / (terminated.std() or np.inf)
        return np.column_stack([grads[:, _REWARD], terminations, changes, 2 * grads[:, self._log_stds.stop :]]).astype(
            np.float64
        )

    def _loss(self, outputs: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A mean's gradient is the likelihood's times the standard deviation (beta-NLL; Seitzer et al., 2022)."""
        episodes, grads, index = self._episodes, np.zeros_like(outputs), np.arange(len(rows))
        terminated, has_next = episodes.terminated[rows], episodes.has_next[rows]
        logits = outputs[:, _TERMINATION] + self._termination_bias
        grads[:, _TERMINATION] = _sigmoid(logits) - terminated
        errors = outputs[index, _REWARD + terminated] - self._rewards[rows]
        grads[index, _REWARD + terminated] = errors
        losses = np.logaddexp(0, np.where(terminated, -logits, logits)) + errors**2 / 2

        log_stds = outputs[:, self._log_stds].clip(_MIN_LOG_STD, _MAX_LOG_STD)
        z = (outputs[:, self._means] - self._changes[rows]) * np.exp(-log_stds)
        is_floored = outputs[:, self._log_stds] < _MIN_LOG_STD
        grads[:, self._means] = z.clip(-5, 5) * _MEAN_COEF
        grads[:, self._log_stds] = _SPREAD_COEF * np.where(is_floored, -1, (1 - z**2).clip(-25, None))
        next_losses = (np.minimum(z**2, 25) / 2 + log_stds).sum(axis=1)
        for levels, columns in zip(self._next_levels, self._logits, strict=True):
            logp = outputs[:, columns] - np.logaddexp.reduce(outputs[:, columns], axis=1, keepdims=True)
            grads[:, columns] = np.exp(logp)
            grads[index, columns.start + levels[rows]] -= 1
            next_losses -= logp[index, levels[rows]]
        grads[:, _FIRST_MEAN:] *= has_next[:, None]
        return losses + next_losses * has_next, grads


def _noise_bins(log_stds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An index into a (bins, numbers) array."""
    return (log_stds - _MIN_LOG_STD).astype(np.int64), np.arange(log_stds.shape[1])


def _moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values = values if len(values) else np.zeros((1, *values.shape[1:]))
    return values.mean(axis=0), values.std(axis=0)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(logits / 2)
