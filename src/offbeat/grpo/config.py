"""GRPO's settings."""

from dataclasses import dataclass
from typing import Literal

from offbeat.language.config import ModelConfig, Precision
from offbeat.mismatch.config import Correction
from offbeat.runs.config import RunConfig
from offbeat.settings import automatic, setting

Scaling = Literal["group", "batch", "none"]
Normalisation = Literal["token", "sequence", "constant"]


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(RunConfig, ModelConfig):
    """The settings of `offbeat tune`."""

    prompts: str | None = setting(None, "table whose `prompt` column is text or chat messages", placeholder="FILE")
    reward: tuple[str, ...] = setting((), "reward functions in TRL's form", placeholder="FILE.py:FN,...")
    reward_weights: tuple[float, ...] = setting((), "weight of each reward function (default: all 1)")
    steps: int = setting(100, "optimiser steps", at_least=1)
    init: str | None = setting(None, "clone or tune run of the same model to continue from", placeholder="RUN")

    batch_prompts: int = setting(8, "prompts in a batch", at_least=1)
    group_size: int = setting(8, "completions sampled for each prompt", at_least=2)
    max_new_tokens: int = setting(64, "truncate completions at this many tokens", at_least=1)
    temperature: float = setting(1.0, "sampling temperature, for the sampler and the trainer alike", above=0)
    top_p: float = setting(
        1.0, "nucleus sampling: keep the likeliest tokens with this total probability", above=0, at_most=1
    )
    top_k: int = setting(0, "sample among this many likeliest tokens, or among all if 0", at_least=0)

    sampler: Precision = setting("fp32", "precision of the sampler; the trainer's is float32")
    sampler_bits: int = setting(
        7, "bits in the int8 sampler's weights; fewer are for studying mismatch", at_least=2, at_most=7
    )
    correction: Correction = setting("token_tis", "importance weight for the mismatch between sampler and trainer")
    C: float = setting(2.0, "upper bound on the importance weight", at_least=1)
    stop_on_bug: bool = setting(True, "stop if the audit of the run's log-probabilities finds the same bug three times")

    learning_rate: float = automatic("Adam's learning rate (default: 1e-4, or 3e-6 with --full-weights)", at_least=0)
    max_grad_norm: float = setting(1.0, "clip the gradient to this norm", above=0)
    updates_per_batch: int = setting(1, "optimiser steps on each batch", at_least=1)
    microbatch: int = setting(16, "completions in a forward pass; it changes only memory and speed", at_least=1)
    clip_low: float = setting(0.2, "clip the probability ratio from below at 1 minus this", at_least=0, at_most=1)
    clip_high: float = setting(0.2, "clip the probability ratio from above at 1 plus this", at_least=0)
    kl_coef: float = setting(0.0, "coefficient of the KL penalty towards the starting model", at_least=0)
    advantage_scaling: Scaling = setting(
        "group", "divide advantages by the standard deviation of the group's rewards, of the batch's, or by nothing"
    )
    loss_normalisation: Normalisation = setting(
        "token",
        "divide the loss by the batch's tokens (token), by each completion's length (sequence), or by "
        "--max-new-tokens (constant)",
    )
    mask_cut_off: bool = setting(False, "leave truncated completions out of the loss")

    eval_prompts: str | None = setting(None, "held-out prompts (default: a share of --prompts)", placeholder="FILE")
    validation: float = setting(
        0.1, "share of --prompts to hold out, unless the table has a split", at_least=0, at_most=0.5
    )
    eval_every: int = automatic(
        "evaluate after every so many steps (default: a fifth of the run; 0 for never)", at_least=0
    )
    eval_episodes: int = setting(100, "maximum held-out prompts in an evaluation", at_least=0)
