"""Keeping a sampler `lag` rollouts ahead of the learner.

Requests go out at fixed points in the loop, never when a worker happens to be free. So every rollout's lag is
known in advance, and a lagged run is as reproducible as any other.
"""

import math
from collections import deque
from dataclasses import replace

from offbeat.envs.sources import EnvSource
from offbeat.errors import import_extra
from offbeat.policies.spec import PolicySpec
from offbeat.ppo.config import PPOConfig
from offbeat.ppo.learner import Learner
from offbeat.sampling.episodes import ZeroRewardNotice
from offbeat.sampling.local import LocalSampler, SamplerSpec
from offbeat.sampling.rollout import Rollout, RolloutRequest, Sampler, draw_noise
from offbeat.sampling.workers import WorkerSampler
from offbeat.seeds import Stream, env_seed, generator


class Pipeline:
    def __init__(self, config: PPOConfig, source: EnvSource, spec: PolicySpec, steps_done: int) -> None:
        self._config = config
        self._sampler = _sampler(config, source, spec, steps_done)
        self._asked: deque[int] = deque()
        """The steps of each rollout that is under way."""
        self._zero_rewards = ZeroRewardNotice(source.name, config.steps)

    def next_rollout(self, learner: Learner, steps_done: int) -> Rollout:
        config = self._config
        while len(self._asked) <= config.lag and (steps := steps_done + sum(self._asked)) < config.steps:
            length = min(config.rollout_steps, math.ceil((config.steps - steps) / config.envs))
            rng = generator(config.seed, Stream.ACTIONS, learner.updates + len(self._asked))
            noise = draw_noise(learner.spec.action, length, config.envs, rng)
            self._asked.append(length * config.envs)
            self._sampler.submit(RolloutRequest(learner.weights, learner.normaliser, learner.updates, noise, steps))
        rollout = self._sampler.collect()
        self._zero_rewards.see(rollout.rewards, steps_done + self._asked.popleft())
        return rollout

    def close(self) -> None:
        self._sampler.close()


def _sampler(config: PPOConfig, source: EnvSource, spec: PolicySpec, steps_done: int) -> Sampler:
    seed = env_seed(config.seed, Stream.TRAINING_ENVS, steps_done)
    source = replace(source, has_atari_steps=spec.preprocessing.atari)
    assignment = SamplerSpec(source, spec, seed, range(config.envs), config.envs, config.info_keys)
    if config.ray is not None:
        return import_extra("offbeat.sampling.cluster", "ray").RaySampler(assignment, config.ray, config.workers)
    return WorkerSampler(assignment, config.workers) if config.workers else LocalSampler(assignment, config.device)
