"""Acting in real environments, and writing what happens into the replay."""

from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from offbeat.dreamer.policy import Agent, Memory
from offbeat.dreamer.replay import Replay
from offbeat.envs.layout import Leaves
from offbeat.envs.stepping import Envs
from offbeat.errors import RunError
from offbeat.sampling.episodes import Episode


class Collected(NamedTuple):
    transitions: int
    decisions: int
    episodes: list[Episode]


class Collector:
    """A row is written when an action is chosen, with the rewards of all the repeats that led to it."""

    def __init__(self, envs: Envs, env_name: str, agent: Agent, replay: Replay, rng: np.random.Generator) -> None:
        self._envs, self._env_name, self._agent, self._replay, self._rng = envs, env_name, agent, replay, rng
        self._memory: Memory | None = None
        self._first, self._ticks = np.ones(envs.count, bool), 0
        self._unwritten, self._returns, self._lengths = np.zeros((3, envs.count))
        self._obs = self._vetted(envs.reset(), np.arange(envs.count))

    def step(self, waiting: AbstractContextManager) -> Collected:
        """One transition of each environment, inside `waiting`. If that raises, the replay is as it was."""
        memory = self._agent(self._obs, self._memory, self._first, self._rng)
        actions = memory.action.cpu().numpy()
        with waiting:
            step = self._envs.step(self._agent.spec.to_env(actions))
        self._ticks += 1
        is_real = ~np.isin(np.arange(self._envs.count), step.idle)
        rewards = np.where(is_real, step.rewards, 0)
        if not np.isfinite(rewards).all():
            raise self._unusable(f"reward is {rewards[~np.isfinite(rewards)][0]}", np.isfinite(rewards).argmin())
        finals = [self._vetted(ending.final_obs, np.array([ending.env])) for ending in step.endings]
        arrived = self._vetted(step.obs, np.arange(self._envs.count))

        chose = np.flatnonzero(is_real & (memory.age == 0))
        z = memory.z.unflatten(1, (self._agent.spec.size.categoricals, -1)).argmax(dim=2)
        fields = {"reward": self._unwritten, "first": self._first, "action": actions}
        fields |= {"h": memory.h.cpu().numpy(), "z": z.cpu().numpy()}
        self._replay.add(
            chose, [leaf[chose] for leaf in self._obs], **{name: own[chose] for name, own in fields.items()}
        )
        self._unwritten[chose] = 0
        self._unwritten += rewards
        self._returns += rewards
        self._lengths += is_real
        self._obs, self._memory, self._first = arrived, memory, self._first & ~is_real

        episodes = []
        for (env, terminated, _, _, success), final in zip(step.endings, finals, strict=True):
            self._replay.add(np.array([env]), final, reward=self._unwritten[env], last=True, terminal=terminated)
            episodes.append((float(self._returns[env]), float(self._lengths[env]), success))
            self._unwritten[env], self._returns[env], self._lengths[env], self._first[env] = 0, 0, 0, True
        return Collected(int(is_real.sum()), len(chose), episodes)

    def _vetted(self, obs: Leaves, envs: np.ndarray) -> Leaves:
        if fault := self._envs.obs_layout.first_fault(obs):
            raise self._unusable(fault[1], envs[fault[0]])
        return self._agent.spec.senses.shrink(obs)

    def _unusable(self, what: str, env: np.intp) -> RunError:
        return RunError(
            f"{self._env_name} returned an unusable value: {what}, in environment {env} at its step {self._ticks}."
        )
