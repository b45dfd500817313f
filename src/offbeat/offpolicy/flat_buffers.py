"""The flat buffers that the fused engines' kernels work in, and views of them by the parameters' names."""

import math
from collections.abc import Sequence

import numpy as np

from offbeat import storage
from offbeat.offpolicy.engine import STATE_ROWS
from offbeat.offpolicy.kernels import SCRATCH_ROWS
from offbeat.policies.compiled import Shapes, aligned_zeros, named_views, parameter_count
from offbeat.storage import Tensors

_FLOATS_IN_TWO_CACHE_LINES = 32


def parameter_buffers(shapes: Shapes, *leading: int) -> np.ndarray:
    """Zeros, (*leading, parameters), padded so that each half of every buffer starts on a cache line."""
    return aligned_zeros(*leading, _padded(parameter_count(shapes)))


def scratch_buffers(sizes: Sequence[int], batch_size: int, *leading: int) -> np.ndarray:
    """(*leading, `SCRATCH_ROWS`, floats): room for passes over `batch_size` examples."""
    return aligned_zeros(*leading, SCRATCH_ROWS, _padded(batch_size * sum(sizes)))


def state_views(state: np.ndarray, shapes: Shapes) -> Tensors:
    """A network's `state`, (`STATE_ROWS`, parameters), under the names of `Engine.state`."""
    views: Tensors = {}
    for row, buffer in zip(STATE_ROWS, state, strict=True):
        views |= storage.with_prefix(f"{row}.", named_views(buffer, shapes))
    return views


def copy_of(views: Tensors) -> Tensors:
    return {name: view.copy(order="K") for name, view in views.items()}


def _padded(size: int) -> int:
    return _FLOATS_IN_TWO_CACHE_LINES * math.ceil(size / _FLOATS_IN_TWO_CACHE_LINES)
