"""PettingZoo's parallel environments as a `VecEnv`, so that all their agents share one policy."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offbeat.envs.layout import Leaves, make_layout
from offbeat.envs.readings import info_number, read_success, store_observation
from offbeat.envs.serial import EnvCopies
from offbeat.envs.vec_env import MASK_KEY, EpisodeEnd, EpisodeEnds, VecStep
from offbeat.errors import InputError


class MultiAgentVecEnv(EnvCopies):
    """Has a row for each possible agent of each copy. An agent that is absent is idle.

    An agent's episode ends when it leaves. A copy is reset within the step that leaves it with no agent.
    """

    def __init__(
        self,
        name: str,
        envs: list[Any],
        info_keys: tuple[str, ...],
        *,
        closes_envs: bool,
        seed: int,
        time_limit: int | None,
    ) -> None:
        super().__init__(envs, closes_envs=closes_envs)
        self._name, self._info_keys = name, info_keys
        self._seed, self._time_limit = seed, time_limit or math.inf
        self._index_of = {agent: index for index, agent in enumerate(possible_agents(envs[0], name))}
        self.agents = len(self._index_of)
        self.count = len(envs) * self.agents
        self.obs_layout = make_layout(self._shared_space("observation_space"), "observation")
        self.action_layout = make_layout(self._shared_space("action_space"), "action")
        self.may_have_info_mask, self.reads_final_masks = True, False

        self._obs = self.obs_layout.zeros(self.count)
        self._latest_infos: list[Any] = [None] * self.count
        self._is_present = np.zeros(self.count, bool)
        self._episode_steps = [0] * len(envs)

    def reset(self) -> Leaves:
        for copy in range(len(self._envs)):
            self._reset_copy(copy, self._seed + copy * self.agents)
        absent, first_present = ~self._is_present, self._is_present.argmax()
        for leaf in self._obs:  # zeros may lie outside the space
            leaf[absent] = leaf[first_present]
        return self._obs

    def step(self, actions: Leaves) -> VecStep:
        each_action, idle = self.action_layout.unbatch(actions), self.pending_resets()
        rewards, info_values = np.zeros(self.count), np.full((self.count, len(self._info_keys)), np.nan)
        episode_ends, ended_copies = [], []
        for copy, env in enumerate(self._envs):
            acting = {agent: row for agent in self._index_of if self._is_present[row := self._row(copy, agent)]}
            obs, reward, terminated, truncated, infos = env.step({a: each_action[row] for a, row in acting.items()})
            self._episode_steps[copy] += 1
            is_out_of_time = self._episode_steps[copy] >= self._time_limit

            for agent, row in acting.items():
                rewards[row] = np.asarray(reward.get(agent, 0.0)).item()
                info_values[row] = [info_number(infos.get(agent), key) for key in self._info_keys]
                self._store(row, agent, obs, infos)
                is_truncated = bool(truncated.get(agent))
                is_terminated = bool(terminated.get(agent)) or (agent not in env.agents and not is_truncated)
                if is_terminated or is_truncated or is_out_of_time:
                    episode_ends.append(self._end_episode(row, is_terminated))

            if is_out_of_time or not env.agents:
                ended_copies.append(copy)
                self._reset_copy(copy, seed=None)
            else:
                self._admit(copy, [agent for agent in env.agents if agent not in acting], obs, infos)
        ends = EpisodeEnds.of(episode_ends)
        return VecStep(self._obs, rewards, ends, idle, info_values if self._info_keys else None, ended_copies)

    def masks_from_info(self) -> Sequence[Any]:
        return [info.get(MASK_KEY) if info else None for info in self._latest_infos]

    def masks_from_method(self) -> None:
        return None

    def pending_resets(self) -> Sequence[int]:
        return np.flatnonzero(~self._is_present).tolist()

    def _shared_space(self, method: str) -> Any:
        spaces = {agent: getattr(self._envs[0], method)(agent) for agent in self._index_of}
        first_agent, first_space = next(iter(spaces.items()))
        for agent, space in spaces.items():
            if space != first_space:
                raise InputError(
                    f"The agents of {self._name} share one policy, but the {method} of {first_agent!r} is "
                    f"{first_space} and that of {agent!r} is {space}. Pad them to the same."
                )
        return first_space

    def _row(self, copy: int, agent: Any) -> int:
        if agent not in self._index_of:
            raise InputError(f"{self._name} has an agent {agent!r} that is not among its possible_agents. Add it.")
        return copy * self.agents + self._index_of[agent]

    def _reset_copy(self, copy: int, seed: int | None) -> None:
        env = self._envs[copy]
        obs, infos = env.reset(seed=seed)
        if not env.agents:
            raise InputError(f"{self._name} has no agent after a reset. List those that act first in its `agents`.")
        self._episode_steps[copy] = 0
        self._is_present[copy * self.agents : (copy + 1) * self.agents] = False
        self._admit(copy, env.agents, obs, infos)

    def _admit(self, copy: int, agents: Sequence[Any], obs: Mapping[Any, Any], infos: Mapping[Any, Any]) -> None:
        for agent in agents:
            if agent not in obs:
                raise InputError(f"{self._name} gave no observation for {agent!r}, which is among its `agents`.")
            row = self._row(copy, agent)
            self._is_present[row] = True
            self._store(row, agent, obs, infos)

    def _store(self, row: int, agent: Any, obs: Mapping[Any, Any], infos: Mapping[Any, Any]) -> None:
        """An agent that has just left may have no observation, and then keeps its last."""
        self._latest_infos[row] = infos.get(agent)
        if agent in obs:
            store_observation(self.obs_layout, self._obs, row, obs[agent], self._name)

    def _end_episode(self, row: int, terminated: bool) -> EpisodeEnd:
        self._is_present[row] = False
        info, final_obs = self._latest_infos[row], [leaf[row : row + 1].copy() for leaf in self._obs]
        mask = np.array(info[MASK_KEY]) if self.reads_final_masks and info and MASK_KEY in info else None
        return EpisodeEnd(row, terminated, not terminated, final_obs, read_success(info_number, info), mask)


def possible_agents(env: Any, env_name: str) -> list[Any]:
    if not getattr(env, "possible_agents", None):
        raise InputError(f"{env_name} has no possible_agents. List every agent that can appear.")
    return env.possible_agents
