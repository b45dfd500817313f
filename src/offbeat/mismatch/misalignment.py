"""Finding a shift or a loss of alignment, and mending the sequences so that other causes can be looked for."""

from dataclasses import replace

import numpy as np

from offbeat.mismatch import alignment, groups
from offbeat.mismatch.diagnostics import MismatchSums
from offbeat.mismatch.findings import Findings, by_cause
from offbeat.mismatch.groups import Partition
from offbeat.mismatch.paired import PairedLogprobs


def find_misalignment(
    sample: PairedLogprobs,
    sample_indices: np.ndarray,
    worst: PairedLogprobs,
    worst_indices: np.ndarray,
    sums: MismatchSums,
    partitions: list[Partition],
) -> tuple[Findings, PairedLogprobs, PairedLogprobs]:
    """Test the `sample` for a constant shift, and the `worst` sequences for change points. Returns both, mended."""
    total = len(sums.tokens)
    shift = alignment.detect_shift(sample)
    gaps = alignment.lagged_gaps(sample, shift.lag) if shift else alignment.aligned_gaps(sample)
    noise = max(1e-3, float(np.nanmedian(gaps)))
    changes = alignment.detect_change_points(worst, total_sequences=total, noise=noise)
    count, faulty = len(changes.sequences), worst_indices[changes.sequences]
    most_start_misaligned = changes.is_aligned_before.sum() <= 0.3 * count
    where = groups.locate_sequences(faulty, partitions) if count and len(worst_indices) == total else {}

    if shift and most_start_misaligned and not where:
        evidence = f"The mean gap is {shift.mean_gap:.3g}, but {shift.mean_lagged_gap:.3g} with one side shifted."
        finding = alignment.shift_finding(shift.lag, evidence, 1 - (shift.mean_lagged_gap / shift.mean_gap) ** 2)
        return by_cause(finding), alignment.undo_shift(sample, shift.lag), alignment.undo_shift(worst, shift.lag)
    if not count:
        return {}, sample, worst

    in_sample = alignment.detect_change_points(sample, total_sequences=total, noise=noise)
    if len(worst_indices) < total and len(in_sample.sequences):  # the worst are no fair sample of the groups
        where = groups.locate_sequences(in_sample.sequences, [part.take(sample_indices) for part in partitions])
    mended_sample, mended_worst = _before_changes(sample, in_sample), _before_changes(worst, changes)
    share = max(
        sums.share_of(np.square(worst.log_ratio).sum() - np.square(mended_worst.log_ratio).sum()),
        1 - np.square(mended_sample.log_ratio).sum() / max(np.square(sample.log_ratio).sum(), 1e-300),
    )
    how_many = f"{count} of {total:,}" if len(worst_indices) == total else f"At least {count}"
    lag = changes.commonest_lag()
    if lag and most_start_misaligned and (where or count >= 0.25 * len(worst_indices)):
        evidence = f"{how_many} sequences agree, from their start, only with one side shifted."
        finding = alignment.shift_finding(lag, evidence, share)
    else:
        finding = alignment.misaligned_finding(changes, worst_indices, how_many, share)
    return by_cause(replace(finding, where=where)), mended_sample, mended_worst


def _before_changes(paired: PairedLogprobs, changes: alignment.ChangePoints) -> PairedLogprobs:
    """Make each sequence's tokens missing from its change point on."""
    ends = paired.lengths.copy()
    ends[changes.sequences] = changes.positions - 2  # a change point's estimate can be late
    is_kept = paired.positions < paired.repeat_per_token(ends)
    return replace(paired, logp_train=np.where(is_kept, paired.logp_train, np.nan))
