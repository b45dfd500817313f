"""The tests for a constant that one side holds in place of real log-probabilities."""

import math
from dataclasses import dataclass

import numpy as np

from offbeat.mismatch.findings import Finding, Side
from offbeat.mismatch.paired import PairedLogprobs
from offbeat.mismatch.statistics import poisson_surprisal

# bfloat16 arithmetic can put a log-probability this far above 0.
MAX_LOGP = 0.125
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

    def is_at(self, logp_train: np.ndarray, logp_sampler: np.ndarray) -> np.ndarray:
        """Which tokens hold it or, if it is impossible, another such value."""
        logp = logp_sampler if self.side == "sampler" else logp_train
        return logp > MAX_LOGP if self.value > MAX_LOGP else logp == self.value

    def finding(self, share: float) -> Finding:
        side, value, tokens = self.side, self.value, self.tokens
        evidence = f"At {tokens:,} tokens that hold it exactly, the other side averages {self.other_side_mean:.3g}."
        if math.isnan(self.other_side_mean):
            evidence = f"{tokens:,} unmasked entries cannot be the log-probability of a sampled token."
        remedy = f"Mask those tokens (padding, tool output, a forced end token), or have the {side} score them."
        if side == "sampler" and value == 0:
            remedy += " A sampler that decodes greedily also reports 0."
        summary = f"The {side} has placeholders, such as {value:g}, instead of real log-probabilities."
        details = {"side": side, "value": f"{value:g}", "tokens": tokens}
        return Finding("placeholder", summary, (evidence,), remedy, details, share)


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


def detect_repeated_value(paired: PairedLogprobs, spacing: float) -> Placeholder | None:
    """Look for one exact value at which the other side disagrees far more often than at the values nearby.

    A real 0.0 is common, but it means certainty, and then the other side is nearly certain too. If the values
    are rounded to multiples of `spacing`, many are equal, so only a gap of twice that counts.
    """
    if not len(paired.lengths):
        return None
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
            gap_threshold = max(0.1, 2 * spacing, 3 * np.quantile(nearby_gaps, 0.9))

            disagreeing = other_logp[has_value & (gaps > gap_threshold)]
            # Distinct values, because a prompt that is sampled many times repeats its first log-probabilities.
            observed = len(np.unique(disagreeing))
            expected = has_value.sum() * ((nearby_gaps > gap_threshold).sum() + 1) / (len(nearby_gaps) + 1)
            if observed >= 3 and observed > 4 * expected and poisson_surprisal(observed, expected) > 12:
                return Placeholder(side, float(value), len(disagreeing), float(disagreeing.mean()))
    return None


def _each_side(paired: PairedLogprobs) -> list[tuple[Side, np.ndarray, np.ndarray]]:
    """Each side's name, its log-probabilities, and those of the other side."""
    train, sampler = paired.logp_train, paired.logp_sampler
    return [("sampler", sampler, train), ("trainer", train, sampler)]
