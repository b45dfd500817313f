"""The objective of GRPO and its variants. For completion i and its token t:

    loss = sum_i c_i sum_t [ w_it l_it + kl_coef k3_it + teacher_coef KL_it(policy || teacher) ]

c is from `loss_weights`, l from `policy_losses` with the advantages of `group_advantages`, and k3 from `k3_estimate`.
w is the importance weight from the sampler to the policy before the batch's first update.
Nothing here reduces over tokens or completions: the learner does.
"""

import numpy as np
import torch
from torch import Tensor

from offbeat.grpo.config import Loss, Normalisation, Scaling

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


def policy_losses(
    loss: Loss, logp: Tensor, logp_train: Tensor, mask: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether its ratio r = exp(logp - logp_train) was clipped.

        grpo    -min(r A, clip(r) A)
        gspo    the same, with the geometric mean of the completion's ratios for every r
        cispo   -min(r, 1 + clip_high) A logp, with no gradient through r, so that no token loses its gradient

    The advantages A are (N,). The rest are (N, T), and the log-probabilities are 0 outside the mask.
    """
    log_ratio, advantages = logp - logp_train, advantages[:, None]
    if loss == "gspo":
        log_ratio = (log_ratio.sum(dim=1, keepdim=True) / mask.sum(dim=1, keepdim=True)).expand_as(logp)
    ratio = log_ratio.exp()
    if loss == "cispo":
        return -ratio.detach().clamp(max=1 + clip_high) * advantages * logp, ratio > 1 + clip_high

    unclipped, clipped = ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages
    is_clipped = clipped < unclipped
    return -torch.where(is_clipped, clipped, unclipped), is_clipped


def k3_estimate(logp: Tensor, logp_reference: Tensor) -> Tensor:
    """exp(d) - d - 1 with d = logp_reference - logp: a per-token estimate of KL(policy || reference), never below 0."""
    log_ratio = (logp_reference - logp).clamp(max=MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio
