"""The automatic choices. Each follows a fixed rule on the preset, the spaces and the budget."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from offbeat import host
from offbeat.dreamer.config import DreamerConfig
from offbeat.dreamer.preprocessing import IMAGE_SIZES
from offbeat.dreamer.replay import bytes_a_row
from offbeat.dreamer.spec import SIZES, AgentSpec
from offbeat.envs.images import is_image
from offbeat.envs.layout import Layout
from offbeat.errors import InputError
from offbeat.settings import resolve_config

PRESETS: dict[str, dict[str, Any]] = {
    "cpu": {
        "size": "mini",
        "image_size": 32,
        "envs": 4,
        "batch_size": 16,
        "batch_length": 16,
        "imagine_every": 8,
        "paired_dreams": True,
        "train_ratio": 64,
        "learning_rate": 1e-3,
        "warmup_updates": 100,
        "learning_starts": 512,
        "vector_weight": 20.0,
        "barrier_coef": 0.001,
        "explorer_barrier": 0.004,
        "frontier_share": 0.5,
    },
    # The official settings for DeepMind Control from states.
    "paper": {
        "size": "1m",
        "image_size": 64,
        "envs": 16,
        "batch_size": 16,
        "batch_length": 64,
        "imagine_every": 1,
        "paired_dreams": False,
        "train_ratio": 1024,
        "learning_rate": 4e-5,
        "warmup_updates": 1000,
        "learning_starts": 2048,
        "vector_weight": 1.0,
        "barrier_coef": 0.0,
        "explorer_barrier": 0.0,
        "frontier_share": 0.0,
    },
}
IMAGE_PRESETS: dict[str, dict[str, Any]] = {
    "cpu": {"batch_size": 8, "batch_length": 8, "imagine_every": 2, "train_ratio": 24},
    "paper": {"size": "200m", "train_ratio": 256},
}
# Novelty fades once it is met, so the explorer looks less far ahead than the task does.
CPU_EXPLORER_GAMMA = 0.99
LARGEST_REPLAY = {"cpu": 1_000_000, "paper": 5_000_000}
DEFAULT_STEPS = 30_000
# Compiling takes about as long as it saves on this many updates.
UPDATES_THAT_REPAY_COMPILING = 2000
# The replay, its rows in order, their bytes, and the checkpoint's.
COPIES_WHILE_SAVING = 4


def resolve(
    given: Mapping[str, Any], obs: Layout, fixed_envs: int | None = None, *, can_evaluate: bool
) -> DreamerConfig:
    """Layer the user's settings over the automatic ones. `fixed_envs` is the size of a vector or ready environment."""
    if fixed_envs is not None and given.get("envs", fixed_envs) != fixed_envs:
        raise InputError(f"envs is {given['envs']}, but the environment comes as {fixed_envs}. Leave envs out.")
    if "image_size" in given and given["image_size"] not in IMAGE_SIZES:
        raise InputError(f"image_size (--image-size) is {given['image_size']}, but must be 16, 32 or 64.")
    device, explore = given.get("device", DreamerConfig.device), given.get("explore", DreamerConfig.explore)
    pretraining_updates = given.get("updates", DreamerConfig.updates)
    preset = given.get("preset", "cpu" if device == "cpu" else "paper")

    values = {
        **PRESETS[preset],
        **(IMAGE_PRESETS[preset] if any(map(is_image, obs.leaves)) else {}),
        "preset": preset,
        "steps": 0 if pretraining_updates else DEFAULT_STEPS,
        # At the CPU preset's learning rate, a good policy drifts until it fails. An explorer must stay quick.
        "anneal": preset == "cpu" and explore != "pure",
        "explorer_gamma": CPU_EXPLORER_GAMMA if preset == "cpu" else given.get("gamma", DreamerConfig.gamma),
        "centre_intrinsic": explore == "bonus",
        "precision": "bf16" if device.startswith("cuda") else "fp32",
        **given,
    }
    steps, size = values["steps"], SIZES[values["size"]]
    if not (steps or pretraining_updates):
        raise InputError("steps (--steps) is 0, so there is nothing to do. Give --steps, or --init and --updates.")

    decisions = steps / values.get("action_repeat", DreamerConfig.action_repeat)
    updates = pretraining_updates + decisions * values["train_ratio"] / (values["batch_size"] * values["batch_length"])
    derived = {
        "categoricals": size.categoricals,
        "classes": size.classes,
        "compile": updates >= UPDATES_THAT_REPAY_COMPILING,
        "log_every": min(5000, max(100, steps // 100)),
        "eval_every": 0,
        "eval_episodes": 10,
    }
    if explore == "pure" and can_evaluate and "eval_every" not in given:
        # The task policy never collects, so only this shows its return. Few episodes, since the simulator may be slow.
        derived |= {"eval_every": max(1000, steps // 10), "eval_episodes": 2}
    return resolve_config(DreamerConfig, derived, values, {"envs": fixed_envs or values["envs"]})


def agent_spec(config: DreamerConfig, obs: Layout, action: Layout) -> AgentSpec:
    size = replace(SIZES[config.size], categoricals=config.categoricals, classes=config.classes)
    return AgentSpec(obs, action, size, config.image_size, config.action_repeat)


def replay_capacity(config: DreamerConfig, spec: AgentSpec, kept_rows: int = 0, steps_done: int = 0) -> int:
    """Rows for the rest of the run, on top of `kept_rows`, up to the limit. It is refused if that cannot fit."""
    least, rows = (
        config.envs * 2 * (config.batch_length + 1),
        kept_rows + max(0, config.steps - steps_done) // config.action_repeat,
    )
    if (config.replay_size or math.inf) < (needed := max(least, config.learning_starts)):
        raise InputError(f"replay_size is {config.replay_size}, but these settings need at least {needed} rows.")
    limit = config.replay_size or LARGEST_REPLAY[config.preset]
    judged, row = config.replay_size or min(limit, rows), bytes_a_row(spec, bool(config.masks))
    if COPIES_WHILE_SAVING * judged * row > (memory := host.memory_bytes()):
        raise InputError(
            f"A replay of {judged:,} rows would take {judged * row / 2**30:,.1f} GiB, and {COPIES_WHILE_SAVING} times "
            f"that while it is saved, but this machine has {memory / 2**30:,.1f} GiB of memory. Give a --replay-size "
            f"under {math.floor(memory / COPIES_WHILE_SAVING / row):,}."
        )
    # Each episode has a row more than it has actions. Room that is never written takes no memory.
    return max(least, min(limit, 2 * rows + least))
