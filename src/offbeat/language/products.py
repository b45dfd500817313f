"""Products with fixed matrices on a CPU, in float32 or int8, by onnxruntime.

It packs each matrix once, which a sampler's thin products repay many times over. All the matrices share one
session, and so one pool of threads: pools of their own would spin against each other.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offbeat.errors import import_extra

Product = Callable[[np.ndarray], np.ndarray]
"""From (rows, inputs) to (rows, outputs), both float32."""

_OPSET, _IR_VERSION = 18, 9
_SMOOTHING = 0.5


def as_float32(matrix: Tensor) -> dict[str, np.ndarray]:
    """`matrix` is (inputs, outputs)."""
    return {"matrix": np.ascontiguousarray(matrix.detach().numpy())}


def as_int8(matrix: Tensor, input_sizes: Tensor, bits: int) -> dict[str, np.ndarray]:
    """Each output has a scale of its own, and so has each row of input when it comes.

    A few input channels are far larger than the rest, and would leave those no resolution. So part of each
    channel's size moves into the matrix first (SmoothQuant, arXiv 2211.10438). At 8 bits, AVX2's 16-bit sums
    of pairs would saturate, so the matrix has at most 7.
    """
    matrix = matrix.detach()
    sizes = (own.clamp(min=1e-5) for own in (input_sizes, matrix.abs().amax(dim=1)))
    smoothing = next(sizes) ** _SMOOTHING / next(sizes) ** (1 - _SMOOTHING)
    smoothed = matrix * smoothing[:, None]
    scales = smoothed.abs().amax(dim=0).clamp(min=1e-12) / (2 ** (bits - 1) - 1)
    whole = smoothed.div_(scales).round_().to(torch.int8)
    parts = {"matrix": whole, "scales": scales, "smoothing": smoothing.reciprocal()}
    return {name: np.ascontiguousarray(own.numpy()) for name, own in parts.items()}


def products_of(matrices: Iterable[dict[str, np.ndarray]], threads: int) -> list[Product]:
    onnx, runtime = import_extra("onnx", "language"), import_extra("onnxruntime", "language")
    listed = list(matrices)
    arrays = {f"{name}{index}": own for index, parts in enumerate(listed) for name, own in parts.items()}
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # Handed over beside the graph, whose format ends at 2 GB.
    values = list(map(runtime.OrtValue.ortvalue_from_numpy, arrays.values()))
    options.add_external_initializers(list(arrays), values)
    model = _model(onnx, arrays, ["scales" in parts for parts in listed])
    run = runtime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"]).run

    def product(which: np.ndarray) -> Product:
        return lambda x: run(["y"], {"x": x, "which": which})[0]

    return [product(np.array(index, np.int64)) for index in range(len(listed))]


def _model(onnx: Any, arrays: dict[str, np.ndarray], is_int8: list[bool]) -> Any:
    """y is x times matrix number `which`, found by a binary search in If nodes."""
    helper, kinds = onnx.helper, onnx.TensorProto

    def matrix(name: str) -> Any:
        return helper.make_tensor_value_info(name, kinds.FLOAT, [None, None])

    def nodes(low: int, high: int, y: str) -> list[Any]:
        if high - low == 1:
            return (
                _int8_nodes(onnx, low, y) if is_int8[low] else [helper.make_node("MatMul", ["x", f"matrix{low}"], [y])]
            )
        middle = (low + high) // 2
        spans = {"then_branch": (low, middle), "else_branch": (middle, high)}
        names = {key: "y{}to{}".format(*span) for key, span in spans.items()}
        branches = {
            key: helper.make_graph(nodes(*spans[key], own), own, [], [matrix(own)]) for key, own in names.items()
        }
        return [
            helper.make_node("Constant", [], [f"middle{middle}"], value_int=middle),
            helper.make_node("Less", ["which", f"middle{middle}"], [f"is_below{middle}"]),
            helper.make_node("If", [f"is_below{middle}"], [y], **branches),
        ]

    constants = {"one": np.float32(1), "zero_point": np.uint8(128), "columns": np.array([1], np.int64)}
    constants |= {"tiny": np.float32(1e-20), "step": np.float32(1 / 127)}
    initialisers = [onnx.numpy_helper.from_array(np.asarray(own), name) for name, own in constants.items()]
    for name, own in arrays.items():
        kind, where = helper.np_dtype_to_tensor_dtype(own.dtype), [{"key": "location", "value": name}]
        initialisers.append(kinds(name=name, dims=own.shape, data_type=kind, data_location=1, external_data=where))
    inputs = [matrix("x"), helper.make_tensor_value_info("which", kinds.INT64, [])]
    graph = helper.make_graph(nodes(0, len(is_int8), "y"), "products", inputs, [matrix("y")], initialisers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)


def _int8_nodes(onnx: Any, n: int, y: str) -> list[Any]:
    node = onnx.helper.make_node
    return [
        node("Mul", ["x", f"smoothing{n}"], [f"smooth{n}"]),
        node("Abs", [f"smooth{n}"], [f"size{n}"]),
        node("ReduceMax", [f"size{n}", "columns"], [f"largest{n}"]),
        node("Add", [f"largest{n}", "tiny"], [f"positive{n}"]),
        node("Mul", [f"positive{n}", "step"], [f"row_scales{n}"]),
        node("Div", [f"smooth{n}", f"row_scales{n}"], [f"scaled{n}"]),
        node("QuantizeLinear", [f"scaled{n}", "one", "zero_point"], [f"bytes{n}"]),
        node("MatMulInteger", [f"bytes{n}", f"matrix{n}", "zero_point"], [f"sums{n}"]),
        node("Cast", [f"sums{n}"], [f"floats{n}"], to=onnx.TensorProto.FLOAT),
        node("Mul", [f"floats{n}", f"scales{n}"], [f"by_column{n}"]),
        node("Mul", [f"by_column{n}", f"row_scales{n}"], [y]),
    ]
