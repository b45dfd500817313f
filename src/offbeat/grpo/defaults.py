"""The rules for GRPO's automatic settings, and the combinations of settings that it refuses."""

from collections.abc import Mapping
from typing import Any

import torch

from offbeat.errors import InputError
from offbeat.grpo.config import GRPOConfig
from offbeat.language.config import Precision
from offbeat.settings import DEFAULT_TIMEOUT, refuse_idle_settings

LORA_LEARNING_RATE = 1e-4
FULL_LEARNING_RATE = 3e-6
TOOL_TIMEOUT = 30.0

# GSPO's are from its paper (arXiv 2507.18071), and CISPO's cap of 5 is ScaleRL's (arXiv 2510.13786).
_BY_LOSS: dict[str, dict[str, Any]] = {
    "grpo": {"clip_low": 0.2, "clip_high": 0.2, "loss_normalisation": "token"},
    "gspo": {"clip_low": 3e-4, "clip_high": 4e-4, "loss_normalisation": "sequence"},
    "cispo": {"clip_low": 1.0, "clip_high": 4.0, "loss_normalisation": "token"},
}
_DEPENDENT_SETTINGS = {"teacher": ("teacher_coef",)}


def choose_precision(given: Mapping[str, Any]) -> Precision:
    """The trainer's precision. A sampler that the user chose needs weights that are at least as precise."""
    if "precision" in given:
        return given["precision"]
    device = torch.device(given.get("device", "cpu"))
    has_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return "bf16" if has_bfloat16 and given.get("sampler", "bf16") == "bf16" else "fp32"


def automatic_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """A value for every automatic setting. `given` includes those that the model has settled."""
    is_on_cpu, precision = torch.device(given.get("device", "cpu")).type == "cpu", choose_precision(given)
    return {
        **_BY_LOSS[given.get("loss", GRPOConfig.loss)],
        "learning_rate": FULL_LEARNING_RATE if given.get("full_weights") else LORA_LEARNING_RATE,
        "eval_every": max(1, given.get("steps", GRPOConfig.steps) // 5),
        "tool_timeout": min(TOOL_TIMEOUT, given.get("timeout") or DEFAULT_TIMEOUT),
        "precision": precision,
        "sampler": precision,
        "gradient_checkpointing": not is_on_cpu,
        "microbatch_tokens": 2048 if is_on_cpu else 8192,
    }


def check_combination(config: GRPOConfig, *, has_env: bool, rank_count: int) -> None:
    """Raise InputError for settings that cannot work together."""
    refuse_idle_settings(vars(config), GRPOConfig, _DEPENDENT_SETTINGS)
    has_reward, bounds = bool(config.reward) or has_env, config.geometric_bounds
    refusals = [
        (
            not (has_reward or config.teacher),
            "There is no reward. Give --reward path/file.py:name, an --env, or a --teacher to distil.",
        ),
        (
            has_reward and config.group_size < 2,
            "group_size (--group-size) is 1, but must be at least 2, since a reward is compared with its group's.",
        ),
        (
            config.dynamic_sampling and not has_reward,
            "--dynamic-sampling compares rewards. Give some, or leave it out.",
        ),
        (bool(config.env_kwargs) and not has_env, "env_kwargs is for an environment, but none is given. Add --env."),
        (
            config.batch_prompts < rank_count,
            f"batch_prompts (--batch-prompts) is {config.batch_prompts}, which leaves some of the {rank_count} ranks "
            "without a prompt. Raise it.",
        ),
        (
            bool(bounds) and not (len(bounds) == 2 and bounds[0] <= 1 <= bounds[1]),
            f"geometric_bounds (--geometric-bounds) is {bounds}, but must be two numbers around 1, as in 0.99,1.01.",
        ),
        (
            config.loss == "cispo" and config.clip_low != 1,
            "cispo clips its weight only from above. Leave --clip-low out.",
        ),
        (
            config.sampler == "int8" and torch.device(config.device).type != "cpu",
            f"The int8 sampler runs on the CPU, but the device is {config.device}. Use --sampler bf16.",
        ),
        (
            config.precision == "bf16" and config.sampler != "bf16",
            f"The {config.sampler} sampler needs float32 weights. Give --precision fp32, or leave --sampler out.",
        ),
        (
            bool(config.server) and config.full_weights,
            "A --server is sent LoRA adapters. Leave --full-weights out, or sample locally.",
        ),
        (
            bool(config.server) and config.sampler != config.precision,
            "--sampler is the local sampler's precision. With --server, leave it out.",
        ),
        (
            bool(config.server) and (config.top_k > 0 or config.top_p < 1),
            "A server does not say which tokens --top-p or --top-k kept, so the trainer could not renormalise over "
            "them, and the gradient would be biased. Leave them out.",
        ),
    ]
    for is_refused, message in refusals:
        if is_refused:
            raise InputError(message)
