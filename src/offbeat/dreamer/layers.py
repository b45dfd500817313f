"""The layers that every network here is made of."""

import itertools
import math

import torch
from torch import Tensor, nn

NORM_EPSILON = 1e-4
_TRUNCATED_TO_UNIT = 1.1368  # a unit normal cut at 2 has the inverse of this as its deviation


def initial(*shape: int, fan_in: int, scale: float = 1.0) -> nn.Parameter:
    return nn.Parameter(nn.init.trunc_normal_(torch.empty(shape)) * (scale * _TRUNCATED_TO_UNIT / math.sqrt(fan_in)))


def linear(inputs: int, outputs: int, scale: float = 1.0, fan_in: int | None = None) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, device="meta")
    layer.weight = initial(outputs, inputs, fan_in=fan_in or inputs, scale=scale)
    layer.bias = nn.Parameter(torch.zeros(outputs))
    return layer


def activate(x: Tensor, gain: Tensor) -> Tensor:
    """SiLU(RMSNorm(x)) over the last axis, worked in float32."""
    wide = x.float()
    normalised = wide * (wide.square().mean(dim=-1, keepdim=True) + NORM_EPSILON).rsqrt()
    return nn.functional.silu(normalised * gain).to(x.dtype)


class Activation(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return activate(x, self.gain)


def mlp(inputs: int, width: int, depth: int) -> nn.Sequential:
    pairs = itertools.pairwise([inputs] + [width] * depth)
    return nn.Sequential(*(part for pair in pairs for part in (linear(*pair), Activation(width))))


def head(inputs: int, width: int, depth: int, outputs: int, scale: float = 1.0) -> nn.Sequential:
    return mlp(inputs, width, depth).append(linear(width, outputs, scale))


class BlockLinear(nn.Module):
    """A block-diagonal map from (n, inputs) to (n, blocks, outputs / blocks)."""

    def __init__(self, inputs: int, outputs: int, blocks: int, *, fan_in: int | None = None, bias: bool = True) -> None:
        super().__init__()
        self.weight = initial(blocks, inputs // blocks, outputs // blocks, fan_in=fan_in or inputs)
        self.bias = nn.Parameter(torch.zeros(blocks, outputs // blocks)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        y = torch.bmm(x.unflatten(1, self.weight.shape[:2]).transpose(0, 1), self.weight).transpose(0, 1)
        return y if self.bias is None else y + self.bias.to(y.dtype)


class Convolution(nn.Module):
    """5x5 and same-padded, on (n, height, width, channels)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = initial(outputs, inputs, 5, 5, fan_in=25 * inputs)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.conv2d(x.permute(0, 3, 1, 2), self.weight, self.bias, padding=2).permute(0, 2, 3, 1)
