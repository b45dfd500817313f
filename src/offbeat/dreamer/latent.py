"""The latent layer: several categorical variables, sampled with straight-through gradients."""

import torch
from torch import Tensor, nn

from offbeat import settings
from offbeat.dreamer.layers import linear
from offbeat.dreamer.maths import mixed_softmax, one_hot, pick


class CategoricalLatent(nn.Module):
    """One linear map to the logits of `categoricals` variables, of `classes` values each.

    Probabilities are a float32 softmax, mixed with `unimix` of the uniform distribution.
    """

    def __init__(self, in_features: int, categoricals: int = 32, classes: int = 32, unimix: float = 0.01) -> None:
        super().__init__()
        self.in_features = settings.convert("in_features", in_features, int, {"at least": 1})
        self.categoricals = settings.convert("categoricals", categoricals, int, {"at least": 1})
        self.classes = settings.convert("classes", classes, int, {"at least": 1})
        self.unimix = settings.convert("unimix", unimix, float, {"at least": 0, "at most": 1})
        self.linear = linear(self.in_features, self.categoricals * self.classes)

    def forward(self, x: Tensor, *, deterministic: bool = False, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """From (..., in_features), `(sample, probs)`, each (..., categoricals, classes).

        The sample is exactly one-hot, in the compute dtype, and carries the gradient of the probabilities.

        Args:
            x: the features.
            deterministic: take each variable's mode.
            noise: (..., categoricals) uniform numbers to sample with. By default they come from torch's generator.
        """
        logits = self.linear(x).unflatten(-1, (self.categoricals, self.classes))
        probs = mixed_softmax(logits, self.unimix)
        if noise is None and not deterministic:
            noise = torch.rand(probs.shape[:-1], device=probs.device)
        sample = one_hot(pick(probs.detach(), None if deterministic else noise), self.classes)
        if probs.requires_grad:
            sample = sample + (probs - probs.detach())  # the brackets make it exactly 0
        return sample.to(logits.dtype), probs
