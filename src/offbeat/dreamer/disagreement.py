"""Plan2Explore's intrinsic reward: how much an ensemble disagrees about the next latent.

Members trained on the same data agree wherever they have seen enough of it. That includes pure noise, whose
distribution they all learn, so unlike a prediction's error the reward fades there too.
"""

import itertools

import torch
from torch import Tensor, nn

from offbeat import settings
from offbeat.dreamer.layers import activate, initial
from offbeat.dreamer.maths import mixed_softmax
from offbeat.errors import InputError


class Disagreement(nn.Module):
    """`members` independent networks, each an MLP and a latent layer, run as one batched product.

    Args:
        h_features: the width of the recurrent state.
        action_features: the width of an encoded action. A discrete one is one-hot.
        categoricals: variables in the latent.
        classes: values of each.
        members: networks in the ensemble.
        hidden: the width of their hidden layers.
        layers: how many of those there are.
        unimix: the uniform share of their probabilities.
        scale: a factor on the reward.
        subtract_mean: subtract the mean over all the call's rows. It ties a row's reward to its neighbours, but
            a reward that is always positive pays an agent to avoid a goal that ends the episode.
    """

    def __init__(
        self,
        h_features: int,
        action_features: int,
        categoricals: int = 32,
        classes: int = 32,
        *,
        members: int = 8,
        hidden: int = 64,
        layers: int = 2,
        unimix: float = 0.01,
        scale: float = 1.0,
        subtract_mean: bool = False,
    ) -> None:
        super().__init__()
        self.members = settings.convert("members", members, int, {"at least": 1})
        self.shape, self.unimix, self.scale, self.subtract_mean = (categoricals, classes), unimix, scale, subtract_mean
        self._widths = (h_features, categoricals * classes, action_features)
        sizes = list(itertools.pairwise([sum(self._widths), *[hidden] * layers, categoricals * classes]))
        self.weights = nn.ParameterList(initial(members, *size, fan_in=size[0]) for size in sizes)
        self.biases = nn.ParameterList(torch.zeros(members, 1, size[1]) for size in sizes)
        self.gains = nn.ParameterList(torch.ones(members, 1, hidden) for _ in range(layers))

    def forward(self, h: Tensor, z: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's reward, (...), and every member's probabilities, (members, ..., categoricals, classes).

        `h` is (..., h_features), `z` is (..., categoricals, classes) or flat, and `a`, (..., action_features), is the
        action taken from that state. No gradient reaches them, and the reward carries none.
        """
        parts = (h, z.flatten(h.ndim - 1), a)
        if (widths := tuple(part.shape[-1] for part in parts)) != self._widths or a.ndim != h.ndim:
            raise InputError(f"h, z and a have the widths {widths}, but this ensemble takes {self._widths}.")
        x = torch.cat([part.detach().to(self.weights[0].dtype) for part in parts], dim=-1)
        x = x.reshape(1, -1, x.shape[-1]).expand(self.members, -1, -1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, activate(x, self.gains[layer - 1]) if layer else x, weight)
        probs = mixed_softmax(x.reshape(self.members, *h.shape[:-1], *self.shape), self.unimix)
        deviations = probs.detach() - probs.detach().mean(dim=0)
        reward = self.scale * deviations.square().mean(dim=0).sqrt().mean(dim=(-2, -1))
        return reward - reward.mean() if self.subtract_mean else reward, probs

    @staticmethod
    def loss(probs: Tensor, next_probs: Tensor) -> Tensor:
        """Each row's cross-entropy to the next posterior, summed over its variables and averaged over members."""
        return -(next_probs.detach() * probs.log()).sum(dim=(-2, -1)).mean(dim=0)
