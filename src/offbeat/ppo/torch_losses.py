"""PPO's losses in torch, as `offbeat.ppo.engine` states them. Each function returns a value for every example."""

from typing import NamedTuple

import torch
from torch import Tensor

from offbeat.policies.inputs import NetworkInputs
from offbeat.policies.networks import Actor, Distribution
from offbeat.ppo.engine import MAX_LOG_RATIO, Objective

Inputs = tuple[Tensor, ...] | NetworkInputs
"""The features and then each image. A recurrent policy's chunks differ in length, and stay in NumPy."""


class Transitions(NamedTuple):
    """A `Batch`, or a minibatch of it, on the device."""

    inputs: Inputs
    actions: Tensor
    logp_train: Tensor
    advantages: Tensor
    returns: Tensor
    is_counted: Tensor
    """1, or 0 for a row that is only there to keep the shapes fixed."""
    importance_weights: Tensor | None = None
    masks: Tensor | None = None
    reference_outputs: Tensor | None = None


class Penalties(NamedTuple):
    """What a warm start adds to a minibatch."""

    reference_log_std: Tensor | None = None
    demo_inputs: Inputs | None = None
    demo_actions: Tensor | None = None
    demo_weights: Tensor | None = None
    demo_masks: Tensor | None = None


def embed(actor: Actor, inputs: Inputs) -> Tensor:
    if isinstance(inputs, NetworkInputs):
        return actor.embed(inputs)
    features, *images = inputs
    return features if actor.trunk is None else actor.trunk.encode(features, images)


def clipped_surrogate(log_ratio: Tensor, advantages: Tensor, clip: float) -> dict[str, Tensor]:
    """PPO's loss, the k3 estimate of KL(old || new), and whether the ratio left the clip range."""
    log_ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    ratio = log_ratio.exp()
    return {
        "policy_loss": -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages),
        "kl": log_ratio.expm1() - log_ratio,
        "clip_fraction": ((ratio - 1).abs() > clip).float(),
    }


def actor_terms(
    actor: Actor, embedding: Tensor, batch: Transitions, penalties: Penalties, bounds: Tensor, objective: Objective
) -> dict[str, Tensor]:
    """The terms of the actor's loss on the transitions, and its diagnostics. `bounds` is (2, Gaussians)."""
    distribution = actor.distribution(embedding, batch.masks)
    terms = clipped_surrogate(distribution.log_prob(batch.actions) - batch.logp_train, batch.advantages, objective.clip)
    if batch.importance_weights is not None:
        terms["policy_loss"] = terms["policy_loss"] * batch.importance_weights
    terms["entropy"] = distribution.entropy()
    if objective.bound_coef and bounds.numel():
        terms["bound_loss"] = (distribution.mean - distribution.mean.detach().clamp(*bounds)).square().sum(dim=1)
    if batch.reference_outputs is not None and penalties.reference_log_std is not None:
        reference = Distribution(actor.layout, batch.reference_outputs, penalties.reference_log_std, batch.masks)
        terms["reference_kl"] = reference.kl_to(distribution)
    return terms


def cloning_losses(actor: Actor, penalties: Penalties) -> Tensor | None:
    """The weighted negative log-likelihood of each demonstrated action, if there are any."""
    _, inputs, actions, weights, masks = penalties
    if inputs is None or actions is None or weights is None:
        return None
    return -weights * actor.distribution(embed(actor, inputs), masks).log_prob(actions)
