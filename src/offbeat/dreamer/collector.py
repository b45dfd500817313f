"""Dreamer's data collection: step the real environments with the agent, and add what happens to the replay buffer."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from offbeat.dreamer.policy import Agent, AgentState
from offbeat.dreamer.replay import ReplayBuffer, RewardFunction
from offbeat.envs.layout import Leaves
from offbeat.envs.masks import mask_reader
from offbeat.envs.vec_env import InvalidEnvValue, VecEnv
from offbeat.sampling.episodes import Episode, EpisodeTracker
from offbeat.sampling.validation import check_observations, checked_masks, invalid_value_error, transition_rewards


class StepSummary(NamedTuple):
    """What one step of all the environments produced."""

    transitions: int
    decisions: int
    """The transitions whose action was newly chosen, and not a repeat."""
    episodes: list[Episode]
    rewards: np.ndarray
    """The environment's reward for each transition, even when relabelling."""


class Collector:
    """Adds a step to the replay buffer for each action that is chosen, and one for each episode's final observation.

    A step's reward is the sum over the repeats of the action that led to it, or else what `reward_function` gives.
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
        reward_function: RewardFunction | None = None,
    ) -> None:
        self._envs, self._env_name = envs, env_name
        self._agent, self._replay, self._rng = agent, replay, rng
        self._reward_function = reward_function
        self._state: AgentState | None = None
        self._is_first = np.ones(envs.count, bool)
        self._pending_rewards = np.zeros(envs.count)
        """The sum of each environment's rewards since its last decision."""
        self._episodes = EpisodeTracker(envs.count)
        self._env_steps = 0

        obs = envs.reset()
        self._read_masks = mask_reader(envs, env_name) if obeys_masks else None
        with self._locating_invalid_values():
            self._obs = self._preprocess(obs)
            self._masks = checked_masks(self._read_masks, envs.action_layout, obs)
        self._decision_obs = [leaf.copy() for leaf in self._obs] if reward_function else []
        """For relabelling: the observation at each environment's last decision."""

    def step(self, interruptible: AbstractContextManager) -> StepSummary:
        """Step every environment once. The user's code runs inside `interruptible`, before the buffer is changed."""
        state = self._agent(self._obs, self._state, self._is_first, self._rng, self._masks)
        actions = state.action.cpu().numpy()
        self._env_steps += 1

        with interruptible, self._locating_invalid_values():
            step = self._envs.step(self._agent.spec.to_env(actions))
            rewards = transition_rewards(step)
            final_obs = {ending.env: self._preprocess(ending.final_obs, ending.env) for ending in step.episode_ends}
            next_obs = self._preprocess(step.obs)
            next_masks = checked_masks(self._read_masks, self._envs.action_layout, step.obs)

            has_stepped = ~np.isin(np.arange(self._envs.count), step.idle)  # the others only reset
            deciding_envs = np.flatnonzero(has_stepped & (state.repeats == 0))
            if self._reward_function is None:
                arrival_rewards, final_rewards = self._accumulate_rewards(deciding_envs, rewards)
            else:
                arrival_rewards, final_rewards = self._relabel(self._reward_function, deciding_envs, actions, final_obs)

        self._store_decisions(deciding_envs, state, actions, arrival_rewards)
        episodes = list(self._episodes.add(step).values())
        self._obs, self._masks, self._state = next_obs, next_masks, state
        self._is_first = self._is_first & ~has_stepped

        for env, terminated, *_ in step.episode_ends:
            self._replay.add(np.array([env]), final_obs[env], reward=final_rewards[env], last=True, terminal=terminated)
            self._pending_rewards[env] = 0
            self._is_first[env] = True
        return StepSummary(int(has_stepped.sum()), len(deciding_envs), episodes, rewards[has_stepped])

    def _accumulate_rewards(self, deciding_envs: np.ndarray, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each environment's reward for arriving at its current observation, and for arriving at a final one."""
        arrival_rewards = self._pending_rewards.copy()
        self._pending_rewards[deciding_envs] = 0
        self._pending_rewards += rewards
        return arrival_rewards, self._pending_rewards.copy()

    def _relabel(
        self,
        reward_function: RewardFunction,
        deciding_envs: np.ndarray,
        actions: np.ndarray,
        final_obs: dict[int, Leaves],
    ) -> tuple[np.ndarray, np.ndarray]:
        """The two results of `_accumulate_rewards`, but computed by `reward_function`."""
        arrival_rewards, final_rewards = np.zeros(self._envs.count), np.zeros(self._envs.count)

        continuing = deciding_envs[~self._is_first[deciding_envs]]
        if len(continuing) and self._state is not None:
            previous_actions = self._state.action.cpu().numpy()
            arrival_rewards[continuing] = reward_function(
                _select(self._decision_obs, continuing), previous_actions[continuing], _select(self._obs, continuing)
            )
        for decision_leaf, leaf in zip(self._decision_obs, self._obs, strict=True):
            decision_leaf[deciding_envs] = leaf[deciding_envs]

        if final_obs:
            ended = np.array(list(final_obs))
            next_obs = [np.concatenate(leaves) for leaves in zip(*final_obs.values(), strict=True)]
            final_rewards[ended] = reward_function(_select(self._decision_obs, ended), actions[ended], next_obs)
        return arrival_rewards, final_rewards

    def _store_decisions(self, envs: np.ndarray, state: AgentState, actions: np.ndarray, rewards: np.ndarray) -> None:
        if self._masks is not None:
            self._replay.enable_masks()
        z_indices = state.z.unflatten(1, (self._agent.spec.size.categoricals, -1)).argmax(dim=2)
        self._replay.add(
            envs,
            _select(self._obs, envs),
            reward=rewards[envs],
            first=self._is_first[envs],
            action=actions[envs],
            mask=True if self._masks is None else self._masks[envs],
            h=state.h.cpu().numpy()[envs],
            z=z_indices.cpu().numpy()[envs],
        )

    def _preprocess(self, obs: Leaves, first_env: int = 0) -> Leaves:
        check_observations(self._envs.obs_layout, obs, first_env)
        return self._agent.spec.preprocessor.to_stored(obs)

    @contextlib.contextmanager
    def _locating_invalid_values(self) -> Iterator[None]:
        """Add the environment and its step to the error for an invalid observation, reward or mask."""
        try:
            yield
        except InvalidEnvValue as error:
            where = f"in environment {error.env} at its step {self._env_steps}"
            raise invalid_value_error(self._env_name, error.description, where) from None


def _select(obs: Leaves, envs: np.ndarray) -> Leaves:
    return [leaf[envs] for leaf in obs]
