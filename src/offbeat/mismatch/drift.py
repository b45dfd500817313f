"""The finding when no fault fits: how severe the drift is, which correction suits it, and what its shape suggests."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from offbeat.mismatch.diagnostics import Estimate, MismatchSums
from offbeat.mismatch.findings import Z_THRESHOLD, Finding
from offbeat.mismatch.statistics import linear_fit, robust_std
from offbeat.mismatch.token_table import TokenTable
from offbeat.mismatch.trainer_settings import trainer_settings

_CANDIDATE_THRESHOLDS = (2.0, 3.0, 5.0)
_MAX_TRUNCATED_FRACTION = 0.02
_FIRST_POSITIONS = 4


@dataclass(frozen=True)
class _Recommendation:
    """How severe a drift is, and which importance-sampling correction suits it."""

    grade: str
    mode: str
    C: float | None
    remedy: str


def drift_finding(sums: MismatchSums, estimates: Mapping[str, Estimate], *, is_control: bool = False) -> Finding:
    values = {name: estimate.value for name, estimate in estimates.items()}
    recommendation = _recommend_correction(sums, values["k3"], values["sequence_ess"])
    grade = recommendation.grade
    severity = "too small to matter" if grade == "negligible" else f"the drift is {grade}"
    details: dict[str, Any] = {"grade": grade, "correction": recommendation.mode, "C": recommendation.C}

    weight_evidence = f"The mean raw weight is {values['mean_weight']:.4f}"
    if is_control:
        summary = f"The sampler acted by another policy, such as a stale one: {severity}."
        weight_evidence += ". The bugs of token samplers were not looked for."
    else:
        summary = (
            f"No known fault fits. The gap looks like precision, quantisation or slightly old weights: {severity}."
        )
        weight_evidence += ", and the gap has both signs."
        details |= trainer_settings(recommendation.mode, recommendation.C)

    size_evidence = (
        f"k3 is {values['k3']:.2g}. The effective sample size is {values['token_ess']:.0%} by token, and "
        f"{values['sequence_ess']:.0%} by sequence."
    )
    evidence = (weight_evidence, size_evidence)
    return Finding("drift", summary, evidence, recommendation.remedy, details, share=1.0, is_bug=False)


def describe_outliers(table: TokenTable) -> list[str]:
    """A note if most of the gap is in rare large errors of both signs."""
    tokens = table.distinct
    if len(tokens) < 50:
        return []
    is_outlier = (np.abs(tokens.log_odds_gap) > 6 * robust_std(tokens.log_odds_gap)) & (np.abs(tokens.log_ratio) > 0.1)
    outliers = tokens.log_ratio[is_outlier]
    share = tokens.share_of(outliers)
    if min((outliers > 0).sum(), (outliers < 0).sum()) < 2 or is_outlier.mean() > 0.1 or share < 0.5:
        return []
    return [
        f"{len(outliers) / len(table):.1%} of the tokens hold {share:.0%} of the squared gap. In a mixture of experts, "
        "such rare large gaps suggest that the sides route tokens differently: replay the sampler's routes."
    ]


def describe_start(table: TokenTable) -> list[str]:
    """A note if the gap is far larger at the start of each completion than later."""
    tokens = table.distinct
    gaps, is_first = np.abs(tokens.log_odds_gap), tokens.position < _FIRST_POSITIONS
    if min(is_first.sum(), (~is_first).sum()) < 12:
        return []
    ratio = np.median(gaps[is_first]) / max(np.median(gaps[~is_first]), 1e-6)
    if ratio < 2 or linear_fit(is_first.astype(float), np.log(gaps + 1e-6)).z < Z_THRESHOLD:
        return []
    return [
        f"The gap is {min(ratio, 1000):.3g} times as large in the first {_FIRST_POSITIONS} tokens of a completion as "
        "later. That suggests another prompt: compare the two sides' prompt ids, chat template and start token."
    ]


def _recommend_correction(sums: MismatchSums, k3: float, sequence_ess: float) -> _Recommendation:
    """Prefer sequence-level weights, which remove the bias, while their effective sample size (ESS) stays high."""
    # An ESS estimated from a few sequences misses the rare heavy weights, so cap it at that of independent log-ratios.
    ess = min(sequence_ess, math.exp(-float(sums.squared_gap.mean())))
    if k3 < 1e-3 and ess >= 0.95:
        remedy = "No correction is needed. Audit again if sequences get much longer, or the sampler changes."
        return _Recommendation("negligible", "none", None, remedy)

    if ess >= 0.5:
        mode, C = "seq_tis", _sequence_threshold(sums)
        reason = "sequence-level weights have low variance here, and are nearly unbiased"
    else:
        mode, C = "token_tis", _CANDIDATE_THRESHOLDS[0]
        reason = "sequence-level weights would leave too small an effective sample"
    remedy = f"Use {mode} with C = {C:g}: {reason}."

    if k3 < 0.1:
        return _Recommendation("mild" if k3 < 1e-2 else "moderate", mode, C, remedy)
    remedy += " A gap this large leaves real bias, so narrow it too: sync weights more often, or quantise less."
    return _Recommendation("severe", mode, C, remedy)


def _sequence_threshold(sums: MismatchSums) -> float:
    """The smallest candidate C that truncates the weights of few sequences, or else the largest."""
    for C in _CANDIDATE_THRESHOLDS:
        if np.mean(sums.log_ratio > math.log(C)) <= _MAX_TRUNCATED_FRACTION:
            return C
    return _CANDIDATE_THRESHOLDS[-1]
