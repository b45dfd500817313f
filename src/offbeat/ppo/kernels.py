"""The fused engine's Numba kernels: PPO's losses with hand-derived gradients, and all of a network's epochs in a call.

`offbeat.ppo.engine` states the losses, and `offbeat.policies.kernels` the layout of the buffers.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import float32

from offbeat.policies.distributions import HALF_LOG_TWO_PI, ILLEGAL_LOGIT
from offbeat.policies.kernels import (
    SOURCE_DIGEST,
    ZERO,
    adam_step,
    backward,
    forward,
    kernel,
    log_softmax,
    matrix,
    subkernel,
)
from offbeat.ppo.engine import MAX_LOG_RATIO

# The columns of `offbeat.ppo.engine.ACTOR_STATS`.
POLICY_LOSS, ENTROPY, KL, CLIP_FRACTION, REFERENCE_KL, CLONE_LOSS, GRAD_NORM = range(7)


class FlatMLP(NamedTuple):
    """An MLP, its optimiser and its scratch space, as flat buffers."""

    state: np.ndarray
    """(3, parameters): the parameters and Adam's two moments."""
    adam_steps: np.ndarray
    """(1,): Adam's step count."""
    sizes: np.ndarray
    relu: bool
    grads: np.ndarray
    activations: np.ndarray
    deltas: np.ndarray
    """The loss's gradient with respect to each layer's pre-activations, laid out like `activations`."""


class ActorBatch(NamedTuple):
    """The transitions, followed by any demonstrations. Absent masks, or an absent reference, are empty arrays."""

    features: np.ndarray
    actions: np.ndarray
    loss_weights: np.ndarray
    """A transition's importance weight, or a demonstration's coefficient."""
    masks: np.ndarray
    logp_train: np.ndarray
    advantages: np.ndarray
    reference: np.ndarray
    """The reference policy's means, then its normalised log-probabilities."""
    reference_log_std: np.ndarray


class ActorObjective(NamedTuple):
    """The hyperparameters of the actor's loss, and of its early stop."""

    clip: float
    entropy_coef: float
    reference_coef: float
    max_kl: float


@kernel
def train_actor(
    mlp: FlatMLP,
    offsets: np.ndarray,
    batch: ActorBatch,
    objective: ActorObjective,
    permutations: np.ndarray,
    n_minibatches: int,
    learning_rate: float,
    max_grad_norm: float,
    indices: np.ndarray,
    stats: np.ndarray,
    _cache_key: int = SOURCE_DIGEST,
) -> int:
    """Run the actor's epochs, fill a row of `stats` for each minibatch, and return how many were evaluated.

    `offsets` bounds each categorical's logits in the outputs, and the Gaussians' means come before the first.
    `indices` is scratch space for one minibatch.
    """
    batch_size = permutations.shape[1]
    n_demos = len(batch.features) - batch_size
    params, n_gaussians = mlp.state[0], offsets[0]
    log_std, log_std_grad = params[len(params) - n_gaussians :], mlp.grads[len(params) - n_gaussians :]
    for step in range(len(stats)):
        epoch, minibatch = step // n_minibatches, step % n_minibatches
        first, first_demo = minibatch * batch_size // n_minibatches, minibatch * n_demos // n_minibatches
        n_transitions = (minibatch + 1) * batch_size // n_minibatches - first
        size = n_transitions + (minibatch + 1) * n_demos // n_minibatches - first_demo
        for i in range(size):
            if i < n_transitions:
                indices[i] = permutations[epoch, first + i]
            else:
                indices[i] = batch_size + first_demo + i - n_transitions

        _gather(batch.features, indices[:size], mlp.activations)
        output_offset = forward(params, mlp.sizes, mlp.relu, mlp.activations, size)
        outputs = matrix(mlp.activations, output_offset, size, offsets[-1])
        deltas = matrix(mlp.deltas, output_offset, size, offsets[-1])
        _actor_loss(
            outputs, log_std, offsets, batch, objective, indices, n_transitions, deltas, log_std_grad, stats[step]
        )
        if stats[step, KL] > objective.max_kl:
            return step + 1
        stats[step, GRAD_NORM] = _gradient_step(mlp, size, learning_rate, max_grad_norm)
    return len(stats)


@kernel
def train_critic(
    mlp: FlatMLP,
    features: np.ndarray,
    returns: np.ndarray,
    value_coef: float,
    permutations: np.ndarray,
    n_minibatches: int,
    learning_rate: float,
    max_grad_norm: float,
    stats: np.ndarray,
    _cache_key: int = SOURCE_DIGEST,
) -> None:
    """Run the critic's epochs, and fill a row of `stats` with each minibatch's loss and gradient norm."""
    batch_size = permutations.shape[1]
    for step in range(len(stats)):
        epoch, minibatch = step // n_minibatches, step % n_minibatches
        first = minibatch * batch_size // n_minibatches
        last = (minibatch + 1) * batch_size // n_minibatches
        indices = permutations[epoch][first:last]
        size = len(indices)
        _gather(features, indices, mlp.activations)
        output_offset = forward(mlp.state[0], mlp.sizes, mlp.relu, mlp.activations, size)
        for i in range(size):
            error = mlp.activations[output_offset + i] - returns[indices[i]]
            stats[step, 0] += error * error / size
            mlp.deltas[output_offset + i] = 2 * value_coef * error / size
        stats[step, 1] = _gradient_step(mlp, size, learning_rate, max_grad_norm)


@subkernel
def _gather(features: np.ndarray, indices: np.ndarray, activations: np.ndarray) -> None:
    """Copy a minibatch's features into the first block of `activations`."""
    inputs = matrix(activations, ZERO, len(indices), features.shape[1])
    for i in range(len(indices)):
        index = indices[i]
        for j in range(features.shape[1]):
            inputs[i, j] = features[index, j]


@subkernel
def _gradient_step(mlp: FlatMLP, size: int, learning_rate: float, max_grad_norm: float) -> float:
    """Backpropagate from the last block of `mlp.deltas`, and step Adam. Return the gradient's norm."""
    if learning_rate == 0:
        return 0.0
    backward(mlp.state[0], mlp.grads, mlp.sizes, mlp.relu, mlp.activations, mlp.deltas, size)
    mlp.adam_steps[0] += 1
    return adam_step(mlp.state, mlp.grads, mlp.adam_steps[0], learning_rate, max_grad_norm)


@subkernel
def _actor_loss(
    outputs: np.ndarray,
    log_std: np.ndarray,
    offsets: np.ndarray,
    batch: ActorBatch,
    objective: ActorObjective,
    indices: np.ndarray,
    n_transitions: int,
    deltas: np.ndarray,
    log_std_grad: np.ndarray,
    stats: np.ndarray,
) -> None:
    """Write the loss's gradient with respect to `outputs` into `deltas`, and to `log_std` into `log_std_grad`.

    The first `n_transitions` examples get PPO's loss, and the rest the behaviour cloning loss. `stats` sums both.
    An example's loss depends on the network through three numbers, whose gradients are:

                      a Gaussian's mean    its log std                      a categorical's logit k
        logp          z / std              z^2 - 1                          [k chosen] - p_k
        entropy       0                    1                                -p_k (log p_k + H)
        KL(q || p)    gap / std^2          1 - (std_q^2 + gap^2) / std^2    p_k - q_k

    with z = (action - mean) / std, q the reference, gap = mean - mean_q, and H the entropy of that categorical.
    """
    _, actions, loss_weights, masks, logp_train, advantages, reference, reference_log_std = batch
    n_gaussians, n_categoricals = offsets[0], len(offsets) - 1
    inverse_std = np.empty(n_gaussians, np.float32)
    log_normaliser = 0.0
    for j in range(n_gaussians):
        inverse_std[j], log_std_grad[j] = math.exp(-log_std[j]), 0
        log_normaliser += log_std[j] + HALF_LOG_TWO_PI

    for i in range(len(outputs)):
        index, out, delta = indices[i], outputs[i], deltas[i]
        for k in range(masks.shape[1] if len(masks) else 0):
            if not masks[index, k]:
                out[n_gaussians + k] = ILLEGAL_LOGIT

        logp = -log_normaliser
        for j in range(n_gaussians):
            delta[j] = (actions[index, j] - out[j]) * inverse_std[j]  # z, for now
            logp -= 0.5 * delta[j] * delta[j]
        for c in range(n_categoricals):
            log_softmax(out, delta, offsets[c], offsets[c + 1])  # p, for now
            logp += out[offsets[c] + int(actions[index, n_gaussians + c])]

        # The loss's derivatives with respect to logp, the entropy and the KL.
        is_transition = i < n_transitions
        mean_factor = 1 / (n_transitions if is_transition else len(outputs) - n_transitions)
        if is_transition:
            weighted_advantage = loss_weights[index] * advantages[index]
            log_ratio = logp - logp_train[index]
            d_logp = _clipped_surrogate(log_ratio, weighted_advantage, objective.clip, mean_factor, stats)
        else:
            d_logp = -mean_factor * loss_weights[index]
            stats[CLONE_LOSS] += d_logp * logp
        d_entropy = -mean_factor * objective.entropy_coef * is_transition
        d_kl = mean_factor * objective.reference_coef
        has_reference = is_transition and len(reference) > 0

        # The chain rule, by the table above.
        entropy, kl = log_normaliser + 0.5 * n_gaussians, 0.0
        for j in range(n_gaussians):
            z = delta[j]
            delta[j] = d_logp * z * inverse_std[j]
            log_std_grad[j] += d_logp * (z * z - 1) + d_entropy
            if has_reference:
                gap = (out[j] - reference[index, j]) * inverse_std[j]
                log_std_ratio = reference_log_std[j] - log_std[j]
                second_moment = math.exp(2 * log_std_ratio) + gap * gap
                kl += 0.5 * (second_moment - 1) - log_std_ratio
                delta[j] += d_kl * gap * inverse_std[j]
                log_std_grad[j] += d_kl * (1 - second_moment)
        for c in range(n_categoricals):
            categorical_entropy = float32(0)
            for k in range(offsets[c], offsets[c + 1]):
                categorical_entropy -= delta[k] * out[k]
            entropy += categorical_entropy
            for k in range(offsets[c], offsets[c + 1]):
                p = delta[k]
                delta[k] = -d_logp * p - d_entropy * (p * (out[k] + categorical_entropy))
                if has_reference:
                    q = math.exp(reference[index, k])
                    kl += q * (reference[index, k] - out[k])
                    delta[k] += d_kl * (p - q)
            delta[offsets[c] + int(actions[index, n_gaussians + c])] += d_logp
        if is_transition:
            stats[ENTROPY] += mean_factor * entropy
            stats[REFERENCE_KL] += mean_factor * kl


@subkernel
def _clipped_surrogate(
    log_ratio: float, weighted_advantage: float, clip: float, mean_factor: float, stats: np.ndarray
) -> float:
    """Add one transition's clipped surrogate loss to `stats`, and return its derivative with respect to logp."""
    is_clamped = abs(log_ratio) > MAX_LOG_RATIO
    log_ratio = math.copysign(MAX_LOG_RATIO, log_ratio) if is_clamped else log_ratio
    ratio = math.exp(log_ratio)
    clipped = 1 + clip if ratio > 1 + clip else 1 - clip if ratio < 1 - clip else ratio
    is_clipped = clipped * weighted_advantage < ratio * weighted_advantage
    stats[POLICY_LOSS] -= mean_factor * weighted_advantage * (clipped if is_clipped else ratio)
    stats[KL] += mean_factor * (ratio - 1 - log_ratio)
    stats[CLIP_FRACTION] += mean_factor * (abs(ratio - 1) > clip)
    return 0.0 if is_clipped or is_clamped else -mean_factor * weighted_advantage * ratio
