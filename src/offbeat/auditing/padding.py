"""Padding that both sides share and no mask covers. It has no gap, so no test sees it, but it dilutes estimates."""

import numpy as np

from offbeat.auditing.parts import Part, masked_part
from offbeat.errors import notify
from offbeat.mismatch.paired import PairedLogprobs

_TELLING_RUNS = (4, 16, 64, 256)
_SHARE_PADDED = 0.1
# Padded batches of four or more. In unpadded data, neighbours' lengths mostly differ.
_SHARE_AS_LONG_AS_THE_LAST = 0.7


def find_padding(paired: PairedLogprobs, name: str) -> np.ndarray | None:
    """Which tokens are padding, if any: runs of one value, on both sides, that fill sequences up to a common length."""
    lengths = paired.lengths
    if len(lengths) < 2 or np.mean(lengths[1:] == lengths[:-1]) < _SHARE_AS_LONG_AS_THE_LAST:
        return None
    value = _usual_edge_value(paired)
    if value is None:
        return None
    holds = _equal(paired.logp_train, value) & _equal(paired.logp_sampler, value)
    if holds.all():
        return None
    widths = np.repeat(lengths, lengths)
    first = np.minimum.reduceat(np.where(holds, widths, paired.positions), paired.starts)
    last = np.maximum.reduceat(np.where(holds, -1, paired.positions), paired.starts)
    # A whole sequence of NaN is a model that failed, which the audit must see.
    is_trimmed = (last >= 0) | ~np.isnan(value)
    leading, trailing = np.where(is_trimmed, first, 0), np.where(is_trimmed, lengths - 1 - last, 0)

    inside = holds[(paired.positions >= np.repeat(first, lengths)) & (paired.positions <= np.repeat(last, lengths))]
    is_padding = np.zeros(len(holds), bool)
    for runs, distances in ((leading, paired.positions), (trailing, widths - 1 - paired.positions)):
        if _are_padding(runs, inside):
            is_padding |= distances < np.repeat(runs, lengths)
    if not is_padding.any():
        return None
    notify(
        f"{np.count_nonzero(paired.sums(is_padding)):,} sequences in {name} begin or end with a run of {value:g} on "
        f"both sides, and those {is_padding.sum():,} entries are left out. If that is padding, give a mask to say so; "
        "if it is not, a mask of ones keeps them."
    )
    return is_padding


def without_padding(parts: list[Part], is_padding: np.ndarray) -> list[Part]:
    """`is_padding` covers the parts' tokens, end to end."""
    ends = np.cumsum([len(part.logp_train) for part in parts])
    return [
        masked_part(part.logp_train, part.logp_sampler, kept, part.lengths, part.steps, part.origin)
        for part, kept in zip(parts, np.split(~is_padding, ends[:-1]), strict=True)
    ]


def _usual_edge_value(paired: PairedLogprobs) -> np.float64 | None:
    """The value that both sides most often repeat at a sequence's start or end, if enough sequences have it."""
    is_long = paired.lengths >= min(_TELLING_RUNS)
    firsts, lasts = paired.starts[is_long], (paired.starts + paired.lengths - 1)[is_long]
    edges, neighbours = np.concatenate([firsts, lasts]), np.concatenate([firsts + 1, lasts - 1])
    train = paired.logp_train[edges]
    is_flat = _equal(train, paired.logp_sampler[edges]) & _equal(train, paired.logp_train[neighbours])
    values, counts = np.unique(train[is_flat], return_counts=True)
    if not len(values) or counts.max() < _SHARE_PADDED * len(paired.lengths):
        return None
    return values[counts.argmax()]


def _are_padding(runs: np.ndarray, inside: np.ndarray) -> bool:
    """Whether the sequences' `runs` at one edge are long far more often than runs among the other tokens.

    `inside` says which of those hold the value. A confident model has runs of 0 everywhere, and a fixed phrase's
    are all of one length.
    """
    if not np.ptp(runs):
        return False
    held_so_far = np.concatenate([[0], inside.cumsum()])
    for length in (length for length in _TELLING_RUNS if length <= len(inside)):
        by_chance = np.mean(held_so_far[length:] - held_so_far[:-length] == length)
        standard_error = np.sqrt(by_chance * (1 - by_chance) / len(runs))
        if np.mean(runs >= length) >= _SHARE_PADDED + 2 * by_chance + 3 * standard_error:
            return True
    return False


def _equal(first: np.ndarray, second: np.ndarray | np.float64) -> np.ndarray:
    return (first == second) | (np.isnan(first) & np.isnan(second))
