"""The tuning objective. Every function returns a value for each completion or token, and reduces nothing.

    loss = sum over tokens of  share * (-weight * min(r A, clip(r) A) + kl_coef * k3)

with r = exp(logp - logp_train), and `weight` the importance weight from the sampler to logp_train.
"""

import numpy as np
import torch
from torch import Tensor

from offbeat.grpo.config import Normalisation, Scaling

_LEAST_DEVIATION = 1e-4


def advantages_of(rewards: np.ndarray, scaling: Scaling) -> np.ndarray:
    """(groups, size) to the same. NaN is no reward: it has no advantage, and is left out of its group's mean."""
    known = np.ma.masked_invalid(rewards)
    # Measured from the group's own maximum, equal rewards are exactly 0, however their mean would round.
    shifted = known - known.max(axis=1, keepdims=True)
    centred = shifted - shifted.mean(axis=1, keepdims=True)
    if scaling != "none":
        deviation = np.ma.asarray(known.std(axis=1 if scaling == "group" else None, ddof=1, keepdims=True))
        centred = centred / (deviation.filled(0) + _LEAST_DEVIATION)
    return centred.filled(0)


def token_shares(lengths: np.ndarray, counts: np.ndarray, how: Normalisation, max_new_tokens: int) -> np.ndarray:
    """(N,): what each of a completion's tokens counts for, in the whole step. `counts` flags those in the loss."""
    divisors = {
        "token": lengths[counts].sum(),
        "sequence": lengths * counts.sum(),
        "constant": max_new_tokens * counts.sum(),
    }
    return counts / np.maximum(1, divisors[how])


def surrogate(logp: Tensor, logp_train: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """(N, T), (N, T) and (N,) to each token's loss, and whether clipping has stopped its gradient."""
    ratio = (logp - logp_train).exp()
    free, clipped = ratio * advantages[:, None], ratio.clamp(1 - low, 1 + high) * advantages[:, None]
    is_clipped = clipped < free
    return -torch.where(is_clipped, clipped, free), is_clipped


def k3(logp: Tensor, logp_reference: Tensor) -> Tensor:
    """An estimate of KL(policy || reference) from the policy's own tokens, which is never negative."""
    gap = (logp_reference - logp).clamp(max=20)
    return gap.expm1() - gap
