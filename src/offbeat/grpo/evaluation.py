"""Evaluating a GRPO policy on held-out prompts: its mean reward, and with several samples of each, pass@k."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from offbeat import settings, storage
from offbeat.envs.sources import EnvSource
from offbeat.errors import InputError
from offbeat.grpo.config import GRPOConfig
from offbeat.grpo.episodes import Episode, Task
from offbeat.grpo.functions import parse_sources
from offbeat.grpo.microbatches import split_by_tokens
from offbeat.grpo.prompt_tables import HELD_OUT_FILE, prompts_of_env, tokenise
from offbeat.grpo.rewards import compute_rewards, load_reward_functions, make_trainer_state
from offbeat.grpo.tools import load_tools
from offbeat.grpo.turns import Player
from offbeat.intervals import interval95, wilson95
from offbeat.language.causal_lm import CausalLM
from offbeat.language.generation import INFERENCE_BATCH_SIZE, Sampler, SamplingParams, generate
from offbeat.language.logprobs import score_completions
from offbeat.language.models import LanguageModel
from offbeat.language.policy import TextPolicy
from offbeat.language.prompts import Prompt, read_prompts
from offbeat.language.starting import WHOLE_TURNS_KEY
from offbeat.runs.folder import RunFolder
from offbeat.sampling.evaluation import Evaluation, PassRate, summarise_episodes
from offbeat.sampling.play_tracker import PlayedEpisode
from offbeat.seeds import Stream, env_seed

# Weights of 0.7, 0.2 and 0.1 sum to just under 1.
_ROUNDING = 1e-6


def evaluate_on_held_out(
    policy: TextPolicy,
    policy_file: Path,
    env: EnvSource | None,
    *,
    max_prompts: int,
    seed: int,
    deterministic: bool,
    timeout: float,
    reward: Any,
    tools: Any,
    samples: int | None,
    pass_reward: float | None,
) -> Evaluation:
    """`offbeat eval` for a GRPO run. Each of the last four arguments replaces the run's setting, unless it is None."""
    folder = RunFolder(policy_file.parent)
    if not folder.config.is_file() or folder.read_config()["kind"] != "tune":
        raise InputError(f"{policy_file} completes text, so it is scored only on the held-out prompts of a `tune` run.")
    record = folder.read_config()
    config = settings.parse_config(GRPOConfig, record["settings"])
    samples = settings.convert("samples", samples, int | None, {"at least": 0})
    pass_reward = settings.convert("pass_reward", pass_reward, float | None)
    config = replace(
        config,
        eval_samples=max(config.eval_samples, int(not deterministic)) if samples is None else samples,
        pass_reward=config.pass_reward if pass_reward is None else pass_reward,
    )

    model = replace(policy.model, renders_whole_turns=bool(record.get(WHOLE_TURNS_KEY)))
    loaded_tools = load_tools(parse_sources("tools", config.tools if tools is None else tools))
    prompts = _read_held_out(folder, max_prompts, has_env=env is not None)
    prompts = tokenise(model, prompts, replace(config, max_prompt_tokens=None), has_turns=bool(loaded_tools or env))
    sources = parse_sources("reward", config.reward if reward is None else reward)
    functions = load_reward_functions(sources, config.reward_weights if reward is None else (), prompts[0], timeout)
    task = Task(model, (), prompts, functions, loaded_tools, env)
    if not task.has_rewards:
        raise InputError(f"{folder.path} was distilled with no reward. Give --reward path/file.py:name to score it by.")

    with contextlib.closing(Player(task, config)) as player:
        first_env_seed = env_seed(seed, Stream.EVALUATION_ENVS)
        episodes = play_held_out(config, player, plain_sampler(config, model), prompts, seed, first_env_seed)
    steps = storage.load_tensors(policy_file)[1]["provenance"].get("steps", config.steps)
    rewards = compute_rewards(functions, episodes, make_trainer_state(config, steps, record.get("train_prompts")))
    return summarise_rewards(config, rewards.totals, episodes)


def plain_sampler(config: GRPOConfig, model: LanguageModel) -> Sampler:
    """A sampler that runs the model itself, and needs no copy of it."""
    sampling = SamplingParams.of(config)
    return lambda prompts, uniforms: generate(model, prompts, config.max_new_tokens, sampling, uniforms)


def play_held_out(
    config: GRPOConfig, player: Player, sampler: Sampler, prompts: Sequence[Prompt], seed: int, first_env_seed: int
) -> list[Episode]:
    """`config.eval_samples` consecutive episodes of each prompt, or at 0 one with greedy decoding."""
    indices, rng = np.repeat(np.arange(len(prompts)), config.eval_samples or 1).tolist(), np.random.default_rng(seed)
    batch_size, episodes = max(config.batch_completions, INFERENCE_BATCH_SIZE), []

    def draw(count: int, _turn: int) -> np.ndarray | None:
        return rng.random((config.max_new_tokens, count)) if config.eval_samples else None

    for start in range(0, len(indices), batch_size):  # which bounds the copies of an environment
        batch = indices[start : start + batch_size]
        env_seeds = [first_env_seed + index for index in batch]
        episodes += player.play(sampler, [prompts[index] for index in batch], env_seeds, partial(draw, len(batch)))
    return episodes


def summarise_rewards(config: GRPOConfig, rewards: np.ndarray, episodes: Sequence[Episode]) -> Evaluation:
    """Summarise the episodes that have a reward. Intervals are over prompts, whose samples are not independent."""
    scored = np.flatnonzero(~np.isnan(rewards)).tolist()
    if not scored:
        raise InputError(
            f"The reward is None for every held-out prompt, such as {episodes[0].prompt.location}. Return numbers."
        )
    played = [PlayedEpisode(float(rewards[i]), episodes[i].length, episodes[i].success) for i in scored]
    if not (samples := config.eval_samples):
        return summarise_episodes(played)

    by_prompt = rewards.reshape(-1, samples)
    by_prompt = by_prompt[~np.isnan(by_prompt).all(axis=1)]
    means, passes = np.nanmean(by_prompt, axis=1), (by_prompt >= config.pass_reward - _ROUNDING).sum(axis=1).tolist()
    pass_rates = {}
    for k in sorted({*(2**power for power in range(samples.bit_length())), samples}):
        chances = [pass_at_k(samples, count, k) for count in passes]
        pass_rates[k] = PassRate(float(np.mean(chances)), wilson95(chances))
    return replace(
        summarise_episodes(played), mean_return=float(means.mean()), ci95=interval95(means), pass_at_k=pass_rates
    )


def pass_at_k(samples: int, passes: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a pass (Chen et al., arXiv 2107.03374)."""
    return 1 - math.comb(samples - passes, k) / math.comb(samples, k)


@torch.no_grad()
def mean_teacher_kl(config: GRPOConfig, model: LanguageModel, teacher: CausalLM, episodes: Sequence[Episode]) -> float:
    """KL(model || teacher), averaged over the episodes' sampled tokens."""
    prompts, completions = (
        [episode.prompt.token_ids for episode in episodes],
        [episode.completion for episode in episodes],
    )
    causal_lm, sampling, total = CausalLM(model.network), SamplingParams(config.temperature), 0.0
    for rows in split_by_tokens(range(len(episodes)), prompts, completions, config):
        microbatch = [prompts[row] for row in rows], [completions[row] for row in rows]
        total += score_completions(causal_lm, *microbatch, sampling, teacher).teacher_kl.sum().item()
    return total / sum(episode.length for episode in episodes)


def _read_held_out(folder: RunFolder, max_prompts: int, *, has_env: bool) -> list[Prompt]:
    file = folder.inputs / HELD_OUT_FILE
    if has_env and not file.exists():
        return prompts_of_env(max_prompts)
    if not (file.exists() and file.stat().st_size):
        raise InputError(f"{folder.path} held no prompts out, so there are none to score it on.")
    return read_prompts(file)[:max_prompts]
