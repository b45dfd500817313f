"""Dreamer's formulas, as pure functions that return a value for each row."""

import torch
from torch import Tensor


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    return x.sign() * x.abs().expm1()


def two_hot_bins(count: int) -> Tensor:
    """An odd number of them, evenly spaced in symlog units from -20 to 20, and exactly mirrored."""
    half = symexp(torch.linspace(0, 20, count // 2 + 1, dtype=torch.float64)).float()
    return torch.cat([-half[1:].flip(0), half])


def two_hot_mean(logits: Tensor, bins: Tensor) -> Tensor:
    """(..., bins) to (...). Mirrored bins cancel first, or the end ones, at 5e8, would drown the sum in rounding."""
    probs, middle = logits.float().softmax(dim=-1), len(bins) // 2
    return ((probs[..., middle + 1 :] - probs[..., :middle].flip(-1)) * bins[middle + 1 :]).sum(dim=-1)


def two_hot_loss(logits: Tensor, targets: Tensor, bins: Tensor) -> Tensor:
    """(..., bins) and (..., k) to (...): the cross-entropy to each target's two nearest bins, summed over the k."""
    targets = torch.clamp(targets.detach(), bins[0], bins[-1]).contiguous()
    above = torch.bucketize(targets, bins).clamp(1, len(bins) - 1)
    share_above = (targets - bins[above - 1]) / (bins[above] - bins[above - 1])
    logp = logits.float().log_softmax(dim=-1).gather(-1, torch.cat([above - 1, above], dim=-1))
    return -(logp * torch.cat([1 - share_above, share_above], dim=-1)).sum(dim=-1)


def mixed_softmax(logits: Tensor, unimix: float) -> Tensor:
    """In float32. The uniform share keeps every log-probability, and so every KL, bounded."""
    return (1 - unimix) * logits.float().softmax(dim=-1) + unimix / logits.shape[-1]


def masked_mixed_softmax(logits: Tensor, legal: Tensor, unimix: float) -> Tensor:
    """`mixed_softmax` over the legal options alone. The others get exactly 0."""
    probs = logits.float().masked_fill(~legal, -torch.inf).softmax(dim=-1)
    return (1 - unimix) * probs + unimix * legal / legal.sum(dim=-1, keepdim=True)


def pick(probs: Tensor, uniform: Tensor | None) -> Tensor:
    """(..., classes) to (...) indices: a draw by the inverse of the distribution function, or the mode."""
    if uniform is None:
        return probs.argmax(dim=-1)
    cumulative = probs.cumsum(dim=-1)
    return (cumulative[..., :-1] <= uniform[..., None] * cumulative[..., -1:]).sum(dim=-1)


def one_hot(indices: Tensor, classes: int) -> Tensor:
    """Unlike torch's own, it never reads a value on the host."""
    return (indices[..., None] == torch.arange(classes, device=indices.device)).float()


def categorical_kl(first: Tensor, second: Tensor) -> Tensor:
    """KL(first || second) of (..., categoricals, classes) probabilities, summed over the variables."""
    return (first * (first.log() - second.log())).sum(dim=(-2, -1))


def lambda_returns(rewards: Tensor, discounts: Tensor, values: Tensor, traces: Tensor) -> Tensor:
    """All are (T, N), and entry t describes the arrival at step t + 1. The result is the return from step t:

    G[t] = rewards[t] + discounts[t] * ((1 - traces[t]) * values[t] + traces[t] * G[t + 1]),  G[T] = values[T - 1]
    """
    terms, decays = rewards + discounts * (1 - traces) * values, discounts * traces
    returns = [values[-1]]
    for term, decay in zip(terms.unbind()[::-1], decays.unbind()[::-1], strict=True):
        returns.append(torch.addcmul(term, decay, returns[-1]))
    return torch.stack(returns[:0:-1])
