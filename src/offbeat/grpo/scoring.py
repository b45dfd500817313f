"""Prompts to completions and their rewards, for training and for evaluation."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from offbeat.errors import InputError
from offbeat.grpo.config import GRPOConfig
from offbeat.grpo.reward_log import RewardLog
from offbeat.grpo.rewards import Reward, combined, compute_rewards
from offbeat.language.chat import parsed_reply
from offbeat.language.generation import text_of
from offbeat.language.models import LanguageModel
from offbeat.language.prompts import Prompt
from offbeat.language.records import Text, template_inputs
from offbeat.language.sampler import Completion
from offbeat.sampling.evaluation import Evaluation, summarise_episodes


class Rewarded(NamedTuple):
    rewards: np.ndarray
    """One for each completion."""
    means: dict[str, float]
    """Of each function, if there are several."""
    logged: dict[str, float]
    """What the functions gave `log_metric`."""
    table: list[dict[str, Any]]
    """The completions with what the functions gave `log_extra`, if they gave any."""


def trainer_state(config: GRPOConfig, steps: int, train_prompts: int | None) -> Any:
    """transformers' `TrainerState` after so many optimiser steps, in a run that trains on so many prompts."""
    from transformers.trainer_callback import TrainerState

    prompts_a_step = config.batch_prompts / config.updates_per_batch

    def epochs(steps: int) -> float:
        return steps * prompts_a_step / train_prompts if train_prompts else 0.0

    return TrainerState(
        global_step=steps,
        max_steps=config.steps,
        epoch=epochs(steps),
        num_train_epochs=math.ceil(epochs(config.steps)),
        train_batch_size=config.batch_prompts * config.group_size,
        logging_steps=config.updates_per_batch,
        eval_steps=config.eval_every or 0,
    )


def rewarded(
    model: LanguageModel, rewards: Sequence[Reward], prompts: Sequence[Prompt], done: Sequence[Completion], state: Any
) -> Rewarded:
    """There is a prompt for each completion, and `state` is from `trainer_state`."""
    texts, log = [text_of(model, completion) for completion in done], RewardLog()
    completions = [_as_given_to_rewards(model, *row) for row in zip(prompts, done, texts, strict=True)]
    ids = [completion.ids for completion in done]
    values = compute_rewards(rewards, prompts, texts, {"completions": completions, "completion_ids": ids}, state, log)
    means = {
        f"reward/{reward.name}": float(np.nanmean(own))
        for reward, own in zip(rewards, values.T, strict=True)
        if len(rewards) > 1 and not np.isnan(own).all()
    }
    totals = combined(rewards, values)
    known = [None if math.isnan(total) else total for total in totals.tolist()]
    table = log.table({"prompt": [prompt.text for prompt in prompts], "completion": completions, "reward": known})
    return Rewarded(totals, means, log.metrics(), table)


def _as_given_to_rewards(model: LanguageModel, prompt: Prompt, completion: Completion, text: str) -> Text:
    if isinstance(prompt.text, str):
        return text
    reply = parsed_reply(model, prompt.ids, completion.ids, template_inputs(prompt.columns))
    return [reply or {"role": "assistant", "content": text}]


def evaluation(rewards: np.ndarray, done: Sequence[Completion], prompts: Sequence[Prompt]) -> Evaluation:
    known = [(float(own), len(it.ids), np.nan) for own, it in zip(rewards, done, strict=True) if not np.isnan(own)]
    if not known:
        raise InputError(f"The reward is None for every held-out prompt, such as {prompts[0].where}. Return numbers.")
    return summarise_episodes(*zip(*known, strict=True))
