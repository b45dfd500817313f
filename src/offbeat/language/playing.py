"""Prompts to completions and their rewards, for training and for evaluation."""

from collections.abc import Sequence

import numpy as np

from offbeat.errors import InputError
from offbeat.language.forward import Halves
from offbeat.language.law import Law
from offbeat.language.models import LanguageModel
from offbeat.language.prompts import Prompt
from offbeat.language.rewards import Reward, combined, judge
from offbeat.language.sampler import Completion, sample
from offbeat.sampling.scoring import Evaluation, summary

PROMPTS_AT_ONCE = 32


def text_of(model: LanguageModel, completion: Completion) -> str:
    ids = completion.ids if completion.is_cut_off else completion.ids[:-1]
    return model.tokenizer.decode(ids, skip_special_tokens=True)


def complete(
    model: LanguageModel, prompts: Sequence[Sequence[int]], length: int, law: Law, rng: np.random.Generator | None
) -> list[Completion]:
    """One for each prompt, by the float32 weights: those that are saved, whatever sampled in training."""
    halves = Halves(model.network)
    return [
        own
        for first in range(0, len(prompts), PROMPTS_AT_ONCE)
        for own in sample(halves, prompts[first : first + PROMPTS_AT_ONCE], 1, length, model.stop_ids, law, rng)
    ]


def rewarded(
    model: LanguageModel, rewards: Sequence[Reward], prompts: Sequence[Prompt], done: Sequence[Completion], step: int
) -> tuple[np.ndarray, dict[str, float]]:
    """Each completion's reward, and each function's mean if there are several."""
    values = judge(rewards, prompts, [text_of(model, own) for own in done], [own.ids for own in done], step)
    means = {
        f"reward/{reward.name}": float(np.nanmean(own))
        for reward, own in zip(rewards, values.T, strict=True)
        if len(rewards) > 1 and not np.isnan(own).all()
    }
    return combined(rewards, values), means


def evaluation(rewards: np.ndarray, done: Sequence[Completion], prompts: Sequence[Prompt]) -> Evaluation:
    known = [(float(own), len(it.ids), np.nan) for own, it in zip(rewards, done, strict=True) if not np.isnan(own)]
    if not known:
        raise InputError(f"The reward is None for every held-out prompt, such as {prompts[0].where}. Return numbers.")
    return summary(*zip(*known, strict=True))
