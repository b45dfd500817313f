"""CUDA graphs, which replay all of a function's kernels in one launch. Every method's capture goes through here."""

import contextlib
import functools
import gc
import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from offbeat.errors import notify

Result = TypeVar("Result")

# Libraries allocate, tune and compile on their first calls, which a capture forbids.
EAGER_CALLS = 2
# Each graph keeps the memory of its intermediate values. Further shapes run eagerly.
MAX_GRAPHS = 8


# Freeing a graph frees the cuBLAS workspace of its stream, which the others replay into. So all are freed together.
_all_graphs: list[Any] = []
_owners: "weakref.WeakSet[Graphed[Any]]" = weakref.WeakSet()


class _Graph(NamedTuple):
    inputs: list[Tensor]
    outputs: Any
    replay: Callable[[], None]


class Graphed(Generic[Result]):
    """Calls a function of tensors, and on CUDA replays it from a graph, with its matrix products in TF32.

    Arguments are tensors and hashable constants, in any nesting of tuples. Each combination of shapes and constants
    gets its own graph. The function must read nothing from the device, and must change other tensors only in place.
    Whatever else it reads is frozen at the capture. The first calls run eagerly, and count like any other.
    """

    def __init__(self, function: Callable[..., Result], device: torch.device, *, captures: bool = True) -> None:
        self._function, self._device = function, device
        self._captures = captures and can_capture(device)
        self._calls: Counter[Any] = Counter()
        self._graphs: dict[Any, _Graph] = {}

    def __call__(self, *arguments: Any) -> Result:
        if not self._captures:
            with tf32(self._device):
                return self._function(*arguments)

        inputs: list[Tensor] = []
        signature = _signature(arguments, inputs)
        if graph := self._graphs.get(signature) or self._capture_if_due(signature, arguments):
            with torch.no_grad():
                for static, tensor in zip(graph.inputs, inputs, strict=True):
                    static.copy_(tensor)
                graph.replay()
                return map_tensors(Tensor.clone, graph.outputs)
        with tf32(self._device), _on_capture_stream(self._device):
            return self._function(*arguments)

    def _capture_if_due(self, signature: Any, arguments: tuple[Any, ...]) -> _Graph | None:
        if len(self._graphs) == MAX_GRAPHS:
            return None
        self._calls[signature] += 1
        if self._calls[signature] <= EAGER_CALLS:
            return None

        if not self._graphs:
            _release_unused_graphs()
            _owners.add(self)
        static_arguments = map_tensors(lambda tensor: tensor.detach().clone(), arguments)
        inputs: list[Tensor] = []
        _signature(static_arguments, inputs)
        try:
            with tf32(self._device):
                outputs, replay = capture(lambda: self._function(*static_arguments), self._device)
        except RuntimeError as error:  # as when the user's encoder reads a value. No kernel has run.
            reason = str(error).strip().splitlines()[0].rstrip(".")
            notify(f"A CUDA graph could not be captured ({reason:.200}), so that step runs eagerly, and slower.")
            self._captures = False
            return None
        graph = self._graphs[signature] = _Graph(inputs, map_tensors(Tensor.detach, outputs), replay)
        return graph


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda" and not os.environ.get("OFFBEAT_NO_CUDA_GRAPHS")


def capture(function: Callable[[], Result], device: torch.device) -> tuple[Result, Callable[[], None]]:
    """Record the function's kernels without running them. Return its outputs, which each replay fills in."""
    graph, stream, collects_garbage = torch.cuda.CUDAGraph(), _stream(device), gc.isenabled()
    _all_graphs.append(graph)
    gc.disable()  # or it might free a simulator's CUDA objects, which would spoil the capture
    try:
        # The outer block restores the stream if the capture fails. Other threads may go on using the GPU meanwhile.
        with (
            torch.cuda.device(device),
            torch.cuda.stream(stream),
            torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
        ):
            return function(), graph.replay
    finally:
        if collects_garbage:
            gc.enable()


def _release_unused_graphs() -> None:
    """Free the memory of finished runs' graphs, unless a graph is still in use."""
    if _all_graphs:
        gc.collect()
        if not _owners:
            _all_graphs.clear()


@contextlib.contextmanager
def tf32(device: torch.device) -> Iterator[None]:
    """Use TF32 for CUDA's matrix products, inside the block only, so that a simulator's physics keeps float32."""
    matmul = torch.backends.cuda.matmul
    # A program that has chosen through torch's newer setting keeps its choice. Mixing the two would raise.
    if device.type != "cuda" or getattr(matmul, "fp32_precision", "ieee") == "tf32" or matmul.allow_tf32:
        yield
        return
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False


def map_tensors(function: Callable[[Any], Any], tree: Any, kind: Any = Tensor) -> Any:
    """Apply `function` to each value of type `kind` in nested tuples, lists and dicts."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_tensors(function, value, kind) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))(map_tensors(function, item, kind) for item in tree)
    return tree


def _signature(arguments: tuple[Any, ...], tensors: list[Tensor]) -> Any:
    """The arguments with shapes and dtypes in place of their tensors, which are appended to `tensors`."""

    def describe(tensor: Tensor) -> Any:
        tensors.append(tensor)
        return tensor.shape, tensor.dtype

    return map_tensors(describe, arguments)


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _on_capture_stream(device: torch.device) -> Iterator[None]:
    """Autograd and cuBLAS tie their state to the stream that first used it, and the default one cannot be captured."""
    if device.type != "cuda":
        yield
        return
    current, side = torch.cuda.current_stream(device), _stream(device)
    side.wait_stream(current)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        current.wait_stream(side)
