"""From logits to the law that tokens are drawn from. The sampler and the trainer share these formulas."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1

    def kept(self, logits: Tensor) -> Tensor | None:
        """(n, V): the top k tokens, then the fewest of those that hold top_p of their probability. None for all."""
        if not self.truncates:
            return None
        best, tokens = (logits / self.temperature).topk(min(self.top_k or math.inf, logits.shape[1]), dim=1)  # type: ignore[arg-type]
        probs = best.softmax(dim=1)
        is_needed = (probs.cumsum(dim=1) - probs < self.top_p) | (self.top_p == 1)
        return torch.zeros_like(logits, dtype=torch.bool).scatter_(1, tokens, is_needed)

    def log_probs(self, logits: Tensor, kept: Tensor | None) -> Tensor:
        """(n, V), renormalised over `kept`."""
        tempered = logits if self.temperature == 1 else logits / self.temperature
        return (tempered if kept is None else tempered.masked_fill(~kept, -math.inf)).log_softmax(dim=1)


def draw(log_probs: Tensor, uniform: Tensor) -> Tensor:
    """(n,) tokens, by the inverse of the distribution function. In float32 a long tail would be rounded away."""
    cumulative = log_probs.exp().cumsum(dim=1, dtype=torch.float64)
    return torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)[:, 0]


def packed(kept: Tensor) -> np.ndarray:
    """A bit for each token of the vocabulary, since a set is kept for every token of a batch."""
    return np.packbits(kept.cpu().numpy(), axis=1)


def unpacked(bits: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(np.unpackbits(bits, axis=1, count=like.shape[1]).view(bool)).to(like.device)
