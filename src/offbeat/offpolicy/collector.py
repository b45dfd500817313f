"""Collecting rollouts for SAC and DQN, with exploration noise that lasts for several steps."""

import math
from collections import deque

import numpy as np

from offbeat.offpolicy.config import OffPolicyConfig
from offbeat.offpolicy.engine import Algorithm
from offbeat.policies.policy import Policy
from offbeat.sampling.episodes import ZeroRewardNotice
from offbeat.sampling.local import SamplerSpec
from offbeat.sampling.rollout import Rollout, RolloutRequest
from offbeat.seeds import Stream, generator
from offbeat.training.placement import make_sampler

_ROLLOUTS_UNDER_WAY = 2


def hold_probabilities(max_steps: int) -> np.ndarray:
    """For holding a draw of noise for 1 to `max_steps` steps."""
    weights = 1 / np.arange(1, max_steps + 1) ** 2
    return weights / weights.sum()


class HeldNoise:
    """Holds each draw of noise for k steps, with a probability in proportion to 1 / k^2 (Dabney et al., 2021).

    Independent draws cancel out before a slow system can respond. Each step's noise still has the same distribution.
    """

    def __init__(self, n_envs: int, max_steps: int) -> None:
        self._cumulative = hold_probabilities(max_steps).cumsum()
        self._steps_left = np.zeros(n_envs, np.int64)
        self._held: np.ndarray | np.float32 = np.float32(0)

    def hold(self, noise: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Turn independent noise, (T, N, columns), into held noise that follows on from the last call's."""
        durations = 1 + self._cumulative.searchsorted(rng.random(noise.shape[:2]))
        held = np.empty_like(noise)
        for t in range(len(noise)):
            is_new = self._steps_left == 0
            held[t] = self._held = np.where(is_new[:, None], noise[t], self._held)
            self._steps_left = np.where(is_new, durations[t], self._steps_left) - 1
        return held


class Collector:
    """Keeps the sampler one rollout ahead, so that workers step the simulator while the learner updates.

    It does so without workers too, so that their number never changes a run's result.
    """

    def __init__(self, config: OffPolicyConfig, algorithm: Algorithm, spec: SamplerSpec) -> None:
        self._config, self._algorithm = config, algorithm
        self._sampler = make_sampler(spec, config, config.device)
        self.call_envs = self._sampler.apply
        self._noise = HeldNoise(config.envs, config.noise_hold)
        self._pending_sizes: deque[int] = deque()
        """The transitions in each rollout that has been requested but not yet collected."""
        self._zero_rewards = ZeroRewardNotice(spec.source.name, config.steps)

    def collect(self, policy: Policy, updates: int, steps: int) -> Rollout:
        """Request a rollout from `policy`, and return the oldest. The run has made `updates` and `steps` so far."""
        config, pending = self._config, self._pending_sizes
        actor = {name: values for name, values in policy.weights.items() if name.startswith("actor.")}
        while len(pending) < _ROLLOUTS_UNDER_WAY and (steps_before := steps + sum(pending)) < config.steps:
            length = min(config.rollout_steps, math.ceil((config.steps - steps_before) / config.envs))
            rng = generator(config.seed, Stream.ACTIONS, steps_before)
            noise = self._algorithm.draw_noise(config, policy.spec, steps_before, (length, config.envs), rng)
            noise = self._noise.hold(noise, rng)
            pending.append(length * config.envs)
            self._sampler.submit(RolloutRequest(actor, policy.normaliser, updates, noise, steps_before))

        rollout = self._sampler.collect()
        steps += pending.popleft()
        if not config.her:  # hindsight finds rewards of its own
            self._zero_rewards.update(rollout.rewards, steps)
        return rollout

    def close(self) -> None:
        self._sampler.close()
