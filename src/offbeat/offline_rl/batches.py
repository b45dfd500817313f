"""Batches of logged transitions, with the labels that keep a learner near the logger.

A continuous action is pulled towards the logger's mean, as in TD3+BC and ReBRAC (Tarasov et al., 2023). A discrete one
is allowed only if the logger takes it often enough, as in BCQ (Fujimoto et al., 2019). Values bootstrap from allowed
actions alone, and DQN's margin loss holds the others below the logger's favourite, so the policy needs no mask to act.
"""

import numpy as np

from offbeat.data.demos.logs import Logs
from offbeat.data.large_arrays import compute_rows
from offbeat.estimation.behaviour import BehaviourModel
from offbeat.estimation.states import States
from offbeat.offline_rl.config import OfflineConfig
from offbeat.offpolicy.engine import Batches
from offbeat.offpolicy.returns import RewardScale, n_step_returns
from offbeat.policies.actions import ActionMap
from offbeat.policies.policy import network_inputs
from offbeat.policies.spec import PolicySpec

_MAX_TARGET_NOISE = 2.5
"""In standard deviations."""
_STATES_AT_ONCE, _ROWS_FOR_STATISTICS = 4096, 100_000
_MAX_N_STEP, _N_STEP_AT_UNIT_DEVIATION, _MIN_LIKELIHOOD_OVER_UNIFORM = 5, 2, 1.5
# Rewards whose mean is this many standard deviations from 0 would leave a critic's range to their common part.
_MIN_OFFSET_TO_CENTRE = 2.0


class LoggedBatches:
    """Draws from the transitions `train`, which are indices into the logs."""

    def __init__(
        self, config: OfflineConfig, spec: PolicySpec, states: States, train: np.ndarray, logger: BehaviourModel
    ) -> None:
        logs, rewards = states.logs, states.logs.rewards[train]
        self._config, self._spec, self._states = config, spec, states
        self._train = train[(states.has_next | logs.terminated)[train]]
        self._steps_available = _steps_in_a_row(logs, self._train)
        self._actions = ActionMap(spec.action).to_raw(logs.dataset.actions)
        self.normaliser = states.moments(logs.rows[train], spec.preprocessor) if config.normalise_obs else None

        # Unless an action can change the length of an episode, a shift of every reward changes no policy's rank.
        is_bandit = logs.kind == "bandit"
        has_offset = abs(rewards.mean()) > _MIN_OFFSET_TO_CENTRE * rewards.std() and config.gamma < 1
        self._offset = float(rewards.mean()) if is_bandit or (has_offset and not logs.terminated.any()) else 0.0
        self.value_offset = self._offset if is_bandit or not self._offset else self._offset / (1 - config.gamma)
        self.reward_scale = RewardScale(config.gamma)
        self.reward_scale.update((rewards - self._offset)[:, None], logs.terminated[train, None])

        def predict(indices: np.ndarray) -> np.ndarray:
            behaviour = logger.predict(states.features(indices), states.masks(indices))
            if spec.action.n_continuous:
                return behaviour.mean.clip(-1, 1).astype(np.float32)
            favourites = np.maximum.reduceat(behaviour.logp, spec.action.choice_offsets[:-1], axis=1)
            return behaviour.logp - favourites.repeat(spec.action.choice_sizes, axis=1)

        def predict_in_parts(part: slice) -> np.ndarray:
            indices = np.arange(part.start, part.stop)
            return np.concatenate(
                list(map(predict, np.split(indices, range(_STATES_AT_ONCE, len(indices), _STATES_AT_ONCE))))
            )

        self._logger = compute_rows(predict_in_parts, states.count)
        """For each state, the mean action, or each option's log-probability less the favourite's."""
        rows = logs.rows[train[:: 1 + len(train) // _ROWS_FOR_STATISTICS]]
        self._is_nearly_random = bool(spec.action.options) and self._chooses_nearly_at_random(rows)
        self.logger_variance = (
            float(np.square(self._actions[rows] - self._logger[rows]).sum(axis=1).mean())
            if spec.action.n_continuous
            else 0.0
        )

    def sample(self, n_batches: int, constraint: float, rng: np.random.Generator) -> Batches:
        """`constraint` is the stage's entry of `deviations` or `thresholds`."""
        config, spec, states, logs = self._config, self._spec, self._states, self._states.logs
        transitions = self._train[rng.integers(len(self._train), size=n_batches * config.batch_size)]
        available = self._steps_available[transitions]
        window = transitions[:, None] + np.minimum(np.arange(self._n_step(constraint)), available[:, None] - 1)
        returns, discounts, lengths = n_step_returns(
            logs.rewards[window] - self._offset, logs.terminated[window], available, config.gamma
        )
        rows, next_rows = logs.rows[transitions], logs.dataset.next_index[logs.rows[transitions + lengths - 1]]
        inputs, next_inputs = (
            network_inputs(spec, self.normaliser, states.stacked(indices, spec.preprocessor))
            for indices in (rows, next_rows)
        )

        starting_actions, rivals, next_allowed = self._logger[rows], np.empty((len(rows), 0)), np.empty((len(rows), 0))
        if spec.action.options:
            least, relative_logp = np.log(max(constraint, 1e-30)), self._logger[rows]
            choices = np.split(relative_logp, spec.action.choice_offsets[1:-1], axis=1)
            starting_actions = np.column_stack([options.argmax(axis=1) for options in choices])
            rivals, next_allowed = relative_logp < least, self._logger[next_rows] >= least
            if (legal := states.masks(rows)) is not None:
                rivals &= legal
            np.put_along_axis(rivals, starting_actions + spec.action.choice_offsets[:-1], True, axis=1)

        def batched(array: np.ndarray, dtype: type = np.float32) -> np.ndarray:
            return np.ascontiguousarray(array, dtype).reshape(n_batches, config.batch_size, *array.shape[1:])

        noise = rng.standard_normal((len(rows), spec.action.n_continuous)).clip(-_MAX_TARGET_NOISE, _MAX_TARGET_NOISE)
        return Batches(
            features=batched(inputs.features),
            next_features=batched(next_inputs.features),
            actions=batched(self._actions[rows]),
            returns=batched(returns / self.reward_scale.scale),
            discounts=batched(discounts),
            masks=batched(rivals, bool),
            next_masks=batched(next_allowed, bool),
            starting_actions=batched(starting_actions),
            noise=batched(np.zeros_like(noise)),
            next_noise=batched(noise),
            cost_returns=batched(np.empty((len(rows), 0))),
            images=tuple(batched(image, np.uint8) for image in inputs.images),
            next_images=tuple(batched(image, np.uint8) for image in next_inputs.images),
        )

    def _n_step(self, constraint: float) -> int:
        """Real rewards carry an action's small or late effects better than a bootstrap does.

        But after the first action they are the logger's, which are no guide to a policy that is far from it.
        """
        if self._config.n_step:
            return self._config.n_step
        if self._spec.action.n_continuous:
            return int(np.clip(round(_N_STEP_AT_UNIT_DEVIATION / max(constraint, 1e-9)), 1, _MAX_N_STEP))
        return 1 if self._is_nearly_random else _MAX_N_STEP

    def _chooses_nearly_at_random(self, rows: np.ndarray) -> bool:
        layout = self._spec.action
        offsets, odds = layout.choice_offsets[:-1], np.exp(self._logger[rows])
        chosen = np.take_along_axis(odds, self._actions[rows].astype(np.int64) + offsets, axis=1)
        over_uniform = (chosen / np.add.reduceat(odds, offsets, axis=1) * layout.choice_sizes).mean()
        return bool(over_uniform < _MIN_LIKELIHOOD_OVER_UNIFORM)


def _steps_in_a_row(logs: Logs, usable: np.ndarray) -> np.ndarray:
    """For each of the `usable` transitions, how many follow on from it without a gap, itself included."""
    is_followed = logs.outcomes.continues[logs.rows[usable]] & (np.diff(usable, append=-1) == 1)
    ends, positions = np.flatnonzero(~is_followed), np.arange(len(usable))
    counts = np.zeros(len(logs.rows), np.int64)
    counts[usable] = ends[np.searchsorted(ends, positions)] - positions + 1
    return counts
