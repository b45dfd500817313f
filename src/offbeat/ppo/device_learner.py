"""`offbeat.ppo.learner`'s update in tensors, for a simulator on the device. The two share their checkpoints.

Shapes must not depend on the data, so a step in which an environment only reset stays in the batch, uncounted.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offbeat import storage
from offbeat.cuda.graphs import Graphed
from offbeat.on_device.actions import action_converter
from offbeat.on_device.moments import DeviceMoments, mean_and_variance
from offbeat.on_device.rollout import DeviceRollout, running_sums
from offbeat.on_device.trainer import are_finite
from offbeat.policies.policy import Policy
from offbeat.policies.preprocessing import RunningMeanStd
from offbeat.policies.spec import PolicySpec
from offbeat.ppo.advantages import (
    BASELINE_SHARE_FOR_CRITIC,
    MAX_GAMMA_FOR_CENTRING,
    MAX_SCALED_REWARD,
    RewardScaler,
)
from offbeat.ppo.config import PPOConfig
from offbeat.ppo.engine import split_evenly
from offbeat.ppo.learner import fresh_weights
from offbeat.ppo.schedules import stage_at, update_metrics, update_plan
from offbeat.ppo.torch_engine import TorchEngine, take_rows
from offbeat.ppo.torch_losses import Penalties, Transitions
from offbeat.ranks import Ranks
from offbeat.runs.metrics import Metrics
from offbeat.sampling.scans import backward_scan
from offbeat.storage import Tensors
from offbeat.training.followers import check_same_weights

_FLAG_NAMES = ("has_terminations", "has_early_terminations")


class DevicePPO:
    """A `DeviceLearner`. It continues from `saved`, an earlier learner's `state()`, if that is given."""

    def __init__(self, config: PPOConfig, spec: PolicySpec, ranks: Ranks, saved: Tensors | None) -> None:
        self._config, self._spec, self._ranks = config, spec, ranks
        self._n_envs, saved = len(ranks.share(config.envs)), saved or {}
        weights = storage.without_prefix("weights.", saved) or fresh_weights(config, spec)
        check_same_weights(weights, ranks)
        optimiser_state = storage.without_prefix("optimiser.", saved)
        self._engine = TorchEngine(spec, weights, optimiser_state, config.device, config.minibatch_size, ranks)
        self._model, self._device = self._engine.model, self._engine.device
        self._updates = int(saved.get("updates", 0))
        self._adapted_rate = float(saved.get("adapted_learning_rate", config.learning_rate))

        obs_stats, scaler = RunningMeanStd.identity(spec.obs.n_continuous), RewardScaler()
        if saved:
            obs_stats = RunningMeanStd.from_tensors(storage.without_prefix("obs_moments.", saved))
            scaler = RewardScaler.from_tensors(storage.without_prefix("reward_scale.", saved))
        self._obs_moments = DeviceMoments(obs_stats, self._device, ranks)
        self._return_moments = DeviceMoments(scaler.return_stats, self._device, ranks)
        self._max_abs_reward = torch.tensor(scaler.max_abs_reward, dtype=torch.float64, device=self._device)
        self._running_returns = self._max_abs_reward.new_zeros(self._n_envs)
        self._flags = torch.tensor([bool(saved.get(name, False)) for name in _FLAG_NAMES], device=self._device)

        self._to_env = action_converter(spec.action, self._device)
        self.act = Graphed(self._act, self._device)
        self._graphed_prepare = Graphed(self._prepare, self._device, captures=ranks.count == 1)
        self._n_minibatches = 1
        self._metrics: Metrics = {}

    def draw_noise(self, length: int, generator: torch.Generator) -> Tensor:
        """A standard normal for each Gaussian, then a uniform for each categorical."""
        action, shape = self._spec.action, (length, self._n_envs)
        normal = torch.randn(*shape, action.n_continuous, generator=generator, device=self._device)
        uniform = torch.rand(*shape, len(action.choice_sizes), generator=generator, device=self._device)
        return torch.cat([normal, uniform], dim=2)

    def update(self, rollout: DeviceRollout, steps: int, generator: torch.Generator) -> dict[str, Tensor]:
        config, length = self._config, len(rollout.valid)
        stage = stage_at(config, steps, length)
        factor = torch.full((), stage.learning_rate_factor, dtype=torch.float64, device=self._device)
        batch, variances = self._graphed_prepare(rollout, factor)

        size = length * self._n_envs
        self._n_minibatches = n_minibatches = min(size, math.ceil(length * config.envs / config.minibatch_size))

        def minibatches() -> Iterator[tuple[Transitions, Penalties]]:
            for order in torch.rand(config.epochs, size, generator=generator, device=self._device).argsort(dim=1):
                for minibatch in range(n_minibatches):
                    yield take_rows(batch, split_evenly(order, minibatch, n_minibatches)), Penalties()

        plan = update_plan(config, stage, np.empty((config.epochs, 0)), n_minibatches, self._adapted_rate)
        return {
            "minibatches": self._engine.run_epochs(minibatches(), plan),
            "variances": variances,
            "log_std": self._model.actor.log_std,
            "weights_are_finite": are_finite(list(self._model.parameters())),
        }

    def accept(self, values: Mapping[str, np.ndarray]) -> None:
        self._updates += 1
        stats = self._engine.split_stats(values["minibatches"])
        self._metrics = {"updates": self._updates, **update_metrics(stats, self._n_minibatches, values["log_std"])}
        self._adapted_rate = self._metrics["learning_rate"]
        _, returns_variance, error_variance = values["variances"]
        if returns_variance:
            self._metrics["explained_variance"] = float(1 - error_variance / returns_variance)

    def metrics(self) -> Metrics:
        return self._metrics

    def policy(self, metadata: Mapping[str, Any] | None = None) -> Policy:
        normaliser = self._obs_moments.to_host() if self._config.normalise_obs else None
        scale = self._reward_scaler().scale
        return Policy(self._spec, self._engine.weights(), normaliser, value_scale=scale, metadata=metadata)

    def state(self) -> Tensors:
        return {
            "updates": np.array(self._updates),
            "adapted_learning_rate": np.array(self._adapted_rate),
            **dict(zip(_FLAG_NAMES, map(np.array, self._flags.tolist()), strict=True)),
            **storage.with_prefix("weights.", self._engine.weights()),
            **storage.with_prefix("optimiser.", self._engine.optimiser_state()),
            **storage.with_prefix("obs_moments.", self._obs_moments.to_host().tensors()),
            **storage.with_prefix("reward_scale.", self._reward_scaler().tensors()),
        }

    def close(self) -> None:
        self._engine.close()

    @torch.no_grad()
    def _act(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, list[Tensor]]:
        raw_actions = self._model.actor.distribution(self._features(obs)).sample(noise)
        return raw_actions, self._to_env(raw_actions)

    @torch.no_grad()
    def _prepare(self, rollout: DeviceRollout, centring_share: Tensor) -> tuple[Transitions, Tensor]:
        """All but the epochs. Also returns the variances of the advantages, the returns and the critic's errors."""
        config, valid = self._config, rollout.valid.flatten()
        n_valid, n_terminated, n_done = self._sum_over_envs(rollout.valid, rollout.terminated, rollout.done)
        self._flags |= torch.stack([n_terminated.any(), ((n_terminated > 0) & (n_done < n_valid)).any()])
        has_terminations, has_early_terminations = self._flags
        rewards = self._scale_rewards(rollout)

        features, actions = self._features(rollout.obs).flatten(0, 1), rollout.actions.flatten(0, 1)
        logp = self._model.actor.distribution(features).log_prob(actions)
        values, next_values = (
            self._model.critic(inputs).view_as(rewards).double()
            for inputs in (features, self._features(rollout.next_obs))
        )
        if config.centre_rewards and config.critic_learning_rate and config.gamma <= MAX_GAMMA_FOR_CENTRING:
            _, mean_error = self._means(rewards + config.gamma * next_values - values, rollout.valid, n_valid)
            offset = centring_share * ~has_terminations * mean_error / (1 - config.gamma)
            self._engine.shift_values(offset.float())
            values, next_values = values + offset, next_values + offset

        deltas = rewards + config.gamma * next_values * ~rollout.terminated - values
        advantages = errors = backward_scan(deltas, config.gamma * config.gae_lambda * (~rollout.done).double())
        returns = errors + values
        if config.time_baseline:
            step_means, mean = self._means(errors, rollout.valid, n_valid)
            baseline = (step_means - mean) * ~has_early_terminations
            advantages, returns = advantages - baseline, returns - BASELINE_SHARE_FOR_CRITIC * baseline

        columns = torch.stack([advantages, errors + values, errors], dim=2).flatten(0, 1)
        means, variances, count = mean_and_variance(columns, valid, self._ranks)
        returns, advantages = returns.flatten(), advantages.flatten()
        if config.normalise_advantages:
            advantages = torch.where(count > 1, (advantages - means[0]) / (variances[0].sqrt() + 1e-8), advantages)

        self._obs_moments.update(rollout.obs.flatten(0, 1), valid)
        return Transitions((features,), actions, logp, advantages.float(), returns.float(), valid.float()), variances

    def _scale_rewards(self, rollout: DeviceRollout) -> Tensor:
        """As `RewardScaler` does."""
        rewards = rollout.rewards.double()
        if not self._config.scale_rewards:
            return rewards
        returns = running_sums(rewards, rollout.done, self._running_returns, self._config.gamma)
        self._return_moments.update(returns.reshape(-1, 1), rollout.valid.flatten())
        largest = rewards.abs().max() * (torch.arange(self._ranks.count, device=self._device) == self._ranks.index)
        self._ranks.sum_in_place(largest)
        self._max_abs_reward.copy_(self._max_abs_reward.maximum(largest.max()))
        scale = self._return_moments.var[0].sqrt().maximum(self._max_abs_reward / MAX_SCALED_REWARD)
        return rewards / torch.where(scale > 0, scale, 1.0)

    def _means(self, values: Tensor, valid: Tensor, n_valid: Tensor) -> tuple[Tensor, Tensor]:
        """Of the (T, N) values of every rank's transitions: at each step, (T, 1), and over all."""
        (sums,) = self._sum_over_envs(values * valid)
        return (sums / n_valid.clamp(min=1))[:, None], sums.sum() / n_valid.sum().clamp(min=1)

    def _sum_over_envs(self, *arrays: Tensor) -> Tensor:
        """From (T, N) each to (arrays, T), over every rank's environments."""
        sums = torch.stack(arrays).sum(dim=2, dtype=torch.float64)
        self._ranks.sum_in_place(sums)
        return sums

    def _features(self, obs: Tensor) -> Tensor:
        return self._obs_moments.features(obs, normalises=self._config.normalise_obs)

    def _reward_scaler(self) -> RewardScaler:
        return RewardScaler(self._return_moments.to_host(), float(self._max_abs_reward))
