"""Callers' tensors, of any library, device and dtype, as NumPy rows."""

from typing import Any

import array_api_compat
import numpy as np

from offbeat.errors import InputError


def rows_of(name: str, values: Any) -> Any:
    """A float64 (N, T) array, or a list of N rows if they are ragged. A single row may come bare."""
    if is_ragged(values):
        rows = [_to_numpy(name, row) for row in values]
        if any(row.ndim != 1 for row in rows):
            raise InputError(f"{name} must be (sequences, tokens), or a list with a row of numbers for each sequence.")
        return rows
    array = _to_numpy(name, values)
    if array.ndim > 2:
        raise InputError(f"{name} has shape {array.shape}, but must be (sequences, tokens): the sampled tokens' alone.")
    return np.atleast_2d(array)


def is_ragged(values: Any) -> bool:
    if not (isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object)):
        return False
    return len(values) > 0 and (isinstance(values[0], list | tuple) or getattr(values[0], "ndim", 0) > 0)


def _to_numpy(name: str, values: Any) -> np.ndarray:
    if array_api_compat.is_torch_array(values):
        values = values.detach().cpu().double()  # NumPy has no bfloat16
    try:
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not an array of numbers: {error}.") from error
