"""Converting torch's parameters and optimiser state to and from the arrays that are stored."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from offbeat.storage import Tensors


def to_numpy(tensors: Mapping[str, Tensor], *, copy: bool = False) -> Tensors:
    """Convert tensors to arrays. Without `copy`, an array shares the memory of a tensor on the CPU."""
    return {name: tensor.detach().to("cpu", copy=copy).numpy() for name, tensor in tensors.items()}


@torch.no_grad()
def copy_into(tensors: Mapping[str, Tensor], arrays: Tensors) -> None:
    """Overwrite each tensor with the array of the same name."""
    for name, tensor in tensors.items():
        tensor.copy_(torch.tensor(arrays[name].reshape(tensor.shape)))


@contextlib.contextmanager
def swapped_parameters(parameters: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> Iterator[None]:
    """Give the parameters other values inside the block, without copying them."""
    originals = {name: parameter.data for name, parameter in parameters.items()}
    try:
        for name, parameter in parameters.items():
            parameter.data = values[name].to(parameter.device)
        yield
    finally:
        for name, parameter in parameters.items():
            parameter.data = originals[name]


def adam_state(optimiser: torch.optim.Optimizer) -> Tensors:
    """An optimiser's state as arrays named `INDEX.KEY`, where the index is the parameter's position."""
    states = optimiser.state_dict()["state"]
    return to_numpy({f"{index}.{key}": state[key] for index, state in states.items() for key in state})


def restore_adam(optimiser: torch.optim.Optimizer, saved: Tensors) -> None:
    """Load arrays from `adam_state` into an optimiser over the same parameters."""
    states: dict[int, dict[str, Tensor]] = {}
    for name, values in saved.items():
        index, key = name.split(".")
        states.setdefault(int(index), {})[key] = torch.tensor(values)
    optimiser.load_state_dict({**optimiser.state_dict(), "state": states})
