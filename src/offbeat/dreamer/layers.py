"""The layers that DreamerV3's networks are built from, with the official implementation's initialisation."""

import itertools
import math

import torch
from torch import Tensor, nn

from offbeat import settings
from offbeat.dreamer.maths import one_hot, sample_categorical, two_hot_bins, two_hot_loss, two_hot_mean, unimix_softmax

NORM_EPSILON = 1e-4
KERNEL_SIZE = 5
_TRUNCATION_CORRECTION = 1.1368  # 1 / the standard deviation of a unit normal that is truncated at ±2


def init_weight(*shape: int, fan_in: int, scale: float = 1.0) -> nn.Parameter:
    """A truncated normal weight whose standard deviation is scale / sqrt(fan_in)."""
    factor = scale * _TRUNCATION_CORRECTION / math.sqrt(fan_in)
    return nn.Parameter(nn.init.trunc_normal_(torch.empty(shape)) * factor)


def linear(inputs: int, outputs: int, scale: float = 1.0, fan_in: int | None = None) -> nn.Linear:
    """A linear layer with a truncated normal weight and a zero bias."""
    layer = nn.Linear(inputs, outputs, device="meta")  # which skips torch's initialisation and its random draws
    layer.weight = init_weight(outputs, inputs, fan_in=fan_in or inputs, scale=scale)
    layer.bias = nn.Parameter(torch.zeros(outputs))
    return layer


def norm_silu(x: Tensor, gain: Tensor) -> Tensor:
    """SiLU(RMSNorm(x)) over the last axis, computed in float32."""
    x32 = x.float()
    normalised = x32 * (x32.square().mean(dim=-1, keepdim=True) + NORM_EPSILON).rsqrt()
    return nn.functional.silu(normalised * gain).to(x.dtype)


class NormSiLU(nn.Module):
    """RMSNorm with a learned gain, then SiLU. It follows every hidden layer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return norm_silu(x, self.gain)


def mlp(inputs: int, width: int, *, depth: int) -> nn.Sequential:
    """`depth` hidden layers, with no output layer."""
    layers = nn.Sequential()
    for layer_inputs, layer_outputs in itertools.pairwise([inputs] + [width] * depth):
        layers.append(linear(layer_inputs, layer_outputs))
        layers.append(NormSiLU(layer_outputs))
    return layers


def mlp_head(inputs: int, width: int, outputs: int, *, depth: int, output_scale: float = 1.0) -> nn.Sequential:
    """`depth` hidden layers, then a linear output layer whose initial weights are multiplied by `output_scale`."""
    return mlp(inputs, width, depth=depth).append(linear(width, outputs, output_scale))


class TwoHot(nn.Module):
    """Reads a head's logits as a distribution over two-hot bins."""

    bins: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.register_buffer("bins", two_hot_bins(count), persistent=False)

    def mean(self, logits: Tensor) -> Tensor:
        return two_hot_mean(logits, self.bins)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return two_hot_loss(logits, targets, self.bins)


class BlockLinear(nn.Module):
    """A block-diagonal linear layer, from (N, inputs) to (N, blocks, outputs / blocks)."""

    def __init__(self, inputs: int, outputs: int, blocks: int, *, fan_in: int | None = None, bias: bool = True) -> None:
        super().__init__()
        self.weight = init_weight(blocks, inputs // blocks, outputs // blocks, fan_in=fan_in or inputs)
        self.bias = nn.Parameter(torch.zeros(blocks, outputs // blocks)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        blocks = x.unflatten(1, self.weight.shape[:2]).transpose(0, 1)
        y = torch.bmm(blocks, self.weight).transpose(0, 1)
        return y if self.bias is None else y + self.bias.to(y.dtype)


def channels_first(images: Tensor) -> Tensor:
    return images.permute(0, 3, 1, 2)


def channels_last(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1)


class Convolution(nn.Module):
    """A convolution that keeps the height and width of (N, height, width, channels) images."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = init_weight(outputs, inputs, KERNEL_SIZE, KERNEL_SIZE, fan_in=KERNEL_SIZE**2 * inputs)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return channels_last(nn.functional.conv2d(channels_first(x), self.weight, self.bias, padding=KERNEL_SIZE // 2))


class UpsamplingConvolution(Convolution):
    """A `Convolution` of images whose pixels have each been repeated 2 x 2 times.

    Taps that would read the same pixel are summed first, as in a sub-pixel convolution. That leaves 9 products in 25.
    """

    reads: Tensor
    """(2, 3, 5): for an even and an odd output row, which of three input rows each of the kernel's rows reads."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        input_rows = (torch.arange(2)[:, None] + torch.arange(KERNEL_SIZE)) // 2
        self.register_buffer("reads", one_hot(input_rows, KERNEL_SIZE // 2 + 1).mT, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        weight = torch.einsum("pyk,oikl,qxl->pqoiyx", self.reads, self.weight, self.reads).flatten(0, 2)
        y = channels_last(nn.functional.conv2d(channels_first(x), weight, self.bias.repeat(4), padding=1))
        n, height, width, _ = y.shape
        return y.unflatten(3, (2, -1)).transpose(2, 3).reshape(n, 2 * height, 2 * width, -1)


class CategoricalLatent(nn.Module):
    """DreamerV3's stochastic latent: categorical variables, sampled with straight-through gradients.

    One linear layer gives the logits of `categoricals` variables, of `classes` values each. Their probabilities are a
    float32 softmax, mixed with `unimix` of the uniform distribution.
    """

    def __init__(self, in_features: int, categoricals: int = 32, classes: int = 32, unimix: float = 0.01) -> None:
        super().__init__()
        self.in_features = settings.convert("in_features", in_features, int, {"at least": 1})
        self.categoricals = settings.convert("categoricals", categoricals, int, {"at least": 1})
        self.classes = settings.convert("classes", classes, int, {"at least": 1})
        self.unimix = settings.convert("unimix", unimix, float, {"at least": 0, "at most": 1})
        self.linear = linear(self.in_features, self.categoricals * self.classes)

    def forward(self, x: Tensor, *, deterministic: bool = False, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return `(sample, probs)`, each (..., categoricals, classes).

        The sample is exactly one-hot, in the compute dtype, and carries the gradient of the probabilities.

        Args:
            x: (..., in_features) features.
            deterministic: take each variable's mode.
            noise: (..., categoricals) uniform numbers to sample with. By default they come from torch's generator.
        """
        logits = self.linear(x).unflatten(-1, (self.categoricals, self.classes))
        probs = unimix_softmax(logits, self.unimix)

        if deterministic:
            noise = None
        elif noise is None:
            noise = torch.rand(probs.shape[:-1], device=probs.device)
        sample = one_hot(sample_categorical(probs.detach(), noise), self.classes)
        if probs.requires_grad:
            sample = sample + (probs - probs.detach())  # straight-through; the brackets keep the sample exact
        return sample.to(logits.dtype), probs
