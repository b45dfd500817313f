"""Writing a graph for onnxruntime node by node, and opening it on a CPU."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from offbeat.errors import import_extra

OWN_OPERATORS = "com.microsoft"
_OPSET, _IR_VERSION = 18, 9
_MOST_INLINE_VALUES = 16


@dataclass(frozen=True)
class Graph:
    """A value is known by its name. Wherever one is taken, an array stands for a constant and "" for none."""

    nodes: list[Any] = field(default_factory=list)
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    numbers: Iterator[int] = field(default_factory=itertools.count)

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self.several(1, operator, *inputs, **attributes)[0]

    def several(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        outputs = [f"{operator}{next(self.numbers)}" for _ in range(count)]
        names = [own if isinstance(own, str) else self.constant(own) for own in inputs]
        self.nodes.append(_onnx().helper.make_node(operator, names, outputs, **attributes))
        return outputs

    def constant(self, values: Any) -> str:
        name = f"constant{next(self.numbers)}"
        self.constants[name] = np.asarray(values, order="C")
        return name

    def branch(self) -> "Graph":
        """For an If node. It sees this graph's values."""
        return Graph([], self.constants, self.numbers)

    def giving(self, outputs: Sequence[str], inputs: Sequence[Any] = (), initialisers: Sequence[Any] = ()) -> Any:
        described = [_described(name, np.float32) for name in outputs]
        return _onnx().helper.make_graph(self.nodes, outputs[0], inputs, described, initialisers)

    def opened(self, inputs: Mapping[str, type], outputs: Sequence[str], threads: int) -> Any:
        """A session, which packs each constant matrix once. `inputs` gives each one's dtype."""
        onnx, runtime = _onnx(), import_extra("onnxruntime", "language")
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        # Large constants are handed over beside the graph, whose format ends at 2 GB.
        large = {name: own for name, own in self.constants.items() if own.size > _MOST_INLINE_VALUES}
        values = list(map(runtime.OrtValue.ortvalue_from_numpy, large.values()))
        options.add_external_initializers(list(large), values)
        initialisers = [
            _external(name, own) if name in large else onnx.numpy_helper.from_array(own, name)
            for name, own in self.constants.items()
        ]
        graph = self.giving(outputs, [_described(*own) for own in inputs.items()], initialisers)
        opsets = [onnx.helper.make_opsetid("", _OPSET), onnx.helper.make_opsetid(OWN_OPERATORS, 1)]
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        return runtime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _onnx() -> Any:
    return import_extra("onnx", "language")


def _described(name: str, dtype: type) -> Any:
    helper = _onnx().helper
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)


def _external(name: str, values: np.ndarray) -> Any:
    onnx, where = _onnx(), [{"key": "location", "value": name}]
    kind = onnx.helper.np_dtype_to_tensor_dtype(values.dtype)
    return onnx.TensorProto(name=name, dims=values.shape, data_type=kind, data_location=1, external_data=where)
