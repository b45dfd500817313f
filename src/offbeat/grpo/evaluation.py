"""`offbeat eval` for a GRPO run: the mean reward on its held-out prompts."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from offbeat import settings, storage
from offbeat.errors import InputError
from offbeat.grpo.building import HELD_OUT
from offbeat.grpo.config import GRPOConfig
from offbeat.grpo.rewards import listed_rewards, rewards_of
from offbeat.grpo.scoring import evaluation, rewarded, trainer_state
from offbeat.language.generation import complete
from offbeat.language.policy import TextPolicy
from offbeat.language.prompts import read_prompts, tokenised
from offbeat.language.sampling_params import SamplingParams
from offbeat.language.starting import WHOLE_TURNS
from offbeat.runs.folder import RunFolder
from offbeat.sampling.evaluation import Evaluation


def evaluate_on_held_out(
    policy: TextPolicy, path: Path, most: int, reward: Any, timeout: float, seed: int | None
) -> Evaluation:
    """`path` is the policy's file. Without a seed, it takes the likeliest tokens."""
    folder, rng = RunFolder(path.parent), None if seed is None else np.random.default_rng(seed)
    if not folder.config.is_file() or folder.read_config()["kind"] != "tune":
        raise InputError(f"{path} completes text, so it is scored only on the held-out prompts of a `tune` run.")
    record = folder.read_config()
    config, file = settings.parse_config(GRPOConfig, record["settings"]), folder.inputs / HELD_OUT
    model = replace(policy.model, renders_whole_turns=bool(record.get(WHOLE_TURNS)))
    if not (file.exists() and file.stat().st_size):
        raise InputError(f"{folder.path} held no prompts out, so there are none to score it on.")
    prompts = tokenised(model, read_prompts(file)[:most], config.max_new_tokens)
    functions, weights = (config.reward, config.reward_weights) if reward is None else (reward, ())
    rewards = rewards_of(listed_rewards(functions), weights, prompts[0], timeout)
    sampling = SamplingParams(config.temperature, config.top_k, config.top_p)
    done = complete(model, [own.ids for own in prompts], config.max_new_tokens, sampling, rng)
    steps = storage.load_tensors(path)[1]["provenance"].get("steps", config.steps)
    state = trainer_state(config, steps, record.get("train_prompts"))
    return evaluation(rewarded(model, rewards, prompts, done, state).rewards, done, prompts)
