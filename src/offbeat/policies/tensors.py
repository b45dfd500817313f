"""Between torch's parameters and optimisers, and the arrays that are stored."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from offbeat.storage import Tensors


def to_numpy(tensors: Mapping[str, Tensor], *, copy: bool = False) -> Tensors:
    """Without `copy`, those that are on the CPU share its memory."""
    return {name: own.detach().to("cpu", copy=copy).numpy() for name, own in tensors.items()}


@torch.no_grad()
def copy_into(tensors: Mapping[str, Tensor], arrays: Tensors) -> None:
    for name, own in tensors.items():
        own.copy_(torch.tensor(arrays[name].reshape(own.shape)))


@contextlib.contextmanager
def swapped_parameters(parameters: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> Iterator[None]:
    """Give the parameters other values for a while, with no copy."""
    live = {name: own.data for name, own in parameters.items()}
    try:
        for name, own in parameters.items():
            own.data = values[name].to(own.device)
        yield
    finally:
        for name, own in parameters.items():
            own.data = live[name]


def adam_state(optimiser: torch.optim.Optimizer) -> Tensors:
    moments = optimiser.state_dict()["state"]
    return to_numpy({f"{index}.{key}": own[key] for index, own in moments.items() for key in own})


def restore_adam(optimiser: torch.optim.Optimizer, saved: Tensors) -> None:
    moments: dict[int, dict[str, Tensor]] = {}
    for name, values in saved.items():
        index, key = name.split(".")
        moments.setdefault(int(index), {})[key] = torch.tensor(values)
    optimiser.load_state_dict({**optimiser.state_dict(), "state": moments})
