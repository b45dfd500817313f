"""The actor: a Gaussian for each continuous column of the action, times a categorical for each choice.

A raw action holds the Gaussians' samples, unclipped, then the chosen indices. An encoded one, which the
world model and the ensemble read, holds those samples clipped to [-1, 1], then the choices one-hot.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from offbeat.dreamer.layers import head
from offbeat.dreamer.maths import masked_mixed_softmax, mixed_softmax, one_hot, pick
from offbeat.dreamer.spec import UNIMIX, AgentSpec
from offbeat.policies.heads import HALF_LOG_TWO_PI

LOWEST_STD = 0.1


class ActionDistribution(NamedTuple):
    mean: Tensor
    std: Tensor
    choices: list[Tensor]
    """Each one's probabilities."""
    logits: Sequence[Tensor] = ()
    legal: Sequence[Tensor] = ()
    """Each choice's mask, if there are masks."""

    def sample(self, noise: Tensor | None) -> Tensor:
        """A raw action, from as many uniform numbers as it has columns. Without them, the mode."""
        gaussians = self.mean.shape[-1]
        values = self.mean
        if noise is not None:  # by the normal's quantile function, kept off its poles
            values = values + self.std * math.sqrt(2) * (2 * noise[..., :gaussians] - 1).clamp(min=-1 + 1e-7).erfinv()
        picks = [
            pick(probs, None if noise is None else noise[..., at]) for at, probs in enumerate(self.choices, gaussians)
        ]
        for at, legal in enumerate(self.legal):  # a GPU's cumulative sum can round a draw onto an option of chance 0
            is_legal = legal.gather(-1, picks[at][..., None])[..., 0]
            picks[at] = torch.where(is_legal, picks[at], self.choices[at].argmax(dim=-1))
        return torch.cat([values, *(own[..., None].float() for own in picks)], dim=-1)

    def log_prob(self, raw: Tensor) -> Tensor:
        gaussians = self.mean.shape[-1]
        z = (raw[..., :gaussians] - self.mean) / self.std
        total = -(0.5 * z.square() + self.std.log() + HALF_LOG_TWO_PI).sum(dim=-1)
        for at, probs in enumerate(self.choices, gaussians):
            total = total + probs.gather(-1, raw[..., at, None].long())[..., 0].log()
        return total

    def entropy(self) -> Tensor:
        total = (self.std.log() + 0.5 + HALF_LOG_TWO_PI).sum(dim=-1)
        return total - sum(
            (probs * self._if_legal(at, probs, 1).log()).sum(dim=-1) for at, probs in enumerate(self.choices)
        )

    def barrier(self) -> Tensor:
        """The mean of -log p over each choice's legal options. Unlike the entropy, it still pulls at a p near 0."""
        total = self.mean.new_zeros(())
        for at, logits in enumerate(self.logits):
            logp = self._if_legal(at, logits, -torch.inf).log_softmax(dim=-1)
            if self.legal:
                total = total - self._if_legal(at, logp, 0).sum(dim=-1) / self.legal[at].sum(dim=-1)
            else:
                total = total - logp.mean(dim=-1)
        return total

    def _if_legal(self, choice: int, values: Tensor, otherwise: float) -> Tensor:
        return values.masked_fill(~self.legal[choice], otherwise) if self.legal else values


class Actor(nn.Module):
    def __init__(self, spec: AgentSpec) -> None:
        super().__init__()
        self._gaussians, self._choice_sizes = spec.action.n_continuous, spec.action.choice_sizes.tolist()
        self.layers = head(spec.size.state, spec.size.hidden, 3, self._gaussians + spec.action.width, scale=0.01)
        self.is_trained_with_masks = False

    def forward(self, states: Tensor, mask: Tensor | None = None) -> ActionDistribution:
        """`mask` flags the legal options of all choices, side by side."""
        widths = [self._gaussians, self._gaussians, *self._choice_sizes]
        mean, spread, *logits = self.layers(states).float().split(widths, dim=-1)
        if mask is None:
            legal, choices = [], [mixed_softmax(part, UNIMIX) for part in logits]
        else:
            legal = list(mask.split(self._choice_sizes, dim=-1))
            choices = [self._masked_probs(*pair) for pair in zip(logits, legal, strict=True)]
        return ActionDistribution(
            mean.tanh(), LOWEST_STD + (1 - LOWEST_STD) * (spread + 2).sigmoid(), choices, logits, legal
        )

    def encode(self, raw: Tensor) -> Tensor:
        choices = [one_hot(raw[..., at], size) for at, size in enumerate(self._choice_sizes, self._gaussians)]
        return torch.cat([raw[..., : self._gaussians].clamp(-1, 1), *choices], dim=-1)

    def _masked_probs(self, logits: Tensor, legal: Tensor) -> Tensor:
        if self.is_trained_with_masks:
            # Mixed after masking, or an illegal favourite would leave only the uniform share to choose by.
            return masked_mixed_softmax(logits, legal, UNIMIX)
        probs = mixed_softmax(logits, UNIMIX) * legal
        return probs / probs.sum(dim=-1, keepdim=True)
