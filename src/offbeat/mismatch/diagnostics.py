"""Estimates of a mismatch: KL divergence, chi-square divergence and effective sample size, overall and in bins.

One pass over the tokens gives sums for each sequence and for each bin. The tokens of a sequence are not independent,
so every confidence interval comes from the jackknife over sequences.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from offbeat.intervals import critical95
from offbeat.mismatch.paired import MAX_LOG_RATIO, PairedLogprobs

_LOG2_BINS = 40
_MAX_STEP_BINS = 50
_LENGTH_BINS = 4
_FIRST_SURPRISAL_EDGE = 2.0**-7  # the probability bins double in -log p from here


@dataclass(frozen=True)
class Estimate:
    """A point estimate with its 95% confidence interval, which is None for a single sequence."""

    value: float
    ci95: tuple[float, float] | None


@dataclass(frozen=True)
class Bin:
    """The mismatch among tokens whose position, probability or step lies from `low` to `high`, inclusive."""

    low: float
    high: float
    tokens: int
    mean_log_ratio: float
    mean_gap: float
    """The mean absolute log-ratio."""
    k3: float


@dataclass(frozen=True)
class ClipFractions:
    """The fraction of tokens whose weight each correction truncates or masks, among sequences of similar length."""

    shortest: int
    longest: int
    sequences: int
    token_tis: float
    token_mask: float
    seq_tis: float
    seq_mask: float


@dataclass(frozen=True, kw_only=True)
class MismatchSums:
    """Sums over each sequence's tokens, and the breakdowns by position and by the sampler's probability."""

    tokens: np.ndarray
    scored_tokens: np.ndarray
    """Tokens with a log-probability on both sides. Only these enter the other sums and the bins."""
    log_ratio: np.ndarray
    gap: np.ndarray
    squared_gap: np.ndarray
    max_gap: np.ndarray
    sensitivity: np.ndarray
    """The sum of 1 - mu, to which the gap from a given error in the logits is proportional."""
    excess: np.ndarray
    """The sum of w - 1, which keeps its precision where w is within rounding of 1."""
    squared_excess: np.ndarray
    tokens_above: np.ndarray
    """Tokens with w > C."""
    tokens_outside: np.ndarray
    """Tokens with w outside [1 / C, C]."""
    by_position: list[Bin]
    by_probability: list[Bin]

    @property
    def missing_tokens(self) -> int:
        return int(self.tokens.sum() - self.scored_tokens.sum())

    def share_of(self, squared_gap: float) -> float:
        """The fraction of the summed squared gap that some of it is."""
        return min(1.0, float(squared_gap / self.squared_gap.sum())) if squared_gap else 0.0


def compute_sums(paired: PairedLogprobs, C: float = 2.0) -> MismatchSums:
    """Make the one pass over the tokens. The threshold `C` affects only `tokens_above` and `tokens_outside`."""
    chunk_sums = []
    # The sums of (count, log w, |log w|, w - 1) in each cell of a (position, probability) grid.
    histogram = np.zeros((4, _LOG2_BINS**2))
    for chunk in paired.chunks():
        log_ratio = chunk.log_ratio
        gap, excess = np.abs(log_ratio), np.expm1(log_ratio)
        chunk_sums.append(
            {
                "tokens": chunk.lengths,
                "scored_tokens": chunk.sum_per_sequence(chunk.is_scored),
                "log_ratio": chunk.sum_per_sequence(log_ratio),
                "gap": chunk.sum_per_sequence(gap),
                "squared_gap": chunk.sum_per_sequence(gap * gap),
                "max_gap": np.maximum.reduceat(gap, chunk.starts),
                "sensitivity": chunk.sum_per_sequence(_sensitivity(chunk)),
                "excess": chunk.sum_per_sequence(excess),
                "squared_excess": chunk.sum_per_sequence(excess * excess),
                "tokens_above": chunk.sum_per_sequence(log_ratio > math.log(C)),
                "tokens_outside": chunk.sum_per_sequence(gap > math.log(C)),
            }
        )
        cells = _log2_bin(chunk.positions) * _LOG2_BINS + _log2_bin(chunk.logp_sampler * (-1 / _FIRST_SURPRISAL_EDGE))
        for cell_sums, values in zip(histogram, (chunk.is_scored, log_ratio, gap, excess), strict=True):
            cell_sums += np.bincount(cells, values, _LOG2_BINS**2)

    grid = histogram.reshape(4, _LOG2_BINS, _LOG2_BINS)
    edges = np.concatenate([[0], 2.0 ** np.arange(_LOG2_BINS)])
    by_position = _make_bins(edges[:-1], np.minimum(edges[1:], paired.lengths.max()) - 1, grid.sum(axis=2))
    probability_edges = np.exp(-edges * _FIRST_SURPRISAL_EDGE)
    by_probability = _make_bins(probability_edges[1:], probability_edges[:-1], grid.sum(axis=1))[::-1]
    return MismatchSums(
        **{name: np.concatenate([sums[name] for sums in chunk_sums], dtype=np.float64) for name in chunk_sums[0]},
        by_position=by_position,
        by_probability=[] if paired.is_control else by_probability,
    )


def compute_estimates(sums: MismatchSums) -> dict[str, Estimate]:
    """Estimate the size of the mismatch from the raw weights w.

    k1 = mean(-log w), k2 = mean((log w)^2 / 2) and k3 = mean(w - 1 - log w) estimate KL(mu || pi). The chi-square
    divergence is mean(w^2) - 1, and the effective sample size (ESS), as a fraction, is mean(w)^2 / mean(w^2).
    """
    sums = _drop_missing(sums)
    tokens, ones = sums.tokens, np.ones(len(sums.tokens))
    token_weights = tokens + sums.excess
    squared_token_weights = tokens + 2 * sums.excess + sums.squared_excess
    scaled_sequence_weights = np.exp(sums.log_ratio - sums.log_ratio.max())  # the ESS does not depend on their scale
    squared_sequence_weights = np.exp(2 * sums.log_ratio.clip(None, MAX_LOG_RATIO))
    return {
        "k1": _jackknife(np.divide, -sums.log_ratio, tokens),
        "k2": _jackknife(np.divide, sums.squared_gap / 2, tokens, low=0),
        "k3": _jackknife(np.divide, (sums.excess - sums.log_ratio).clip(0), tokens, low=0),
        "chi_square": _jackknife(np.divide, sums.squared_excess + 2 * sums.excess, tokens, low=-1),
        "sequence_chi_square": _jackknife(np.divide, squared_sequence_weights - 1, ones, low=-1),
        "mean_weight": _jackknife(np.divide, token_weights, tokens, low=0),
        "token_ess": _jackknife(_ess, token_weights, squared_token_weights, tokens, low=0, high=1),
        "sequence_ess": _jackknife(_ess, scaled_sequence_weights, scaled_sequence_weights**2, ones, low=0, high=1),
        "mean_gap": _jackknife(np.divide, sums.gap, tokens, low=0),
    }


def bins_by_step(sums: MismatchSums, steps: np.ndarray | None) -> list[Bin]:
    """The mismatch at each training step. If there are many steps, neighbours share a bin."""
    if steps is None or np.isnan(steps).all():
        return []
    has_step = ~np.isnan(steps)
    unique_steps, step_indices = np.unique(steps[has_step], return_inverse=True)
    count = len(unique_steps)
    step_bins = np.arange(count) * min(count, _MAX_STEP_BINS) // count

    columns = (sums.scored_tokens, sums.log_ratio, sums.gap, sums.excess)
    bin_sums = np.array([np.bincount(step_bins[step_indices], column[has_step]) for column in columns])
    _, bin_starts = np.unique(step_bins, return_index=True)
    return _make_bins(unique_steps[bin_starts], np.maximum.reduceat(unique_steps, bin_starts), bin_sums)


def clip_fractions_by_length(sums: MismatchSums, C: float) -> list[ClipFractions]:
    """What the truncating and masking corrections would do, in each quartile of sequence length."""
    edges = np.unique(np.quantile(sums.tokens, np.arange(1, _LENGTH_BINS) / _LENGTH_BINS, method="lower"))
    quartiles = np.searchsorted(edges, sums.tokens)
    clipped_tokens = {
        "token_tis": sums.tokens_above,
        "token_mask": sums.tokens_outside,
        "seq_tis": np.where(sums.log_ratio > math.log(C), sums.tokens, 0),
        "seq_mask": np.where(np.abs(sums.log_ratio) > math.log(C), sums.tokens, 0),
    }
    rows = []
    for quartile in np.unique(quartiles):
        is_member = quartiles == quartile
        lengths = sums.tokens[is_member]
        fractions = {mode: float(tokens[is_member].sum() / lengths.sum()) for mode, tokens in clipped_tokens.items()}
        rows.append(ClipFractions(int(lengths.min()), int(lengths.max()), len(lengths), **fractions))
    return rows


def _drop_missing(sums: MismatchSums) -> MismatchSums:
    """The sums as if the missing tokens had been masked. If all are missing, they stay, each with a gap of 0."""
    has_scores = sums.scored_tokens > 0
    if not has_scores.any():
        return sums
    columns: dict[str, Any] = {
        name: column[has_scores] for name, column in vars(sums).items() if isinstance(column, np.ndarray)
    }
    columns["tokens"] = columns["scored_tokens"]
    return replace(sums, **columns)


def _sensitivity(paired: PairedLogprobs) -> np.ndarray:
    return (1 - np.exp(np.fmin(paired.logp_sampler, 0), dtype=np.float32)) * paired.is_scored


def _log2_bin(values: np.ndarray) -> np.ndarray:
    """floor(log2(x)) + 1, and 0 below 1. It is read from the float's exponent bits, which is faster than a log."""
    with np.errstate(over="ignore", invalid="ignore"):
        exponent = (values.astype(np.float32).view(np.int32) >> 23) - 126
    return exponent.clip(0, _LOG2_BINS - 1, out=exponent)


def _make_bins(lows: np.ndarray, highs: np.ndarray, bin_sums: np.ndarray) -> list[Bin]:
    """The non-empty bins, from (4, bins) sums of count, log w, |log w| and w - 1."""
    return [
        Bin(low, high, int(count), log_ratio / count, gap / count, k3=max(0.0, excess - log_ratio) / count)
        for low, high, count, log_ratio, gap, excess in np.vstack([lows, highs, bin_sums]).T.tolist()
        if count
    ]


def _ess(weight_sum: np.ndarray, squared_weight_sum: np.ndarray, count: np.ndarray) -> np.ndarray:
    return weight_sum**2 / (count * np.maximum(squared_weight_sum, 1e-300))


def _jackknife(
    statistic: Callable[..., np.ndarray], *columns: np.ndarray, low: float = -math.inf, high: float = math.inf
) -> Estimate:
    """Estimate a `statistic` of the columns' sums, with a leave-one-out interval. Both are clipped to [low, high]."""
    count = len(columns[0])
    value = float(np.clip(statistic(*(column.sum() for column in columns)), low, high))
    if count < 2:
        return Estimate(value, None)
    with np.errstate(all="ignore"):
        leave_one_out = statistic(*(column.sum() - column for column in columns)).clip(low, high)
    margin = critical95(count - 1) * math.sqrt((count - 1) * leave_one_out.var())
    return Estimate(value, (max(low, value - margin), min(high, value + margin)))
