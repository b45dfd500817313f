"""Products with fixed matrices on a CPU, in float32 or int8, by onnxruntime.

It packs each matrix once, which a sampler's thin products repay many times over.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.language.linear import matrix_of
from offbeat.language.runtime import OWN_OPERATORS, Graph

Product = Callable[[np.ndarray], np.ndarray]
"""From (rows, inputs) to (rows, outputs), both float32."""

_SMOOTHING = 0.5
_ONE, _ZERO_POINT = np.float32(1), np.uint8(128)


@dataclass(frozen=True)
class Quantisation:
    bits: int
    """At 8, AVX2's 16-bit sums of pairs would saturate, so a matrix has at most 7."""
    input_sizes: Mapping[nn.Module, Tensor]


def times(graph: Graph, x: str, layers: Sequence[nn.Module], quantisation: Quantisation | None) -> str:
    """`x` times the matrices of layers that share it as their input, side by side, without biases or adapters.

    In int8, each output has a scale of its own, and so has each row of input when it comes. A few input
    channels are far larger than the rest, and would leave those no resolution. So part of each channel's
    size moves into the matrix first (SmoothQuant, arXiv 2211.10438).
    """
    matrix = torch.cat([matrix_of(own) for own in layers], dim=1)
    if quantisation is None:
        return graph("MatMul", x, matrix)
    sizes = (own.clamp(min=1e-5) for own in (quantisation.input_sizes[layers[0]], matrix.abs().amax(dim=1)))
    smoothing = next(sizes) ** _SMOOTHING / next(sizes) ** (1 - _SMOOTHING)
    scales = matrix.mul_(smoothing[:, None]).abs().amax(dim=0).clamp(min=1e-12) / (2 ** (quantisation.bits - 1) - 1)
    whole = matrix.div_(scales).round_().to(torch.int8)

    smooth = graph("Mul", x, smoothing.reciprocal())
    largest = graph("Add", graph("ReduceMax", graph("Abs", smooth), [1]), np.float32(1e-20))
    row_scales = graph("Mul", largest, np.float32(1 / 127))
    rounded = graph("QuantizeLinear", graph("Div", smooth, row_scales), _ONE, _ZERO_POINT)
    sums = graph("MatMulIntegerToFloat", rounded, whole, _ONE, scales, _ZERO_POINT, domain=OWN_OPERATORS)
    return graph("Mul", sums, row_scales)


def products_of(layers: Sequence[nn.Module], quantisation: Quantisation | None, threads: int) -> list[Product]:
    """They share one session, and so one pool of threads: pools of their own would spin against each other."""

    def search(graph: Graph, low: int, high: int) -> str:
        if high - low == 1:
            return times(graph, "x", layers[low:high], quantisation)
        middle = (low + high) // 2
        branches = {"then_branch": branch(graph, low, middle), "else_branch": branch(graph, middle, high)}
        return graph("If", graph("Less", "which", np.int64(middle)), **branches)

    def branch(graph: Graph, low: int, high: int) -> Any:
        inner = graph.branch()
        return inner.giving([search(inner, low, high)])

    graph = Graph()
    run = graph.opened({"x": np.float32, "which": np.int64}, [search(graph, 0, len(layers))], threads).run

    def product(which: np.ndarray) -> Product:
        return lambda x: run(None, {"x": x, "which": which})[0]

    return [product(np.array(index, np.int64)) for index in range(len(layers))]
