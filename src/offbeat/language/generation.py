"""Completing prompts with a model's float32 weights, for acting and for evaluation."""

from collections.abc import Sequence

import numpy as np

from offbeat.language.causal_lm import CausalLM
from offbeat.language.models import LanguageModel
from offbeat.language.sampler import Completion, sample
from offbeat.language.sampling_params import SamplingParams

PROMPTS_AT_ONCE = 32


def text_of(model: LanguageModel, completion: Completion) -> str:
    ids = completion.ids if completion.is_cut_off else completion.ids[:-1]
    return model.tokenizer.decode(ids, skip_special_tokens=True)


def complete(
    model: LanguageModel,
    prompts: Sequence[Sequence[int]],
    length: int,
    sampling: SamplingParams,
    rng: np.random.Generator | None,
) -> list[Completion]:
    """One for each prompt, by the float32 weights: those that are saved, whatever sampled in training."""
    at_once = PROMPTS_AT_ONCE if model.can_be_padded else 1
    causal_lm = CausalLM(model.network)
    return [
        own
        for first in range(0, len(prompts), at_once)
        for own in sample(causal_lm, prompts[first : first + at_once], 1, length, model.stop_ids, sampling, rng)
    ]
