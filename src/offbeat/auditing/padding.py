"""Detects padding that both sides share and no mask covers.

Such padding has no gap, so no test would notice it, but it would dilute every estimate.
"""

import numpy as np

from offbeat.auditing.layouts import SequenceBatch
from offbeat.errors import notify
from offbeat.mismatch.paired import PairedLogprobs

_TESTED_RUN_LENGTHS = (4, 16, 64, 256)
_MIN_PADDED_FRACTION = 0.1
# Of neighbouring sequences. Padded batches of four or more reach this, and in unpadded data most lengths differ.
_MIN_EQUAL_LENGTH_FRACTION = 0.7


def find_padding(paired: PairedLogprobs, dump_name: str) -> np.ndarray | None:
    """A mask of the padding, if there is any: runs of one value, on both sides, that fill sequences to one length."""
    lengths = paired.lengths
    if len(lengths) < 2 or np.mean(lengths[1:] == lengths[:-1]) < _MIN_EQUAL_LENGTH_FRACTION:
        return None
    pad_value = _guess_pad_value(paired)
    if pad_value is None:
        return None
    has_value = _equal_with_nan(paired.logp_train, pad_value) & _equal_with_nan(paired.logp_sampler, pad_value)
    if has_value.all():
        return None

    # In each sequence, the first and the last position that holds another value.
    positions, widths = paired.positions, paired.repeat_per_token(lengths)
    first = np.minimum.reduceat(np.where(has_value, widths, positions), paired.starts)
    last = np.maximum.reduceat(np.where(has_value, -1, positions), paired.starts)
    is_interior = (positions >= paired.repeat_per_token(first)) & (positions <= paired.repeat_per_token(last))

    # A whole sequence of NaN comes from a model that failed, which the audit must see.
    may_trim = (last >= 0) | ~np.isnan(pad_value)
    left_runs, right_runs = np.where(may_trim, first, 0), np.where(may_trim, lengths - 1 - last, 0)
    is_padding = np.zeros(len(has_value), bool)
    for run_lengths, distances_to_edge in ((left_runs, positions), (right_runs, widths - 1 - positions)):
        if _are_padding(run_lengths, has_value[is_interior]):
            is_padding |= distances_to_edge < paired.repeat_per_token(run_lengths)
    if not is_padding.any():
        return None

    padded_sequences = np.count_nonzero(paired.sum_per_sequence(is_padding))
    notify(
        f"{padded_sequences:,} sequences in {dump_name} begin or end with a run of {pad_value:g} on both sides, and "
        f"those {is_padding.sum():,} entries are left out. If that is padding, give a mask to say so; if it is not, a "
        "mask of ones keeps them."
    )
    return is_padding


def remove_padding(batches: list[SequenceBatch], is_padding: np.ndarray) -> list[SequenceBatch]:
    """Mask out the padding. `is_padding` has an entry for each token of the concatenated batches."""
    batch_ends = np.cumsum([len(batch.logp_train) for batch in batches])
    masks = np.split(~is_padding, batch_ends[:-1])
    return [batch.apply_mask(mask) for batch, mask in zip(batches, masks, strict=True)]


def _guess_pad_value(paired: PairedLogprobs) -> np.float64 | None:
    """The value that both sides most often repeat at a sequence's start or end, if enough sequences have it."""
    is_long = paired.lengths >= min(_TESTED_RUN_LENGTHS)
    first_tokens, last_tokens = paired.starts[is_long], (paired.starts + paired.lengths - 1)[is_long]
    edges = np.concatenate([first_tokens, last_tokens])
    neighbours = np.concatenate([first_tokens + 1, last_tokens - 1])

    edge_values = paired.logp_train[edges]
    is_shared = _equal_with_nan(edge_values, paired.logp_sampler[edges])
    is_repeated = _equal_with_nan(edge_values, paired.logp_train[neighbours])
    values, counts = np.unique(edge_values[is_shared & is_repeated], return_counts=True)
    if not len(values) or counts.max() < _MIN_PADDED_FRACTION * len(paired.lengths):
        return None
    return values[counts.argmax()]


def _are_padding(run_lengths: np.ndarray, interior_has_value: np.ndarray) -> bool:
    """Whether long runs of the pad value are far more frequent at one edge of the sequences than in their interior.

    A confident model has runs of 0 everywhere, and those of a fixed phrase all have the same length.
    """
    if not np.ptp(run_lengths):
        return False
    cumulative_count = np.concatenate([[0], interior_has_value.cumsum()])
    for length in _TESTED_RUN_LENGTHS:
        if length > len(interior_has_value):
            break
        base_rate = np.mean(cumulative_count[length:] - cumulative_count[:-length] == length)
        standard_error = np.sqrt(base_rate * (1 - base_rate) / len(run_lengths))
        if np.mean(run_lengths >= length) >= _MIN_PADDED_FRACTION + 2 * base_rate + 3 * standard_error:
            return True
    return False


def _equal_with_nan(first: np.ndarray, second: np.ndarray | np.float64) -> np.ndarray:
    return (first == second) | (np.isnan(first) & np.isnan(second))
