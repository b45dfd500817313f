"""Acting in real environments, and writing what happens into the replay."""

from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from offbeat.dreamer.policy import Agent, AgentState
from offbeat.dreamer.replay import ReplayBuffer, Rewarder
from offbeat.envs.layout import Leaves
from offbeat.envs.masks import first_row_without_legal_action, mask_reader
from offbeat.envs.stepping import InvalidEnvValue, VecEnv
from offbeat.errors import RunError
from offbeat.sampling.episodes import Episode
from offbeat.sampling.transformed_env import NO_LEGAL_ACTION


class Collected(NamedTuple):
    transitions: int
    decisions: int
    episodes: list[Episode]
    rewards: np.ndarray
    """The environment's, for each transition."""


class Collector:
    """A row is written when an action is chosen, with the rewards of all the repeats that led to it.

    With a `rewarder`, rows get its rewards instead.
    """

    def __init__(
        self,
        envs: VecEnv,
        env_name: str,
        agent: Agent,
        replay: ReplayBuffer,
        rng: np.random.Generator,
        *,
        obeys_masks: bool = True,
        rewarder: Rewarder | None = None,
    ) -> None:
        self._envs, self._env_name, self._agent, self._replay, self._rng = envs, env_name, agent, replay, rng
        self._rewarder = rewarder
        self._memory: AgentState | None = None
        self._first, self._ticks = np.ones(envs.count, bool), 0
        self._unwritten, self._returns, self._lengths = np.zeros((3, envs.count))
        obs = envs.reset()
        self._obs = self._vetted(obs, np.arange(envs.count))
        self._read_masks = mask_reader(envs, env_name) if obeys_masks else None
        self._masks = self._vetted_masks(obs)
        self._chosen_at = [leaf.copy() for leaf in self._obs] if rewarder else []
        """For the rewarder: the observations at which the actions now held were chosen."""

    def step(self, waiting: AbstractContextManager) -> Collected:
        """One transition of each environment. The user's code runs inside `waiting`, before the replay is touched."""
        memory = self._agent(self._obs, self._memory, self._first, self._rng, self._masks)
        actions = memory.action.cpu().numpy()
        self._ticks += 1
        with waiting:
            try:
                step = self._envs.step(self._agent.spec.to_env(actions))
            except InvalidEnvValue as fault:
                raise self._unusable(fault.what, fault.env) from None
            is_real = ~np.isin(np.arange(self._envs.count), step.idle)
            rewards = np.where(is_real, step.rewards, 0)
            if not np.isfinite(rewards).all():
                raise self._unusable(f"reward is {rewards[~np.isfinite(rewards)][0]}", np.isfinite(rewards).argmin())
            finals = {ending.env: self._vetted(ending.final_obs, np.array([ending.env])) for ending in step.endings}
            arrived = self._vetted(step.obs, np.arange(self._envs.count))
            next_masks = self._vetted_masks(step.obs)

            chose = np.flatnonzero(is_real & (memory.age == 0))
            row_rewards = self._unwritten.copy()
            self._unwritten[chose] = 0
            self._unwritten += rewards
            final_rewards = self._unwritten
            if self._rewarder is not None:
                row_rewards, final_rewards = self._relabelled(self._rewarder, chose, actions, finals)

        self._write_choices(chose, memory, row_rewards)
        self._returns += rewards
        self._lengths += is_real
        self._obs, self._masks, self._memory, self._first = arrived, next_masks, memory, self._first & ~is_real

        episodes = []
        for env, terminated, _, _, success in step.endings:
            self._replay.add(np.array([env]), finals[env], reward=final_rewards[env], last=True, terminal=terminated)
            episodes.append((float(self._returns[env]), float(self._lengths[env]), success))
            self._unwritten[env], self._returns[env], self._lengths[env], self._first[env] = 0, 0, 0, True
        return Collected(int(is_real.sum()), len(chose), episodes, rewards[is_real])

    def _write_choices(self, chose: np.ndarray, memory: AgentState, rewards: np.ndarray) -> None:
        z = memory.z.unflatten(1, (self._agent.spec.size.categoricals, -1)).argmax(dim=2)
        fields = {"reward": rewards, "first": self._first, "action": memory.action.cpu().numpy()}
        fields |= {"h": memory.h.cpu().numpy(), "z": z.cpu().numpy()}
        rows = {name: values[chose] for name, values in fields.items()}
        if self._masks is not None:
            self._replay.start_keeping_masks()
        mask = True if self._masks is None else self._masks[chose]
        self._replay.add(chose, [leaf[chose] for leaf in self._obs], mask=mask, **rows)

    def _relabelled(
        self, rewarder: Rewarder, chose: np.ndarray, actions: np.ndarray, finals: dict[int, Leaves]
    ) -> tuple[np.ndarray, np.ndarray]:
        """By environment: the rewards for arriving where an action was just chosen, and at a final observation."""
        row_rewards, final_rewards = np.zeros((2, self._envs.count))
        going_on = chose[~self._first[chose]]
        if len(going_on) and self._memory is not None:
            before, after = ([leaf[going_on] for leaf in obs] for obs in (self._chosen_at, self._obs))
            row_rewards[going_on] = rewarder(before, self._memory.action.cpu().numpy()[going_on], after)
        for chosen_at, leaf in zip(self._chosen_at, self._obs, strict=True):
            chosen_at[chose] = leaf[chose]
        if ended := list(finals):
            after = [np.concatenate(leaves) for leaves in zip(*finals.values(), strict=True)]
            final_rewards[ended] = rewarder([leaf[ended] for leaf in self._chosen_at], actions[ended], after)
        return row_rewards, final_rewards

    def _vetted_masks(self, obs: Leaves) -> np.ndarray | None:
        masks = None if self._read_masks is None else self._read_masks(obs)
        if masks is not None and (env := first_row_without_legal_action(self._envs.action_layout, masks)) is not None:
            raise self._unusable(NO_LEGAL_ACTION, env)
        return masks

    def _vetted(self, obs: Leaves, envs: np.ndarray) -> Leaves:
        if fault := self._envs.obs_layout.first_invalid(obs):
            raise self._unusable(fault[1], envs[fault[0]])
        return self._agent.spec.preprocessor.shrink(obs)

    def _unusable(self, what: str, env: int | np.intp) -> RunError:
        return RunError(
            f"{self._env_name} returned an unusable value: {what}, in environment {env} at its step {self._ticks}."
        )
