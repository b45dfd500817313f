"""Statistical tests for placeholders, a temperature mismatch and truncation in aligned log-probabilities.

Each test requires significance, which protects small dumps, and an effect size relative to the whole gap, which
protects large ones: there, even the slightest asymmetry in numerical noise is significant.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from offbeat.mismatch.alignment import z_score
from offbeat.mismatch.paired import PairedLogprobs

Side = Literal["sampler", "trainer"]

# bfloat16 arithmetic can put a log-probability this far above 0.
MAX_LOGP = 0.125
# Closer to 0 than this, a saved log-probability has too few digits left to give its log-odds.
_LOGP_RESOLUTION = 1e-4
_Z_THRESHOLD = 4.5
# The signed sum of w - 1, as a fraction of its absolute sum, from which an imbalance counts.
_MIN_IMBALANCE = 0.15
# A sampler's NaNs are systematic if they are this fraction of the tokens, or come in runs in this fraction of the
# sequences.
_SYSTEMATIC_TOKEN_FRACTION = 0.2
_SYSTEMATIC_SEQUENCE_FRACTION = 0.05


@dataclass(frozen=True)
class Placeholder:
    """A value that one side holds in place of real log-probabilities."""

    side: Side
    value: float
    tokens: int
    """How many tokens hold the value while the other side clearly disagrees."""
    other_side_mean: float = math.nan
    """The other side's mean at those tokens. NaN if the value is impossible in itself."""


@dataclass(frozen=True)
class TemperatureMismatch:
    """The two sides score at different temperatures."""

    ratio: float
    """Approximately the sampler's temperature over the trainer's. Under 1, the sampler is sharper."""
    correlation: float
    """The absolute correlation between the log-odds and their difference."""
    is_rescaled: bool = False
    """Whether one side's log-probabilities are simply a multiple of the other's."""


@dataclass(frozen=True)
class Truncation:
    """One side renormalises over the likeliest tokens, as under top-p, top-k or min-p."""

    side: Side
    kept_mass: float
    """The mean probability mass that it kept."""
    one_sided_fraction: float
    """The fraction of the total gap in which this side is the higher."""
    min_kept_mass: float | None
    """The least mass that it ever keeps, if many tokens lie near such a bound, as under top-p."""


def detect_impossible_values(paired: PairedLogprobs) -> Placeholder | None:
    """Look for a positive log-probability or, among log-densities, one that overflows float32."""
    max_value = np.finfo(np.float32).max if paired.is_control else MAX_LOGP
    for side, logp, _ in _each_side(paired):
        impossible = logp[(logp > max_value) & (logp < np.inf)]
        if len(impossible):
            return Placeholder(side, float(impossible[0]), len(impossible))
    return None


def detect_missing_values(paired: PairedLogprobs) -> Placeholder | None:
    """Look for missing values, other than a sampler's occasional NaN or infinity, which the weights ignore.

    A NaN on the trainer's side alone ruins the loss, and a finite stand-in such as -9999 would be used as it is.
    """
    if paired.is_scored.all():
        return None
    is_non_finite = ~np.isfinite(paired.logp_sampler)
    if _is_systematic(paired, is_non_finite):
        return Placeholder("sampler", float(paired.logp_sampler[is_non_finite.argmax()]), int(is_non_finite.sum()))
    for side, logp, _ in _each_side(paired):
        invalid = logp[~paired.is_valid(logp) & ~is_non_finite]
        if len(invalid):
            return Placeholder(side, float(invalid[0]), len(invalid))
    return None


def _is_systematic(paired: PairedLogprobs, is_missing: np.ndarray) -> bool:
    """Whether many tokens are missing, or most missing ones come in runs of three or more in several sequences."""
    if is_missing.all() or is_missing.sum() >= max(3, _SYSTEMATIC_TOKEN_FRACTION * len(is_missing)):
        return True
    ends_run = is_missing & np.roll(is_missing, 1) & np.roll(is_missing, 2) & (paired.positions >= 2)
    is_in_run = ends_run | np.roll(ends_run, -1) | np.roll(ends_run, -2)
    sequences_with_runs = np.count_nonzero(paired.sum_per_sequence(ends_run))
    is_widespread = sequences_with_runs >= max(3, _SYSTEMATIC_SEQUENCE_FRACTION * len(paired.lengths))
    return bool(is_widespread and is_in_run.sum() > is_missing.sum() / 2)


def detect_repeated_value(paired: PairedLogprobs) -> Placeholder | None:
    """Look for one exact value at which the other side disagrees far more often than at the values nearby.

    A real 0.0 is common, but it means certainty, and then the other side is nearly certain too.
    """
    gaps = np.abs(paired.log_ratio)
    has_large_gap = gaps >= max(0.1, np.quantile(gaps, 0.9))
    for side, logp, other_logp in _each_side(paired):
        if logp.min() == logp.max():
            return Placeholder(side, float(logp[0]), len(logp), float(other_logp.mean()))

        values, counts = np.unique(logp[has_large_gap], return_counts=True)
        for value in values[np.argsort(-counts)[:2]]:
            has_value = logp == value
            distances = np.abs(logp[~has_value] - value)
            nearby_gaps = gaps[~has_value][distances <= max(0.5, np.quantile(distances, 0.1))]
            gap_threshold = max(0.1, 3 * np.quantile(nearby_gaps, 0.9))

            disagreeing = other_logp[has_value & (gaps > gap_threshold)]
            # Distinct values, because a prompt that is sampled many times repeats its first log-probabilities.
            observed = len(np.unique(disagreeing))
            expected = has_value.sum() * ((nearby_gaps > gap_threshold).sum() + 1) / (len(nearby_gaps) + 1)
            if observed >= 3 and observed > 4 * expected and _poisson_surprisal(observed, expected) > 12:
                return Placeholder(side, float(value), len(disagreeing), float(disagreeing.mean()))
    return None


def detect_temperature(paired: PairedLogprobs) -> TemperatureMismatch | None:
    """Test for a temperature, which scales the logits, so that the difference in log-odds is proportional to them.

    The sharper side is higher on likely tokens and lower on rare ones. Noise in the logits has no such trend against
    the mean of the two sides, and truncation moves every token the same way.
    """
    has_precision = np.maximum(paired.logp_train, paired.logp_sampler) < -_LOGP_RESOLUTION
    if has_precision.sum() < 30:
        return None
    train, sampler = paired.logp_train[has_precision], paired.logp_sampler[has_precision]

    low, median, high = np.quantile(np.log(train / sampler), [0.1, 0.5, 0.9])
    if high - low < 0.5 * abs(median):
        return TemperatureMismatch(math.exp(median), 1.0, is_rescaled=True)

    train_log_odds, sampler_log_odds = _log_odds(train), _log_odds(sampler)
    mean_log_odds = (train_log_odds + sampler_log_odds) / 2
    slope, correlation = _linear_fit(mean_log_odds, train_log_odds - sampler_log_odds)
    is_significant = abs(correlation) > 0.6 and abs(correlation) * math.sqrt(len(train)) > _Z_THRESHOLD

    # Truncation also makes a trend, from likely tokens alone. A temperature's continues among rare ones.
    is_rare = mean_log_odds < np.quantile(mean_log_odds, 0.5)
    rare_slope, rare_correlation = _linear_fit((train + sampler)[is_rare] / 2, (train - sampler)[is_rare])
    holds_for_rare = rare_slope * slope > 0.3 * slope**2 and abs(rare_correlation) * math.sqrt(is_rare.sum()) > 3

    if is_significant and holds_for_rare and abs(slope) < 2:
        return TemperatureMismatch((2 + slope) / (2 - slope), abs(correlation))
    return None


def detect_truncation(paired: PairedLogprobs) -> Truncation | None:
    """Test for truncation. A sampler that renormalises over a mass S has w = S <= 1, where otherwise E[w] = 1."""
    is_likely = paired.logp_sampler >= np.median(paired.logp_sampler)
    for side, logp, other_logp in _each_side(paired):
        sign = 1 if side == "sampler" else -1
        deficit = -sign * np.expm1(paired.log_ratio.clip(None, 3))
        imbalance = deficit.sum() / np.abs(deficit).sum()
        # A side that is merely sharper or flatter gains on likely tokens what it loses on rare ones, or the reverse.
        holds_for_likely_and_rare = min(z_score(deficit[is_likely]), z_score(deficit[~is_likely])) > 0

        # Keeping a single token gives a log-probability of exactly 0, even where the other side is unsure.
        singletons = ((logp == 0) & (other_logp < -0.005)).sum()
        nearly_certain = ((logp < 0) & (logp > -0.005)).sum()
        has_singletons = singletons >= max(10, 3 * nearly_certain)
        z_threshold = _Z_THRESHOLD - 2 if has_singletons else _Z_THRESHOLD

        if holds_for_likely_and_rare and imbalance > _MIN_IMBALANCE and z_score(deficit) > z_threshold:
            kept_mass = np.exp(sign * paired.log_ratio)
            low, median = np.quantile(kept_mass, [0.02, 0.5])
            has_lower_bound = singletons >= 10 and 1 - low < 3 * (1 - median)
            return Truncation(
                side=side,
                kept_mass=float(min(1, kept_mass.mean())),
                one_sided_fraction=float((1 + imbalance) / 2),
                min_kept_mass=float(np.quantile(kept_mass[logp == 0], 0.02)) if has_lower_bound else None,
            )
    return None


def mean_weight_exceeds_one(paired: PairedLogprobs) -> bool:
    """Whether E[w] is significantly above 1, which is impossible if the sampler drew from the mu that it reports."""
    excess = np.expm1(paired.log_ratio.clip(None, 3))
    return bool(z_score(excess) > _Z_THRESHOLD and excess.sum() > _MIN_IMBALANCE * np.abs(excess).sum())


def _each_side(paired: PairedLogprobs) -> list[tuple[Side, np.ndarray, np.ndarray]]:
    """Each side's name, its log-probabilities, and those of the other side."""
    train, sampler = paired.logp_train, paired.logp_sampler
    return [("sampler", sampler, train), ("trainer", train, sampler)]


def _log_odds(logp: np.ndarray) -> np.ndarray:
    return logp - np.log(-np.expm1(logp))


def _linear_fit(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """The least-squares slope of y on x, and their correlation."""
    if len(x) < 2 or not x.std() or not y.std():
        return 0.0, 0.0
    covariance = float(np.mean((x - x.mean()) * (y - y.mean())))
    return covariance / x.var(), covariance / (x.std() * y.std())


def _poisson_surprisal(observed: int, expected: float) -> float:
    """The Chernoff bound on -log P(X >= observed), for X ~ Poisson(expected)."""
    return observed * math.log(observed / expected) - observed + expected
