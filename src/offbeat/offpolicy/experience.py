"""All that an off-policy learner has seen, and the batches that it draws from that."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from offbeat import storage
from offbeat.envs.layout import Leaves
from offbeat.offpolicy.config import OffPolicyConfig
from offbeat.offpolicy.engine import Batches
from offbeat.offpolicy.hindsight import Hindsight
from offbeat.offpolicy.replay import ReplayBuffer, Transitions
from offbeat.offpolicy.returns import RewardScale, n_step_returns
from offbeat.policies.actions import change_of_bounds
from offbeat.policies.policy import Policy, mlp_outputs, network_inputs, select_actions
from offbeat.policies.preprocessing import RunningMeanStd
from offbeat.policies.spec import PolicySpec
from offbeat.sampling.rollout import Rollout
from offbeat.storage import Tensors


class Sample(NamedTuple):
    """Transitions from a replay buffer, with n-step returns. Nothing is normalised or scaled."""

    obs: Leaves
    next_obs: Leaves
    actions: np.ndarray
    returns: np.ndarray
    discounts: np.ndarray
    masks: np.ndarray
    next_masks: np.ndarray
    cost_returns: np.ndarray
    """With no columns, unless the buffer has costs."""


class Objective(NamedTuple):
    """What a learner maximises, where that is not the task's return."""

    n_step: int
    gamma: float
    relabel: Callable[[Sample], Sample]
    """Gives a sample its returns, scaled for the critics, and its discounts."""


def n_step_for(config: OffPolicyConfig, has_terminations: bool) -> int:
    """Longer returns bring a termination's cost back sooner. Without one, their off-policy bias outweighs the gain."""
    return config.n_step or (3 if has_terminations else 1)


def sample_transitions(
    replay: ReplayBuffer, count: int, n_step: int, gamma: float, hindsight: Hindsight | None, rng: np.random.Generator
) -> Sample:
    """Draw transitions uniformly. A return stops early at the end of its episode, or at the newest step."""
    rows, envs = replay.sample_rows(count, rng)
    last_rows = replay.last_rows(rows, envs)
    window = np.minimum(rows[:, None] + np.arange(n_step), last_rows[:, None] - 1)
    rewards, terminated = (replay.read(column, window, envs[:, None]) for column in ("rewards", "terminated"))
    if hindsight is not None:
        relabelled, goals = hindsight.relabel(replay, window, envs, rewards, terminated, rng)
    returns, discounts, lengths = n_step_returns(rewards, terminated, last_rows - rows, gamma)

    obs, next_obs = replay.observations(rows, envs), replay.observations(rows, envs, lengths)
    if hindsight is not None:
        hindsight.set_goals(obs, relabelled, goals)
        hindsight.set_goals(next_obs, relabelled, goals)
    masks, next_masks = ~replay.read("is_illegal", rows, envs), ~replay.read("is_illegal", rows + lengths, envs)
    cost_returns = np.empty((count, 0))
    if replay.has_costs:
        costs = replay.read("costs", window, envs[:, None])
        cost_returns = n_step_returns(costs, terminated, last_rows - rows, gamma).returns[:, None]
    return Sample(
        obs, next_obs, replay.read("actions", rows, envs), returns, discounts, masks, next_masks, cost_returns
    )


class Experience:
    """The replay buffer, any demonstrations, and the running statistics that batches are normalised by."""

    def __init__(self, config: OffPolicyConfig, spec: PolicySpec, hindsight: Hindsight | None, env_name: str) -> None:
        self._config, self._spec, self._hindsight, self._env_name = config, spec, hindsight, env_name
        self._n_extras = 0 if hindsight is None else len(hindsight.info_keys) + 1
        self.replay = ReplayBuffer(spec, math.ceil(config.replay_size / config.envs), config.envs, self._n_extras)
        self._demos: ReplayBuffer | None = None
        self.reward_scale = RewardScale(config.gamma, bounds_by_reward=hindsight is not None)
        self._cost_scale = RewardScale(config.gamma)
        self.obs_stats = RunningMeanStd.identity(spec.preprocessor.vectors.n_continuous)
        self.has_terminations = False
        self.largest_reward = 0.0

    @property
    def normaliser(self) -> RunningMeanStd | None:
        return self.obs_stats if self._config.normalise_obs else None

    def add_rollout(self, rollout: Rollout) -> None:
        """The rollout's `info` must end with the keys that hindsight needs."""
        transitions = Transitions.from_rollout(rollout, self._spec.preprocessor.frames)
        transitions = replace(transitions, extras=rollout.info[:, :, len(self._config.info_keys) :])
        if self._hindsight is not None:
            is_success = np.zeros_like(rollout.done)
            is_success[rollout.done] = rollout.success == 1
            transitions = self._hindsight.annotate(transitions, is_success, self._env_name)
        if rollout.restarted:
            self.replay.abandon_episodes(np.array(rollout.restarted))
        self._add(self.replay, transitions)

    def add_demos(self, transitions: Transitions) -> None:
        """Keep one environment's worth of whole episodes for good. Call it before the first rollout."""
        if self._hindsight is not None:
            transitions = self._hindsight.annotate(transitions, np.zeros_like(transitions.done), "the demonstrations")
        n_rows = int(transitions.valid.sum() + transitions.done.sum())
        self._demos = ReplayBuffer(self._spec, n_rows + 1, 1, self._n_extras)
        self._add(self._demos, transitions)
        self.reward_scale.restart()

    def sample(
        self,
        n_batches: int,
        rng: np.random.Generator,
        start: Policy | None = None,
        objective: Objective | None = None,
    ) -> Batches:
        """Draw batches, and label them with the deterministic actions of the policy `start`, if it is given."""
        config, spec = self._config, self._spec
        n_step, gamma, scale_returns = objective or (
            n_step_for(config, self.has_terminations),
            config.gamma,
            self._scaled,
        )
        n_demos = 0 if self._demos is None else math.ceil(config.demo_fraction * config.batch_size)
        parts = [
            sample_transitions(replay, n_batches * count, n_step, gamma, self._hindsight, rng)
            for replay, count in ((self.replay, config.batch_size - n_demos), (self._demos, n_demos))
            if replay is not None and count
        ]
        sample = scale_returns(parts[0] if len(parts) == 1 else _interleave(parts, n_batches))
        inputs = network_inputs(spec, self.normaliser, sample.obs)
        next_inputs = network_inputs(spec, self.normaliser, sample.next_obs)

        starting_actions = sample.actions[:, :0]
        if start is not None:
            outputs = mlp_outputs(start.spec, start.weights, "actor", start.embed(inputs))
            masks = sample.masks if sample.masks.size else None
            starting_actions = select_actions(start.spec, start.weights, outputs, masks, None)
            if spec.action.n_continuous:
                scale, shift = change_of_bounds(start.spec.action, spec.action)
                starting_actions = (starting_actions * scale + shift).clip(-1, 1)

        def batched(array: np.ndarray, dtype: type = np.float32) -> np.ndarray:
            return np.ascontiguousarray(array, dtype).reshape(n_batches, config.batch_size, *array.shape[1:])

        noise = rng.standard_normal((2, n_batches, config.batch_size, spec.action.n_continuous), np.float32)
        return Batches(
            features=batched(inputs.features),
            next_features=batched(next_inputs.features),
            actions=batched(sample.actions),
            returns=batched(sample.returns),
            discounts=batched(sample.discounts),
            masks=batched(sample.masks, bool),
            next_masks=batched(sample.next_masks, bool),
            starting_actions=batched(starting_actions),
            noise=noise[0],
            next_noise=noise[1],
            cost_returns=batched(sample.cost_returns / self._cost_scale.scale),
            images=tuple(batched(image, np.uint8) for image in inputs.images),
            next_images=tuple(batched(image, np.uint8) for image in next_inputs.images),
        )

    def tensors(self) -> Tensors:
        tensors = {
            "has_terminations": np.array(self.has_terminations),
            **storage.with_prefix("replay.", self.replay.tensors()),
            **storage.with_prefix("obs_moments.", self.obs_stats.tensors()),
            **storage.with_prefix("reward_scale.", self.reward_scale.tensors()),
            **storage.with_prefix("hindsight.", self._hindsight.tensors() if self._hindsight else {}),
        }
        if self.replay.has_costs:
            tensors |= storage.with_prefix("cost_scale.", self._cost_scale.tensors())
        if self._demos is not None:
            tensors |= {"demo_capacity": np.array(self._demos.capacity)}
            tensors |= storage.with_prefix("demos.", self._demos.tensors())
        return tensors

    def restore(self, saved: Tensors) -> None:
        """Go on from `tensors()`. The replay buffers' are removed from `saved`, so that they are not held twice."""
        self.replay.restore(saved, "replay.")
        self.has_terminations = bool(saved["has_terminations"])
        if "demo_capacity" in saved:
            self._demos = ReplayBuffer(self._spec, int(saved["demo_capacity"]), 1, self._n_extras)
            self._demos.restore(saved, "demos.")
        self.obs_stats = RunningMeanStd.from_tensors(storage.without_prefix("obs_moments.", saved))
        self.reward_scale.restore(storage.without_prefix("reward_scale.", saved))
        if self.replay.has_costs:
            self._cost_scale.restore(storage.without_prefix("cost_scale.", saved))
        if self._hindsight is not None:
            self._hindsight.restore(storage.without_prefix("hindsight.", saved))

    def _scaled(self, sample: Sample) -> Sample:
        return sample._replace(returns=sample.returns / self.reward_scale.scale)

    def _add(self, replay: ReplayBuffer, transitions: Transitions) -> None:
        if self._spec.preprocessing.atari:  # scores differ by orders of magnitude, within a game too
            transitions = replace(transitions, rewards=np.sign(transitions.rewards))
        replay.add(transitions)
        self.has_terminations |= bool(transitions.terminated.any())
        self.largest_reward = max(self.largest_reward, float(np.abs(transitions.rewards).max()))
        self.reward_scale.update(transitions.rewards, transitions.terminated)
        if transitions.costs is not None:
            self._cost_scale.update(transitions.costs, transitions.terminated)
        if self._config.init is None:  # otherwise it stays the starting policy's, which reads the same features
            self._update_obs_stats(transitions)

    def _update_obs_stats(self, transitions: Transitions) -> None:
        preprocessor = self._spec.preprocessor
        vectors = transitions.obs[: len(preprocessor.vectors.leaves)]
        obs = [np.tile(leaf[transitions.valid], preprocessor.frames) for leaf in vectors]
        for variant in (obs,) if self._hindsight is None else (obs, self._hindsight.with_goals_achieved(obs)):
            if preprocessor.vectors.n_continuous:
                self.obs_stats = self.obs_stats.combine(preprocessor.flatten(variant)[0])


def _interleave(parts: list[Sample], n_batches: int) -> Sample:
    """Join samples so that every batch has its share of each."""

    def join(*arrays: np.ndarray) -> np.ndarray:
        shares = [array.reshape(n_batches, len(array) // n_batches, *array.shape[1:]) for array in arrays]
        return np.concatenate(shares, axis=1).reshape(sum(map(len, arrays)), *arrays[0].shape[1:])

    obs, next_obs, *others = zip(*parts, strict=True)
    return Sample(list(map(join, *obs)), list(map(join, *next_obs)), *(join(*arrays) for arrays in others))
