"""A stand-in for CUDA graphs on the CPU, as strict as they are.

A capture records each operation with the very tensors and Python numbers that it met. A replay runs those again and no
Python, so a frozen number or a buffer that moved gives another result. A read of a value raises.
"""

import contextlib
from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from offbeat.cuda import graphs, transfers

_READING_METHODS = {"numpy", "tolist", "item", "__bool__", "__float__", "__int__", "__index__", "__array__"}
_READING_OPERATIONS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "is_nonzero"}


class Methods(TorchFunctionMode):
    """Calls `on_read` for what would wait for a GPU, but reaches no operation on the CPU."""

    def __init__(self, on_read):
        super().__init__()
        self.on_read = on_read

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        indices = tree_leaves(args[1]) if name in ("__getitem__", "__setitem__") else ()
        if name in _READING_METHODS or any(getattr(index, "dtype", None) == torch.bool for index in indices):
            self.on_read(name)
        return function(*args, **kwargs or {})


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        if name in _READING_OPERATIONS or name == "lift_fresh":  # the last is a copy from the host
            refuse(name)
        result = operation(*args, **kwargs or {})
        if operation.namespace == "aten" and not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            # Aliases, which keep the address and the shape that each tensor has now.
            aliases = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
            self.operations.append((operation, *aliases))
        return result


def refuse(name):
    raise AssertionError(f"{name} cannot be captured")


@contextlib.contextmanager
def recorded_graphs(monkeypatch, replays=True):
    """Treat the CPU as a GPU. Yields the count of captures and replays. Without `replays`, it runs eagerly."""
    counts = Counter()

    def capture(function, device):
        with Methods(refuse), Recorder() as recorder:
            outputs = function()
        counts["captures"] += 1
        has_run = [True]  # a real capture runs nothing, so this one stands for the first replay

        def replay():
            counts["replays"] += 1
            for operation, args, kwargs, result in () if has_run else recorder.operations:
                for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
            has_run.clear()

        return outputs, replay

    with monkeypatch.context() as patch:
        patch.setattr(graphs, "can_capture", lambda device: True)
        patch.setattr(graphs, "capture", capture)
        patch.setattr(transfers, "reads_are_free", lambda device: False)
        if not replays:
            patch.setattr(graphs, "MAX_GRAPHS", 0)
        yield counts
