"""Evaluating a language policy that picks actions, in a Gymnasium environment."""

import math

import gymnasium as gym
from gymnasium import spaces

from offbeat.envs.sources import EnvSource, single_env
from offbeat.errors import InputError, RunError
from offbeat.language.policy import DecisionPolicy
from offbeat.sampling.evaluation import Evaluation, summarise_episodes
from offbeat.sampling.play_tracker import PlayedEpisode
from offbeat.seeds import seeded_globals

# Each step is a forward pass of the model, so an episode that never ends must be noticed soon.
MAX_STEPS_WITHOUT_TIME_LIMIT = 2000


def check_env(policy: DecisionPolicy, source: EnvSource) -> None:
    """Refuse an environment whose actions or observations do not fit the policy."""
    with seeded_globals(0), single_env(source) as env:
        space, actions = env.action_space, policy.decisions.actions
        if isinstance(space, spaces.Discrete) and not all(isinstance(a, int) and a in space for a in actions):
            raise InputError(f"The policy's actions are {actions!r:.200}, but {source.name} takes {space}.")
        policy.act(env.reset(seed=0)[0])


def play_episodes(
    policy: DecisionPolicy, source: EnvSource, episodes: int, seed: int, deterministic: bool
) -> Evaluation:
    """Play episodes one after another in a single environment, which only the first reset seeds."""
    with seeded_globals(seed), single_env(source) as env:
        results = [
            _play_episode(policy, env, source, seed if episode == 0 else None, deterministic)
            for episode in range(episodes)
        ]
    return summarise_episodes([PlayedEpisode(*result) for result in results])


def _play_episode(
    policy: DecisionPolicy, env: gym.Env, source: EnvSource, seed: int | None, deterministic: bool
) -> tuple[float, int, float]:
    """The episode's return, its length, and its `is_success` or NaN."""
    obs, _ = env.reset(seed=seed)
    episode_return, length = 0.0, 0
    while True:
        obs, reward, terminated, truncated, info = env.step(policy.act(obs, deterministic))
        episode_return += float(reward)
        length += 1
        if not math.isfinite(episode_return):
            raise RunError(f"{source.name} returned the reward {reward}, at step {length} of an episode.")
        if terminated or truncated:
            return episode_return, length, float(info.get("is_success", math.nan))
        if source.max_episode_steps is None and length >= MAX_STEPS_WITHOUT_TIME_LIMIT:
            raise RunError(f"An episode of {source.name} has run {length:,} steps. Give --max-episode-steps.")
