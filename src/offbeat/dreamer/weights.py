"""Loading saved tensors strictly, so that a missing or renamed one is never left at its first values."""

from collections.abc import Mapping

from torch import Tensor

from offbeat.policies.tensors import copy_into
from offbeat.storage import Tensors


def load_exactly(tensors: Mapping[str, Tensor], saved: Tensors, skipped: tuple[str, ...] = ()) -> None:
    """Raises ValueError unless both have the same names and shapes, leaving out names with a `skipped` prefix."""
    wanted = {name: tensor for name, tensor in tensors.items() if not name.startswith(skipped)}
    given = {name: array for name, array in saved.items() if not name.startswith(skipped)}
    if misfit := first_misfit(wanted, given):
        raise ValueError(misfit)
    copy_into(wanted, given)


def first_misfit(tensors: Mapping[str, Tensor], saved: Tensors, prefix: str = "") -> str | None:
    """How the two differ, among the names that start with `prefix`."""
    for name in sorted(tensors.keys() | saved.keys()):
        if not name.startswith(prefix):
            continue
        if name not in saved:
            return f"{name} is missing"
        if name not in tensors:
            return f"{name} has no place in the networks"
        if saved[name].shape != tensors[name].shape:
            return f"{name} has shape {saved[name].shape}, not {tuple(tensors[name].shape)}"
    return None
