"""A small builder for ONNX graphs, which onnxruntime then runs on a CPU."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from offbeat.errors import import_extra

CONTRIB_DOMAIN = "com.microsoft"
"""The domain of onnxruntime's contrib operators."""
_OPSET = 18
_IR_VERSION = 9
_MAX_INLINE_CONSTANT_SIZE = 16


@dataclass(frozen=True)
class GraphBuilder:
    """An ONNX graph under construction. A node's input is a value's name, an array for a constant, or "" for none."""

    nodes: list[Any] = field(default_factory=list)
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    name_counter: Iterator[int] = field(default_factory=itertools.count)

    def op(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node with one output, and return that output's name."""
        return self.multi_output_op(1, operator, *inputs, **attributes)[0]

    def multi_output_op(self, output_count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        output_names = [f"{operator}{next(self.name_counter)}" for _ in range(output_count)]
        input_names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.nodes.append(_onnx().helper.make_node(operator, input_names, output_names, **attributes))
        return output_names

    def subgraph(self) -> "GraphBuilder":
        """A builder for a branch of an If node, which can use this graph's values."""
        return GraphBuilder([], self.constants, self.name_counter)

    def to_proto(self, outputs: Sequence[str], inputs: Sequence[Any] = (), initialisers: Sequence[Any] = ()) -> Any:
        """The finished `GraphProto`. Its outputs are float32."""
        output_infos = [_value_info(name, np.float32) for name in outputs]
        return _onnx().helper.make_graph(self.nodes, outputs[0], inputs, output_infos, initialisers)

    def make_session(self, input_dtypes: Mapping[str, type], outputs: Sequence[str], threads: int) -> Any:
        """An `InferenceSession` for the graph. It prepacks each constant matrix once."""
        onnx, onnxruntime = _onnx(), import_extra("onnxruntime", "language")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3  # errors only

        # Large constants are passed beside the graph, since a protobuf cannot exceed 2 GB.
        external = {name: array for name, array in self.constants.items() if array.size > _MAX_INLINE_CONSTANT_SIZE}
        external_values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in external.values()]
        options.add_external_initializers(list(external), external_values)
        initialisers = [
            _external_tensor(name, array) if name in external else onnx.numpy_helper.from_array(array, name)
            for name, array in self.constants.items()
        ]

        inputs = [_value_info(name, dtype) for name, dtype in input_dtypes.items()]
        graph = self.to_proto(outputs, inputs, initialisers)
        opsets = [onnx.helper.make_opsetid("", _OPSET), onnx.helper.make_opsetid(CONTRIB_DOMAIN, 1)]
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])

    def _constant(self, values: Any) -> str:
        name = f"constant{next(self.name_counter)}"
        self.constants[name] = np.asarray(values, order="C")
        return name


def _onnx() -> Any:
    return import_extra("onnx", "language")


def _value_info(name: str, dtype: type) -> Any:
    helper = _onnx().helper
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)


def _external_tensor(name: str, array: np.ndarray) -> Any:
    onnx = _onnx()
    return onnx.TensorProto(
        name=name,
        dims=array.shape,
        data_type=onnx.helper.np_dtype_to_tensor_dtype(array.dtype),
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[{"key": "location", "value": name}],
    )
