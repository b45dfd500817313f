"""PPO's automatic settings. Each follows a fixed rule on the spaces, the number of steps and the number of cores."""

import math
from typing import Any

from offbeat.envs.probe import EnvProbe
from offbeat.envs.sources import EnvSource
from offbeat.errors import InputError
from offbeat.policies.spec import PolicySpec, resolved_network_settings
from offbeat.ppo.config import PPOConfig
from offbeat.ranks import ALONE, Ranks
from offbeat.settings import resolve_config
from offbeat.training.devices import choose_on_device
from offbeat.training.method import Range, SearchSpace
from offbeat.training.placement import (
    Given,
    check_env_count,
    choose_engine,
    choose_workers,
    default_steps,
    whole_copies,
)

BASE_LEARNING_RATE = 3e-4
SEQUENCE_LENGTH = 16
STEPS_PER_COPY = 2000
LONG_ROLLOUT = 48
# Steps in a run, and transitions in a rollout. Workers take a second to start and a millisecond an update.
# Gymnasium's own tasks earn that back late; other simulators are presumed ten times slower.
WORKERS_PAY_FROM = {"gymnasium": (200_000, 1024), "other": (20_000, 128)}
# For Box actions, a policy that already works affords larger updates, and a warm critic a lower lambda. The higher
# discount keeps it from trading its balance for speed.
CONTINUOUS_WARM_START = {"learning_rate": 6e-4, "target_kl": 0.04, "gamma": 0.995, "gae_lambda": 0.9}
NO_WARM_START = {"warmup_steps": 0, "hold_steps": 0, "averaged_updates": 1}


def resolve(
    given: Given, source: EnvSource, spec: PolicySpec, probe: EnvProbe | None = None, ranks: Ranks = ALONE
) -> PPOConfig:
    """Layer the user's settings over the automatic ones. Numbers of environments and transitions count all ranks'."""
    probe = probe or EnvProbe(spec.obs, spec.action, fixed_envs=None, has_masks=False)
    fixed_envs, agents = probe.fixed_envs and probe.fixed_envs * ranks.count, probe.agents
    given = {"steps": default_steps(given, fixed_envs, STEPS_PER_COPY), **given}
    steps = given["steps"]
    has_images = bool(spec.preprocessor.image_fields)
    is_discrete = not spec.action.n_continuous
    envs, rollout_steps = _rollout_shape(given, steps, has_images, fixed_envs, agents, ranks.count, source.name)
    batch_size = envs * rollout_steps
    minibatches = 4 if has_images or spec.memory else 16
    # A short run has few updates, so each must go further. A categorical policy that does so soon stops exploring.
    short_run_factor = min(3.0, max(1.0, math.sqrt(1e6 / steps)))
    learning_rate = BASE_LEARNING_RATE if is_discrete else round(BASE_LEARNING_RATE * math.sqrt(short_run_factor), 5)

    automatic: dict[str, Any] = {
        "correction": "token_tis" if given.get("lag") else "none",
        "epochs": 4 if has_images else 10,
        "minibatch_size": min(1024, max(128, math.ceil(batch_size / minibatches))),
        "learning_rate": learning_rate,
        "critic_learning_rate": given.get("learning_rate", round(BASE_LEARNING_RATE * short_run_factor, 5)),
        "critic_max_grad_norm": given.get("max_grad_norm", PPOConfig.max_grad_norm),
        "gamma": 0.997 if is_discrete and not has_images and steps >= 200_000 else 0.99,
        **_entropy_defaults(given, spec, updates=steps / batch_size),
        "time_baseline": _suits_time_baseline(given, envs, rollout_steps, fixed_envs, agents),
        **({"target_kl": None} if given.get("desired_kl") else {}),
        "sequence_length": SEQUENCE_LENGTH,
        **(_warm_start_defaults(steps, batch_size, is_discrete) if given.get("init") else NO_WARM_START),
    }
    engine = choose_engine(given, spec)
    min_steps, min_batch_size = WORKERS_PAY_FROM["gymnasium" if source.is_part_of_gymnasium else "other"]
    is_long = steps >= min_steps and batch_size >= min_batch_size and ranks.count == 1
    settled = {
        "envs": envs,
        "rollout_steps": rollout_steps,
        "workers": choose_workers(
            given,
            source,
            spec.encoder,
            envs // agents // ranks.count,
            can_split=fixed_envs is None,
            is_long_enough=is_long,
        ),
        "engine": engine,
        "on_device": choose_on_device(given, spec, probe, engine),
        **resolved_network_settings(spec),
    }
    return resolve_config(PPOConfig, automatic, given, settled)


def _rollout_shape(
    given: Given, steps: int, has_images: bool, fixed_envs: int | None, agents: int, n_ranks: int, env_name: str
) -> tuple[int, int]:
    """The number of environments, and the steps of each in a rollout."""
    check_env_count(given, fixed_envs, env_name)
    # A power of two that gives a run about 400 updates. Fewer than 512 transitions make too noisy a gradient.
    batch_size = min(1024 if has_images else 4096, max(512, 2 ** round(math.log2(steps / 400))))
    usual_envs = max(8 if batch_size < 2048 else 16, agents * n_ranks * (given.get("workers") or 1))
    envs = whole_copies(fixed_envs or given.get("envs") or usual_envs, agents)
    if envs < agents * n_ranks:
        raise InputError(f"envs (--envs) is {envs}, which leaves some of the {n_ranks} ranks without a copy. Raise it.")
    # Short rollouts lean on the critic, but with very many copies, long ones would leave too few updates.
    min_length = min(LONG_ROLLOUT, max(4, steps // (40 * envs)))
    rollout_steps = given.get("rollout_steps") or max(min_length, math.ceil(batch_size / envs))
    return envs, min(rollout_steps, math.ceil(steps / envs))


def _entropy_defaults(given: Given, spec: PolicySpec, updates: float) -> dict[str, float]:
    """Without a bonus, exploration ends before the policy is precise: one Gaussian's soonest, or that of many options.

    With more Gaussians, each one's share of the advantage is smaller, and the same bonus would drown it in noise. A run
    of few updates has no time to lose its exploration.
    """
    action = spec.action
    final = 0.0 if action.n_continuous else 0.01
    if action.n_continuous:
        initial = 0.1 / (action.n_continuous + len(action.choice_sizes)) ** 2
    else:
        initial = final * min(5.0, max(1.0, action.choice_sizes.max() / 7))
    initial = final + (initial - final) * min(1.0, updates / 400) ** 2
    return {
        "entropy_coef": final if given.get("init") else round(float(initial), 4),
        "final_entropy_coef": given.get("entropy_coef", final),
    }


def _suits_time_baseline(given: Given, envs: int, rollout_steps: int, fixed_envs: int | None, agents: int) -> bool:
    """It slows the critic, which short runs and rollouts need. A few rows of a vector environment may be one game."""
    are_independent = agents == 1 and envs >= (8 if fixed_envs is None else 64)
    return are_independent and given["steps"] >= 500_000 and rollout_steps >= LONG_ROLLOUT and not given.get("init")


def _warm_start_defaults(steps: int, batch_size: int, is_discrete: bool) -> dict[str, float]:
    updates = steps // batch_size
    return {
        "warmup_steps": min(20_000, steps // 2, max(4 * batch_size, steps // 20)),
        "hold_steps": steps // 4,
        "averaged_updates": min(20, max(1, updates // 16)),
        **({} if is_discrete else CONTINUOUS_WARM_START),
    }


def search_space(spec: PolicySpec) -> SearchSpace:
    """What `sweep` varies by default."""
    exploration: SearchSpace = {}
    if spec.action.options:
        exploration["entropy_coef"] = (0.0, 0.003, 0.01, 0.03)
    if spec.action.n_continuous:
        exploration["log_std"] = Range(-2.0, 0.0)
    return exploration | {
        "learning_rate": Range(1e-4, 2e-3, log=True),
        "gamma": (0.9, 0.95, 0.98, 0.99, 0.997),
        "gae_lambda": Range(0.6, 0.98),
        "hidden": ((64, 64), (128, 128)),
    }
