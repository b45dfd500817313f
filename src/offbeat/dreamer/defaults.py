"""The automatic choices. Each follows a fixed rule on the preset, the spaces and the budget."""

import math
from dataclasses import replace
from typing import Any

from offbeat.dreamer import machine
from offbeat.dreamer.config import DreamConfig
from offbeat.dreamer.replay import bytes_a_row
from offbeat.dreamer.senses import IMAGE_SIZES, is_image
from offbeat.dreamer.spec import SIZES, AgentSpec
from offbeat.envs.layout import Layout
from offbeat.errors import InputError

PRESETS: dict[str, dict[str, Any]] = {
    "cpu": {
        **{
            "size": "mini",
            "image_size": 32,
            "envs": 4,
            "batch_size": 16,
            "batch_length": 16,
            "imagine_every": 8,
            "paired_dreams": True,
        },
        **{"train_ratio": 64, "learning_rate": 1e-3, "warmup_updates": 100, "learning_starts": 512},
    },
    # The official settings for DeepMind Control from states.
    "paper": {
        **{
            "size": "1m",
            "image_size": 64,
            "envs": 16,
            "batch_size": 16,
            "batch_length": 64,
            "imagine_every": 1,
            "paired_dreams": False,
        },
        **{"train_ratio": 1024, "learning_rate": 4e-5, "warmup_updates": 1000, "learning_starts": 2048},
    },
}
WITH_IMAGES: dict[str, dict[str, Any]] = {
    "cpu": {"batch_size": 8, "batch_length": 8, "imagine_every": 2, "train_ratio": 24},
    "paper": {"size": "200m", "train_ratio": 256},
}
LARGEST_REPLAY = {"cpu": 1_000_000, "paper": 5_000_000}
USUAL_STEPS = 30_000
# Compiling takes about as long as it saves on this many updates.
UPDATES_THAT_REPAY_COMPILING = 2000
# The replay, its rows in order, and those as the checkpoint's bytes.
COPIES_WHILE_SAVING = 3


def resolve(
    config: DreamConfig, obs: Layout, action: Layout, fixed_envs: int | None, *, can_evaluate: bool
) -> DreamConfig:
    """Fill in what the user left open. `fixed_envs` is the size of a vector or ready environment."""
    if fixed_envs is not None and config.envs not in (None, fixed_envs):
        raise InputError(f"envs is {config.envs}, but the environment comes as {fixed_envs}. Leave envs out.")
    if config.image_size not in (None, *IMAGE_SIZES):
        raise InputError(f"image_size (--image-size) is {config.image_size}, but must be 16, 32 or 64.")
    preset = config.preset or ("cpu" if config.device == "cpu" else "paper")
    usual = PRESETS[preset] | (WITH_IMAGES[preset] if any(map(is_image, obs.leaves)) else {})
    usual |= {
        "preset": preset,
        "steps": 0 if config.updates else USUAL_STEPS,
        "centre_intrinsic": config.explore == "bonus",
        # An explorer that is sure of its way never tries the one action that leads somewhere new.
        "explorer_entropy_coef": 3e-3 if action.n_continuous else 0.05,
    }
    usual |= {"precision": "bfloat16" if config.device.startswith("cuda") else "float32"}
    own: Any = _filled(replace(config, envs=fixed_envs or config.envs), usual)
    if not (own.steps or own.updates):
        raise InputError("steps (--steps) is 0, so there is nothing to do. Give --steps, or --init and --updates.")
    updates = own.updates + own.steps / own.action_repeat * own.train_ratio / (own.batch_size * own.batch_length)
    rest = {"categoricals": SIZES[own.size].categoricals, "classes": SIZES[own.size].classes}
    rest |= {"compile": updates >= UPDATES_THAT_REPAY_COMPILING, "log_every": min(5000, max(100, own.steps // 100))}
    if own.explore == "pure" and can_evaluate:  # the task policy never collects, so only this shows its return
        rest["eval_every"] = max(1000, own.steps // 10)
    return _filled(own, rest)


def spec_of(config: DreamConfig, obs: Layout, action: Layout) -> AgentSpec:
    own: Any = config  # resolved, so none of these is None
    size = replace(SIZES[own.size], categoricals=own.categoricals, classes=own.classes)
    return AgentSpec(obs, action, size, own.image_size, own.action_repeat)


def replay_capacity(config: DreamConfig, spec: AgentSpec, kept_rows: int = 0) -> int:
    """Rows for the whole run, on top of `kept_rows`, up to the limit. It is refused if that cannot fit."""
    own: Any = config
    least, rows = own.envs * 2 * (own.batch_length + 1), kept_rows + own.steps // own.action_repeat
    if (own.replay_size or math.inf) < (needed := max(least, own.learning_starts)):
        raise InputError(f"replay_size is {own.replay_size}, but these settings need at least {needed} rows.")
    limit = own.replay_size or LARGEST_REPLAY[own.preset]
    judged, row = own.replay_size or min(limit, rows), bytes_a_row(spec)
    if COPIES_WHILE_SAVING * judged * row > (memory := machine.memory_bytes()):
        raise InputError(
            f"A replay of {judged:,} rows would take {judged * row / 2**30:,.1f} GiB, and {COPIES_WHILE_SAVING} times "
            f"that while it is saved, but this machine has {memory / 2**30:,.1f} GiB of memory. Give a --replay-size "
            f"under {math.floor(memory / COPIES_WHILE_SAVING / row):,}."
        )
    # Each episode has a row more than it has actions. Room that is never written takes no memory.
    return max(least, min(limit, 2 * rows + least))


def _filled(config: DreamConfig, values: dict[str, Any]) -> DreamConfig:
    return replace(config, **{name: value for name, value in values.items() if getattr(config, name) is None})
