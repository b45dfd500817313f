"""PPO's automatic settings. Each follows a fixed rule on the spaces, the number of steps and the number of cores."""

import math
from collections.abc import Mapping
from typing import Any

from offbeat.envs.sources import EnvSource
from offbeat.errors import InputError
from offbeat.host import usable_cores
from offbeat.policies.spec import PolicySpec, resolved_network_settings
from offbeat.ppo.config import PPOConfig
from offbeat.sampling.workers import why_not_in_workers
from offbeat.settings import resolve_config

Given = Mapping[str, Any]
"""The settings that the user gave, checked."""

BASE_LEARNING_RATE = 3e-4
SEQUENCE_LENGTH = 16
# Beyond this, a network's matrix products are large enough for torch to share among many cores.
MAX_FUSED_ACTOR_PARAMETERS = 500_000
# Steps in a run, and transitions in a rollout. Workers take a second to start and a millisecond an update.
# Gymnasium's own tasks earn that back late; other simulators are presumed ten times slower.
WORKERS_PAY_FROM = {"gymnasium": (200_000, 1024), "other": (20_000, 128)}
# For Box actions, a policy that already works affords larger updates, and a warm critic a lower lambda. The higher
# discount keeps it from trading its balance for speed.
CONTINUOUS_WARM_START = {"learning_rate": 6e-4, "target_kl": 0.04, "gamma": 0.995, "gae_lambda": 0.9}
NO_WARM_START = {"warmup_steps": 0, "hold_steps": 0, "averaged_updates": 1}


def resolve(given: Given, source: EnvSource, spec: PolicySpec, fixed_envs: int | None = None) -> PPOConfig:
    """Layer the user's settings over the automatic ones. `fixed_envs` is the size of a vector or ready environment."""
    steps = given.get("steps", PPOConfig.steps)
    has_images = bool(spec.preprocessor.image_fields)
    is_discrete = not spec.action.n_continuous
    envs, rollout_steps = _rollout_shape(given, steps, has_images, fixed_envs, source.name)
    batch_size = envs * rollout_steps
    minibatches = 4 if has_images or spec.memory else 16
    # A short run has few updates, so each must go further. A categorical policy that does so soon stops exploring.
    short_run_factor = min(3.0, max(1.0, math.sqrt(1e6 / steps)))
    learning_rate = BASE_LEARNING_RATE if is_discrete else round(BASE_LEARNING_RATE * math.sqrt(short_run_factor), 5)

    automatic = {
        "correction": "token_tis" if given.get("lag") else "none",
        "epochs": 4 if has_images else 10,
        "minibatch_size": max(128, math.ceil(batch_size / minibatches)),
        "learning_rate": learning_rate,
        "critic_learning_rate": given.get("learning_rate", round(BASE_LEARNING_RATE * short_run_factor, 5)),
        "critic_max_grad_norm": given.get("max_grad_norm", PPOConfig.max_grad_norm),
        "gamma": 0.997 if is_discrete and not has_images and steps >= 200_000 else 0.99,
        # On a Gaussian the bonus only inflates the noise, which the learned standard deviation already controls.
        "entropy_coef": 0.01 if is_discrete else 0.0,
        "eval_every": 0,
        "sequence_length": SEQUENCE_LENGTH,
        **(_warm_start_defaults(steps, batch_size, is_discrete) if given.get("init") else NO_WARM_START),
    }
    settled = {
        "envs": envs,
        "rollout_steps": rollout_steps,
        "workers": _choose_workers(given, source, spec, steps, envs, batch_size, can_split=fixed_envs is None),
        "engine": _choose_engine(given, spec),
        **resolved_network_settings(spec),
    }
    return resolve_config(PPOConfig, automatic, given, settled)


def _rollout_shape(
    given: Given, steps: int, has_images: bool, fixed_envs: int | None, env_name: str
) -> tuple[int, int]:
    """The number of environments, and the steps of each in a rollout."""
    if fixed_envs is not None and given.get("envs", fixed_envs) != fixed_envs:
        raise InputError(f"envs is {given['envs']}, but {env_name} comes as {fixed_envs}. Leave envs out.")
    # A power of two that gives a run about 400 updates. Fewer than 512 transitions make too noisy a gradient.
    batch_size = min(1024 if has_images else 4096, max(512, 2 ** round(math.log2(steps / 400))))
    envs = fixed_envs or given.get("envs") or max(8 if batch_size < 2048 else 16, given.get("workers") or 0)
    rollout_steps = given.get("rollout_steps") or max(16, math.ceil(batch_size / envs))
    return envs, min(rollout_steps, math.ceil(steps / envs))


def _warm_start_defaults(steps: int, batch_size: int, is_discrete: bool) -> dict[str, float]:
    updates = steps // batch_size
    return {
        "warmup_steps": min(20_000, steps // 2, max(4 * batch_size, steps // 20)),
        "hold_steps": steps // 4,
        "averaged_updates": min(20, max(1, updates // 16)),
        **({} if is_discrete else CONTINUOUS_WARM_START),
    }


def _choose_engine(given: Given, spec: PolicySpec) -> str:
    engine, device = given.get("engine", PPOConfig.engine), given.get("device", PPOConfig.device)
    if engine == "fused" and device != "cpu":
        raise InputError(f"The fused engine runs on the CPU, but device is {device!r}. Use --engine torch.")
    if engine == "fused" and spec.has_trunk:
        raise InputError("The fused engine has no images, memory or encoder. Use --engine torch, or leave it out.")
    if engine != "auto":
        return engine
    parameters = sum(math.prod(shape) for shape in spec.shapes("actor").values())
    return "fused" if device == "cpu" and not spec.has_trunk and parameters <= MAX_FUSED_ACTOR_PARAMETERS else "torch"


def _choose_workers(
    given: Given, source: EnvSource, spec: PolicySpec, steps: int, envs: int, batch_size: int, *, can_split: bool
) -> int | None:
    """None leaves it to the size of a Ray cluster."""
    workers, uses_ray = given.get("workers"), given.get("ray") is not None
    if workers == 0 and not uses_ray:
        return 0
    obstacle = why_not_in_workers(source, spec.encoder)
    if obstacle is None and not can_split:
        obstacle = "a vector environment cannot be split"
    if uses_ray and (obstacle or workers == 0):
        raise InputError(f"ray runs the environments in workers, but {obstacle or 'workers is 0'}. Use --ray none.")

    if workers is not None:
        if obstacle:
            raise InputError(f"workers is {workers}, but {obstacle}. Use --workers 0.")
        if workers > envs:
            raise InputError(f"workers is {workers}, but envs is only {envs}. Each worker needs one.")
        return workers
    if uses_ray:
        return None

    one_a_core = min(usable_cores(), envs)
    min_steps, min_batch_size = WORKERS_PAY_FROM["gymnasium" if source.is_part_of_gymnasium else "other"]
    is_long_enough = steps >= min_steps and batch_size >= min_batch_size
    workers_pay = is_long_enough and one_a_core > 1 and not source.is_envpool  # envpool has threads of its own
    return one_a_core if not obstacle and (workers_pay or given.get("lag")) else 0
