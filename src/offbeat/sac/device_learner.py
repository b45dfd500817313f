"""SAC for a simulator on the device: `offbeat.offpolicy`'s collection, replay and scaling, in tensors."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offbeat import storage
from offbeat.cuda.graphs import Graphed
from offbeat.offpolicy.engine import Algorithm, Batches, initial_state
from offbeat.offpolicy.experience import n_step_for
from offbeat.offpolicy.learner import MAX_BATCHES_AT_ONCE, learning_metrics, update_plan, updates_due
from offbeat.offpolicy.returns import MAX_HORIZON, SCALED_LARGEST_RETURN, RewardScale
from offbeat.on_device.actions import action_converter
from offbeat.on_device.moments import DeviceMoments
from offbeat.on_device.rollout import DeviceRollout, running_sums
from offbeat.on_device.trainer import are_finite
from offbeat.policies.policy import Policy
from offbeat.policies.preprocessing import RunningMeanStd
from offbeat.policies.spec import PolicySpec
from offbeat.runs.metrics import Metrics
from offbeat.sac.config import SACConfig
from offbeat.sac.device_replay import DeviceReplay
from offbeat.sac.losses import STATS
from offbeat.sac.torch_engine import TorchEngine, sample_actions
from offbeat.sampling.held_noise import hold_probabilities
from offbeat.seeds import Stream, generator
from offbeat.storage import Tensors


class DeviceSAC:
    """A `DeviceLearner`. It continues from `saved`, an earlier learner's `state()`, if that is given."""

    def __init__(self, config: SACConfig, spec: PolicySpec, algorithm: Algorithm, saved: Tensors | None) -> None:
        self._config, self._spec, self._device = config, spec, torch.device(config.device)
        device, saved = self._device, saved or {}
        self._updates, self._learning_rate = int(saved.get("updates", 0)), config.learning_rate
        self._has_terminations = bool(saved.get("has_terminations", False))
        self._reward_scale = RewardScale(config.gamma)
        """As of the latest read."""
        obs_stats = RunningMeanStd.identity(spec.obs.n_continuous)
        if saved:
            state = storage.without_prefix("engine.", saved)
            obs_stats = RunningMeanStd.from_tensors(storage.without_prefix("obs_moments.", saved))
            self._reward_scale.restore(storage.without_prefix("reward_scale.", saved))
        else:
            state = initial_state(algorithm.initial_weights(config, spec, generator(config.seed, Stream.WEIGHTS)))

        self._engine = TorchEngine(config, spec, state, self._updates)
        capacity = math.ceil(config.replay_size / config.envs)
        self._replay = DeviceReplay(capacity, storage.without_prefix("device_replay.", saved), device)
        self._obs_moments = DeviceMoments(obs_stats, device)
        self._largest_return = torch.tensor(self._reward_scale.largest_return, dtype=torch.float64, device=device)
        self._running_returns = self._largest_return.new_zeros(config.envs)

        self._cumulative_holds = torch.tensor(hold_probabilities(config.noise_hold).cumsum(), device=device).float()
        self._hold_steps_left = torch.zeros(config.envs, dtype=torch.int64, device=device)
        self._held_noise = torch.zeros(config.envs, spec.action.width, device=device)
        self._to_env = action_converter(spec.action, device)
        self.act = Graphed(self._act, device)
        self._track = Graphed(self._track_statistics, device)
        self._stats: list[np.ndarray] = []

    def draw_noise(self, length: int, generator: torch.Generator) -> Tensor:
        """A standard normal for each dimension, then a uniform that sets how long they are held."""
        normal = torch.randn(length, *self._held_noise.shape, generator=generator, device=self._device)
        return torch.cat([normal, torch.rand(*normal.shape[:2], 1, generator=generator, device=self._device)], dim=2)

    def update(self, rollout: DeviceRollout, steps: int, generator: torch.Generator) -> dict[str, Tensor]:
        """The count of transitions is not known here yet. Any updates too many are taken from the next rollout's."""
        self._replay.add(rollout)
        self._track(rollout)
        tables = [torch.empty(0, len(STATS), device=self._device)]
        steps += rollout.valid.numel()
        while n_batches := min(updates_due(self._config, steps, self._updates), MAX_BATCHES_AT_ONCE):
            plan = update_plan(self._config, self._updates, self._has_terminations)
            tables.append(self._engine.update_on_device(self._sample(n_batches, generator), plan))
            self._updates, self._learning_rate = self._updates + n_batches, plan.learning_rate
        return {
            "stats": torch.cat(tables),
            "largest_return": self._largest_return,
            "weights_are_finite": are_finite(list(self._engine.networks.parameters())),
        }

    def accept(self, values: Mapping[str, np.ndarray]) -> None:
        self._has_terminations |= bool(values["terminations"])
        self._reward_scale.largest_return = float(values["largest_return"])
        if len(values["stats"]):
            self._stats.append(values["stats"])

    def metrics(self) -> Metrics:
        stats, self._stats = self._stats, []
        return learning_metrics(STATS, stats, self._updates, self._learning_rate, self._reward_scale)

    def policy(self, metadata: Mapping[str, Any] | None = None) -> Policy:
        normaliser = self._obs_moments.to_host() if self._config.normalise_obs else None
        scale = self._reward_scale.scale
        return Policy(self._spec, self._engine.weights(), normaliser, value_scale=scale, metadata=metadata)

    def state(self) -> Tensors:
        return {
            "updates": np.array(self._updates),
            "has_terminations": np.array(self._has_terminations),
            **storage.with_prefix("engine.", self._engine.state()),
            **storage.with_prefix("device_replay.", self._replay.tensors()),
            **storage.with_prefix("obs_moments.", self._obs_moments.to_host().tensors()),
            **storage.with_prefix("reward_scale.", self._reward_scale.tensors()),
        }

    def close(self) -> None:
        self._engine.close()

    @torch.no_grad()
    def _act(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Noise is held as `offbeat.offpolicy.collector.HeldNoise` holds it."""
        is_new = self._hold_steps_left == 0
        durations = 1 + torch.searchsorted(self._cumulative_holds, noise[:, -1].contiguous())
        self._hold_steps_left.copy_(torch.where(is_new, durations, self._hold_steps_left) - 1)
        self._held_noise.copy_(torch.where(is_new[:, None], noise[:, :-1], self._held_noise))
        raw_actions, _ = sample_actions(self._engine.networks.mlps[0](self._features(obs)), self._held_noise)
        return raw_actions, self._to_env(raw_actions)

    def _track_statistics(self, rollout: DeviceRollout) -> None:
        """Update the normaliser, and the largest return as `RewardScale` does."""
        self._obs_moments.update(rollout.obs.flatten(0, 1), rollout.valid.flatten())
        gamma = min(self._config.gamma, 1 - 1 / MAX_HORIZON)
        returns = running_sums(rollout.rewards, rollout.terminated, self._running_returns, gamma)
        self._largest_return.copy_(self._largest_return.maximum(returns.abs().max()))

    def _sample(self, n_batches: int, generator: torch.Generator) -> Batches:
        config, shape = self._config, (n_batches, self._config.batch_size)
        n_step = n_step_for(config, self._has_terminations)
        sample = self._replay.sample(math.prod(shape), n_step, config.gamma, generator)
        scale = torch.where(self._largest_return > 0, self._largest_return / SCALED_LARGEST_RETURN, 1.0)
        noise = torch.randn(2, *shape, self._spec.action.width, generator=generator, device=self._device)
        fields: dict[str, Any] = {
            "features": self._features(sample.obs).unflatten(0, shape),
            "next_features": self._features(sample.next_obs).unflatten(0, shape),
            "actions": sample.actions.unflatten(0, shape),
            "returns": (sample.returns / scale).float().view(shape),
            "discounts": sample.discounts.view(shape),
            "noise": noise[0],
            "next_noise": noise[1],
        }
        unused = ("masks", "next_masks", "starting_actions", "cost_returns")
        fields |= dict.fromkeys(unused, noise[0, :, :, :0])
        return Batches(**fields)

    def _features(self, obs: Tensor) -> Tensor:
        return self._obs_moments.features(obs, normalises=self._config.normalise_obs)
