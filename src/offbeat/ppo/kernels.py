"""PPO's losses with hand-derived gradients, compiled: all epochs of one network in one call.

`offbeat.ppo.engine` states the losses, and `offbeat.policies.kernels` the layout of the buffers.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import float32

from offbeat.policies.heads import HALF_LOG_TWO_PI, ILLEGAL_LOGIT
from offbeat.policies.kernels import (
    SOURCE_DIGEST,
    ZERO,
    adam_step,
    backward,
    forward,
    helper,
    kernel,
    log_softmax,
    matrix,
)
from offbeat.ppo.engine import LOG_RATIO_LIMIT

# The columns of contract.ACTOR_STATS.
POLICY_LOSS, ENTROPY, KL, CLIP_FRACTION, REFERENCE_KL, CLONE_LOSS, GRAD_NORM = range(7)


class Net(NamedTuple):
    state: np.ndarray
    """(3, parameters): the parameters and Adam's two moments."""
    steps: np.ndarray
    """(1,): Adam's step count."""
    sizes: np.ndarray
    relu: bool
    grads: np.ndarray
    acts: np.ndarray
    deltas: np.ndarray


class ActorRows(NamedTuple):
    """The batch's rows, followed by its demonstrations. An absent mask or reference has no rows."""

    features: np.ndarray
    actions: np.ndarray
    weights: np.ndarray
    masks: np.ndarray
    logp_train: np.ndarray
    advantages: np.ndarray
    reference: np.ndarray
    """Means, then normalised log-probabilities."""
    reference_log_std: np.ndarray


class Objective(NamedTuple):
    clip: float
    entropy_coef: float
    reference_coef: float
    max_kl: float


@kernel
def fit_actor(
    net: Net,
    offsets: np.ndarray,
    data: ActorRows,
    objective: Objective,
    order: np.ndarray,
    minibatches: int,
    rate: float,
    max_norm: float,
    picked: np.ndarray,
    stats: np.ndarray,
    _built_on: int = SOURCE_DIGEST,
) -> int:
    """Returns how many minibatches it looked at. `picked` is room for one's row numbers."""
    own = order.shape[1]
    demos = len(data.features) - own
    params, gaussians = net.state[0], offsets[0]
    log_std, log_std_grad = params[len(params) - gaussians :], net.grads[len(params) - gaussians :]
    for step in range(len(stats)):
        epoch, part = step // minibatches, step % minibatches
        first, first_demo = part * own // minibatches, part * demos // minibatches
        own_rows = (part + 1) * own // minibatches - first
        rows = own_rows + (part + 1) * demos // minibatches - first_demo
        for row in range(rows):
            picked[row] = order[epoch, first + row] if row < own_rows else own + first_demo + row - own_rows

        _gather(data.features, picked[:rows], net.acts)
        start = forward(params, net.sizes, net.relu, net.acts, rows)
        outputs, deltas = (
            matrix(net.acts, start, rows, offsets[-1]),
            matrix(net.deltas, start, rows, offsets[-1]),
        )
        _actor_loss(outputs, log_std, offsets, data, objective, picked, own_rows, deltas, log_std_grad, stats[step])
        if stats[step, KL] > objective.max_kl:
            return step + 1
        stats[step, GRAD_NORM] = _descend(net, rows, rate, max_norm)
    return len(stats)


@kernel
def fit_critic(
    net: Net,
    features: np.ndarray,
    targets: np.ndarray,
    coef: float,
    order: np.ndarray,
    minibatches: int,
    rate: float,
    max_norm: float,
    stats: np.ndarray,
    _built_on: int = SOURCE_DIGEST,
) -> None:
    total = order.shape[1]
    for step in range(len(stats)):
        epoch, part = step // minibatches, step % minibatches
        picked = order[epoch][part * total // minibatches : (part + 1) * total // minibatches]
        rows = len(picked)
        _gather(features, picked, net.acts)
        start = forward(net.state[0], net.sizes, net.relu, net.acts, rows)
        for row in range(rows):
            error = net.acts[start + row] - targets[picked[row]]
            stats[step, 0] += error * error / rows
            net.deltas[start + row] = 2 * coef * error / rows
        stats[step, 1] = _descend(net, rows, rate, max_norm)


@helper
def _gather(features: np.ndarray, picked: np.ndarray, acts: np.ndarray) -> None:
    inputs = matrix(acts, ZERO, len(picked), features.shape[1])
    for row in range(len(picked)):
        source = picked[row]
        for j in range(features.shape[1]):
            inputs[row, j] = features[source, j]


@helper
def _descend(net: Net, rows: int, rate: float, max_norm: float) -> float:
    if rate == 0:
        return 0.0
    backward(net.state[0], net.grads, net.sizes, net.relu, net.acts, net.deltas, rows)
    net.steps[0] += 1
    return adam_step(net.state, net.grads, net.steps[0], rate, max_norm)


@helper
def _actor_loss(
    outputs: np.ndarray,
    log_std: np.ndarray,
    offsets: np.ndarray,
    data: ActorRows,
    objective: Objective,
    picked: np.ndarray,
    own_rows: int,
    deltas: np.ndarray,
    log_std_grad: np.ndarray,
    stats: np.ndarray,
) -> None:
    """Write the loss's gradient in `outputs` and `log_std`, and add up its statistics.

    A row's loss depends on the network through three numbers, whose gradients are:

                      a Gaussian's mean    its log std                      a choice's logit k
        logp          z / std              z^2 - 1                          [k chosen] - p_k
        entropy       0                    1                                -p_k (log p_k + H)
        KL(q || p)    gap / std^2          1 - (std_q^2 + gap^2) / std^2    p_k - q_k

    with z = (action - mean) / std, gap = mean - mean_q, and H the entropy of that choice.
    """
    _, actions, weights, masks, logp_train, advantages, reference, reference_log_std = data
    gaussians, choices = offsets[0], len(offsets) - 1
    precision = np.empty(gaussians, np.float32)  # 1 / std
    log_normaliser = 0.0
    for j in range(gaussians):
        precision[j], log_std_grad[j] = math.exp(-log_std[j]), 0
        log_normaliser += log_std[j] + HALF_LOG_TWO_PI

    for row in range(len(outputs)):
        source, out, delta = picked[row], outputs[row], deltas[row]
        for k in range(masks.shape[1] if len(masks) else 0):
            if not masks[source, k]:
                out[gaussians + k] = ILLEGAL_LOGIT
        logp = -log_normaliser
        for j in range(gaussians):
            delta[j] = (actions[source, j] - out[j]) * precision[j]  # z, for now
            logp -= 0.5 * delta[j] * delta[j]
        for c in range(choices):
            log_softmax(out, delta, offsets[c], offsets[c + 1])  # p, for now
            logp += out[offsets[c] + int(actions[source, gaussians + c])]

        # The loss's derivatives in the three numbers.
        is_own = row < own_rows
        share = 1 / (own_rows if is_own else len(outputs) - own_rows)
        if is_own:
            gain = weights[source] * advantages[source]
            by_logp = _surrogate(logp - logp_train[source], gain, objective.clip, share, stats)
        else:
            by_logp = -share * weights[source]
            stats[CLONE_LOSS] += by_logp * logp
        by_entropy = -share * objective.entropy_coef * is_own
        by_kl, is_held = share * objective.reference_coef, is_own and len(reference) > 0

        entropy, kl = log_normaliser + 0.5 * gaussians, 0.0
        for j in range(gaussians):
            z = delta[j]
            delta[j] = by_logp * z * precision[j]
            log_std_grad[j] += by_logp * (z * z - 1) + by_entropy
            if is_held:
                gap, narrowing = (
                    (out[j] - reference[source, j]) * precision[j],
                    reference_log_std[j] - log_std[j],
                )
                spread = math.exp(2 * narrowing) + gap * gap
                kl += 0.5 * (spread - 1) - narrowing
                delta[j] += by_kl * gap * precision[j]
                log_std_grad[j] += by_kl * (1 - spread)
        for c in range(choices):
            own_entropy = float32(0)
            for k in range(offsets[c], offsets[c + 1]):
                own_entropy -= delta[k] * out[k]
            entropy += own_entropy
            for k in range(offsets[c], offsets[c + 1]):
                p = delta[k]
                delta[k] = -by_logp * p - by_entropy * (p * (out[k] + own_entropy))
                if is_held:
                    q = math.exp(reference[source, k])
                    kl += q * (reference[source, k] - out[k])
                    delta[k] += by_kl * (p - q)
            delta[offsets[c] + int(actions[source, gaussians + c])] += by_logp
        if is_own:
            stats[ENTROPY] += share * entropy
            stats[REFERENCE_KL] += share * kl


@helper
def _surrogate(log_ratio: float, gain: float, clip: float, share: float, stats: np.ndarray) -> float:
    """Add one row's clipped surrogate to `stats`, and return its derivative in logp. `gain` is weight * A."""
    is_clamped = abs(log_ratio) > LOG_RATIO_LIMIT
    log_ratio = math.copysign(LOG_RATIO_LIMIT, log_ratio) if is_clamped else log_ratio
    ratio = math.exp(log_ratio)
    clipped = 1 + clip if ratio > 1 + clip else 1 - clip if ratio < 1 - clip else ratio
    is_clipped = clipped * gain < ratio * gain
    stats[POLICY_LOSS] -= share * gain * (clipped if is_clipped else ratio)
    stats[KL] += share * (ratio - 1 - log_ratio)
    stats[CLIP_FRACTION] += share * (abs(ratio - 1) > clip)
    return 0.0 if is_clipped or is_clamped else -share * gain * ratio
