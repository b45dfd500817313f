"""Dreamer's data collection: choose actions, send them to the environments, and store what happens."""

from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from offbeat.cuda.transfers import to_device
from offbeat.dreamer.policy import Agent, AgentState, Noise
from offbeat.dreamer.replay import ReplayBuffer, RewardFunction
from offbeat.dreamer.state_bonus import StateBonus
from offbeat.envs.layout import Leaves
from offbeat.sampling.episodes import Episode, EpisodeTracker
from offbeat.sampling.held_noise import HeldNoise
from offbeat.sampling.sampler import Sampler
from offbeat.sampling.stepping import CheckedStep, StepRequest


class StepSummary(NamedTuple):
    """What one step of all the environments produced."""

    transitions: int
    decisions: int
    """The transitions whose action was newly chosen, and not a repeat."""
    episodes: list[Episode]
    explorer_episodes: list[Episode]
    rewards: np.ndarray
    """The environment's reward for each transition, even when relabelling."""


class Collector:
    """Adds a step to the replay buffer for each action that is chosen, and one for each episode's final observation.

    A step's reward is the sum over the repeats of the action that led to it, or else what `reward_function` gives.
    """

    def __init__(
        self,
        sampler: Sampler[StepRequest, CheckedStep],
        agent: Agent,
        replay: ReplayBuffer,
        rng: np.random.Generator,
        *,
        noise_hold: int = 1,
        state_bonus: StateBonus | None = None,
        reward_function: RewardFunction | None = None,
    ) -> None:
        self._sampler, self._agent, self._replay, self._rng = sampler, agent, replay, rng
        self._state_bonus, self._reward_function = state_bonus, reward_function
        self._count = count = len(replay.steps_added)
        self._noise = HeldNoise(count, noise_hold)
        self._state: AgentState | None = None
        self._pending_state: AgentState | None = None
        """The state whose actions the environments are carrying out."""
        self._is_first = np.ones(count, bool)
        self._pending_rewards = np.zeros(count)
        """The sum of each environment's rewards since its last decision."""
        self._episodes = EpisodeTracker(count)
        self._is_exploring = np.zeros(count, bool)
        self._explorer_episodes_due = 0.5
        self._new_episodes = np.arange(count)
        """The environments whose episodes have not yet been given to the explorer or the task policy."""

        sampler.submit(StepRequest([], 0))
        reset = sampler.collect()
        self._obs, self._masks = reset.step.obs, reset.masks
        self._decision_obs = [leaf.copy() for leaf in self._obs] if reward_function else []
        """For relabelling: the observation at each environment's last decision."""

    def send_actions(self, steps: int, explorer_share: float = 0.0) -> None:
        """Start a step of every environment. The explorer plays `explorer_share` of the episodes that now begin."""
        for env in self._new_episodes:
            self._explorer_episodes_due += explorer_share
            self._is_exploring[env] = self._explorer_episodes_due >= 1
            self._explorer_episodes_due -= int(self._is_exploring[env])

        noise = Noise.draw(self._agent.spec, self._count, self._rng)
        noise = noise._replace(action=self._noise.hold(noise.action[None], self._rng)[0])
        state = self._agent(self._obs, self._state, self._is_first, noise, self._masks, self._is_exploring.copy())
        if self._state_bonus is not None and self._is_exploring.any():
            is_new, actions = self._state_bonus.random_actions(self._obs, self._masks, noise.action, self._rng)
            is_random, actions = to_device(
                (is_new & self._is_exploring & (state.repeats == 0), actions), self._agent.device
            )
            state = state._replace(action=actions.where(is_random[:, None], state.action))
        self._sampler.submit(StepRequest(self._agent.spec.to_env(state.action.cpu().numpy()), steps))
        self._pending_state = state

    def receive(self, interruptible: AbstractContextManager) -> StepSummary:
        """Wait for that step, and store it. The user's code runs inside `interruptible`, before the buffer changes."""
        state = self._pending_state
        assert state is not None
        actions = state.action.cpu().numpy()
        with interruptible:
            reply = self._sampler.collect()
            step = reply.step
            final_obs = {end.env: end.final_obs for end in step.episode_ends}
            has_stepped = np.ones(self._count, bool)
            has_stepped[list(step.idle)] = False  # they only reset
            deciding_envs = np.flatnonzero(has_stepped & (state.repeats == 0))
            if self._reward_function is None:
                arrival_rewards, final_rewards = self._accumulate_rewards(deciding_envs, step.rewards)
            else:
                arrival_rewards, final_rewards = self._relabel(self._reward_function, deciding_envs, actions, final_obs)

        self._store_decisions(deciding_envs, state, actions, arrival_rewards)
        self._obs, self._masks, self._state, self._is_first = step.obs, reply.masks, state, ~has_stepped
        for env, terminated, *_ in step.episode_ends:
            self._replay.add(np.array([env]), final_obs[env], reward=final_rewards[env], last=True, terminal=terminated)
            self._is_first[env] = True
        self._pending_rewards[self._is_first] = 0
        self._new_episodes = step.episode_ends.envs

        episodes = self._episodes.add(step)
        self._episodes.abandon(reply.restarted)
        return StepSummary(
            transitions=int(has_stepped.sum()),
            decisions=len(deciding_envs),
            episodes=[episode for env, episode in episodes.items() if not self._is_exploring[env]],
            explorer_episodes=[episode for env, episode in episodes.items() if self._is_exploring[env]],
            rewards=step.rewards[has_stepped],
        )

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
        arrival_rewards, final_rewards = np.zeros(self._count), np.zeros(self._count)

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


def _select(obs: Leaves, envs: np.ndarray) -> Leaves:
    return [leaf[envs] for leaf in obs]
