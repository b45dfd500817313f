"""Evaluating a language policy that picks actions in an environment."""

import math

from gymnasium import spaces

from offbeat.envs.sources import EnvSource, single_env
from offbeat.errors import InputError, RunError
from offbeat.language.policy import DecisionPolicy
from offbeat.sampling.evaluation import Evaluation, summarise_episodes
from offbeat.seeds import seeded_globals

# Each step is a pass through the model, so an episode that never ends must be noticed soon.
LONGEST_UNBOUNDED_EPISODE = 2000


def check_env(policy: DecisionPolicy, source: EnvSource) -> None:
    with seeded_globals(0), single_env(source) as env:
        space, actions = env.action_space, policy.decisions.actions
        if isinstance(space, spaces.Discrete) and not all(isinstance(own, int) and own in space for own in actions):
            raise InputError(f"The policy's actions are {actions!r:.200}, but {source.name} takes {space}.")
        policy.act(env.reset(seed=0)[0])


def play_episodes(
    policy: DecisionPolicy, source: EnvSource, episodes: int, seed: int, deterministic: bool
) -> Evaluation:
    results = []
    with seeded_globals(seed), single_env(source) as env:
        for episode in range(episodes):
            obs, info = env.reset(seed=None if episode else seed)
            total, length, is_over = 0.0, 0, False
            while not is_over:
                obs, reward, terminated, truncated, info = env.step(policy.act(obs, deterministic))
                total, length, is_over = total + float(reward), length + 1, terminated or truncated
                if not math.isfinite(total):
                    raise RunError(f"{source.name} returned the reward {reward}, at step {length} of an episode.")
                if not is_over and source.max_episode_steps is None and length >= LONGEST_UNBOUNDED_EPISODE:
                    raise RunError(f"An episode of {source.name} has run {length:,} steps. Give --max-episode-steps.")
            results.append((total, length, float(info.get("is_success", math.nan))))
    return summarise_episodes(*zip(*results, strict=True))
