"""Importance-sampling weights, written once for NumPy, PyTorch and JAX through the array API."""

import math
import sys
from numbers import Real
from typing import Any, get_args

import array_api_compat

from offbeat.errors import InputError, did_you_mean, notify
from offbeat.mismatch.arrays import Array, as_floats, convert_like
from offbeat.mismatch.config import Correction
from offbeat.mismatch.packing import Packed, Padded, packed_lengths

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
    geometric_bounds: tuple[float, float] | None = None,
    off_policy_threshold: float | None = None,
    advantages: Array | None = None,
    lengths: Array | None = None,
    cu_seqlens: Array | None = None,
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
        geometric_bounds: (low, high). Give 0 to a whole sequence unless low <= W ** (1 / T) <= high.
        off_policy_threshold: give 0 where the advantage is negative and the sequence's mean -log w exceeds this.
        advantages: for `off_policy_threshold`, one for each sequence or each token.
        lengths: each sequence's length, if they are packed: the arrays are then (tokens,) or (1, tokens).
        cu_seqlens: instead of `lengths`, their cumulative sum from 0.
    """
    lower = _resolve_lower(mode, C, lower, veto)
    _check_rejection(geometric_bounds, off_policy_threshold, advantages)
    xp, (train, sampler) = as_floats(logp_train, logp_sampler)
    is_unmasked = xp.ones_like(train, dtype=xp.bool) if mask is None else convert_like(xp, mask, train) != 0
    shape, is_packed = tuple(train.shape), lengths is not None or cu_seqlens is not None
    has_layout = (len(shape) == 1 or shape[:-1] == (1,)) if is_packed else len(shape) == 2
    if not has_layout or not train.shape == sampler.shape == is_unmasked.shape:
        arrays = {"logp_train": train, "logp_sampler": sampler} | ({} if mask is None else {"mask": is_unmasked})
        shapes = ", ".join(f"{name} is {tuple(array.shape)}" for name, array in arrays.items())
        layout = "(tokens,) or (1, tokens)" if is_packed else "(sequences, tokens)"
        raise InputError(f"The arrays must share one shape, {layout}, but {shapes}.")
    sequences: Padded | Packed = Padded(xp)
    if is_packed:
        sequences = Packed(xp, packed_lengths(lengths, cu_seqlens, shape[-1]))
    if 0 in shape:
        return xp.zeros_like(train)
    train, sampler, is_unmasked = (xp.reshape(array, (-1, shape[-1])) for array in (train, sampler, is_unmasked))

    is_scored = is_unmasked & xp.isfinite(sampler) & (train < math.inf)
    if missing := _count_unless_traced(xp, is_unmasked & ~is_scored):
        notify(f"Tokens with a missing log-probability (NaN or infinite): {missing:,}. Their log-ratio is taken as 0.")
    # Selected rather than multiplied by the mask, since 0 * NaN is NaN.
    log_ratio = xp.where(is_scored, train, 0.0) - xp.where(is_scored, sampler, 0.0)
    float_mask = xp.astype(is_unmasked, train.dtype)
    token_counts = xp.clip(sequences.sum(float_mask), 1, None)
    log_weight = _raw_log_weights(xp, sequences, log_ratio, token_counts, mode)

    is_dropped = ~is_unmasked
    if mode.endswith("_mask"):
        is_dropped = is_dropped | _is_outside(log_weight, lower, C)
    if veto:
        is_vetoed = xp.astype(is_unmasked & (log_ratio < math.log(veto)), train.dtype)
        is_dropped = is_dropped | (sequences.sum(is_vetoed) > 0)
    if geometric_bounds is not None:
        is_dropped = is_dropped | _is_outside(sequences.sum(log_ratio) / token_counts, *geometric_bounds)
    if off_policy_threshold is not None:
        is_far = -sequences.sum(log_ratio) / token_counts > off_policy_threshold
        is_dropped = is_dropped | (is_far & (_token_advantages(xp, sequences, advantages, train) < 0))

    if mode.endswith("_tis"):
        # Clip loosely in log space against overflow, then exactly, since exp(log C) can round to just past C.
        log_weight = xp.clip(log_weight, None, math.log(C) + 1)
        weights = xp.where(is_dropped, 0.0, xp.clip(xp.exp(log_weight), lower, C))
    else:
        log_weight = xp.where(is_dropped, -math.inf, log_weight)
        if normalise:  # the shift cancels in the division, and keeps exp from overflowing
            log_weight = log_weight - xp.clip(xp.max(log_weight), -xp.finfo(train.dtype).max, None)
        weights = xp.exp(log_weight)
    if normalise:
        shares = float_mask / token_counts if mode in _SEQUENCE_LEVEL_MODES else float_mask
        total = xp.sum(weights * shares)
        weights = weights / xp.where(total > 0, total, 1.0) * xp.sum(shares)
    return xp.reshape(weights, shape)


def pg_estimate(rewards: Array, score: Array, weights: Array, baseline: Any = 0.0) -> Array:
    """Each sample's REINFORCE estimate, (N, T, V): (reward - baseline) * weight * score.

    Args:
        rewards: (N,).
        score: (N, T, V), the gradient of each token's log-probability.
        weights: (N, T), as from `importance_weights`. Where one is 0, so is the estimate.
        baseline: a number, or one for each sample.
    """
    xp, (score, weights, rewards) = as_floats(score, weights, rewards)
    if score.ndim != 3 or weights.shape != score.shape[:2] or rewards.shape != score.shape[:1]:
        shapes = ", ".join(str(tuple(array.shape)) for array in (rewards, score, weights))
        raise InputError(f"rewards, score and weights must be (N,), (N, T, V) and (N, T), but are {shapes}.")
    if not isinstance(baseline, int | float):
        baseline = xp.astype(convert_like(xp, baseline, rewards), rewards.dtype)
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


def _check_rejection(bounds: tuple[float, float] | None, threshold: float | None, advantages: Array | None) -> None:
    if bounds is not None:
        is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2 and all(isinstance(x, Real) for x in bounds)
        if not (is_pair and 0 <= bounds[0] <= bounds[1] and bounds[1] > 0):
            raise InputError(f"geometric_bounds is {bounds!r:.60}, but must be (low, high), such as (0.99, 1.01).")
    if threshold is not None and not threshold >= 0:
        raise InputError(f"off_policy_threshold is {threshold}, but must be a KL divergence of 0 or more, such as 0.5.")
    if (threshold is None) != (advantages is None):
        raise InputError("off_policy_threshold and advantages go together. Give both, or neither.")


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


def _raw_log_weights(xp: Any, sequences: Padded | Packed, log_ratio: Array, token_counts: Array, mode: str) -> Array:
    """The log-weights before truncation or masking."""
    if mode == "none":
        return xp.zeros_like(log_ratio)
    if mode == "prefix":
        return sequences.cumulative_sum(log_ratio)
    if mode not in _SEQUENCE_LEVEL_MODES:
        return log_ratio
    return sequences.sum(log_ratio) / (token_counts if mode == "geometric" else 1)


def _is_outside(log_weight: Array, low: float | None, high: float) -> Array:
    return (log_weight < (math.log(low) if low else -math.inf)) | (log_weight > math.log(high))


def _token_advantages(xp: Any, sequences: Padded | Packed, advantages: Array, like: Array) -> Array:
    """Advantages in a shape that broadcasts to that of `like`."""
    _, (_, values) = as_floats(like, advantages)
    count = len(sequences.lengths) if isinstance(sequences, Packed) else like.shape[0]
    if tuple(values.shape) in ((count,), (count, 1)):
        return sequences.broadcast(xp.reshape(values, (count,)))
    if values.shape == like.shape or (isinstance(sequences, Packed) and values.shape == like.shape[1:]):
        return values
    raise InputError(
        f"advantages is {tuple(values.shape)}, but needs an entry for each of {count} sequences or each token."
    )
