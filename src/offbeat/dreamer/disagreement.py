"""Plan2Explore's intrinsic reward (Sekar et al., 2020): how much an ensemble disagrees about the next latent.

Members that are trained on the same data agree wherever they have had enough of it. That includes pure noise, whose
distribution they all learn, so unlike a prediction error the reward fades there too.
"""

import itertools

import torch
from torch import Tensor, nn

from offbeat import settings
from offbeat.dreamer.layers import init_weight, norm_silu
from offbeat.dreamer.maths import unimix_softmax
from offbeat.errors import InputError


class Disagreement(nn.Module):
    """An ensemble of independent MLPs that predict the next latent, evaluated together in batched matrix products.

    Args:
        h_features: the width of the recurrent state.
        action_features: the width of an encoded action. A discrete one is one-hot.
        categoricals: the number of categorical variables in the latent.
        classes: the number of classes of each variable.
        members: the number of networks in the ensemble.
        hidden: the width of a member's hidden layers.
        layers: the number of a member's hidden layers.
        unimix: the share of the uniform distribution in the predicted probabilities.
        scale: the coefficient of the reward.
        subtract_mean: subtract the batch's mean reward. Each reward then depends on the rest of the batch, but a
            reward that is always positive pays an agent to avoid a goal that ends the episode.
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
        self.shape = (categoricals, classes)
        self.unimix, self.scale, self.subtract_mean = unimix, scale, subtract_mean

        latent_features = categoricals * classes
        self._input_widths = (h_features, latent_features, action_features)
        widths = [sum(self._input_widths), *[hidden] * layers, latent_features]
        self.weights = nn.ParameterList(
            init_weight(members, inputs, outputs, fan_in=inputs) for inputs, outputs in itertools.pairwise(widths)
        )
        self.biases = nn.ParameterList(torch.zeros(members, 1, outputs) for outputs in widths[1:])
        self.gains = nn.ParameterList(torch.ones(members, 1, hidden) for _ in range(layers))

    def forward(self, h: Tensor, z: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (...) rewards, and the members' (members, ..., categoricals, classes) probabilities.

        The reward is the standard deviation of the probabilities over the members, averaged over the latent's entries.
        It carries no gradient, and none reaches the inputs.

        Args:
            h: (..., h_features) recurrent states.
            z: (..., categoricals, classes) latents, which may be flattened.
            a: (..., action_features) actions, taken from those states.
        """
        inputs = (h, z.flatten(h.ndim - 1), a)
        widths = tuple(part.shape[-1] for part in inputs)
        if widths != self._input_widths or a.ndim != h.ndim:
            raise InputError(f"h, z and a have the widths {widths}, but this ensemble takes {self._input_widths}.")

        x = torch.cat([part.detach().to(self.weights[0].dtype) for part in inputs], dim=-1)
        x = x.reshape(1, -1, x.shape[-1]).expand(self.members, -1, -1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if layer > 0:
                x = norm_silu(x, self.gains[layer - 1])
            x = torch.baddbmm(bias, x, weight)
        probs = unimix_softmax(x.reshape(self.members, *h.shape[:-1], *self.shape), self.unimix)

        centred = probs.detach() - probs.detach().mean(dim=0)
        std = centred.square().mean(dim=0).sqrt()
        reward = self.scale * std.mean(dim=(-2, -1))
        if self.subtract_mean:
            reward = reward - reward.mean()
        return reward, probs

    @staticmethod
    def loss(probs: Tensor, next_probs: Tensor) -> Tensor:
        """Each step's cross-entropy to the next posterior, summed over its variables and averaged over the members."""
        return -(next_probs.detach() * probs.log()).sum(dim=(-2, -1)).mean(dim=0)
