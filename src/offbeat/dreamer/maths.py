"""DreamerV3's formulas, as pure functions of tensors. None averages over the batch, or reads a value on the host."""

import math

import torch
from torch import Tensor


def symlog(x: Tensor) -> Tensor:
    """sign(x) * ln(1 + |x|)"""
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    """sign(x) * (exp(|x|) - 1), the inverse of `symlog`."""
    return x.sign() * x.abs().expm1()


def two_hot_bins(count: int) -> Tensor:
    """The positions of an odd number of bins: symexp of an even grid from -20 to 20, exactly symmetric about 0."""
    upper_half = symexp(torch.linspace(0, 20, count // 2 + 1, dtype=torch.float64)).float()
    return torch.cat([-upper_half[1:].flip(0), upper_half])


def two_hot_mean(logits: Tensor, bins: Tensor) -> Tensor:
    """The expected value, softmax(logits) . bins, from (..., bins) to (...)."""
    probs = logits.float().softmax(dim=-1)
    middle = len(bins) // 2
    # Opposite bins cancel first. Otherwise the outermost, at 5e8, would swamp the sum with rounding error.
    net_probs = probs[..., middle + 1 :] - probs[..., :middle].flip(-1)
    return (net_probs * bins[middle + 1 :]).sum(dim=-1)


def two_hot_loss(logits: Tensor, targets: Tensor, bins: Tensor) -> Tensor:
    """The cross-entropy of (..., bins) logits to the two-hot encodings of (..., k) targets, summed over the k.

    A target's encoding puts all its weight on the two nearest bins, so that their weighted mean is the target.
    """
    targets = torch.clamp(targets.detach(), bins[0], bins[-1]).contiguous()
    above = torch.bucketize(targets, bins).clamp(1, len(bins) - 1)
    below = above - 1
    weight_above = (targets - bins[below]) / (bins[above] - bins[below])

    log_probs = logits.float().log_softmax(dim=-1).gather(-1, torch.cat([below, above], dim=-1))
    weights = torch.cat([1 - weight_above, weight_above], dim=-1)
    return -(log_probs * weights).sum(dim=-1)


def unimix_softmax(logits: Tensor, unimix: float) -> Tensor:
    """(1 - unimix) * softmax(logits) + unimix / classes, in float32. The uniform part keeps every KL bounded."""
    return (1 - unimix) * logits.float().softmax(dim=-1) + unimix / logits.shape[-1]


def masked_unimix_softmax(logits: Tensor, mask: Tensor, unimix: float) -> Tensor:
    """`unimix_softmax` over the classes where `mask` is true. The others get exactly 0."""
    probs = logits.float().masked_fill(~mask, -torch.inf).softmax(dim=-1)
    return (1 - unimix) * probs + unimix * mask / mask.sum(dim=-1, keepdim=True)


def sample_categorical(probs: Tensor, noise: Tensor | None) -> Tensor:
    """Class indices from (..., classes) probabilities, by the inverse CDF of uniform `noise`.

    Without `noise`, and wherever it is negative, the index is the mode's.
    """
    modes = probs.argmax(dim=-1)
    if noise is None:
        return modes
    cdf = probs.cumsum(dim=-1)
    return modes.where(noise < 0, (cdf[..., :-1] <= noise[..., None] * cdf[..., -1:]).sum(dim=-1))


def standard_normal(noise: Tensor) -> Tensor:
    """The inverse normal CDF of uniform `noise`, clamped to stay finite at 0."""
    return math.sqrt(2) * (2 * noise - 1).clamp(min=-1 + 1e-7).erfinv()


def one_hot(indices: Tensor, classes: int) -> Tensor:
    """Float32 one-hot vectors. Unlike `torch.nn.functional.one_hot`, it does not check the indices on the host."""
    return (indices[..., None] == torch.arange(classes, device=indices.device)).float()


def categorical_kl(p: Tensor, q: Tensor) -> Tensor:
    """KL(p || q) of (..., categoricals, classes) probabilities, summed over the categorical variables."""
    return (p * (p.log() - q.log())).sum(dim=(-2, -1))


def lambda_returns(rewards: Tensor, discounts: Tensor, values: Tensor, lambdas: Tensor) -> Tensor:
    """The lambda-return from each step t. All are (T, N), and each argument's entry t belongs to step t + 1.

    R[t] = rewards[t] + discounts[t] * ((1 - lambdas[t]) * values[t] + lambdas[t] * R[t + 1]),  R[T] = values[T - 1]
    """
    one_step_terms = rewards + discounts * (1 - lambdas) * values
    decays = discounts * lambdas

    returns = []
    next_return = values[-1]
    for term, decay in zip(reversed(one_step_terms.unbind()), reversed(decays.unbind()), strict=True):
        next_return = torch.addcmul(term, decay, next_return)
        returns.append(next_return)
    return torch.stack(returns[::-1])
