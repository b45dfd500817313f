"""The test for a sampler that no longer gets the trainer's weights."""

import math

import numpy as np

from offbeat.mismatch.diagnostics import MismatchSums
from offbeat.mismatch.findings import Z_THRESHOLD, Finding
from offbeat.mismatch.statistics import linear_fit

_MIN_STEPS = 5
_MAX_BINS = 40
_MIN_GROWTH = 1.5
_MIN_LATE_GROWTH = 1.2


def logit_gaps(sums: MismatchSums) -> np.ndarray:
    """Each sequence's gap over its 1 - p, which does not follow the entropy. NaN if its tokens are nearly certain."""
    return np.where(sums.sensitivity > 0.5, sums.gap / np.maximum(sums.sensitivity, 0.5), np.nan)


def find_stale_weights(steps: np.ndarray, gaps: np.ndarray, versions: np.ndarray | None) -> Finding | None:
    """Test whether the gap grows with the step and never falls back. Each array has an entry for each sequence.

    A sampler with a fixed lag has a gap that grows at first and is then steady, and one that syncs now and then has
    a saw-toothed gap. A fault that begins at some step makes one jump. None of those is found.
    """
    is_known = ~np.isnan(steps) & np.isfinite(gaps)
    steps, gaps = steps[is_known], gaps[is_known]
    unique_steps, step_indices = np.unique(steps, return_inverse=True)
    if len(unique_steps) < _MIN_STEPS or not gaps.any():
        return None
    bins = step_indices * min(len(unique_steps), _MAX_BINS) // len(unique_steps)
    log_gaps, counts = np.log(gaps + 0.1 * gaps.mean()), np.bincount(bins)
    levels = np.bincount(bins, log_gaps) / counts
    is_spread_known = len(bins) >= 2 * len(counts)
    std = (log_gaps - levels[bins]).std() * 1.2 if is_spread_known else np.median(np.abs(np.diff(levels)))

    onset = _onset(levels, std / np.sqrt(counts))
    span = len(levels) - onset
    if span < _MIN_STEPS - 1 or (onset and levels[-1] < levels[:onset].max() + math.log(_MIN_GROWTH)):
        return None
    late = onset + max(1, round(span / 5))
    quarter = max(1, (len(levels) - late) // 3)
    growth, late_growth = (
        levels[-quarter:].mean() - first for first in (levels[onset], levels[late:][:quarter].mean())
    )
    is_after_onset, is_late = bins >= onset, bins >= late
    if (
        growth < math.log(_MIN_GROWTH)
        or late_growth < math.log(_MIN_LATE_GROWTH)
        or _t_statistic(bins[is_after_onset], log_gaps[is_after_onset]) < Z_THRESHOLD + 0.5
        or _t_statistic(bins[is_late], log_gaps[is_late]) < 3
        or _is_one_jump(bins[is_after_onset] - onset, log_gaps[is_after_onset])
    ):
        return None

    first_step, last_step = steps[bins == onset].min(), steps.max()
    first_gap, last_gap = gaps[bins == onset].mean(), gaps[bins == bins.max()].mean()
    evidence = [f"The gap grows from {first_gap:.2g} at step {first_step:g} to {last_gap:.2g} at step {last_step:g}."]
    if versions is not None:
        evidence += _describe_versions(versions[is_known][is_after_onset])
    return Finding(
        cause="stale",
        summary="The gap grows with the step and never falls back: the sampler is not getting the new weights.",
        evidence=tuple(evidence),
        remedy="Check that each weight sync succeeds, covers any adapter, and clears the prefix cache. If you sync "
        f"less often than every {last_step - first_step:g} steps on purpose, audit a longer stretch.",
        details={"since_step": float(first_step), "growth": float(last_gap / max(first_gap, 1e-12))},
        share=float(np.clip(1 - np.square(np.minimum(gaps, first_gap)).sum() / np.square(gaps).sum(), 0, 1)),
    )


def _onset(levels: np.ndarray, errors: np.ndarray) -> int:
    """The bin from which the levels only rise: the last fall, or the end of the flat stretch that follows it."""
    onset = peak = 0
    for index in range(1, len(levels)):
        if levels[peak] - levels[index] > max(math.log(_MIN_GROWTH), 3.5 * math.hypot(errors[peak], errors[index])):
            onset = peak = index
        elif levels[index] > levels[peak]:
            peak = index
    flat = [i for i in range(onset, len(levels) - _MIN_STEPS + 1) if levels[i] <= levels[onset : i + 1].mean()]
    return max(flat, default=onset)


def _t_statistic(x: np.ndarray, y: np.ndarray, controls: np.ndarray | None = None) -> float:
    fit = linear_fit(x.astype(float), y, controls)
    return fit.correlation * math.sqrt(max(0, len(x) - 3) / max(1 - fit.correlation**2, 1e-9))


def _is_one_jump(bins: np.ndarray, log_gaps: np.ndarray) -> bool:
    """Whether no growth remains on either side of the best split."""
    counts, sums = np.bincount(bins).cumsum()[:-1], np.bincount(bins, log_gaps - log_gaps.mean()).cumsum()[:-1]
    split = np.argmax(np.square(sums) / (counts * (len(bins) - counts)))
    return _t_statistic(bins, log_gaps, (bins > split)[:, None].astype(float)) < 2.5


def _describe_versions(versions: np.ndarray) -> list[str]:
    versions = versions[~np.isnan(versions)]
    if not len(versions):
        return []
    if versions.min() == versions.max():
        return [f"All that time, the sampler's weight version stays at {versions[0]:g}."]
    return [
        f"Yet its weight version goes from {versions.min():g} to {versions.max():g}: either a sync fails "
        "silently, or it lags while the updates grow, as in a warm-up."
    ]
