"""Importance-sampling weights, written once for NumPy, PyTorch and JAX through the array API."""

import math
import sys
from typing import Any, get_args

import array_api_compat
import numpy as np

from offbeat.errors import InputError, did_you_mean, notify
from offbeat.mismatch.config import Correction

Array = Any

MODES: tuple[str, ...] = get_args(Correction)
_SEQUENCE_LEVEL_MODES = ("seq", "seq_tis", "seq_mask", "geometric")


def importance_weights(
    logp_train: Array,
    logp_sampler: Array,
    mode: str,
    C: float = 2.0,
    *,
    mask: Array | None = None,
    lower: float | None = None,
    veto: float | None = None,
    normalise: bool = False,
) -> Array:
    """A new (N, T) array of importance weights for the per-token loss, in at least float32 and with no gradient.

    With w = pi / mu for a token, and W its product over the sequence's T unmasked tokens:

        none        1
        token       w                         seq        W
        token_tis   min(w, C)                 seq_tis    min(W, C)
        token_mask  w if lower <= w <= C      seq_mask   W if lower <= W <= C, else 0
        geometric   W ** (1 / T)              prefix     the product of w up to this token

    A token whose log-probability is missing (NaN, None, or an impossible infinity) has w = 1, and a notice counts
    them. The trainer's -inf is a real probability of 0, so there w = 0.

    Args:
        logp_train: (N, T) log-probabilities of the sampled tokens under the trainer, before this update.
        logp_sampler: (N, T) log-probabilities of the same tokens, as the sampler reported them.
        mode: one of `MODES`.
        C: the threshold above which a weight is truncated (`_tis` modes) or masked (`_mask` modes).
        mask: (N, T), zero where a position does not count. Its weight is 0, whatever it held.
        lower: the lower threshold. By default it is 1 / C in the `_mask` modes, and absent in the `_tis` modes.
        veto: give 0 to a whole sequence if any of its tokens has w below this.
        normalise: self-normalise: divide by the mean weight over tokens or, in sequence-level modes, over sequences.
    """
    lower = _resolve_lower(mode, C, lower, veto)
    xp, (train, sampler) = _as_floats(logp_train, logp_sampler)
    is_unmasked = xp.ones_like(train, dtype=xp.bool) if mask is None else _convert_like(xp, mask, train) != 0
    if train.ndim != 2 or not train.shape == sampler.shape == is_unmasked.shape:
        arrays = {"logp_train": train, "logp_sampler": sampler} | ({} if mask is None else {"mask": is_unmasked})
        shapes = ", ".join(f"{name} is {tuple(array.shape)}" for name, array in arrays.items())
        raise InputError(f"The arrays must share one shape, (sequences, tokens), but {shapes}.")
    if 0 in train.shape:
        return xp.zeros_like(train)

    is_scored = is_unmasked & xp.isfinite(sampler) & (train < math.inf)
    if missing := _count_unless_traced(xp, is_unmasked & ~is_scored):
        notify(f"Tokens with a missing log-probability (NaN or infinite): {missing:,}. Their log-ratio is taken as 0.")
    # Selected rather than multiplied by the mask, since 0 * NaN is NaN.
    log_ratio = xp.where(is_scored, train, 0.0) - xp.where(is_scored, sampler, 0.0)
    float_mask = xp.astype(is_unmasked, train.dtype)
    log_weight = _raw_log_weights(xp, log_ratio, float_mask, mode)

    is_dropped = ~is_unmasked
    log_lower = math.log(lower) if lower else -math.inf
    if mode.endswith("_mask"):
        is_dropped = is_dropped | (log_weight < log_lower) | (log_weight > math.log(C))
    if veto:
        is_dropped = is_dropped | xp.any(is_unmasked & (log_ratio < math.log(veto)), axis=1, keepdims=True)

    if mode.endswith("_tis"):
        # Clip loosely in log space against overflow, then exactly, since exp(log C) can round to just past C.
        log_weight = xp.clip(log_weight, None, math.log(C) + 1)
        weights = xp.where(is_dropped, 0.0, xp.clip(xp.exp(log_weight), lower, C))
    else:
        log_weight = xp.where(is_dropped, -math.inf, log_weight)
        if normalise:  # the shift cancels in the division, and keeps exp from overflowing
            log_weight = log_weight - xp.clip(xp.max(log_weight), -xp.finfo(train.dtype).max, None)
        weights = xp.exp(log_weight)
    return _self_normalise(xp, weights, float_mask, mode) if normalise else weights


def pg_estimate(rewards: Array, score: Array, weights: Array, baseline: Any = 0.0) -> Array:
    """Each sample's REINFORCE estimate, (N, T, V): (reward - baseline) * weight * score.

    Args:
        rewards: (N,).
        score: (N, T, V), the gradient of each token's log-probability.
        weights: (N, T), as from `importance_weights`. Where one is 0, so is the estimate.
        baseline: a number, or one for each sample.
    """
    xp, (score, weights, rewards) = _as_floats(score, weights, rewards)
    if score.ndim != 3 or weights.shape != score.shape[:2] or rewards.shape != score.shape[:1]:
        shapes = ", ".join(str(tuple(array.shape)) for array in (rewards, score, weights))
        raise InputError(f"rewards, score and weights must be (N,), (N, T, V) and (N, T), but are {shapes}.")
    if not isinstance(baseline, int | float):
        baseline = xp.astype(_convert_like(xp, baseline, rewards), rewards.dtype)
        if baseline.shape not in ((), rewards.shape):
            raise InputError(f"baseline must be a number or have shape (N,), but has {tuple(baseline.shape)}.")
    weights = weights[:, :, None]
    return (rewards - baseline)[:, None, None] * weights * xp.where(weights == 0, 0.0, score)


def _resolve_lower(mode: str, C: float, lower: float | None, veto: float | None) -> float | None:
    """Check the arguments of `importance_weights`, and return the lower threshold with its default filled in."""
    if mode not in MODES:
        raise InputError(f"There is no mode {mode!r}.{did_you_mean(str(mode), MODES)} Use one of {', '.join(MODES)}.")
    if C is None or not C > 0:
        raise InputError(f"C is {C}, but must be above 0. For no bound, use math.inf.")
    if C < 1 and lower is None and mode.endswith("_mask"):
        raise InputError(f"C is {C:g}, so the band from 1 / C to C is empty. Raise C to 1 or more, or give lower.")
    if veto is not None and not veto >= 0:
        raise InputError(f"veto is {veto}, but must be a weight of 0 or more, such as 1e-4.")

    if lower is None and mode.endswith("_mask"):
        lower = 1 / C
    if lower is not None and not 0 <= lower <= C:
        raise InputError(f"lower is {lower:g}, but must be from 0 to C, which is {C:g}.")
    return lower


def _count_unless_traced(xp: Any, flags: Array) -> int | None:
    """Count the true flags, or return None under compilation, tracing or graph capture, where they have no values."""
    if array_api_compat.is_torch_array(flags):
        torch = sys.modules["torch"]  # the caller's, since this package never imports it
        if torch.compiler.is_compiling() or (flags.is_cuda and torch.cuda.is_current_stream_capturing()):
            return None
    try:
        return int(xp.count_nonzero(flags))
    except (TypeError, RuntimeError):  # JAX's tracers raise the first, and torch's vmap and meta device the second
        return None


def _raw_log_weights(xp: Any, log_ratio: Array, float_mask: Array, mode: str) -> Array:
    """The log-weights before truncation or masking: (N, 1) in the sequence-level modes, else (N, T)."""
    if mode == "none":
        return xp.zeros_like(log_ratio)
    if mode == "prefix":
        return xp.cumulative_sum(log_ratio, axis=1)
    if mode not in _SEQUENCE_LEVEL_MODES:
        return log_ratio
    sequence_log_ratio = xp.sum(log_ratio, axis=1, keepdims=True)
    if mode == "geometric":
        lengths = xp.sum(float_mask, axis=1, keepdims=True)
        return sequence_log_ratio / xp.clip(lengths, 1, None)
    return sequence_log_ratio


def _self_normalise(xp: Any, weights: Array, float_mask: Array, mode: str) -> Array:
    if mode in _SEQUENCE_LEVEL_MODES:
        total, count = xp.sum(xp.max(weights, axis=1)), xp.sum(xp.max(float_mask, axis=1))
    else:
        total, count = xp.sum(weights), xp.sum(float_mask)
    return weights / xp.where(total > 0, total, 1.0) * count


def _as_floats(first: Array, *others: Array) -> tuple[Any, list[Array]]:
    """Detach the arrays, and give them the first one's library and device, and one float dtype of 32 bits or more.

    Returns that library's array API namespace, and the arrays.
    """
    first = _detach(_as_array(first))
    xp = array_api_compat.array_namespace(first)
    arrays = [first, *(_convert_like(xp, other, first) for other in others)]
    # A list among the others has no dtype, and so does not force float64.
    pairs = zip(arrays, (first, *others), strict=True)
    is_double = any(array.dtype == xp.float64 and hasattr(original, "dtype") for array, original in pairs)
    dtype = xp.float64 if is_double else xp.float32
    return xp, [xp.astype(array, dtype, copy=False) for array in arrays]


def _convert_like(xp: Any, array: Array, like: Array) -> Array:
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
