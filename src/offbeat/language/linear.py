"""A network's linear layers: reading their weights, and multiplying by them in onnxruntime, in float32 or int8.

onnxruntime prepacks each weight matrix once, which pays off over the many thin matmuls of decoding.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from offbeat.language.causal_lm import TokenIds
from offbeat.language.onnx_graph import CONTRIB_DOMAIN, GraphBuilder

Matmul = Callable[[np.ndarray], np.ndarray]
"""Multiplies (N, in_features) by one layer's weight matrix, to give (N, out_features). Both are float32."""

SMOOTHQUANT_ALPHA = 0.5
_UNIT_SCALE = np.float32(1)
_ZERO_POINT = np.uint8(128)


@dataclass(frozen=True)
class Quantisation:
    """The settings of int8 matmuls."""

    weight_bits: int
    """At most 7, since with 8, AVX2's 16-bit sums of pairs would saturate."""
    input_max: Mapping[nn.Module, Tensor]
    """Each layer's result from `calibrate`."""


def find_linear_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Every plain `nn.Linear` or `Conv1D` in the module, inside its LoRA wrapper if it has one."""
    for child in module.children():
        if type(base_layer(child)) in (nn.Linear, Conv1D):
            yield child
        elif not isinstance(child, BaseTunerLayer):  # an adapter on some other kind of layer is left whole
            yield from find_linear_layers(child)


def base_layer(layer: Any) -> Any:
    """The layer inside a LoRA wrapper, or the layer itself."""
    return layer.base_layer if isinstance(layer, LoraLinear) else layer


def weight_matrix(layer: Any) -> Tensor:
    """A view of the base layer's weight, as (in_features, out_features)."""
    base = base_layer(layer)
    return base.weight.detach() if isinstance(base, Conv1D) else base.weight.detach().T


def lora_matrices(layer: Any) -> tuple[Tensor, Tensor] | None:
    """Copies of A, (in_features, rank), and of the scaled B, (rank, out_features). None without an adapter."""
    if not isinstance(layer, LoraLinear):
        return None
    lora_a, lora_b = layer.lora_A.default.weight.detach(), layer.lora_B.default.weight.detach()
    return lora_a.T.clone(), lora_b.T * layer.scaling["default"]


@torch.no_grad()
def calibrate(network: Any, sequences: Sequence[TokenIds]) -> list[Tensor]:
    """For each linear layer, (in_features,): the maximum over tokens t of |x[t, channel]| / max |x[t]|."""
    layers = list(find_linear_layers(network))
    input_maxima = [torch.zeros(len(weight_matrix(layer))) for layer in layers]

    def observe(input_max: Tensor, _: Any, arguments: tuple[Tensor, ...]) -> None:
        magnitudes = arguments[0].abs().flatten(0, -2)
        if len(magnitudes):
            relative = magnitudes / magnitudes.amax(dim=1, keepdim=True).clamp(min=1e-20)
            torch.maximum(input_max, relative.amax(dim=0), out=input_max)

    with contextlib.ExitStack() as hooks:
        for layer, input_max in zip(layers, input_maxima, strict=True):
            hooks.enter_context(layer.register_forward_pre_hook(partial(observe, input_max)))
        for sequence in sequences:
            network(input_ids=torch.tensor([sequence]), use_cache=False)
    return input_maxima


def add_matmul(graph: GraphBuilder, x: str, layers: Sequence[nn.Module], quantisation: Quantisation | None) -> str:
    """Add x @ [W_1 ... W_n] to the graph, for layers that share the input x. Biases and adapters are left out.

    In int8, weights have a scale per output channel, and activations one per token. A few outlier channels of x would
    leave the rest no resolution, so each channel of x is first divided, and its row of W multiplied, by
    s = max|x|^alpha / max|W|^(1 - alpha) (SmoothQuant, arXiv 2211.10438).
    """
    weight = torch.cat([weight_matrix(layer) for layer in layers], dim=1)
    if quantisation is None:
        return graph.op("MatMul", x, weight)

    input_max = quantisation.input_max[layers[0]].clamp(min=1e-5)
    weight_max = weight.abs().amax(dim=1).clamp(min=1e-5)
    smoothing = input_max**SMOOTHQUANT_ALPHA / weight_max ** (1 - SMOOTHQUANT_ALPHA)
    weight.mul_(smoothing[:, None])

    max_level = 2 ** (quantisation.weight_bits - 1) - 1
    weight_scales = weight.abs().amax(dim=0).clamp(min=1e-12) / max_level
    weight_int8 = weight.div_(weight_scales).round_().to(torch.int8)

    smoothed_x = graph.op("Mul", x, smoothing.reciprocal())
    token_max = graph.op("Add", graph.op("ReduceMax", graph.op("Abs", smoothed_x), [1]), np.float32(1e-20))
    token_scales = graph.op("Mul", token_max, np.float32(1 / 127))
    x_uint8 = graph.op("QuantizeLinear", graph.op("Div", smoothed_x, token_scales), _UNIT_SCALE, _ZERO_POINT)
    y = graph.op(
        "MatMulIntegerToFloat", x_uint8, weight_int8, _UNIT_SCALE, weight_scales, _ZERO_POINT, domain=CONTRIB_DOMAIN
    )
    return graph.op("Mul", y, token_scales)


def make_matmuls(layers: Sequence[nn.Module], quantisation: Quantisation | None, threads: int) -> list[Matmul]:
    """A matmul for each layer.

    They share one session, since separate sessions' thread pools would spin against each other. Its graph is a binary
    tree of If nodes, in which the input `layer` selects a leaf.
    """

    def add_tree(graph: GraphBuilder, start: int, stop: int) -> str:
        if stop - start == 1:
            return add_matmul(graph, "x", layers[start:stop], quantisation)
        middle = (start + stop) // 2
        lower, upper = make_branch(graph, start, middle), make_branch(graph, middle, stop)
        return graph.op("If", graph.op("Less", "layer", np.int64(middle)), then_branch=lower, else_branch=upper)

    def make_branch(graph: GraphBuilder, start: int, stop: int) -> Any:
        branch = graph.subgraph()
        return branch.to_proto([add_tree(branch, start, stop)])

    graph = GraphBuilder()
    output = add_tree(graph, 0, len(layers))
    session = graph.make_session({"x": np.float32, "layer": np.int64}, [output], threads)

    def matmul(layer_index: np.ndarray, x: np.ndarray) -> np.ndarray:
        return session.run(None, {"x": x, "layer": layer_index})[0]

    return [partial(matmul, np.array(index, np.int64)) for index in range(len(layers))]
