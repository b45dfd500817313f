"""The automatic settings that SAC and DQN share. Each follows a fixed rule on the spaces, the steps and the cores."""

import math
from typing import Any

from offbeat.envs.probe import EnvProbe
from offbeat.envs.sources import EnvSource
from offbeat.errors import InputError
from offbeat.host import memory_bytes
from offbeat.policies.spec import PolicySpec
from offbeat.training.devices import choose_on_device
from offbeat.training.placement import Given, check_env_count, choose_engine, choose_workers, whole_copies

ENVS = 4
STEPS_PER_COPY = 250
TRANSITIONS_PER_ROLLOUT = 32
MAX_REPLAY_SIZE, MAX_REPLAY_BYTES = 1_000_000, 2**31
# Gymnasium's own tasks take far less time than the updates. Another simulator may be slow.
MIN_STEPS_FOR_WORKERS = 2000
_MIN_GOAL_HORIZON, _MAX_GOAL_HORIZON, _USUAL_GOAL_HORIZON = 20, 100, 50


def learning_defaults(given: Given, source: EnvSource, spec: PolicySpec, usual_ratio: float) -> dict[str, Any]:
    """The automatic settings of the updates. `usual_ratio` is the algorithm's `update_ratio` for 100,000 steps."""
    steps, has_images = given["steps"], bool(spec.preprocessor.image_fields)
    # A short run has time to spare for its few transitions, and a very long one has transitions to spare.
    ratio_factor = min(4.0, max(50_000 / steps, min(1.0, 1e6 / steps)))
    return {
        "hold_steps": steps // 4 if given.get("init") else 0,
        "learning_starts": min(5000, steps // 20),
        "update_ratio": 0.25 if has_images else float(f"{usual_ratio * ratio_factor:.2g}"),
        "batch_size": 32 if has_images else 128,
        "learning_rate": 3e-4 if has_images else 1e-3,
        "gamma": _goal_discount(source) if given.get("her") else 0.99,
        "log_every": max(1, min(500, steps // 100), steps // 2000),
    }


def settle_collection(
    given: Given, source: EnvSource, spec: PolicySpec, probe: EnvProbe, row_bytes: int
) -> dict[str, Any]:
    """The environments, workers, engine and replay buffer, with any that are `given` checked against the others."""
    fixed_envs, agents = probe.fixed_envs, probe.agents
    check_env_count(given, fixed_envs, source.name)
    steps = given["steps"]
    envs = whole_copies(fixed_envs or given.get("envs") or max(ENVS, agents * (given.get("workers") or 0)), agents)
    rollout_steps = given.get("rollout_steps") or math.ceil(TRANSITIONS_PER_ROLLOUT / envs)
    is_long = steps >= MIN_STEPS_FOR_WORKERS and not source.is_part_of_gymnasium
    engine = choose_engine(given, spec)
    # Each step of a rollout may also bring a final observation.
    min_replay_size = envs * (2 * rollout_steps + spec.preprocessor.frames + 2)
    return {
        "envs": envs,
        "rollout_steps": rollout_steps,
        "workers": choose_workers(
            given, source, spec.encoder, envs // agents, can_split=fixed_envs is None, is_long_enough=is_long
        ),
        "engine": engine,
        "on_device": choose_on_device(given, spec, probe, engine),
        "replay_size": _replay_size(given.get("replay_size"), min_replay_size, row_bytes),
    }


def _goal_discount(source: EnvSource) -> float:
    """A goal must be reached within an episode, and a longer horizon only blurs the difference that a step makes."""
    return round(1 - 1 / min(_MAX_GOAL_HORIZON, max(_MIN_GOAL_HORIZON, source.time_limit or _USUAL_GOAL_HORIZON)), 3)


def _replay_size(given_size: int | None, min_size: int, row_bytes: int) -> int:
    memory = memory_bytes()
    size = given_size or max(min_size, min(MAX_REPLAY_SIZE, int(min(MAX_REPLAY_BYTES, memory / 2) / row_bytes)))
    if size < min_size:
        raise InputError(
            f"replay_size (--replay-size) is {size:,}, but must be at least {min_size:,} to hold a rollout. Raise it, "
            "or lower --envs or --rollout-steps."
        )
    if size * row_bytes > memory:
        raise InputError(
            f"A replay buffer of {size:,} observations takes {size * row_bytes / 1e9:,.1f} GB, but this machine has "
            f"{memory / 1e9:,.1f} GB of memory. Lower --replay-size: {int(memory / 2 / row_bytes):,} would take half."
        )
    return size
