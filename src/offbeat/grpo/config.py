"""GRPO's settings."""

from dataclasses import dataclass
from typing import Any, Literal

from offbeat.language.config import ModelConfig, Precision, SamplerPrecision
from offbeat.mismatch.config import Correction
from offbeat.runs.config import RunConfig
from offbeat.settings import automatic, setting

Loss = Literal["grpo", "gspo", "cispo"]
Scaling = Literal["group", "batch", "none"]
Normalisation = Literal["token", "sequence", "constant"]

PASS_REWARD = 1.0


@dataclass(frozen=True, kw_only=True)
class ObjectiveConfig:
    """The loss, and the weights and masks on its tokens."""

    loss: Loss = setting("grpo", "clip each token's ratio (grpo), each sequence's (gspo), or the weight alone (cispo)")
    clip_low: float = automatic(
        "clip the probability ratio from below at 1 minus this (default: 0.2, or 3e-4 for gspo)", at_least=0, at_most=1
    )
    clip_high: float = automatic(
        "clip the probability ratio from above at 1 plus this (default: 0.2, 4e-4 for gspo, 4 for cispo)", at_least=0
    )
    advantage_scaling: Scaling = setting(
        "group", "divide advantages by the standard deviation of the group's rewards, of the batch's, or by nothing"
    )
    loss_normalisation: Normalisation = automatic(
        "divide the loss by the batch's tokens (token, the default), by each completion's length (sequence, the "
        "default for gspo), or by --max-new-tokens (constant)"
    )
    mask_cut_off: bool = setting(False, "leave truncated completions out of the loss")
    dynamic_sampling: bool = setting(False, "replace a group whose rewards are all equal with another prompt's")
    kl_coef: float = setting(0.0, "coefficient of the KL penalty towards the starting model", at_least=0)

    correction: Correction = setting("token_tis", "importance weight for the mismatch between sampler and trainer")
    C: float = setting(2.0, "upper bound on the importance weight", at_least=1)
    geometric_bounds: tuple[float, ...] = setting(
        (), "reject a completion whose geometric mean weight is outside these", at_least=0, placeholder="LOW,HIGH"
    )
    off_policy_threshold: float | None = setting(
        None, "reject a completion with a negative advantage whose mean -log weight is above this", at_least=0
    )

    teacher: str | None = setting(
        None, "distil this model or run, by the reverse KL on the student's samples", placeholder="MODEL"
    )
    teacher_coef: float = setting(1.0, "coefficient of the KL to the teacher", above=0)


@dataclass(frozen=True, kw_only=True)
class TurnConfig:
    """Episodes of several turns, with tools or a text environment."""

    tools: tuple[str, ...] = setting((), "Python functions that the model may call", placeholder="FILE.py:FN,...")
    env_kwargs: dict[str, Any] | None = setting(None, "keyword arguments for the environment")
    max_turns: int = setting(8, "truncate episodes at this many replies of the model", at_least=1)
    max_observation_tokens: int = setting(
        1024, "shorten a tool's result or an environment's answer to this many tokens", at_least=1
    )
    tool_timeout: float = automatic(
        "seconds after which a tool's call becomes an error message (default: 30, or --timeout if less)", above=0
    )


@dataclass(frozen=True, kw_only=True)
class MemoryConfig:
    """How the trainer computes. These change its memory and speed, and its results only by rounding."""

    precision: Precision = automatic("the trainer's matrix products (default: bf16 on a GPU that has it, or else fp32)")
    gradient_checkpointing: bool = automatic("compute activations again in the backward pass (default: on a GPU)")
    microbatch_tokens: int = automatic(
        "maximum tokens in a forward pass, with prompts and padding (default: 2048, or 8192 on a GPU)", at_least=1
    )
    microbatch: int | None = setting(None, "maximum completions in a forward pass", at_least=1)


@dataclass(frozen=True, kw_only=True)
class SamplerConfig:
    """Who samples, and from which distribution."""

    max_new_tokens: int = setting(64, "truncate each reply at this many tokens", at_least=1)
    temperature: float = setting(1.0, "sampling temperature, for the sampler and the trainer alike", above=0)
    top_p: float = setting(
        1.0, "nucleus sampling: keep the likeliest tokens with this total probability", above=0, at_most=1
    )
    top_k: int = setting(0, "sample among this many likeliest tokens, or among all if 0", at_least=0)

    sampler: SamplerPrecision = automatic("precision of the local sampler (default: the trainer's)")
    sampler_bits: int = setting(
        7, "bits in the int8 sampler's weights; fewer are for studying mismatch", at_least=2, at_most=7
    )
    server: str | None = setting(None, "sample from this vLLM server, which is sent each adapter", placeholder="URL")
    concurrency: int = setting(64, "the most requests that the server has at once", at_least=1, at_most=1024)
    retry_seconds: float = setting(30.0, "how long to retry a server that has gone away", at_least=0)
    lag: int = setting(0, "sample this many batches ahead; a server does so while the trainer works", at_least=0)
    stop_on_bug: bool = setting(True, "stop if the audit of the run's log-probabilities finds a bug or a failed sync")


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(ObjectiveConfig, SamplerConfig, TurnConfig, MemoryConfig, RunConfig, ModelConfig):
    """The settings of `offbeat tune`."""

    prompts: str | None = setting(
        None, "table or Hub dataset whose `prompt` column is text or chat messages", placeholder="FILE"
    )
    prompt_column: str | None = setting(None, "the column of prompts, if it is not `prompt` or `messages`")
    reward: tuple[str, ...] = setting((), "reward functions in TRL's form", placeholder="FILE.py:FN,...")
    reward_weights: tuple[float, ...] = setting((), "weight of each reward function (default: all 1)")
    steps: int = setting(100, "optimiser steps", at_least=1)
    init: str | None = setting(None, "clone or tune run of the same model to continue from", placeholder="RUN")

    batch_prompts: int = setting(8, "prompts in a batch", at_least=1)
    group_size: int = setting(8, "completions sampled for each prompt", at_least=1)
    learning_rate: float = automatic("Adam's learning rate (default: 1e-4, or 3e-6 with --full-weights)", at_least=0)
    max_grad_norm: float = setting(1.0, "clip the gradient to this norm", above=0)
    updates_per_batch: int = setting(1, "optimiser steps on each batch", at_least=1)

    eval_prompts: str | None = setting(None, "held-out prompts (default: a share of --prompts)", placeholder="FILE")
    validation: float = setting(
        0.1, "share of --prompts to hold out, unless the table has a split", at_least=0, at_most=0.5
    )
    eval_every: int = automatic(
        "evaluate after every so many steps (default: a fifth of the run; 0 for never)", at_least=0
    )
    eval_episodes: int = setting(100, "maximum held-out prompts in an evaluation", at_least=0)
    eval_samples: int = setting(
        0, "sample this many completions of each held-out prompt, for pass@k; 0 is one greedy one", at_least=0
    )
    pass_reward: float = setting(PASS_REWARD, "the reward at which a completion counts towards pass@k")

    @property
    def batch_completions(self) -> int:
        return self.batch_prompts * self.group_size
