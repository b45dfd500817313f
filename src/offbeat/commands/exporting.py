"""Writing a policy as ONNX."""

import contextlib
import json
import logging
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offbeat import storage
from offbeat.commands.loading import load
from offbeat.errors import InputError, import_extra
from offbeat.policies import policy as policy_files
from offbeat.registry import LANGUAGE_POLICY
from offbeat.runs.folder import policy_path

OPSET = 18
# torch would fix an axis of 1 at that size.
_TRACED_BATCH_SIZE = 2


@dataclass(frozen=True)
class Export:
    """What `export` wrote. It can stand for its file: `onnxruntime.InferenceSession(offbeat.export(run))`."""

    path: Path
    inputs: dict[str, str]
    outputs: dict[str, str]
    """Each name's type and shape."""

    def __fspath__(self) -> str:
        return str(self.path)


def export(run: str | os.PathLike, *, out: str | os.PathLike | None = None, encoder: Any = None) -> Export:
    """Write a control policy as ONNX, from raw observations to its deterministic, legal actions.

    Args:
        run: a run's folder, or a policy file.
        out: an .onnx file. By default, one beside the policy and named like it.
        encoder: the custom encoder that the policy was trained with, if any.
    """
    source = policy_path(run)
    if storage.read_kind(source) == LANGUAGE_POLICY:
        raise InputError(f"{source} is a language policy, but only control policies export. transformers loads it.")
    if out is not None and Path(out).suffix.lower() != ".onnx":
        raise InputError(f"out (--out) is {str(out)!r}, but must end in .onnx.")
    policy, onnx = load(source, encoder=encoder), import_extra("onnx", "onnx")
    import_extra("onnxscript", "onnx")
    path = storage.output_path(out or source.with_suffix(".onnx"), "out")
    if out is None and path.exists() and not _is_an_export(path):
        raise InputError(
            f"{path} exists, and offbeat did not write it. To replace it, or for another name, give --out."
        )
    if isinstance(policy, policy_files.Policy):
        policy = policy.actor_alone
    model = _trace(_export_graph(policy), has_encoder=getattr(policy.spec, "encoder", None) is not None)
    _add_word_lookups(model, policy)
    onnx.helper.set_model_props(model, {"offbeat": json.dumps(policy.spec.to_json() | {"metadata": policy.metadata})})
    storage.write_atomically(path, model.SerializeToString())
    inputs = {value.name: _signature(value) for value in model.graph.input}
    outputs = {value.name: _signature(value) for value in model.graph.output}
    return Export(path, inputs, outputs)


def _signature(value: Any) -> str:
    """The type and shape of an ONNX input or output, as in "float32 (n, 4)"."""
    import onnx

    tensor = value.type.tensor_type
    sizes = ["n", *(str(axis.dim_value) for axis in tensor.shape.dim[1:])]
    is_text = tensor.elem_type == onnx.TensorProto.STRING
    return f"{'string' if is_text else onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)} ({', '.join(sizes)})"


def _is_an_export(path: Path) -> bool:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        return any(entry.key == "offbeat" for entry in onnx.load(path, load_external_data=False).metadata_props)
    except (OSError, DecodeError):
        return False


def _export_graph(policy: Any) -> Any:
    """Both modules import torch, so only now."""
    from offbeat.dreamer import export_graph as dreamer_graph
    from offbeat.policies import export_graph as mlp_graph

    module = mlp_graph if isinstance(policy, policy_files.Policy) else dreamer_graph
    return module.ExportGraph(policy, _TRACED_BATCH_SIZE).eval()


def _add_word_lookups(model: Any, policy: Any) -> None:
    from offbeat.policies.export_words import add_word_lookups

    add_word_lookups(model, policy.spec.obs, policy.spec.action)


def _trace(graph: Any, *, has_encoder: bool) -> Any:
    import torch

    batch_axis = torch.export.Dim("n")
    examples = tuple(map(torch.from_numpy, graph.examples.values()))
    names: dict[str, Any] = {"input_names": list(graph.examples), "output_names": graph.outputs}
    try:
        with _exporter_silenced():
            shapes = (tuple({0: batch_axis} for _ in examples),)
            program = torch.onnx.export(
                graph, examples, dynamo=True, dynamic_shapes=shapes, opset_version=OPSET, verbose=False, **names
            )
    except torch.onnx.OnnxExporterError as error:
        if not has_encoder:
            raise
        reason = str(error.__cause__ or error).strip().splitlines()[0]
        raise InputError(f"torch cannot export the encoder: {reason:.300}") from error
    assert program is not None
    for node in (model := program.model_proto).graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    if not all(value.type.tensor_type.shape.dim[0].dim_param for value in model.graph.input):
        raise InputError("The encoder fixes the batch size when it is traced. Write x.shape[0] for any len(x).")
    return model


@contextlib.contextmanager
def _exporter_silenced() -> Iterator[None]:
    """torch's exporter logs and warns about its internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
