"""The automatic choices. Each follows a fixed rule on the spaces, the budget and the core count."""

import math
from dataclasses import replace
from typing import Literal, TypeVar

from offbeat.envs.sources import EnvSource
from offbeat.errors import InputError
from offbeat.host import usable_cores
from offbeat.policies.building import resolved_by
from offbeat.policies.spec import PolicySpec
from offbeat.ppo.config import PPOConfig
from offbeat.sampling.workers import why_not_in_workers

Value = TypeVar("Value")

# Beyond this, a network's matrix products are large enough for torch to share among many cores.
LARGEST_FUSED_ACTOR = 500_000
# Steps in a run, and rows in a rollout. Workers take a second to start and a millisecond an update.
# Gymnasium's own tasks earn that back late; other simulators are presumed ten times slower.
WORKERS_PAY_FROM = {"gymnasium": (200_000, 1024), "other": (20_000, 128)}
# For Box actions, a policy that already works affords longer steps, and a warm critic shorter traces. The longer
# horizon keeps it from trading its balance for speed.
LEARNING_RATE_FROM_A_POLICY = 6e-4
FROM_A_POLICY = {"target_kl": 0.04, "gamma": 0.995, "gae_lambda": 0.9}
SEQUENCE_LENGTH = 16


def resolve(config: PPOConfig, source: EnvSource, spec: PolicySpec, fixed_envs: int | None) -> PPOConfig:
    """Fill in what the user left open. `fixed_envs` is the size of a vector or ready environment."""
    if fixed_envs is not None and config.envs not in (None, fixed_envs):
        raise InputError(f"envs is {config.envs}, but {source.name} comes as {fixed_envs}. Leave envs out.")
    has_images = bool(spec.preprocessor.image_fields)
    config, rows = resolved_by(config, spec, SEQUENCE_LENGTH), _rollout_rows(config.steps, has_images)
    envs = fixed_envs or config.envs or max(8 if rows < 2048 else 16, config.workers or 0)
    rollout_steps = min(config.rollout_steps or max(16, math.ceil(rows / envs)), math.ceil(config.steps / envs))
    rows = envs * rollout_steps
    is_discrete = not spec.action.n_continuous
    # A short run has few updates, so each must go further. A categorical that does so soon stops exploring.
    brevity = min(3.0, max(1.0, math.sqrt(1e6 / config.steps)))
    if is_discrete:
        usual_learning_rate = 3e-4
    else:
        usual_learning_rate = LEARNING_RATE_FROM_A_POLICY if config.init else round(3e-4 * math.sqrt(brevity), 5)
    learning_rate = _given(config.learning_rate, usual_learning_rate)
    critic_learning_rate = _given(config.learning_rate, round(3e-4 * brevity, 5))
    if config.init is not None:
        warmup_steps = _given(config.warmup_steps, min(20_000, config.steps // 2, max(4 * rows, config.steps // 20)))
        averaged = _given(config.averaged_updates, min(20, max(1, config.steps // rows // 16)))
        hold_steps = _given(config.hold_steps, config.steps // 4)
        config = replace(config, warmup_steps=warmup_steps, hold_steps=hold_steps, averaged_updates=averaged)
    return replace(
        config,
        envs=envs,
        workers=choose_workers(config, source, spec, envs, rows, splittable=fixed_envs is None),
        engine=choose_engine(config, spec),
        rollout_steps=rollout_steps,
        correction=config.correction or ("token_tis" if config.lag else "none"),
        epochs=config.epochs or (4 if has_images else 10),
        minibatch_size=config.minibatch_size or max(128, math.ceil(rows / (4 if has_images or spec.memory else 16))),
        learning_rate=learning_rate,
        critic_learning_rate=_given(config.critic_learning_rate, critic_learning_rate),
        critic_max_grad_norm=_given(config.critic_max_grad_norm, config.max_grad_norm),
        gamma=_given(config.gamma, 0.997 if is_discrete and not has_images and config.steps >= 200_000 else 0.99),
        # On a Gaussian the bonus only inflates the noise, which the learned deviation already controls.
        entropy_coef=_given(config.entropy_coef, 0.01 if is_discrete else 0.0),
    )


def choose_engine(config: PPOConfig, spec: PolicySpec) -> Literal["fused", "torch"]:
    if config.engine == "fused" and config.device != "cpu":
        raise InputError(f"The fused engine runs on the CPU, but device is {config.device!r}. Use --engine torch.")
    if config.engine == "fused" and spec.has_trunk:
        raise InputError("The fused engine has no images, memory or encoder. Use --engine torch, or leave it out.")
    if config.engine != "auto":
        return config.engine
    parameters = sum(math.prod(shape) for shape in spec.shapes("actor").values())
    return "fused" if config.device == "cpu" and not spec.has_trunk and parameters <= LARGEST_FUSED_ACTOR else "torch"


def choose_workers(
    config: PPOConfig, source: EnvSource, spec: PolicySpec, envs: int, rows: int, *, splittable: bool
) -> int | None:
    """None leaves it to the size of a Ray cluster."""
    if config.workers == 0 and config.ray is None:
        return 0
    obstacle = why_not_in_workers(source, spec.encoder) or (
        None if splittable else "a vector environment cannot be split"
    )
    if config.ray is not None and (obstacle or config.workers == 0):
        raise InputError(f"ray runs the environments in workers, but {obstacle or 'workers is 0'}. Use --ray none.")
    if config.workers is None:
        fewest_steps, fewest_rows = WORKERS_PAY_FROM["gymnasium" if source.is_part_of_gymnasium else "other"]
        workers = min(usable_cores(), envs)
        # envpool has threads of its own.
        they_pay = config.steps >= fewest_steps and rows >= fewest_rows and workers > 1 and not source.is_envpool
        return None if config.ray is not None else workers if not obstacle and (they_pay or config.lag) else 0
    if obstacle:
        raise InputError(f"workers is {config.workers}, but {obstacle}. Use --workers 0.")
    if config.workers > envs:
        raise InputError(f"workers is {config.workers}, but envs is only {envs}. Each worker needs one.")
    return config.workers


def _rollout_rows(steps: int, has_images: bool) -> int:
    """A power of two that gives a run about 400 updates. Fewer than 512 rows make too noisy a gradient."""
    return min(1024 if has_images else 4096, max(512, 2 ** round(math.log2(steps / 400))))


def _given(value: Value | None, default: Value) -> Value:
    return default if value is None else value
