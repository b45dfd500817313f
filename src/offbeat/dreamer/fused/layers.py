"""Dreamer's MLPs on NumPy arrays, reading the torch modules' parameters and adding to their `.grad` in place."""

from collections.abc import Sequence
from concurrent.futures import Executor, Future
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.dreamer.fused import kernels
from offbeat.dreamer.layers import NORM_EPSILON, BlockLinear, NormSiLU
from offbeat.policies import matmul
from offbeat.policies.compiled import aligned_zeros

_NO_BIAS = np.empty(0, np.float32)


def as_rows(tensor: Tensor, width: int) -> np.ndarray:
    """A tensor as a contiguous (rows, width) array, which shares its memory if it can."""
    return np.ascontiguousarray(tensor.detach().numpy()).reshape(-1, width)


def _values_and_gradient(parameter: Tensor, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    gradient = torch.empty_like(parameter) if parameter.grad is None else parameter.grad  # the slow critic has none
    return parameter.detach().numpy().reshape(shape), gradient.numpy().reshape(shape)


class Affine:
    """A `Linear` or `BlockLinear` layer. Each pass reads the weight along its rows, so it also keeps the transpose."""

    def __init__(self, module: nn.Linear | BlockLinear) -> None:
        self._stores_outputs_first = isinstance(module, nn.Linear)
        self._weight, self._weight_gradient = _values_and_gradient(module.weight, -1, *module.weight.shape[-2:])
        self._transpose = aligned_zeros(*self._weight.swapaxes(1, 2).shape)
        self._bias = self._bias_gradient = _NO_BIAS
        if module.bias is not None:
            self._bias, self._bias_gradient = _values_and_gradient(module.bias, -1)
        self._forward_weight, self._backward_weight = self._weight, self._transpose
        if self._stores_outputs_first:
            self._forward_weight, self._backward_weight = self._transpose, self._weight
        self.outputs = len(self._weight) * self._forward_weight.shape[2]

    def refresh(self) -> None:
        """Call it after the weight has changed."""
        self._transpose[...] = self._weight.swapaxes(1, 2)

    def forward(self, x: np.ndarray) -> np.ndarray:
        out = np.empty((len(x), self.outputs), np.float32)
        matmul.affine(x, self._forward_weight, self._bias, out)
        return out

    def add_gradients(self, x: np.ndarray, delta: np.ndarray) -> None:
        left, right = (delta, x) if self._stores_outputs_first else (x, delta)
        matmul.add_outer_products(left, right, self._weight_gradient)
        kernels.add_rows(delta, self._bias_gradient)

    def backward(self, x: np.ndarray, delta: np.ndarray) -> np.ndarray:
        """Add to the parameters' gradients, and return the delta of the input `x`."""
        self.add_gradients(x, delta)
        out = np.empty_like(x)
        matmul.affine(delta, self._backward_weight, _NO_BIAS, out)
        return out


class Activation:
    """A `NormSiLU` layer, with the two passes of `Affine`."""

    def __init__(self, module: NormSiLU) -> None:
        self._gain, self._gain_gradient = _values_and_gradient(module.gain, -1)

    def forward(self, x: np.ndarray) -> np.ndarray:
        out = np.empty_like(x)
        kernels.norm_silu(x, self._gain, NORM_EPSILON, out)
        return out

    def backward(self, x: np.ndarray, delta: np.ndarray) -> np.ndarray:
        out = np.empty_like(x)
        kernels.norm_silu_backward(x, self._gain, NORM_EPSILON, delta, self._gain_gradient, out)
        return out


class Chain:
    """Layers in sequence."""

    def __init__(self, layers: Sequence[Affine | Activation]) -> None:
        self._layers = layers
        self._pending: Future | None = None

    def forward(self, x: np.ndarray) -> list[np.ndarray]:
        """The activations: each layer's input, and then the output."""
        activations = [x]
        for layer in self._layers:
            activations.append(x := layer.forward(x))
        return activations

    def backward(self, activations: list[np.ndarray], delta: np.ndarray, *, to_input: bool = True) -> np.ndarray:
        """Add to the parameters' gradients. With `to_input`, the result is the input's delta."""
        for i in reversed(range(len(self._layers))):
            layer = self._layers[i]
            if i == 0 and not to_input and isinstance(layer, Affine):
                layer.add_gradients(activations[i], delta)
            else:
                delta = layer.backward(activations[i], delta)
        return delta

    def start_backward(self, helper: Executor, activations: list[np.ndarray], delta: np.ndarray) -> None:
        """Add to the parameters' gradients on another thread. Call `wait` before anything else touches them."""
        self._pending = helper.submit(self.backward, activations, delta, to_input=False)

    def wait(self) -> None:
        if self._pending is not None:
            pending, self._pending = self._pending, None
            pending.result()


class ChainFunction(torch.autograd.Function):
    """A `Chain` as one node of autograd's graph. One of its parameters is an input, so that the node is visited.

    Where the input needs no gradient, nothing in the graph waits for the backward pass, and `helper` runs it.
    """

    @staticmethod
    def forward(ctx: Any, chain: Chain, helper: Executor, _parameter: Tensor, x: Tensor) -> Tensor:
        ctx.chain, ctx.helper, ctx.activations = chain, helper, chain.forward(as_rows(x, x.shape[-1]))
        return torch.from_numpy(ctx.activations.pop().reshape(*x.shape[:-1], -1))

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[None, None, None, Tensor | None]:
        ctx.chain.wait()  # so that the gradients are always summed in the same order
        if not ctx.needs_input_grad[3]:
            ctx.chain.start_backward(ctx.helper, ctx.activations, as_rows(delta, delta.shape[-1]).copy())
            return None, None, None, None
        input_delta = ctx.chain.backward(ctx.activations, as_rows(delta, delta.shape[-1]))
        return None, None, None, torch.from_numpy(input_delta.reshape(*delta.shape[:-1], -1))


def _softmax(logits: Tensor) -> tuple[np.ndarray, np.ndarray]:
    rows = as_rows(logits, logits.shape[-1])
    probs = np.empty_like(rows)
    kernels.softmax(rows, 0.0, probs)
    return rows, probs


def two_hot_mean(bins: np.ndarray, logits: Tensor) -> Tensor:
    """`TwoHot.mean`, without a gradient."""
    means = np.empty(logits.shape[:-1], np.float32)
    kernels.two_hot_mean(_softmax(logits)[1], bins, means.ravel())
    return torch.from_numpy(means)


class TwoHotLossFunction(torch.autograd.Function):
    """`TwoHot.loss` as one node of autograd's graph."""

    @staticmethod
    def forward(ctx: Any, bins: np.ndarray, logits: Tensor, targets: Tensor) -> Tensor:
        (rows, gradient), losses = _softmax(logits), np.empty(logits.shape[:-1], np.float32)
        kernels.two_hot_loss(rows, as_rows(targets, targets.shape[-1]), bins, gradient, losses.ravel())
        ctx.gradient = torch.from_numpy(gradient).view_as(logits)
        return torch.from_numpy(losses)

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[None, Tensor, None]:
        return None, ctx.gradient * delta[..., None], None


class Layers:
    """The fused form of every layer under a torch module."""

    def __init__(self, root: nn.Module) -> None:
        self._affine = {layer: Affine(layer) for layer in root.modules() if isinstance(layer, nn.Linear | BlockLinear)}
        activations = {layer: Activation(layer) for layer in root.modules() if isinstance(layer, NormSiLU)}
        self._all: dict[nn.Module, Affine | Activation] = dict([*self._affine.items(), *activations.items()])

    def chain(self, *modules: nn.Module) -> Chain:
        return Chain([self._all[module] for module in modules])

    def refresh(self) -> None:
        for layer in self._affine.values():
            layer.refresh()
