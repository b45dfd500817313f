"""The settings of the language commands. None means that a fixed rule chooses, or that the feature is off."""

from dataclasses import dataclass
from typing import Any, Literal

from offbeat.cloning.config import EpochConfig
from offbeat.mismatch.config import Correction
from offbeat.runs.config import RunConfig
from offbeat.settings import setting

Precision = Literal["fp32", "bf16", "int8"]
Scaling = Literal["group", "batch", "none"]
Normalisation = Literal["token", "sequence", "constant"]

MODEL_FORMS = "a causal language model: its name on the Hugging Face Hub, or a folder"


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    model: str | None = setting(None, MODEL_FORMS)
    revision: str | None = setting(None, "its branch, tag or commit on the Hub (default: the newest commit)")
    trust_remote_code: bool = setting(False, "let the model's repository run its own Python code")
    chat_template_kwargs: dict[str, Any] | None = setting(
        None, """variables for the chat template, such as '{"enable_thinking": false}'"""
    )


@dataclass(frozen=True, kw_only=True)
class TrainedModelConfig(ModelConfig):
    full_weights: bool = setting(False, "train all of the model instead of a LoRA adapter")
    lora_rank: int = setting(16, "of the adapter on every linear layer", at_least=1)
    max_prompt_tokens: int | None = setting(None, "refuse longer prompts (default: what the model fits)", at_least=1)


@dataclass(frozen=True, kw_only=True)
class TuneConfig(RunConfig, TrainedModelConfig):
    prompts: str | None = setting(None, "a table whose `prompt` column is text or chat messages", placeholder="FILE")
    reward: tuple[str, ...] = setting((), "reward functions in TRL's form", placeholder="FILE.py:FN,...")
    reward_weights: tuple[float, ...] = setting((), "one for each function (default: all 1)")
    steps: int = setting(100, "optimiser steps", at_least=1)
    init: str | None = setting(None, "a clone or tune run of the same model to go on from", placeholder="RUN")

    batch_prompts: int = setting(8, "prompts in a batch", at_least=1)
    group_size: int = setting(8, "completions for each", at_least=2)
    max_new_tokens: int = setting(64, "completions are cut off at this length", at_least=1)
    temperature: float = setting(1.0, "divides the logits, on both sides", above=0)
    top_p: float = setting(1.0, "sample among the likeliest tokens that hold this share", above=0, at_most=1)
    top_k: int = setting(0, "sample among this many tokens, or all if 0", at_least=0)
    sampler: Precision = setting("fp32", "the sampler's arithmetic; the trainer's is float32")
    sampler_bits: int = setting(7, "of int8's weights; fewer are for studying mismatch", at_least=2, at_most=7)
    correction: Correction = setting("token_tis", "the importance weight for that mismatch")
    C: float = setting(2.0, "its upper bound", at_least=1)
    stop_on_bug: bool = setting(True, "stop when three windows of log-probabilities show the same bug")

    learning_rate: float | None = setting(None, "Adam's rate (default: 1e-4, or 3e-6 for full weights)", at_least=0)
    max_grad_norm: float = setting(1.0, "the gradient is clipped to this norm", above=0)
    updates_per_batch: int = setting(1, "optimiser steps on each batch", at_least=1)
    microbatch: int = setting(16, "completions in a forward pass; it changes only memory and speed", at_least=1)
    clip_low: float = setting(0.2, "the ratio is clipped at 1 minus this", at_least=0, at_most=1)
    clip_high: float = setting(0.2, "and at 1 plus this", at_least=0)
    kl_coef: float = setting(0.0, "penalty on the KL to the starting model", at_least=0)
    advantage_scaling: Scaling = setting("group", "divide advantages by the deviation of these rewards")
    loss_normalisation: Normalisation = setting(
        "token", "divide by the batch's tokens, by each completion's own, or by max-new-tokens for each"
    )
    mask_cut_off: bool = setting(False, "leave completions that were cut off out of the loss")

    eval_prompts: str | None = setting(None, "held-out prompts (default: a share of the others)", placeholder="FILE")
    validation: float = setting(0.1, "that share, unless the table has a split", at_least=0, at_most=0.5)
    eval_every: int | None = setting(
        None, "evaluate at this interval (default: a fifth of the run; 0 for never)", at_least=0
    )
    eval_episodes: int = setting(100, "most held-out prompts in an evaluation", at_least=0)


@dataclass(frozen=True, kw_only=True)
class ImitationConfig(TrainedModelConfig, EpochConfig):
    side: tuple[str, ...] | None = setting(None, "with model: columns of side input (default: facing, if it is there)")


@dataclass(frozen=True, kw_only=True)
class ProbeConfig(ModelConfig):
    server: str | None = setting(None, "audit this running inference server against --model", placeholder="URL")
    api: Literal["llama", "vllm"] | None = setting(None, "the server's kind (default: ask it)")
    served_model: str | None = setting(None, "vLLM's name for the model (default: the first that it lists)")
    prompts: str | None = setting(None, "a table with a `prompt` column (default: a few openings)", placeholder="FILE")
    sequences: int = setting(32, "completions to ask for", at_least=1)
    max_new_tokens: int = setting(48, "the most tokens in each", at_least=1)
    temperature: float = setting(1.0, "sent to the server, and applied to the local model", above=0)
    request: dict[str, Any] | None = setting(None, "more fields for each request, such as your trainer sends")
    timeout: float = setting(60.0, "seconds to wait for each answer", above=0)
    seed: int = setting(0, "of the server's sampling", at_least=0, at_most=2**63 - 1)
    device: str = setting("cpu", "where the local model scores")
