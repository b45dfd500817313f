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
from offbeat.dreamer.maths import mixed_softmax, one_hot, pick
from offbeat.dreamer.spec import UNIMIX, AgentSpec
from offbeat.policies.heads import HALF_LOG_TWO_PI

LOWEST_STD = 0.1


class Law(NamedTuple):
    mean: Tensor
    std: Tensor
    choices: list[Tensor]
    """Each one's probabilities."""
    logits: Sequence[Tensor] = ()

    def sample(self, noise: Tensor | None) -> Tensor:
        """A raw action, from as many uniform numbers as it has columns. Without them, the mode."""
        gaussians = self.mean.shape[-1]
        values = self.mean
        if noise is not None:  # by the normal's quantile function, kept off its poles
            values = values + self.std * math.sqrt(2) * (2 * noise[..., :gaussians] - 1).clamp(min=-1 + 1e-7).erfinv()
        picks = [
            pick(probs, None if noise is None else noise[..., at]) for at, probs in enumerate(self.choices, gaussians)
        ]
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
        return total - sum((probs * probs.log()).sum(dim=-1) for probs in self.choices)

    def barrier(self) -> Tensor:
        """The mean of -log p over each choice's options. Unlike the entropy, it still pulls when a p is near 0."""
        return sum((-own.log_softmax(dim=-1).mean(dim=-1) for own in self.logits), self.mean.new_zeros(()))


class Actor(nn.Module):
    def __init__(self, spec: AgentSpec) -> None:
        super().__init__()
        self._gaussians, self._choice_sizes = spec.action.n_continuous, spec.action.choice_sizes.tolist()
        self.layers = head(spec.size.state, spec.size.hidden, 3, self._gaussians + spec.action.width, scale=0.01)

    def forward(self, states: Tensor, mask: Tensor | None = None) -> Law:
        """`mask` flags the legal options of all choices, side by side."""
        widths = [self._gaussians, self._gaussians, *self._choice_sizes]
        mean, spread, *logits = self.layers(states).float().split(widths, dim=-1)
        choices = [mixed_softmax(own, UNIMIX) for own in logits]
        if mask is not None:
            legal = [probs * own for probs, own in zip(choices, mask.split(self._choice_sizes, dim=-1), strict=True)]
            choices = [probs / probs.sum(dim=-1, keepdim=True) for probs in legal]
        return Law(mean.tanh(), LOWEST_STD + (1 - LOWEST_STD) * (spread + 2).sigmoid(), choices, logits)

    def encode(self, raw: Tensor) -> Tensor:
        choices = [one_hot(raw[..., at], size) for at, size in enumerate(self._choice_sizes, self._gaussians)]
        return torch.cat([raw[..., : self._gaussians].clamp(-1, 1), *choices], dim=-1)
