"""Conversions between NumPy, PyTorch and JAX arrays, without importing the last two."""

from typing import Any

import array_api_compat
import numpy as np

from offbeat.errors import InputError

Array = Any


def as_floats(first: Array, *others: Array) -> tuple[Any, list[Array]]:
    """Detach the arrays, and give them the first one's library and device, and one float dtype of 32 bits or more.

    Returns that library's array API namespace, and the arrays.
    """
    first = _detach(_as_array(first))
    xp = array_api_compat.array_namespace(first)
    arrays = [first, *(convert_like(xp, other, first) for other in others)]
    # A list among the others has no dtype, and so does not force float64.
    pairs = zip(arrays, (first, *others), strict=True)
    is_double = any(array.dtype == xp.float64 and hasattr(original, "dtype") for array, original in pairs)
    dtype = xp.float64 if is_double else xp.float32
    return xp, [xp.astype(array, dtype, copy=False) for array in arrays]


def convert_like(xp: Any, array: Array, like: Array) -> Array:
    """Detach `array`, and move it to the library and device of `like`."""
    array = _detach(_as_array(array))
    if array_api_compat.array_namespace(array) is not xp:
        # Directly, torch would read a JAX array's bytes as float32, and neither takes the other's bfloat16.
        array = to_numpy(array)
    if array_api_compat.is_torch_array(like):
        return xp.asarray(array, device=like.device)
    return xp.asarray(array)


def to_numpy(array: Array) -> np.ndarray:
    """Copy an array of any library and device. Floats under 32 bits are widened, as NumPy lacks bfloat16."""
    if array_api_compat.is_torch_array(array):
        array = array.detach().cpu()
        array = (array.float() if array.element_size() < 4 else array).numpy()
    copy = np.array(array, order="C")
    return copy.astype(np.float32) if copy.dtype.kind == "V" else copy


def _as_array(values: Any) -> Array:
    """Convert lists and NumPy object arrays to float64, with NaN for None. Other arrays pass through."""
    if array_api_compat.is_array_api_obj(values) and not (isinstance(values, np.ndarray) and values.dtype == object):
        return values
    try:
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"Expected a rectangular array of numbers; pad it and give a mask ({error}).") from error


def _detach(array: Array) -> Array:
    # The array API has no stop-gradient.
    if array_api_compat.is_torch_array(array):
        return array.detach()
    if array_api_compat.is_jax_array(array):
        import jax

        return jax.lax.stop_gradient(array)
    return array
