"""Makes an ONNX model take and return words wherever its policy's spaces have categories."""

from typing import Any

from offbeat.envs.layout import Layout
from offbeat.envs.spaces import Categories
from offbeat.policies.export_parts import leaf_names

_DOMAIN, _OPSET = "ai.onnx.ml", 2


def add_word_lookups(model: Any, obs: Layout, action: Layout) -> None:
    """Edit a model whose inputs and outputs are the categories' indices. An unknown word makes `valid` false."""
    from onnx import TensorProto, helper

    graph = model.graph
    for layout, prefix, values in ((obs, "obs", graph.input), (action, "action", graph.output)):
        for name, leaf in zip(leaf_names(layout, prefix), layout.leaves, strict=True):
            if not isinstance(leaf.space, Categories):
                continue
            words, indices, index_name = list(leaf.space.names), list(range(leaf.space.n)), f"index of {name}"
            _rename(graph, name, index_name)
            next(value for value in values if value.name == name).type.tensor_type.elem_type = TensorProto.STRING
            if layout is obs:
                table: dict[str, Any] = {"keys_strings": words, "values_int64s": indices, "default_int64": -1}
                graph.node.insert(0, helper.make_node("LabelEncoder", [name], [index_name], domain=_DOMAIN, **table))
            else:
                table = {"keys_int64s": indices, "values_strings": words}
                graph.node.append(helper.make_node("LabelEncoder", [index_name], [name], domain=_DOMAIN, **table))
    if obs.has_categories or action.has_categories:
        model.opset_import.append(helper.make_opsetid(_DOMAIN, _OPSET))


def _rename(graph: Any, old: str, new: str) -> None:
    for value in graph.value_info:
        value.name = new if value.name == old else value.name
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
