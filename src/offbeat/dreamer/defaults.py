"""The automatic choices. Each follows a fixed rule on the preset, the spaces and the budget."""

import math
from dataclasses import replace
from typing import Any

from offbeat import host
from offbeat.dreamer.config import DreamConfig
from offbeat.dreamer.preprocessing import IMAGE_SIZES
from offbeat.dreamer.replay import bytes_a_row
from offbeat.dreamer.spec import SIZES, AgentSpec
from offbeat.envs.images import is_image
from offbeat.envs.layout import Layout
from offbeat.errors import InputError

# For each setting: `cpu`, and `paper`, which is the official one for DeepMind Control from states.
PRESETS: dict[str, tuple[Any, Any]] = {
    "size": ("mini", "1m"),
    "image_size": (32, 64),
    "envs": (4, 16),
    "batch_size": (16, 16),
    "batch_length": (16, 64),
    "imagine_every": (8, 1),
    "paired_dreams": (True, False),
    "train_ratio": (64, 1024),
    "learning_rate": (1e-3, 4e-5),
    "warmup_updates": (100, 1000),
    "learning_starts": (512, 2048),
    "vector_weight": (20.0, 1.0),
    "barrier_coef": (0.001, 0.0),
    "explorer_barrier": (0.004, 0.0),
    "frontier_share": (0.5, 0.0),
}
WITH_IMAGES: dict[str, dict[str, Any]] = {
    "cpu": {"batch_size": 8, "batch_length": 8, "imagine_every": 2, "train_ratio": 24},
    "paper": {"size": "200m", "train_ratio": 256},
}
# Novelty fades once it is met, so the explorer looks less far ahead than the task does.
CPU_EXPLORER_GAMMA = 0.99
LARGEST_REPLAY = {"cpu": 1_000_000, "paper": 5_000_000}
USUAL_STEPS = 30_000
# Compiling takes about as long as it saves on this many updates.
UPDATES_THAT_REPAY_COMPILING = 2000
# The replay, its rows in order, their bytes, and the checkpoint's.
COPIES_WHILE_SAVING = 4


def resolve(config: DreamConfig, obs: Layout, fixed_envs: int | None, *, can_evaluate: bool) -> DreamConfig:
    """Fill in what the user left open. `fixed_envs` is the size of a vector or ready environment."""
    if fixed_envs is not None and config.envs not in (None, fixed_envs):
        raise InputError(f"envs is {config.envs}, but the environment comes as {fixed_envs}. Leave envs out.")
    if config.image_size not in (None, *IMAGE_SIZES):
        raise InputError(f"image_size (--image-size) is {config.image_size}, but must be 16, 32 or 64.")
    preset = config.preset or ("cpu" if config.device == "cpu" else "paper")
    usual = {name: values[preset == "paper"] for name, values in PRESETS.items()}
    usual |= WITH_IMAGES[preset] if any(map(is_image, obs.leaves)) else {}
    usual["explorer_gamma"] = CPU_EXPLORER_GAMMA if preset == "cpu" else config.gamma
    usual |= {
        "preset": preset,
        "steps": 0 if config.updates else USUAL_STEPS,
        # At this preset's rate, a good policy drifts until it fails. An explorer must stay quick.
        "anneal": preset == "cpu" and config.explore != "pure",
        "centre_intrinsic": config.explore == "bonus",
        "precision": "bf16" if config.device.startswith("cuda") else "fp32",
    }
    own: Any = _filled(replace(config, envs=fixed_envs or config.envs), usual)
    if not (own.steps or own.updates):
        raise InputError("steps (--steps) is 0, so there is nothing to do. Give --steps, or --init and --updates.")
    updates = own.updates + own.steps / own.action_repeat * own.train_ratio / (own.batch_size * own.batch_length)
    rest = {"categoricals": SIZES[own.size].categoricals, "classes": SIZES[own.size].classes}
    rest |= {"compile": updates >= UPDATES_THAT_REPAY_COMPILING, "log_every": min(5000, max(100, own.steps // 100))}
    rest["eval_episodes"] = 10
    if own.explore == "pure" and can_evaluate and own.eval_every is None:
        # The task policy never collects, so only this shows its return. Few episodes, since the simulator may be slow.
        rest |= {"eval_every": max(1000, own.steps // 10), "eval_episodes": 2}
    return _filled(own, rest)


def spec_of(config: DreamConfig, obs: Layout, action: Layout) -> AgentSpec:
    own: Any = config  # resolved, so none of these is None
    size = replace(SIZES[own.size], categoricals=own.categoricals, classes=own.classes)
    return AgentSpec(obs, action, size, own.image_size, own.action_repeat)


def replay_capacity(config: DreamConfig, spec: AgentSpec, kept_rows: int = 0, steps_done: int = 0) -> int:
    """Rows for the rest of the run, on top of `kept_rows`, up to the limit. It is refused if that cannot fit."""
    own: Any = config
    least, rows = own.envs * 2 * (own.batch_length + 1), kept_rows + max(0, own.steps - steps_done) // own.action_repeat
    if (own.replay_size or math.inf) < (needed := max(least, own.learning_starts)):
        raise InputError(f"replay_size is {own.replay_size}, but these settings need at least {needed} rows.")
    limit = own.replay_size or LARGEST_REPLAY[own.preset]
    judged, row = own.replay_size or min(limit, rows), bytes_a_row(spec, bool(config.masks))
    if COPIES_WHILE_SAVING * judged * row > (memory := host.memory_bytes()):
        raise InputError(
            f"A replay of {judged:,} rows would take {judged * row / 2**30:,.1f} GiB, and {COPIES_WHILE_SAVING} times "
            f"that while it is saved, but this machine has {memory / 2**30:,.1f} GiB of memory. Give a --replay-size "
            f"under {math.floor(memory / COPIES_WHILE_SAVING / row):,}."
        )
    # Each episode has a row more than it has actions. Room that is never written takes no memory.
    return max(least, min(limit, 2 * rows + least))


def _filled(config: DreamConfig, values: dict[str, Any]) -> DreamConfig:
    return replace(config, **{name: value for name, value in values.items() if getattr(config, name) is None})
