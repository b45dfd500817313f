"""Torch utilities for every method: saving parameters and optimisers as arrays, seeding, threads and devices."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from offbeat.errors import InputError
from offbeat.ranks import Ranks
from offbeat.storage import Tensors

# In a forward pass. Below this, waking more threads costs more than they save.
_MIN_MULTIPLY_ADDS_FOR_THREADS = 20_000_000
# Ranks exchange gradients in copies of about this size, so that a large model's are not held twice.
_NUMBERS_PER_MESSAGE = 2**23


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


def adam_tensors(optimiser: torch.optim.Optimizer) -> dict[str, Tensor]:
    """An optimiser's state as tensors named `INDEX.KEY`, where the index is the parameter's position."""
    states = optimiser.state_dict()["state"]
    return {f"{index}.{key}": state[key] for index, state in states.items() for key in state}


def adam_state(optimiser: torch.optim.Optimizer) -> Tensors:
    """`adam_tensors` as arrays."""
    return to_numpy(adam_tensors(optimiser))


def restore_adam(
    optimiser: torch.optim.Optimizer, saved: Tensors, to_tensor: Callable[..., Tensor] = torch.tensor
) -> None:
    """Load arrays from `adam_state` into an optimiser over the same parameters."""
    states: dict[int, dict[str, Tensor]] = {}
    for name, values in sorted(saved.items()):  # so that ranks which exchange them agree on the order
        index, key = name.split(".")
        states.setdefault(int(index), {})[key] = torch.tensor(values) if key == "step" else to_tensor(values)
    optimiser.load_state_dict({**optimiser.state_dict(), "state": states})


def sum_gradients(parameters: Iterable[Tensor], ranks: Ranks) -> None:
    """Give each parameter the sum of every rank's gradient, in which a missing one counts as 0."""
    if ranks.count == 1:
        return
    buckets: list[list[Tensor]] = [[]]
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        if sum(gradient.numel() for gradient in buckets[-1]) >= _NUMBERS_PER_MESSAGE:
            buckets.append([])
        buckets[-1].append(parameter.grad)
    for gradients in buckets:
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        ranks.sum_in_place(flat)
        for gradient, total in zip(gradients, flat.split([gradient.numel() for gradient in gradients]), strict=True):
            gradient.copy_(total.view(gradient.shape))


@contextlib.contextmanager
def seeded_torch(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator inside the block, and restore the caller's afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@contextlib.contextmanager
def limit_threads(multiply_adds: float) -> Iterator[None]:
    """Keep torch to one thread inside the block, unless a forward pass is large enough to gain from more."""
    previous = torch.get_num_threads()
    torch.set_num_threads(previous if multiply_adds >= _MIN_MULTIPLY_ADDS_FOR_THREADS else 1)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def usable_device(name: str) -> torch.device:
    """The device called `name`. Raise InputError if a tensor cannot be made on it."""
    try:
        device = torch.device(name)
        if device.type == "cuda" and not torch.cuda.is_available():
            cause = "finds no NVIDIA card or driver" if torch.version.cuda else "was built without CUDA"
            raise InputError(
                f"The device {name!r} cannot be used: torch {torch.__version__} {cause}. Check `nvidia-smi`, "
                "CUDA_VISIBLE_DEVICES and the build of torch, or use --device cpu."
            )
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).strip().splitlines()[0].rstrip(".")
        raise InputError(f"The device {name!r} cannot be used ({reason:.200}). Try --device cpu.") from error
    return device
