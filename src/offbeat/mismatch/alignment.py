"""Whether the two sides score the same positions.

An aligned gap is far smaller than the difference between neighbouring tokens. So for each token,
log(aligned gap / gap at some lag) is a vote for that lag, and a scale-free one. With nothing wrong the
votes drift down, and the chance that a sequence's tail ever sums to h falls like exp(-h).
"""

import math
from dataclasses import dataclass

import numpy as np

from offbeat.mismatch.paired import PairedLogprobs

LAGS = (1, -1, 2, -2, 3, -3)
"""Lag k pairs the trainer's entry i with the sampler's entry i + k: for k > 0, the trainer is ahead."""

FALSE_ALARM = 1e-4
_LARGEST_VOTE = 4.0  # so that no single lucky token decides
_OPENING = 8


@dataclass(frozen=True)
class Shift:
    lag: int
    gap: float
    """The mean absolute log-ratio as the sides stand."""
    lagged_gap: float


@dataclass(frozen=True)
class Slips:
    """The sequences whose tails no longer line up."""

    sequences: np.ndarray
    positions: np.ndarray
    lags: np.ndarray
    """0 where the tail fits no lag."""
    agreed_first: np.ndarray
    """Whether the part before the slip is itself clearly aligned."""


def aligned_gaps(paired: PairedLogprobs) -> np.ndarray:
    """The absolute log-ratios, and NaN at missing tokens."""
    return np.where(paired.is_scored, np.abs(paired.log_ratio), np.nan)


def lagged_gaps(paired: PairedLogprobs, lag: int) -> np.ndarray:
    """|logp_train[i] - logp_sampler[i + lag]|, and NaN where that leaves the sequence or either value is missing."""
    partner = paired.positions + lag
    train, sampler = (
        np.where(paired.is_usable(side), side, np.nan) for side in (paired.logp_train, paired.logp_sampler)
    )
    gaps = np.abs(train - np.roll(sampler, -lag))
    gaps[(partner < 0) | (partner >= np.repeat(paired.lengths, paired.lengths))] = np.nan
    return gaps


def best_shift(paired: PairedLogprobs) -> Shift | None:
    """A lag at which the sides, over all tokens, agree clearly better than as they stand."""
    gaps, found = np.abs(paired.log_ratio), []
    for lag in LAGS:
        lagged = lagged_gaps(paired, lag)
        known = paired.is_scored & ~np.isnan(lagged)
        own, other = gaps[known].clip(None, 10), lagged[known].clip(None, 10)
        if known.any() and other.mean() < 0.8 * own.mean() and z_score(own - other) > 4:
            found.append(Shift(lag, float(own.mean()), float(other.mean())))
    return min(found, key=lambda shift: shift.lagged_gap, default=None)


def are_unrelated(paired: PairedLogprobs) -> bool:
    """Whether a token's two scores are hardly closer than those of different tokens."""
    train, sampler = (side.clip(-10, 0) for side in (paired.logp_train, paired.logp_sampler))
    by_chance = np.abs(train - np.random.default_rng(0).permutation(sampler)).mean()
    gap = np.abs(train - sampler).mean()
    return bool(gap > 0.05 and gap > 0.8 * by_chance)


def find_slips(paired: PairedLogprobs, searched: int, noise: float) -> Slips:
    """`paired` holds the suspects among `searched` sequences, whose typical aligned gap is `noise`."""
    threshold = math.log(searched * (len(LAGS) + 1) / FALSE_ALARM)
    gaps = aligned_gaps(paired)
    votes = [_votes_for_lag(gaps, lagged_gaps(paired, lag), noise) for lag in LAGS]
    votes.append(_votes_for_nonsense(paired, gaps, noise))
    evidence, positions, before = (np.array(x) for x in zip(*(_best_tails(paired, v) for v in votes), strict=True))
    evidence[-1, evidence[:-1].max(axis=0) > threshold] = 0  # a lag that fits says more
    best = evidence.argmax(axis=0)
    slipped = np.flatnonzero(evidence.max(axis=0) > threshold)
    chosen = best[slipped], slipped
    return Slips(slipped, positions[chosen], np.array([*LAGS, 0])[best[slipped]], before[chosen] < -_LARGEST_VOTE * 2)


def z_score(values: np.ndarray) -> float:
    """How many standard errors their sum is above 0, were their mean 0."""
    return float(values.sum() / math.sqrt(np.square(values).sum())) if values.any() else 0.0


def _votes_for_lag(gaps: np.ndarray, lagged: np.ndarray, noise: float) -> np.ndarray:
    votes = np.nan_to_num(np.log((gaps + noise) / (lagged + noise))).clip(-_LARGEST_VOTE, _LARGEST_VOTE)
    # Votes against count for more, so that they still drift down where both pairings are equally bad.
    return np.where(votes < 0, 2 * votes, votes)


def _votes_for_nonsense(paired: PairedLogprobs, gaps: np.ndarray, noise: float) -> np.ndarray:
    """The log-likelihood ratio that wild gaps come at 40% of tokens, against their rate in the openings."""
    is_wild = gaps > max(1.0, 20 * noise)
    usual = min(0.4, max(0.02, float(is_wild[paired.positions < _OPENING].mean())))
    votes = np.where(is_wild, math.log(0.4 / usual), math.log(0.6 / (1 - usual)))
    votes[~paired.is_scored] = 0
    # Scores of the wrong token err both ways. Filler, and a sampler that truncates, err one way.
    upward, wild = paired.sums(is_wild & (paired.log_ratio > 0)), paired.sums(is_wild)
    return votes * np.repeat((upward >= 0.25 * wild) & (upward <= 0.75 * wild), paired.lengths)


def _best_tails(paired: PairedLogprobs, votes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each sequence: the largest sum of a tail, where that tail starts, and the sum before it."""
    running = np.cumsum(votes) - votes
    before = running - np.repeat(running[paired.starts], paired.lengths)
    lowest = np.minimum.reduceat(before, paired.starts)
    at_lowest = np.where(before == np.repeat(lowest, paired.lengths), paired.positions, 0)
    return paired.sums(votes) - lowest, np.maximum.reduceat(at_lowest, paired.starts), lowest
