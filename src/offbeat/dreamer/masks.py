"""The world model's prediction of the action mask, which stands in for the environment's in imagination."""

import torch
from torch import Tensor, nn

from offbeat.dreamer.layers import head
from offbeat.dreamer.spec import AgentSpec


class MaskHead(nn.Module):
    """From a state, each option's chance of being legal."""

    def __init__(self, spec: AgentSpec) -> None:
        super().__init__()
        self._choice_sizes = spec.action.choice_sizes.tolist()
        self.layers = head(spec.size.state, spec.size.hidden, 1, spec.action.options, scale=0.0)

    def loss(self, states: Tensor, masks: Tensor) -> Tensor:
        """Each row's cross-entropy, summed over the options. It is 0 where a mask is all false, which means unknown."""
        logits = self.layers(states).float()
        by_option = nn.functional.binary_cross_entropy_with_logits(logits, masks.float(), reduction="none")
        return by_option.sum(dim=-1) * masks.any(dim=-1)

    def sample(self, states: Tensor, noise: Tensor) -> Tensor:
        """Masks, from a uniform number for each option. Every choice keeps at least one.

        They are drawn rather than rounded, so that the actor also learns about an option that is legal only at times.
        """
        margins = self.layers(states).float() - noise.logit(eps=1e-7)
        parts = margins.split(self._choice_sizes, dim=-1)
        return torch.cat([(part > 0) | (part == part.amax(dim=-1, keepdim=True)) for part in parts], dim=-1)
