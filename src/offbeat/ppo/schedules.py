"""What changes over a PPO run, and the metrics of an update. The learners on the host and on a device share both."""

import math
from typing import NamedTuple

import numpy as np

from offbeat.ppo.config import PPOConfig
from offbeat.ppo.engine import ACTOR_STATS, CRITIC_STATS, MinibatchStats, OptimiserSettings, UpdatePlan

KL_STOP_FACTOR = 1.5


class Stage(NamedTuple):
    """Where in the run an update lies."""

    progress: float = 0.0
    """The share of the run's steps that came before."""
    learning_rate_factor: float = 1.0


def stage_at(config: PPOConfig, steps: int, rollout_steps: int) -> Stage:
    """The short rollout that ends a run gets a learning rate to match."""
    progress = steps / config.steps
    return Stage(progress, (1 - progress if config.anneal else 1.0) * rollout_steps / config.rollout_steps)


def update_plan(
    config: PPOConfig, stage: Stage, permutations: np.ndarray, n_minibatches: int, adapted_rate: float
) -> UpdatePlan:
    """`adapted_rate` is the actor's learning rate at the end of the last update, which counts with `desired_kl`."""
    factor = stage.learning_rate_factor
    return UpdatePlan(
        permutations=permutations,
        n_minibatches=n_minibatches,
        clip=config.clip,
        entropy_coef=config.entropy_coef + stage.progress * (config.final_entropy_coef - config.entropy_coef),
        value_coef=config.value_coef,
        max_kl=math.inf if config.target_kl is None else KL_STOP_FACTOR * config.target_kl,
        actor=OptimiserSettings(
            adapted_rate if config.desired_kl else config.learning_rate * factor, config.max_grad_norm
        ),
        critic=OptimiserSettings(config.critic_learning_rate * factor, config.critic_max_grad_norm),
        bound_coef=config.bound_coef,
        desired_kl=config.desired_kl or 0.0,
    )


def update_metrics(stats: MinibatchStats, n_minibatches: int, log_std: np.ndarray) -> dict[str, float]:
    """Losses are means over each network's last epoch of minibatches, which are nearest to the new policy."""
    metrics: dict[str, float] = {}
    for names, table in ((ACTOR_STATS, stats.actor), (CRITIC_STATS, stats.critic)):
        metrics.update(zip(names, table[-n_minibatches:].mean(axis=0).tolist(), strict=True))
    for penalty in ("reference_kl", "clone_loss", "bound_loss"):
        if metrics[penalty] == 0:
            del metrics[penalty]

    metrics["epochs"] = len(stats.actor) / n_minibatches
    metrics["learning_rate"] = float(stats.actor[-1, ACTOR_STATS.index("learning_rate")])
    if log_std.size:
        metrics["action_std"] = float(np.exp(log_std).mean())
    return metrics
