"""The marks that filler, a temperature and truncation leave on aligned log-probabilities.

Each test asks for significance, which guards small files, and for a share of the whole gap, which
guards large ones: there, even an honest sampler's slightest lean is significant.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from offbeat.mismatch.alignment import z_score
from offbeat.mismatch.paired import PairedLogprobs

Side = Literal["sampler", "trainer"]

# bfloat16 arithmetic can put a log-probability this far above 0.
ROUNDING_ABOVE_ZERO = 0.125
# Closer to 0 than this, a saved log-probability has too few digits left to give its odds.
_RESOLVED = 1e-4
_SIGNIFICANT = 4.5
# A sampler's NaNs are filler, and no mishap, if they are this share of the tokens, or come in runs in this share of
# the sequences.
_FILLER_SHARE_OF_TOKENS, _FILLER_SHARE_OF_SEQUENCES = 0.2, 0.05


@dataclass(frozen=True)
class Filler:
    side: Side
    value: float
    tokens: int
    """How many hold the value where the other side clearly disagrees."""
    other_mean: float


@dataclass(frozen=True)
class Tempering:
    ratio: float
    """About the sampler's temperature over the trainer's. Under 1, the sampler is sharper."""
    explained: float
    """The correlation between the gap and the log-odds."""
    is_rescaled: bool = False
    """One side is simply a multiple of the other."""


@dataclass(frozen=True)
class Truncation:
    side: Side
    kept: float
    """The mean share of the probability that it kept."""
    one_sided: float
    """The share of the gap's size that has the telling sign."""
    floor: float | None
    """The least that it ever keeps, if tokens crowd against such a floor, as under top-p."""


def sides(paired: PairedLogprobs) -> list[tuple[Side, np.ndarray, np.ndarray]]:
    train, sampler = paired.logp_train, paired.logp_sampler
    return [("sampler", sampler, train), ("trainer", train, sampler)]


def impossible_values(paired: PairedLogprobs) -> Filler | None:
    """A positive number, or for densities one that overflows float32: no sample has such a log-probability."""
    largest = np.finfo(np.float32).max if paired.is_control else ROUNDING_ABOVE_ZERO
    for side, own, _ in sides(paired):
        impossible = own[(own > largest) & (own < np.inf)]
        if len(impossible):
            return Filler(side, float(impossible[0]), len(impossible), math.nan)
    return None


def missing_as_filler(paired: PairedLogprobs) -> Filler | None:
    """Missing tokens, unless they are only a sampler's occasional NaN or infinity, which the weights pass over.

    One on the trainer's side alone ruins the loss, and a finite stand-in such as -9999 would be taken at its word.
    """
    if paired.is_scored.all():
        return None
    is_lost = ~np.isfinite(paired.logp_sampler)
    if _are_systematic(paired, is_lost):
        return Filler("sampler", float(paired.logp_sampler[is_lost.argmax()]), int(is_lost.sum()), math.nan)
    for side, logp, _ in sides(paired):
        unusable = logp[~paired.is_usable(logp) & ~is_lost]
        if len(unusable):
            return Filler(side, float(unusable[0]), len(unusable), math.nan)
    return None


def _are_systematic(paired: PairedLogprobs, is_lost: np.ndarray) -> bool:
    """Whether the lost tokens are a large share, or mostly come in runs of three or more in several sequences."""
    if is_lost.all() or is_lost.sum() >= max(3, _FILLER_SHARE_OF_TOKENS * len(is_lost)):
        return True
    ends_a_run = is_lost & np.roll(is_lost, 1) & np.roll(is_lost, 2) & (paired.positions >= 2)
    is_in_a_run = ends_a_run | np.roll(ends_a_run, -1) | np.roll(ends_a_run, -2)
    sequences_with_runs = np.count_nonzero(paired.sums(ends_a_run))
    is_widespread = sequences_with_runs >= max(3, _FILLER_SHARE_OF_SEQUENCES * len(paired.lengths))
    return bool(is_widespread and is_in_a_run.sum() > is_lost.sum() / 2)


def repeated_filler(paired: PairedLogprobs) -> Filler | None:
    """One exact value, where the other side disagrees far more often than it does at the values nearby.

    An honest 0.0 is common, but it means certainty, and then the other side is nearly certain too.
    """
    gaps = np.abs(paired.log_ratio)
    for side, own, other in sides(paired):
        if own.min() == own.max():
            return Filler(side, float(own[0]), len(own), float(other.mean()))
        values, counts = np.unique(own[gaps >= max(0.1, np.quantile(gaps, 0.9))], return_counts=True)
        for value in values[np.argsort(-counts)[:2]]:
            holds = own == value
            distances = np.abs(own[~holds] - value)
            near = gaps[~holds][distances <= max(0.5, np.quantile(distances, 0.1))]
            limit = max(0.1, 3 * np.quantile(near, 0.9))
            # Distinct values, because a prompt that is sampled many times repeats its first scores.
            hits = len(np.unique(other[holds & (gaps > limit)]))
            expected = holds.sum() * ((near > limit).sum() + 1) / (len(near) + 1)
            if hits >= 3 and hits > 4 * expected and _poisson_surprise(hits, expected) > 12:
                found = other[holds & (gaps > limit)]
                return Filler(side, float(value), len(found), float(found.mean()))
    return None


def tempering(paired: PairedLogprobs) -> Tempering | None:
    """A temperature multiplies logits, so the gap in log-odds grows in proportion to the log-odds.

    The sharper side is higher on likely tokens and lower on rare ones. Noise in the logits has no such
    trend against the mean of the two sides, and truncation moves every token the same way.
    """
    resolved = np.maximum(paired.logp_train, paired.logp_sampler) < -_RESOLVED
    if resolved.sum() < 30:
        return None
    train, sampler = paired.logp_train[resolved], paired.logp_sampler[resolved]
    low, middle, high = np.quantile(np.log(train / sampler), [0.1, 0.5, 0.9])
    if high - low < 0.5 * abs(middle):
        return Tempering(math.exp(middle), 1.0, is_rescaled=True)

    odds = _log_odds(train), _log_odds(sampler)
    level, gap = (odds[0] + odds[1]) / 2, odds[0] - odds[1]
    slope, explained = _trend(level, gap)
    # Truncation also makes a trend, out of likely tokens alone; a temperature's goes on among rare ones.
    rare = level < np.quantile(level, 0.5)
    rare_slope, rare_explained = _trend((train + sampler)[rare] / 2, (train - sampler)[rare])
    is_clear = abs(explained) > 0.6 and abs(explained) * math.sqrt(len(gap)) > _SIGNIFICANT
    goes_on = rare_slope * slope > 0.3 * slope**2 and abs(rare_explained) * math.sqrt(rare.sum()) > 3
    if is_clear and goes_on and abs(slope) < 2:
        return Tempering((2 + slope) / (2 - slope), abs(explained))
    return None


def truncation(paired: PairedLogprobs) -> Truncation | None:
    """Renormalising over a kept set of mass S makes w = S <= 1, whereas an honest sampler's w averages 1."""
    log_ratio, is_likely = paired.log_ratio, paired.logp_sampler >= np.median(paired.logp_sampler)
    for side, own, other in sides(paired):
        sign = 1 if side == "sampler" else -1
        shortfall = -sign * np.expm1(log_ratio.clip(None, 3))
        share = shortfall.sum() / np.abs(shortfall).sum()
        # A sampler that is merely sharper or flatter makes up on one half what it lacks on the other.
        is_everywhere = min(z_score(shortfall[is_likely]), z_score(shortfall[~is_likely])) > 0
        # A kept set of one gives exactly 0, at tokens of which the other side is not sure.
        lone = ((own == 0) & (other < -0.005)).sum()
        has_lone_tokens = lone >= max(10, 3 * ((own < 0) & (own > -0.005)).sum())
        needed = _SIGNIFICANT - 2 * has_lone_tokens
        if is_everywhere and share > 0.15 and z_score(shortfall) > needed:
            kept = np.exp(sign * log_ratio)
            lowest, typical = np.quantile(kept, [0.02, 0.5])
            floor = float(np.quantile(kept[own == 0], 0.02)) if lone >= 10 and 1 - lowest < 3 * (1 - typical) else None
            return Truncation(side, float(min(1, kept.mean())), float((1 + share) / 2), floor)
    return None


def overweight(paired: PairedLogprobs) -> bool:
    """Whether w averages clearly more than 1. No sampler that reports the law it drew from can do that."""
    excess = np.expm1(paired.log_ratio.clip(None, 3))
    return bool(z_score(excess) > _SIGNIFICANT and excess.sum() > 0.15 * np.abs(excess).sum())


def _log_odds(logp: np.ndarray) -> np.ndarray:
    return logp - np.log(-np.expm1(logp))


def _trend(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """The least-squares slope of y on x, and their correlation."""
    if len(x) < 2 or not x.std() or not y.std():
        return 0.0, 0.0
    covariance = float(np.mean((x - x.mean()) * (y - y.mean())))
    return covariance / x.var(), covariance / (x.std() * y.std())


def _poisson_surprise(count: int, expected: float) -> float:
    """Chernoff's bound on -log P(a Poisson count reaches `count`)."""
    return count * math.log(count / expected) - count + expected
