"""Scoring language policies: a tuned one on its held-out prompts, and one that picks actions in an environment."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from offbeat import settings, storage
from offbeat.envs.sources import EnvSource, single_env
from offbeat.errors import InputError, RunError
from offbeat.language import tasks
from offbeat.language.config import TuneConfig
from offbeat.language.playing import complete, evaluation, rewarded, trainer_state
from offbeat.language.policy import DecisionPolicy, TextPolicy
from offbeat.language.prompts import read_prompts, tokenised
from offbeat.language.rewards import rewards_of
from offbeat.language.sampling_params import SamplingParams
from offbeat.language.starting import WHOLE_TURNS
from offbeat.runs.folder import RunFolder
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


def answer_held_out(
    policy: TextPolicy, path: Path, most: int, reward: Any, timeout: float, seed: int | None
) -> Evaluation:
    """`path` is the policy's file. Without a seed, it takes the likeliest tokens."""
    folder, rng = RunFolder(path.parent), None if seed is None else np.random.default_rng(seed)
    if not folder.config.is_file() or folder.read_config()["kind"] != tasks.KIND:
        raise InputError(f"{path} completes text, so it is scored only on the held-out prompts of a `tune` run.")
    record = folder.read_config()
    config, file = settings.build(TuneConfig, record["settings"]), folder.inputs / tasks.HELD_OUT
    model = replace(policy.model, renders_whole_turns=bool(record.get(WHOLE_TURNS)))
    if not (file.exists() and file.stat().st_size):
        raise InputError(f"{folder.path} held no prompts out, so there are none to score it on.")
    prompts = tokenised(model, read_prompts(file)[:most], config.max_new_tokens)
    functions, weights = (config.reward, config.reward_weights) if reward is None else (reward, ())
    rewards = rewards_of(tasks.listed_rewards(functions), weights, prompts[0], timeout)
    sampling = SamplingParams(config.temperature, config.top_k, config.top_p)
    done = complete(model, [own.ids for own in prompts], config.max_new_tokens, sampling, rng)
    steps = storage.load_tensors(path)[1]["provenance"].get("steps", config.steps)
    state = trainer_state(config, steps, record.get("train_prompts"))
    return evaluation(rewarded(model, rewards, prompts, done, state).rewards, done, prompts)
