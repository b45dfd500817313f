"""DreamerV3's automatic settings. Each follows a fixed rule on the preset, the spaces and the number of steps."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from offbeat import host
from offbeat.dreamer.config import DreamerConfig
from offbeat.dreamer.preprocessing import IMAGE_SIZES
from offbeat.dreamer.replay import bytes_per_step
from offbeat.dreamer.spec import SIZES, AgentSpec
from offbeat.envs.layout import Layout, is_image
from offbeat.errors import InputError
from offbeat.exploration.bonus import EXPLORER_GAMMA, STATE_LIMITS, suits_state_ensemble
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
        "explorer_barrier": 0.006,
        "frontier_share": 0.5,
        "noise_hold": 16,
        "mode_share": 0.5,
        "gamma": 0.99,
        "entropy_coef": 2e-3,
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
        "noise_hold": 1,
        "mode_share": 0.0,
        "gamma": 1 - 1 / 333,
        "entropy_coef": 3e-4,
    },
}
IMAGE_PRESETS: dict[str, dict[str, Any]] = {
    "cpu": {"batch_size": 8, "batch_length": 8, "imagine_every": 2, "train_ratio": 24},
    "paper": {"size": "200m", "train_ratio": 256},
}
MAX_REPLAY_SIZE = {"cpu": 1_000_000, "paper": 5_000_000}
DEFAULT_STEPS = 30_000
MIN_STEPS_FOR_WORKERS = 5000
# Beyond this, the matrix products are large enough for torch to share among many cores, which the fused engine cannot.
MAX_FUSED_HIDDEN_WIDTH = 64
# Compiling takes about as long as it saves on this many updates.
MIN_UPDATES_TO_COMPILE = 2000
# The replay buffer, its steps in order, their serialised bytes, and the checkpoint's bytes.
COPIES_WHILE_SAVING = 4


def resolve(
    given: Mapping[str, Any], obs: Layout, fixed_envs: int | None = None, *, can_evaluate: bool
) -> DreamerConfig:
    """Layer the user's settings over the automatic ones. `fixed_envs` is the size of a vector or ready environment."""
    if fixed_envs is not None and given.get("envs", fixed_envs) != fixed_envs:
        raise InputError(f"envs is {given['envs']}, but the environment comes as {fixed_envs}. Leave envs out.")
    if "image_size" in given and given["image_size"] not in IMAGE_SIZES:
        raise InputError(f"image_size (--image-size) is {given['image_size']}, but must be 16, 32 or 64.")

    device = given.get("device", DreamerConfig.device)
    explore = given.get("explore", DreamerConfig.explore)
    pretraining_updates = given.get("updates", DreamerConfig.updates)
    preset = given.get("preset", "cpu" if device == "cpu" else "paper")
    has_ensemble_size = given.get("ensemble_size", DreamerConfig.ensemble_size) != DreamerConfig.ensemble_size

    values = {
        **PRESETS[preset],
        **(IMAGE_PRESETS[preset] if any(map(is_image, obs.leaves)) else {}),
        "preset": preset,
        "steps": 0 if pretraining_updates else DEFAULT_STEPS,
        # At the CPU preset's learning rate, a good policy drifts until it fails. An explorer must keep adapting.
        "anneal": preset == "cpu" and explore != "pure",
        "explorer_gamma": EXPLORER_GAMMA if preset == "cpu" else given.get("gamma", PRESETS[preset]["gamma"]),
        "ensemble": "states" if preset == "cpu" and suits_state_ensemble(obs) and not has_ensemble_size else "latent",
        "workers": 0,
        "precision": "bf16" if device.startswith("cuda") else "fp32",
        **given,
    }
    steps, size = values["steps"], SIZES[values["size"]]
    if values["ensemble"] == "states" and has_ensemble_size:
        raise InputError("ensemble_size applies only with --ensemble latent. Give that, or leave it out.")
    if values["ensemble"] == "states" and not suits_state_ensemble(obs):
        raise InputError(f"The ensemble over states reads {STATE_LIMITS}. Use --ensemble latent.")
    if not (steps or pretraining_updates):
        raise InputError(
            "steps (--steps) is 0, so there is nothing to do. Give --steps, or --updates with --init or --demos."
        )

    decisions = steps / values.get("action_repeat", DreamerConfig.action_repeat)
    steps_per_batch = values["batch_size"] * values["batch_length"]
    updates = pretraining_updates + decisions * values["train_ratio"] / steps_per_batch
    engine = _choose_engine(values, device)
    derived = {
        "engine": engine,
        "categoricals": size.categoricals,
        "classes": size.classes,
        "compile": engine == "torch" and updates >= MIN_UPDATES_TO_COMPILE,
        "log_every": min(5000, max(100, steps // 100)),
        "eval_every": 0,
        "eval_episodes": 10,
    }
    if explore == "pure" and can_evaluate and "eval_every" not in given:
        # The task policy never collects, so only this shows its return. Few episodes, since the simulator may be slow.
        derived |= {"eval_every": max(1000, steps // 10), "eval_episodes": 2}
    return resolve_config(DreamerConfig, derived, values, {"envs": fixed_envs or values["envs"]})


def _choose_engine(values: Mapping[str, Any], device: str) -> str:
    """The fused engine for small networks wherever it can run, unless the user has chosen."""
    obstacles = {
        f"device is {device!r}": device != "cpu",
        "precision is bf16": values["precision"] != "fp32",
        "compile is on": values.get("compile"),
    }
    obstacle = next((reason for reason, applies in obstacles.items() if applies), None)
    if values.get("engine") == "fused" and obstacle:
        raise InputError(f"The fused engine runs Numba kernels in fp32 on the CPU, but {obstacle}. Use --engine torch.")
    is_small = SIZES[values["size"]].hidden <= MAX_FUSED_HIDDEN_WIDTH
    return str(values.get("engine", "fused" if is_small and not obstacle else "torch"))


def agent_spec(config: DreamerConfig, obs: Layout, action: Layout) -> AgentSpec:
    """The agent that these settings give for these spaces."""
    size = replace(SIZES[config.size], categoricals=config.categoricals, classes=config.classes)
    return AgentSpec(obs, action, size, config.image_size, config.action_repeat)


def replay_limit(config: DreamerConfig) -> int:
    return config.replay_size or MAX_REPLAY_SIZE[config.preset]


def replay_capacity(config: DreamerConfig, spec: AgentSpec, stored_steps: int = 0, steps_done: int = 0) -> int:
    """The replay buffer's capacity: room for `stored_steps` and for the rest of the run, up to the limit.

    Raises InputError if `replay_size` is too small for the settings, or the buffer too large for the memory.
    """
    min_capacity = config.envs * 2 * (config.batch_length + 1)
    min_replay_size = max(min_capacity, config.learning_starts)
    if config.replay_size and config.replay_size < min_replay_size:
        raise InputError(
            f"replay_size is {config.replay_size}, but these settings need at least {min_replay_size} steps."
        )

    limit = replay_limit(config)
    expected_steps = stored_steps + max(0, config.steps - steps_done) // config.action_repeat
    _check_memory(config.replay_size or min(limit, expected_steps), bytes_per_step(spec, bool(config.masks)))
    # An episode has one step more than it has actions, so at most twice as many. Unwritten room takes no memory.
    return max(min_capacity, min(limit, 2 * expected_steps + min_capacity))


def _check_memory(steps: int, step_bytes: int) -> None:
    memory = host.memory_bytes()
    if COPIES_WHILE_SAVING * steps * step_bytes > memory:
        raise InputError(
            f"A replay buffer of {steps:,} steps would take {steps * step_bytes / 2**30:,.1f} GiB, and "
            f"{COPIES_WHILE_SAVING} times that while it is saved, but this machine has {memory / 2**30:,.1f} GiB of "
            f"memory. Give a --replay-size under {math.floor(memory / COPIES_WHILE_SAVING / step_bytes):,}."
        )
