"""From observations to embeddings, and from states back to observations. Every tensor has one leading axis."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from offbeat.dreamer.layers import Activation, BlockLinear, Convolution, head, mlp
from offbeat.dreamer.maths import one_hot, symlog
from offbeat.dreamer.preprocessing import ObsPreprocessor
from offbeat.dreamer.scaling import Scaling
from offbeat.dreamer.spec import BLOCKS, Size

_SMALLEST_SIDE = 4


class Observed(NamedTuple):
    """`preprocessor.Sensed`, in torch."""

    vector: Tensor
    choices: Tensor
    image: Tensor


def _depths(preprocessor: ObsPreprocessor, size: Size) -> list[int]:
    """The channels at each resolution, from the image's down to 4x4."""
    stages = round(math.log2(preprocessor.side / _SMALLEST_SIDE))
    return [preprocessor.channels, *(factor * size.channels for factor in (2, 3, 4, 4)[:stages])]


class Encoder(nn.Module):
    def __init__(self, preprocessor: ObsPreprocessor, size: Size) -> None:
        super().__init__()
        self._choice_sizes = preprocessor.choice_sizes
        inputs = preprocessor.vector_width + sum(preprocessor.choice_sizes)
        depths = _depths(preprocessor, size) if preprocessor.images else [0]
        self.vector = mlp(inputs, size.hidden, 3) if inputs else None
        self.convolutions = nn.ModuleList(Convolution(*pair) for pair in itertools.pairwise(depths))
        self.activations = nn.ModuleList(map(Activation, depths[1:]))
        self.width = size.hidden * bool(inputs) + _SMALLEST_SIDE**2 * depths[-1]
        self.scaling = Scaling.identity(preprocessor.vector_width)
        """For `ObsPreprocessor.sense`: the units that these weights were trained in."""

    def forward(self, obs: Observed) -> Tensor:
        parts = []
        if self.vector is not None:
            choices = [one_hot(obs.choices[:, at], size) for at, size in enumerate(self._choice_sizes)]
            parts.append(self.vector(torch.cat([symlog(obs.vector), *choices], dim=1)))
        if self.convolutions:
            x = obs.image / 255 - 0.5
            for convolution, activation in zip(self.convolutions, self.activations, strict=True):
                x = activation(nn.functional.max_pool2d(convolution(x).permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1))
            parts.append(x.flatten(1))
        return torch.cat(parts, dim=1)


class ImageDecoder(nn.Module):
    def __init__(self, preprocessor: ObsPreprocessor, size: Size) -> None:
        super().__init__()
        depths = _depths(preprocessor, size)[::-1]
        width, self._recurrent = _SMALLEST_SIDE**2 * depths[0], size.recurrent
        self.from_h = BlockLinear(size.recurrent, width, BLOCKS)
        self.from_z = head(size.latent, 2 * size.hidden, 1, width)
        self.activations = nn.ModuleList(map(Activation, depths[:-1]))
        self.convolutions = nn.ModuleList(Convolution(*pair) for pair in itertools.pairwise(depths))

    def forward(self, states: Tensor) -> Tensor:
        """(n, side, side, channels), from 0 to 1."""
        grid = (len(states), _SMALLEST_SIDE, _SMALLEST_SIDE, -1)
        # Each block of h fills some of the channels, at every place.
        x = self.from_h(states[:, : self._recurrent]).transpose(1, 2).reshape(grid)
        x = x + self.from_z(states[:, self._recurrent :]).reshape(grid)
        for activation, convolution in zip(self.activations, self.convolutions, strict=True):
            doubled = nn.functional.interpolate(activation(x).permute(0, 3, 1, 2), scale_factor=2)
            x = convolution(doubled.permute(0, 2, 3, 1))
        return x.float().sigmoid()


class Decoder(nn.Module):
    def __init__(self, preprocessor: ObsPreprocessor, size: Size) -> None:
        super().__init__()
        self._widths = [preprocessor.vector_width, *preprocessor.choice_sizes]
        self.vector = head(size.state, size.hidden, 3, sum(self._widths)) if sum(self._widths) else None
        self.image = ImageDecoder(preprocessor, size) if preprocessor.images else None

    def numbers(self, states: Tensor) -> tuple[Tensor, ...]:
        """The vector in symlog units, then the logits of each choice."""
        return (states[:, :0],) if self.vector is None else self.vector(states).float().split(self._widths, dim=1)

    def loss(self, states: Tensor, obs: Observed, vector_weight: float) -> Tensor:
        """Squared errors and cross-entropies, summed over everything in an observation."""
        vector, *choices = self.numbers(states)
        total = vector_weight * (vector - symlog(obs.vector)).square().sum(dim=1)
        for at, logits in enumerate(choices):
            total = total + nn.functional.cross_entropy(logits, obs.choices[:, at], reduction="none")
        if self.image is not None:
            total = total + (self.image(states) - obs.image / 255).square().sum(dim=(1, 2, 3))
        return total
