"""How large the gap is, where it is, and what each correction would do about it.

One pass over the tokens leaves sums for each sequence and for each bin. Tokens of a sequence are not
independent, so every interval comes from the jackknife over sequences.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from offbeat.intervals import critical95
from offbeat.mismatch.paired import LOG_RATIO_LIMIT, PairedLogprobs

_BINS = 40
_MOST_STEP_BINS = 50
_LENGTH_BINS = 4
_PROBABILITY_EDGE = 2.0**-7  # bins double in -log p from here


@dataclass(frozen=True)
class Estimate:
    value: float
    ci95: tuple[float, float] | None
    """None with a single sequence."""


@dataclass(frozen=True)
class Bin:
    low: float
    high: float
    """Both ends are included."""
    tokens: int
    mean_log_ratio: float
    mean_gap: float
    """The mean absolute log-ratio."""
    k3: float


@dataclass(frozen=True)
class Affected:
    """The share of tokens whose weight each correction clips or drops, in sequences of these lengths."""

    shortest: int
    longest: int
    sequences: int
    token_tis: float
    token_mask: float
    seq_tis: float
    seq_mask: float


@dataclass(frozen=True)
class Totals:
    """Sums over each sequence's tokens, and the tables by position and by the sampler's probability."""

    tokens: np.ndarray
    scored: np.ndarray
    """Tokens with a log-probability on both sides. The others are in no sum below, and in no bin."""
    log_ratio: np.ndarray
    gap: np.ndarray
    squared_gap: np.ndarray
    largest_gap: np.ndarray
    excess: np.ndarray
    """Of w - 1, which keeps its precision where w is within rounding of 1."""
    squared_excess: np.ndarray
    above: np.ndarray
    """Tokens with w > C."""
    outside: np.ndarray
    """Tokens with w outside [1 / C, C]."""
    by_position: list[Bin]
    by_probability: list[Bin]

    @property
    def missing_tokens(self) -> int:
        return int(self.tokens.sum() - self.scored.sum())


def totals_of(paired: PairedLogprobs, C: float) -> Totals:
    rows, grid = [], np.zeros((4, _BINS * _BINS))
    for chunk in paired.chunks():
        log_ratio = chunk.log_ratio
        gap, excess = np.abs(log_ratio), np.expm1(log_ratio)
        largest = np.maximum.reduceat(gap, chunk.starts)
        first = [chunk.sums(values) for values in (log_ratio, gap, gap * gap)]
        rest = [chunk.sums(x) for x in (excess, excess * excess, log_ratio > math.log(C), gap > math.log(C))]
        rows.append(np.array([chunk.lengths, chunk.sums(chunk.is_scored), *first, largest, *rest]))
        cells = _octave(chunk.positions) * _BINS + _octave(chunk.logp_sampler * (-1 / _PROBABILITY_EDGE))
        for sums, values in zip(grid, (chunk.is_scored, log_ratio, gap, excess), strict=True):
            sums += np.bincount(cells, values, _BINS * _BINS)

    edges = np.concatenate([[0], 2.0 ** np.arange(_BINS)])
    probabilities, cube = np.exp(-edges * _PROBABILITY_EDGE), grid.reshape(4, _BINS, _BINS)
    by_position = _bins(edges[:-1], np.minimum(edges[1:], paired.lengths.max()) - 1, cube.sum(axis=2))
    by_probability = _bins(probabilities[1:], probabilities[:-1], cube.sum(axis=1))[::-1]
    by_probability = [] if paired.is_control else by_probability
    return Totals(*np.concatenate(rows, axis=1), by_position=by_position, by_probability=by_probability)  # type: ignore[misc]


def estimates(totals: Totals) -> dict[str, Estimate]:
    """k1, k2 and k3 estimate KL(mu || pi). An effective sample size (ESS) is a share of the real one."""
    t = _of_scored_tokens(totals)
    sequence_weights = np.exp(t.log_ratio - t.log_ratio.max())  # the ESS does not depend on their scale
    squared_weights = np.exp(2 * t.log_ratio.clip(None, LOG_RATIO_LIMIT))
    ones = np.ones(len(t.tokens))
    return {
        "k1": _jackknife(np.divide, -t.log_ratio, t.tokens),
        "k2": _jackknife(np.divide, t.squared_gap / 2, t.tokens, least=0),
        "k3": _jackknife(np.divide, (t.excess - t.log_ratio).clip(0), t.tokens, least=0),
        "chi_square": _jackknife(np.divide, t.squared_excess + 2 * t.excess, t.tokens, least=-1),
        "sequence_chi_square": _jackknife(np.divide, squared_weights - 1, ones, least=-1),
        "mean_weight": _jackknife(np.divide, t.tokens + t.excess, t.tokens, least=0),
        "token_ess": _jackknife(
            _ess, t.tokens + t.excess, t.tokens + 2 * t.excess + t.squared_excess, t.tokens, least=0, most=1
        ),
        "sequence_ess": _jackknife(_ess, sequence_weights, sequence_weights**2, ones, least=0, most=1),
        "mean_gap": _jackknife(np.divide, t.gap, t.tokens, least=0),
    }


def by_step(totals: Totals, steps: np.ndarray | None) -> list[Bin]:
    if steps is None or not (known := ~np.isnan(steps)).any():
        return []
    values, rank = np.unique(steps[known], return_inverse=True)
    bin_of_value = np.arange(len(values)) * min(len(values), _MOST_STEP_BINS) // len(values)
    columns = (totals.scored, totals.log_ratio, totals.gap, totals.excess)
    sums = np.array([np.bincount(bin_of_value[rank], column[known]) for column in columns])
    firsts = np.unique(bin_of_value, return_index=True)[1]
    return _bins(values[firsts], np.maximum.reduceat(values, firsts), sums)


def affected_by_length(totals: Totals, C: float) -> list[Affected]:
    """A row for each quarter of the sequences by length. The other modes clip and drop nothing."""
    lengths, log_C = totals.tokens, math.log(C)
    edges = np.unique(np.quantile(lengths, np.arange(1, _LENGTH_BINS) / _LENGTH_BINS, method="lower"))
    bins = np.searchsorted(edges, lengths)
    whole = (lengths * (totals.log_ratio > log_C), lengths * (np.abs(totals.log_ratio) > log_C))
    rows = []
    for members in (bins == index for index in np.unique(bins)):
        own = lengths[members]
        shares = (float(tokens[members].sum() / own.sum()) for tokens in (totals.above, totals.outside, *whole))
        rows.append(Affected(int(own.min()), int(own.max()), len(own), *shares))
    return rows


def _of_scored_tokens(totals: Totals) -> Totals:
    """As if the missing tokens had been masked. If all are missing, they stay, each with a gap of 0."""
    has_scores = totals.scored > 0
    if not has_scores.any():
        return totals
    sums: dict[str, Any] = {
        name: column[has_scores] for name, column in vars(totals).items() if isinstance(column, np.ndarray)
    }
    return replace(totals, **sums | {"tokens": sums["scored"]})


def _octave(values: np.ndarray) -> np.ndarray:
    """0 below 1, then 1 from 1, 2 from 2, 3 from 4 and so on: a float's own exponent."""
    with np.errstate(over="ignore", invalid="ignore"):
        exponent = (values.astype(np.float32).view(np.int32) >> 23) - 126
    return exponent.clip(0, _BINS - 1, out=exponent)


def _bins(lows: np.ndarray, highs: np.ndarray, sums: np.ndarray) -> list[Bin]:
    return [
        Bin(low, high, int(count), log_ratio / count, gap / count, max(0.0, excess - log_ratio) / count)
        for low, high, count, log_ratio, gap, excess in np.vstack([lows, highs, sums]).T.tolist()
        if count
    ]


def _ess(total: np.ndarray, squares: np.ndarray, count: np.ndarray) -> np.ndarray:
    return total**2 / (count * np.maximum(squares, 1e-300))


def _jackknife(
    statistic: Callable[..., np.ndarray], *columns: np.ndarray, least: float = -math.inf, most: float = math.inf
) -> Estimate:
    """`statistic` takes the columns' sums."""
    count, value = len(columns[0]), float(np.clip(statistic(*(column.sum() for column in columns)), least, most))
    if count < 2:
        return Estimate(value, None)
    with np.errstate(all="ignore"):
        without_each = statistic(*(column.sum() - column for column in columns)).clip(least, most)
    margin = critical95(count - 1) * math.sqrt((count - 1) * without_each.var())
    return Estimate(value, (max(least, value - margin), min(most, value + margin)))
