"""The fused engine's epochs on several ranks. The loop is in Python, so that they sum each minibatch's gradients."""

from typing import NamedTuple

import numpy as np

from offbeat.policies.compiled import aligned_zeros
from offbeat.ppo.engine import ACTOR_LOSS_STATS, ACTOR_STATS, CRITIC_STATS, MinibatchStats, UpdatePlan, split_evenly
from offbeat.ppo.kernels import (
    KL,
    ActorBatch,
    ActorObjective,
    FlatMLP,
    actor_gradient,
    adapted_learning_rate,
    apply_gradient,
    critic_gradient,
)
from offbeat.ranks import Ranks


class ActorWork(NamedTuple):
    mlp: FlatMLP
    offsets: np.ndarray
    batch: ActorBatch
    objective: ActorObjective


def update_across_ranks(
    actor: ActorWork | None, critic: FlatMLP, features: np.ndarray, returns: np.ndarray, plan: UpdatePlan, ranks: Ranks
) -> MinibatchStats:
    """Every rank takes the step of the joined minibatch: its gradient counts by its number of transitions."""
    n_minibatches, learning_rate = plan.n_minibatches, plan.actor.learning_rate
    demos = np.arange(len(returns), len(actor.batch.features) if actor else 0)
    sizes = [1, 1, len(critic.grads), len(ACTOR_LOSS_STATS), len(actor.mlp.grads) if actor else 0]
    message = aligned_zeros(sum(sizes))
    count, value_loss, critic_grads, actor_losses, actor_grads = np.split(message, np.cumsum(sizes)[:-1])

    actor_stats, critic_stats = [], []
    for permutation in plan.permutations:
        for minibatch in range(n_minibatches):
            rows = split_evenly(permutation, minibatch, n_minibatches)
            count[0] = 1
            value_loss[0] = critic_gradient(critic, features, returns, plan.value_coef, rows)
            critic_grads[:] = critic.grads
            if actor is not None:
                examples, losses = np.append(rows, split_evenly(demos, minibatch, n_minibatches)), np.zeros(sizes[3])
                actor_gradient(*actor, examples, len(rows), losses)
                actor_losses[:], actor_grads[:] = losses, actor.mlp.grads

            used = message if actor else message[: sum(sizes[:3])]
            used *= len(rows)
            ranks.sum_in_place(used)
            used /= float(count[0])

            critic_stats.append((value_loss[0], apply_gradient(critic, critic_grads, *plan.critic)))
            if actor is None:
                continue
            kl, norm = float(actor_losses[KL]), 0.0
            if kl > plan.max_kl:
                actor = None
            else:
                learning_rate = adapted_learning_rate(learning_rate, kl, plan.desired_kl)
                norm = apply_gradient(actor.mlp, actor_grads, learning_rate, plan.actor.max_grad_norm)
            actor_stats.append((*actor_losses, norm, learning_rate))
    return MinibatchStats(
        np.array(actor_stats, float).reshape(-1, len(ACTOR_STATS)),
        np.array(critic_stats, float).reshape(-1, len(CRITIC_STATS)),
    )
