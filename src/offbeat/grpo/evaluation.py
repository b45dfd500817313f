"""Evaluating a GRPO policy: its mean reward on held-out prompts."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from offbeat import settings, storage
from offbeat.errors import InputError
from offbeat.grpo.config import GRPOConfig
from offbeat.grpo.rewards import compute_rewards, load_reward_functions, make_trainer_state, parse_reward_sources
from offbeat.language.generation import Completion, SamplingParams, generate
from offbeat.language.policy import TextPolicy
from offbeat.language.prompts import Prompt, read_prompts, tokenise_prompts
from offbeat.language.starting import WHOLE_TURNS_KEY
from offbeat.runs.folder import RunFolder
from offbeat.sampling.evaluation import Evaluation, summarise_episodes
from offbeat.sampling.play_tracker import PlayedEpisode

HELD_OUT_FILE = "held_out.jsonl"
"""A run's copy of its held-out prompts, among its inputs."""


def evaluate_on_held_out(
    policy: TextPolicy, policy_file: Path, max_prompts: int, reward: Any, timeout: float, seed: int | None
) -> Evaluation:
    """`offbeat eval` for a GRPO run. `reward` replaces the run's reward functions. Without a seed, it is greedy."""
    folder = RunFolder(policy_file.parent)
    if not folder.config.is_file() or folder.read_config()["kind"] != "tune":
        raise InputError(f"{policy_file} completes text, so it is scored only on the held-out prompts of a `tune` run.")
    record = folder.read_config()
    config = settings.parse_config(GRPOConfig, record["settings"])
    model = replace(policy.model, renders_whole_turns=bool(record.get(WHOLE_TURNS_KEY)))

    prompts_file = folder.inputs / HELD_OUT_FILE
    if not (prompts_file.exists() and prompts_file.stat().st_size):
        raise InputError(f"{folder.path} held no prompts out, so there are none to score it on.")
    prompts = tokenise_prompts(model, read_prompts(prompts_file)[:max_prompts], config.max_new_tokens)
    sources = parse_reward_sources(config.reward if reward is None else reward)
    weights = config.reward_weights if reward is None else ()
    functions = load_reward_functions(sources, weights, prompts[0], timeout)

    completions = generate(
        model,
        [prompt.token_ids for prompt in prompts],
        max_new_tokens=config.max_new_tokens,
        sampling=SamplingParams(config.temperature, config.top_k, config.top_p),
        rng=None if seed is None else np.random.default_rng(seed),
    )
    _, header = storage.load_tensors(policy_file)
    steps = header["provenance"].get("steps", config.steps)
    trainer_state = make_trainer_state(config, steps, record.get("train_prompts"))
    rewards = compute_rewards(model, functions, prompts, completions, trainer_state)
    return summarise_rewards(rewards.totals, prompts, completions)


def summarise_rewards(rewards: np.ndarray, prompts: Sequence[Prompt], completions: Sequence[Completion]) -> Evaluation:
    """Summarise each completion that has a reward as one episode, whose length is its tokens."""
    indices = np.flatnonzero(~np.isnan(rewards)).tolist()
    if not indices:
        raise InputError(
            f"The reward is None for every held-out prompt, such as {prompts[0].location}. Return numbers."
        )
    return summarise_episodes([PlayedEpisode(float(rewards[i]), len(completions[i].token_ids)) for i in indices])
