"""Acting in real environments, and writing what happens into the replay."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from offbeat.dreamer.policy import Agent, AgentState
from offbeat.dreamer.replay import ReplayBuffer, Rewarder
from offbeat.envs.layout import Leaves
from offbeat.envs.masks import mask_reader
from offbeat.envs.stepping import InvalidEnvValue, VecEnv
from offbeat.sampling.episodes import Episode, EpisodeTracker
from offbeat.sampling.validation import check_observations, checked_masks, invalid_value_error, transition_rewards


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
        self._unwritten, self._episodes = np.zeros(envs.count), EpisodeTracker(envs.count)
        obs = envs.reset()
        self._read_masks = mask_reader(envs, env_name) if obeys_masks else None
        with self._locating_invalid_values():
            self._obs = self._preprocess(obs)
            self._masks = checked_masks(self._read_masks, envs.action_layout, obs)
        self._chosen_at = [leaf.copy() for leaf in self._obs] if rewarder else []
        """For the rewarder: the observations at which the actions now held were chosen."""

    def step(self, waiting: AbstractContextManager) -> Collected:
        """One transition of each environment. The user's code runs inside `waiting`, before the replay is touched."""
        memory = self._agent(self._obs, self._memory, self._first, self._rng, self._masks)
        actions = memory.action.cpu().numpy()
        self._ticks += 1
        with waiting, self._locating_invalid_values():
            step = self._envs.step(self._agent.spec.to_env(actions))
            is_real = ~np.isin(np.arange(self._envs.count), step.idle)
            rewards = transition_rewards(step)
            finals = {ending.env: self._preprocess(ending.final_obs, ending.env) for ending in step.endings}
            arrived = self._preprocess(step.obs)
            next_masks = checked_masks(self._read_masks, self._envs.action_layout, step.obs)

            chose = np.flatnonzero(is_real & (memory.age == 0))
            row_rewards = self._unwritten.copy()
            self._unwritten[chose] = 0
            self._unwritten += rewards
            final_rewards = self._unwritten
            if self._rewarder is not None:
                row_rewards, final_rewards = self._relabelled(self._rewarder, chose, actions, finals)

        self._write_choices(chose, memory, row_rewards)
        episodes = list(self._episodes.add(step).values())
        self._obs, self._masks, self._memory, self._first = arrived, next_masks, memory, self._first & ~is_real

        for env, terminated, *_ in step.endings:
            self._replay.add(np.array([env]), finals[env], reward=final_rewards[env], last=True, terminal=terminated)
            self._unwritten[env], self._first[env] = 0, True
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

    def _preprocess(self, obs: Leaves, first_env: int = 0) -> Leaves:
        check_observations(self._envs.obs_layout, obs, first_env)
        return self._agent.spec.preprocessor.shrink(obs)

    @contextlib.contextmanager
    def _locating_invalid_values(self) -> Iterator[None]:
        try:
            yield
        except InvalidEnvValue as error:
            where = f"in environment {error.env} at its step {self._ticks}"
            raise invalid_value_error(self._env_name, error.what, where) from None
