"""GRPO's objective. For completion i and its token t:

    loss = sum_i c_i sum_t [ -w_it min(r_it A_i, clip(r_it, 1 - clip_low, 1 + clip_high) A_i) + kl_coef k3_it ]

A is from `group_advantages`, c from `loss_weights`, and k3 from `k3_estimate`. r = exp(logp - logp_train) is the ratio
to the policy before the batch's first update, and w is the importance weight from the sampler to that policy.
Nothing here reduces over tokens or completions: the learner does.
"""

import numpy as np
import torch
from torch import Tensor

from offbeat.grpo.config import Normalisation, Scaling

STD_EPSILON = 1e-4
MAX_LOG_RATIO = 20


def group_advantages(rewards: np.ndarray, scaling: Scaling) -> np.ndarray:
    """A = (reward - the group's mean) / (std + epsilon), for rewards of shape (groups, group_size).

    std is the sample standard deviation of the group's rewards or of the batch's, and "none" does not divide. A NaN is
    a missing reward: its advantage is 0, and it enters no mean or std.
    """
    valid = np.ma.masked_invalid(rewards)
    # Measured from the group's maximum, equal rewards are exactly 0, however their mean would round.
    shifted = valid - valid.max(axis=1, keepdims=True)
    advantages = shifted - shifted.mean(axis=1, keepdims=True)
    if scaling != "none":
        std = np.ma.asarray(valid.std(axis=1 if scaling == "group" else None, ddof=1, keepdims=True))
        advantages = advantages / (std.filled(0) + STD_EPSILON)
    return advantages.filled(0)


def loss_weights(
    lengths: np.ndarray, is_in_loss: np.ndarray, normalisation: Normalisation, max_new_tokens: int
) -> np.ndarray:
    """(N,): the factor c on each completion's summed token losses, or 0 for one that is not in the loss.

    Over the whole batch's n completions in the loss, c_i is 1 / sum(lengths) for "token", 1 / (n lengths_i) for
    "sequence", and 1 / (n max_new_tokens) for "constant".
    """
    denominators = {
        "token": lengths[is_in_loss].sum(),
        "sequence": lengths * is_in_loss.sum(),
        "constant": max_new_tokens * is_in_loss.sum(),
    }
    return np.where(is_in_loss, 1 / np.maximum(1, denominators[normalisation]), 0.0)


def clipped_surrogate(
    logp: Tensor, logp_train: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """Each token's loss -min(r A, clip(r) A), and whether clipping has stopped its gradient.

    The advantages are (N,). The log-probabilities and both results are (N, T).
    """
    ratio = (logp - logp_train).exp()
    unclipped = ratio * advantages[:, None]
    clipped = ratio.clamp(1 - clip_low, 1 + clip_high) * advantages[:, None]
    is_clipped = clipped < unclipped
    return -torch.where(is_clipped, clipped, unclipped), is_clipped


def k3_estimate(logp: Tensor, logp_reference: Tensor) -> Tensor:
    """exp(d) - d - 1 with d = logp_reference - logp: a per-token estimate of KL(policy || reference), never below 0."""
    log_ratio = (logp_reference - logp).clamp(max=MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio
