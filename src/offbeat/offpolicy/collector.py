"""Collecting rollouts for SAC and DQN, with exploration noise that lasts for several steps."""

import math
from collections import deque
from collections.abc import Callable

from offbeat.offpolicy.config import OffPolicyConfig
from offbeat.offpolicy.engine import Algorithm
from offbeat.policies.policy import Policy
from offbeat.sampling.episodes import ZeroRewardNotice
from offbeat.sampling.held_noise import HeldNoise
from offbeat.sampling.local import SamplerSpec
from offbeat.sampling.rollout import Rollout, RolloutRequest
from offbeat.seeds import Stream, generator
from offbeat.training.placement import make_sampler

_ROLLOUTS_UNDER_WAY = 2


class Collector:
    """Keeps the sampler one rollout ahead, so that workers step the simulator while the learner updates.

    It does so without workers too, so that their number never changes a run's result.
    """

    def __init__(self, config: OffPolicyConfig, algorithm: Algorithm, spec: SamplerSpec) -> None:
        self._config, self._algorithm = config, algorithm
        self._sampler = make_sampler(spec, config, config.device)
        self.call_envs = self._sampler.apply
        self._noise = HeldNoise(config.envs, config.noise_hold)
        self._pending: deque[range] = deque()
        """The run's steps that each rollout is for, which has been requested but not yet collected."""
        self.latest_start = 0
        """The `steps_before` that the latest collected rollout was requested with."""
        self._zero_rewards = ZeroRewardNotice(spec.source.name, config.steps)

    def collect(self, policy_at: Callable[[int], Policy], updates: int, steps: int) -> Rollout:
        """Request a rollout from `policy_at(steps_before)`, and return the oldest. `updates` and `steps` are so far."""
        config, pending = self._config, self._pending
        while len(pending) < _ROLLOUTS_UNDER_WAY and (steps_before := steps + sum(map(len, pending))) < config.steps:
            policy = policy_at(steps_before)
            actor = {name: values for name, values in policy.weights.items() if name.startswith("actor.")}
            length = min(config.rollout_steps, math.ceil((config.steps - steps_before) / config.envs))
            rng = generator(config.seed, Stream.ACTIONS, steps_before)
            noise = self._algorithm.draw_noise(config, policy.spec, steps_before, (length, config.envs), rng)
            noise = self._noise.hold(noise, rng)
            pending.append(range(steps_before, steps_before + length * config.envs))
            self._sampler.submit(RolloutRequest(actor, policy.normaliser, updates, noise, steps_before))

        rollout, collected = self._sampler.collect(), pending.popleft()
        self.latest_start, steps = collected.start, steps + len(collected)
        if not config.her:  # hindsight finds rewards of its own
            self._zero_rewards.update(rollout.rewards, steps)
        return rollout

    def close(self) -> None:
        self._sampler.close()
