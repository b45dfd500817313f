"""The settings that say which language model to load, and how to audit a server that runs one."""

from dataclasses import dataclass
from typing import Any, Literal

from offbeat.settings import automatic, setting

Precision = Literal["fp32", "bf16"]
SamplerPrecision = Literal["fp32", "bf16", "int8"]

MODEL_HELP = "causal language model: its name on the Hugging Face Hub, or a folder"


@dataclass(frozen=True, kw_only=True)
class HubConfig:
    """How a model is loaded from the Hugging Face Hub or a folder, and how its chat template is applied."""

    revision: str | None = setting(None, "the model's branch, tag or commit on the Hub (default: the newest commit)")
    trust_remote_code: bool = setting(False, "let the model's repository run its own Python code")
    chat_template_kwargs: dict[str, Any] | None = setting(
        None, """variables for the chat template, such as '{"enable_thinking": false}'"""
    )


@dataclass(frozen=True, kw_only=True)
class ModelConfig(HubConfig):
    """The model to train, and which of its weights."""

    model: str = automatic(MODEL_HELP)
    full_weights: bool = setting(False, "full fine-tuning: train every weight instead of a LoRA adapter")
    lora_rank: int = setting(16, "rank of the LoRA adapter on every linear layer", at_least=1)
    max_prompt_tokens: int | None = setting(None, "refuse longer prompts (default: what the model fits)", at_least=1)


@dataclass(frozen=True, kw_only=True)
class ProbeConfig(HubConfig):
    """The settings of `offbeat audit` with a local model: for a server, or for a dump with token ids."""

    server: str | None = setting(None, "audit this running inference server against --model", placeholder="URL")
    model: str | None = setting(None, MODEL_HELP)
    rescore: bool = setting(True, "score a dump's tokens with --model too; without it, only show them as text")
    api: Literal["llama", "vllm"] | None = setting(None, "the kind of server (default: ask it)")
    served_model: str | None = setting(None, "vLLM's name for the model (default: the first that it lists)")
    prompts: str | None = setting(
        None, "table with a `prompt` column (default: a few built-in ones)", placeholder="FILE"
    )
    sequences: int = setting(32, "completions to ask the server for, or a dump's sequences to rescore", at_least=1)
    concurrency: int = setting(4, "the most requests that the server has at once", at_least=1, at_most=256)
    max_new_tokens: int = setting(48, "maximum tokens in a completion", at_least=1)
    temperature: float = setting(
        1.0,
        "sampling temperature, for the server and the local model alike; for a dump it is fitted unless given",
        above=0,
    )
    request: dict[str, Any] | None = setting(None, "more fields for each request, such as your trainer sends")
    timeout: float = setting(60.0, "seconds to wait for each answer of the server", above=0)
    seed: int = setting(0, "seed of the server's sampling", at_least=0, at_most=2**63 - 1)
    device: str = setting("cpu", "torch device on which the local model scores the completions")
