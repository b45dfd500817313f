"""Tests of whether the trainer and the sampler score the same positions.

The gap at the right lag is far smaller than the difference between neighbouring tokens. So for each token,
log(gap at lag 0 / gap at lag k) is a scale-free score in favour of lag k. A CUSUM test on those scores finds change
points: in an aligned sequence they drift down, and the chance that any suffix sums to h falls like exp(-h).
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from offbeat.mismatch.findings import Finding
from offbeat.mismatch.paired import PairedLogprobs
from offbeat.mismatch.statistics import z_score

LAGS = (1, -1, 2, -2, 3, -3)
"""Lag k pairs the trainer's entry i with the sampler's entry i + k: for k > 0, the trainer is ahead."""

FALSE_ALARM_RATE = 1e-4
_MAX_SCORE = 4.0  # so that no single token decides
_BASELINE_POSITIONS = 8  # the start of a sequence, which is presumed to be aligned
_MISALIGNED_OUTLIER_RATE = 0.4


@dataclass(frozen=True)
class Shift:
    """A constant offset between the two sides."""

    lag: int
    mean_gap: float
    """The mean absolute log-ratio at lag 0."""
    mean_lagged_gap: float


@dataclass(frozen=True)
class ChangePoints:
    """Where sequences become misaligned. Each array has an entry for each such sequence."""

    sequences: np.ndarray
    positions: np.ndarray
    lags: np.ndarray
    """The lag that fits after the change point, or 0 if none does."""
    is_aligned_before: np.ndarray
    """Whether the tokens before the change point are clearly aligned."""

    def commonest_lag(self) -> int:
        lags, counts = np.unique(self.lags, return_counts=True)
        return int(lags[counts.argmax()])


class _Cusum(NamedTuple):
    """For each sequence: the largest sum of scores over a suffix, where that suffix starts, and the sum before it."""

    statistic: np.ndarray
    position: np.ndarray
    prefix_sum: np.ndarray


def aligned_gaps(paired: PairedLogprobs) -> np.ndarray:
    """The absolute log-ratios, with NaN at missing tokens."""
    return np.where(paired.is_scored, np.abs(paired.log_ratio), np.nan)


def lagged_gaps(paired: PairedLogprobs, lag: int) -> np.ndarray:
    """|logp_train[i] - logp_sampler[i + lag]|, with NaN where i + lag leaves the sequence or a value is missing."""
    train = np.where(paired.is_valid(paired.logp_train), paired.logp_train, np.nan)
    sampler = np.where(paired.is_valid(paired.logp_sampler), paired.logp_sampler, np.nan)
    gaps = np.abs(train - np.roll(sampler, -lag))

    lagged_positions = paired.positions + lag
    gaps[(lagged_positions < 0) | (lagged_positions >= paired.repeat_per_token(paired.lengths))] = np.nan
    return gaps


def detect_shift(paired: PairedLogprobs) -> Shift | None:
    """The best lag at which the two sides, over all tokens, agree significantly better than at lag 0."""
    gaps = np.abs(paired.log_ratio)
    candidates = []
    for lag in LAGS:
        lagged = lagged_gaps(paired, lag)
        is_comparable = paired.is_scored & ~np.isnan(lagged)
        if not is_comparable.any():
            continue
        at_zero, at_lag = gaps[is_comparable].clip(None, 10), lagged[is_comparable].clip(None, 10)
        if at_lag.mean() < 0.8 * at_zero.mean() and z_score(at_zero - at_lag) > 4:
            candidates.append(Shift(lag, float(at_zero.mean()), float(at_lag.mean())))
    return min(candidates, key=lambda shift: shift.mean_lagged_gap, default=None)


def are_unrelated(logp_train: np.ndarray, logp_sampler: np.ndarray) -> bool:
    """Whether a token's two log-probabilities are hardly closer than those of randomly paired tokens."""
    if not len(logp_train) or np.mean(logp_sampler > logp_train) > 0.995:  # as under severe truncation
        return False
    train, sampler = logp_train.clip(-10, 0), logp_sampler.clip(-10, 0)
    gap = np.abs(train - sampler).mean()
    permuted_gap = np.abs(train - np.random.default_rng(0).permutation(sampler)).mean()
    return bool(gap > 0.05 and gap > 0.8 * permuted_gap)


def detect_change_points(paired: PairedLogprobs, *, total_sequences: int, noise: float) -> ChangePoints:
    """Find the sequences that become misaligned partway.

    `paired` holds the worst of `total_sequences` sequences, so the threshold is Bonferroni-corrected for all of them.
    `noise` is the typical gap between aligned tokens.
    """
    threshold = math.log(total_sequences * (len(LAGS) + 1) / FALSE_ALARM_RATE)
    gaps = aligned_gaps(paired)

    # One hypothesis for each lag, and a last one, reported as lag 0, that the suffix fits none.
    hypothesis_lags = np.array([*LAGS, 0])
    tests = [_cusum(paired, _lag_scores(gaps, lagged_gaps(paired, lag), noise)) for lag in LAGS]
    tests.append(_cusum(paired, _outlier_scores(paired, gaps, noise)))
    statistics = np.array([test.statistic for test in tests])
    positions = np.array([test.position for test in tests])
    prefix_sums = np.array([test.prefix_sum for test in tests])

    some_lag_fits = statistics[:-1].max(axis=0) > threshold
    statistics[-1, some_lag_fits] = 0  # a lag is the more informative explanation
    sequences = np.flatnonzero(statistics.max(axis=0) > threshold)
    best = statistics.argmax(axis=0)[sequences]
    return ChangePoints(
        sequences=sequences,
        positions=positions[best, sequences],
        lags=hypothesis_lags[best],
        is_aligned_before=prefix_sums[best, sequences] < -2 * _MAX_SCORE,
    )


def undo_shift(paired: PairedLogprobs, lag: int) -> PairedLogprobs:
    """Move the trainer's values to the sampler's positions, in the sequences where that narrows the gap.

    The values that then have no partner are missing.
    """
    gains = np.nan_to_num(aligned_gaps(paired) - lagged_gaps(paired, lag))
    is_shifted = paired.repeat_per_token(paired.sum_per_sequence(gains) >= 0)
    sources = paired.positions - lag
    has_source = (sources >= 0) & (sources < paired.repeat_per_token(paired.lengths))
    moved = np.where(has_source, np.roll(paired.logp_train, lag), np.nan)
    return replace(paired, logp_train=np.where(is_shifted, moved, paired.logp_train))


def shift_finding(lag: int, evidence: str, share: float) -> Finding:
    ahead = "trainer" if lag > 0 else "sampler"
    distance = "one position" if abs(lag) == 1 else f"{abs(lag)} positions"
    return Finding(
        cause="shift",
        summary=f"The {ahead} is {distance} ahead: they agree when {_describe_lag(lag)}.",
        evidence=(evidence,),
        remedy="Use one index convention. The logits at position i score token i + 1; check where the prompt is cut "
        "off, and whether a start token is counted.",
        details={"ahead": ahead, "positions": abs(lag)},
        share=share,
    )


def misaligned_finding(changes: ChangePoints, sequence_indices: np.ndarray, how_many: str, share: float) -> Finding:
    """`sequence_indices` are the dump's indices of the sequences that were tested."""
    example, lag = int(np.argmax(changes.is_aligned_before)), changes.commonest_lag()
    sequence, position = int(sequence_indices[changes.sequences[example]]), int(changes.positions[example])
    return Finding(
        cause="misaligned",
        summary="Some sequences agree up to a point and then lose alignment.",
        evidence=(
            f"{how_many} sequences lose alignment; sequence {sequence} does at position {position}.",
            f"Most then agree again if {_describe_lag(lag)}." if lag else "After that they agree at no small offset.",
        ),
        remedy="Train on the ids that were sampled. Decoding to text and encoding again can merge or split tokens, as "
        "can a chat template or a tool's output that is spliced in.",
        details={"slipped": len(changes.sequences), "sequence": sequence, "position": position},
        share=share,
    )


def _describe_lag(lag: int) -> str:
    ahead, behind = ("trainer", "sampler") if lag > 0 else ("sampler", "trainer")
    return f"the {ahead}'s entry i is paired with the {behind}'s entry i + {abs(lag)}"


def _lag_scores(gaps: np.ndarray, lagged: np.ndarray, noise: float) -> np.ndarray:
    """Each token's evidence for a lag, against lag 0."""
    scores = np.nan_to_num(np.log((gaps + noise) / (lagged + noise))).clip(-_MAX_SCORE, _MAX_SCORE)
    # Negative scores count double, so that the sum still drifts down where both pairings are equally bad.
    return np.where(scores < 0, 2 * scores, scores)


def _outlier_scores(paired: PairedLogprobs, gaps: np.ndarray, noise: float) -> np.ndarray:
    """Each token's log-likelihood ratio that outlying gaps come at the misaligned rate, against the baseline rate."""
    is_outlier = gaps > max(1.0, 20 * noise)
    rate = _MISALIGNED_OUTLIER_RATE
    baseline_rate = min(rate, max(0.02, float(is_outlier[paired.positions < _BASELINE_POSITIONS].mean())))
    scores = np.where(is_outlier, math.log(rate / baseline_rate), math.log((1 - rate) / (1 - baseline_rate)))
    scores[~paired.is_scored] = 0

    # Scoring the wrong token errs in both directions, whereas placeholders and truncation err in one.
    outliers = paired.sum_per_sequence(is_outlier)
    positive_outliers = paired.sum_per_sequence(is_outlier & (paired.log_ratio > 0))
    is_two_sided = (positive_outliers >= 0.25 * outliers) & (positive_outliers <= 0.75 * outliers)
    return np.where(paired.repeat_per_token(is_two_sided), scores, 0.0)


def _cusum(paired: PairedLogprobs, scores: np.ndarray) -> _Cusum:
    exclusive_cumsum = np.cumsum(scores) - scores
    prefix_sums = exclusive_cumsum - paired.repeat_per_token(exclusive_cumsum[paired.starts])
    min_prefix_sum = np.minimum.reduceat(prefix_sums, paired.starts)
    positions_of_min = np.where(prefix_sums == paired.repeat_per_token(min_prefix_sum), paired.positions, 0)
    return _Cusum(
        statistic=paired.sum_per_sequence(scores) - min_prefix_sum,
        position=np.maximum.reduceat(positions_of_min, paired.starts),
        prefix_sum=min_prefix_sum,
    )
