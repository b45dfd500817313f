"""The fused engine's Numba kernels: PPO's losses with hand-derived gradients, and all of a network's epochs in a call.

`offbeat.ppo.engine` states the losses, and `offbeat.policies.kernels` the layout of the buffers.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import float32

from offbeat.policies.distributions import HALF_LOG_TWO_PI, ILLEGAL_LOGIT
from offbeat.policies.kernels import (
    CHUNK_SIZE,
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
from offbeat.ppo.engine import ADAPTATION_FACTOR, MAX_ADAPTED_RATE, MAX_LOG_RATIO, MIN_ADAPTED_RATE, ROUNDING_KL

# The columns of `offbeat.ppo.engine.ACTOR_STATS`.
POLICY_LOSS, ENTROPY, KL, CLIP_FRACTION, REFERENCE_KL, CLONE_LOSS, BOUND_LOSS, GRAD_NORM, LEARNING_RATE = range(9)


class FlatMLP(NamedTuple):
    """An MLP, its optimiser and its scratch space, as flat buffers."""

    state: np.ndarray
    """(3, parameters): the parameters and Adam's two moments."""
    adam_steps: np.ndarray
    """(1,): Adam's step count."""
    sizes: np.ndarray
    activation: int
    grads: np.ndarray
    chunk_grads: np.ndarray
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
    bound_coef: float
    bounds: np.ndarray
    """(2, Gaussians), in raw actions."""
    max_kl: float
    desired_kl: float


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

        actor_gradient(mlp, offsets, batch, objective, indices[:size], n_transitions, stats[step], _cache_key)
        stats[step, LEARNING_RATE] = learning_rate
        if stats[step, KL] > objective.max_kl:
            return step + 1
        learning_rate = _adapted_learning_rate(learning_rate, stats[step, KL], objective.desired_kl)
        stats[step, LEARNING_RATE] = learning_rate
        stats[step, GRAD_NORM] = apply_gradient(mlp, mlp.grads, learning_rate, max_grad_norm, _cache_key)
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
        stats[step, 0] = critic_gradient(mlp, features, returns, value_coef, indices, _cache_key)
        stats[step, 1] = apply_gradient(mlp, mlp.grads, learning_rate, max_grad_norm, _cache_key)


@kernel
def actor_gradient(
    mlp: FlatMLP,
    offsets: np.ndarray,
    batch: ActorBatch,
    objective: ActorObjective,
    indices: np.ndarray,
    n_transitions: int,
    stats: np.ndarray,
    _cache_key: int = SOURCE_DIGEST,
) -> None:
    """Fill `mlp.grads` and the losses in `stats`. Demonstrations follow the first `n_transitions` of `indices`."""
    params, n_gaussians = mlp.state[0], offsets[0]
    log_std, log_std_grad = params[len(params) - n_gaussians :], mlp.chunk_grads[len(params) - n_gaussians :]
    counts = n_transitions, len(indices) - n_transitions
    for start in range(0, len(indices), CHUNK_SIZE):
        chunk = indices[start : start + CHUNK_SIZE]
        output_offset = _forward_chunk(mlp, batch.features, chunk)
        outputs = matrix(mlp.activations, output_offset, len(chunk), offsets[-1])
        deltas = matrix(mlp.deltas, output_offset, len(chunk), offsets[-1])
        _actor_loss(outputs, log_std, offsets, batch, objective, chunk, counts, deltas, log_std_grad, stats)
        _backward_chunk(mlp, len(chunk), start == 0)


@kernel
def critic_gradient(
    mlp: FlatMLP,
    features: np.ndarray,
    returns: np.ndarray,
    value_coef: float,
    indices: np.ndarray,
    _cache_key: int = SOURCE_DIGEST,
) -> float:
    """Fill `mlp.grads` for the minibatch at `indices`, and return its mean squared error."""
    loss = 0.0
    for start in range(0, len(indices), CHUNK_SIZE):
        chunk = indices[start : start + CHUNK_SIZE]
        output_offset = _forward_chunk(mlp, features, chunk)
        for i in range(len(chunk)):
            error = mlp.activations[output_offset + i] - returns[chunk[i]]
            loss += error * error / len(indices)
            mlp.deltas[output_offset + i] = 2 * value_coef * error / len(indices)
        _backward_chunk(mlp, len(chunk), start == 0)
    return loss


@kernel
def apply_gradient(
    mlp: FlatMLP, grads: np.ndarray, learning_rate: float, max_grad_norm: float, _cache_key: int = SOURCE_DIGEST
) -> float:
    """Clip the gradient and step Adam. Return its norm."""
    if learning_rate == 0:
        return 0.0
    mlp.adam_steps[0] += 1
    return adam_step(mlp.state, grads, mlp.adam_steps[0], learning_rate, max_grad_norm)


def adapted_learning_rate(learning_rate: float, kl: float, desired_kl: float) -> float:
    """The rule that `offbeat.ppo.engine` states. A frozen actor stays so."""
    if desired_kl > 0 and learning_rate > 0:
        if kl > 2 * desired_kl:
            return max(MIN_ADAPTED_RATE, learning_rate / ADAPTATION_FACTOR)
        if ROUNDING_KL < kl < desired_kl / 2:
            return min(MAX_ADAPTED_RATE, learning_rate * ADAPTATION_FACTOR)
    return learning_rate


_adapted_learning_rate = subkernel(adapted_learning_rate)


@subkernel
def _forward_chunk(mlp: FlatMLP, features: np.ndarray, indices: np.ndarray) -> int:
    """Run the network on the features at `indices`, and return the offset of the outputs in `mlp.activations`."""
    inputs = matrix(mlp.activations, ZERO, len(indices), features.shape[1])
    for i in range(len(indices)):
        index = indices[i]
        for j in range(features.shape[1]):
            inputs[i, j] = features[index, j]
    return forward(mlp.state[0], mlp.sizes, mlp.activation, mlp.activations, len(indices))


@subkernel
def _backward_chunk(mlp: FlatMLP, size: int, is_first: bool) -> None:
    """Backpropagate from the last block of `mlp.deltas`, and add to the minibatch's gradient."""
    grads, chunk_grads = mlp.grads, mlp.chunk_grads
    backward(mlp.state[0], chunk_grads, mlp.sizes, mlp.activation, mlp.activations, mlp.deltas, size)
    for i in range(len(grads)):
        grads[i] = chunk_grads[i] if is_first else grads[i] + chunk_grads[i]


@subkernel
def _actor_loss(
    outputs: np.ndarray,
    log_std: np.ndarray,
    offsets: np.ndarray,
    batch: ActorBatch,
    objective: ActorObjective,
    indices: np.ndarray,
    counts: tuple[int, int],
    deltas: np.ndarray,
    log_std_grad: np.ndarray,
    stats: np.ndarray,
) -> None:
    """Write the loss's gradient with respect to `outputs` into `deltas`, and to `log_std` into `log_std_grad`.

    Transitions get PPO's loss, and demonstrations the behaviour cloning loss. `counts` has the number of each in the
    whole minibatch, and `stats` sums both.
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
        is_transition = index < len(logp_train)
        mean_factor = 1 / (counts[0] if is_transition else counts[1])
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
            excess = out[j] - min(max(out[j], objective.bounds[0, j]), objective.bounds[1, j])
            if is_transition and objective.bound_coef:
                stats[BOUND_LOSS] += mean_factor * excess * excess
                delta[j] += mean_factor * objective.bound_coef * 2 * excess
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
