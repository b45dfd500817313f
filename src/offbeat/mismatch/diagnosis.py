"""Diagnosis of a sampler-trainer mismatch: its cause, the evidence, and the remedy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from offbeat.mismatch import alignment, detectors
from offbeat.mismatch.diagnostics import Estimate, MismatchSums
from offbeat.mismatch.paired import PairedLogprobs

Cause = Literal[
    "match", "drift", "temperature", "truncation", "shift", "placeholder", "misaligned", "misreported", "unknown"
]
BUGS = ("temperature", "truncation", "shift", "placeholder", "misaligned", "misreported")
"""The causes that no importance weight repairs."""

MIN_TOKENS = 100
# float32 logits of size 100 are 8e-6 apart, and a forward pass adds up many such errors. fp16's are 1e-3.
_ROUNDING_RMS_GAP = 2e-4
_ROUNDING_MAX_GAP = 1e-2
# The tests for a fault in every token gain no power past this. Those for a rare fault get the worst sequences.
_MAX_TESTED_TOKENS = 100_000

_CANDIDATE_THRESHOLDS = (2.0, 3.0, 5.0)
_MAX_TRUNCATED_FRACTION = 0.02
_VERL_LEVELS = {"token_tis": "token", "seq_tis": "sequence"}
_TRL_MODES = {"token_tis": "token_truncate", "seq_tis": "sequence_truncate"}


@dataclass(frozen=True)
class Verdict:
    """The diagnosed cause of a mismatch, explained for the user."""

    cause: Cause
    summary: str
    evidence: tuple[str, ...]
    remedy: str
    details: dict[str, Any] = field(default_factory=dict)
    is_unexplained: bool = False
    """Whether the cause is unknown although the data rule out a correct sampler and trainer."""


@dataclass(frozen=True)
class _Recommendation:
    """How severe a drift is, and which importance-sampling correction suits it."""

    grade: str
    mode: str
    C: float | None
    remedy: str


def diagnose(paired: PairedLogprobs, sums: MismatchSums, estimates: Mapping[str, Estimate]) -> Verdict:
    """Name the cause of the mismatch. Missing tokens are counted and the rest tested, so a NaN cannot hide a bug."""
    verdict = _diagnose_scored_tokens(paired, sums, estimates)
    if not sums.missing_tokens:
        return verdict

    note = (
        f"At {sums.missing_tokens:,} of {len(paired.logp_train):,} tokens a log-probability is missing (NaN, empty "
        "or infinite), so only the others are measured and tested."
    )
    if placeholder := detectors.detect_missing_values(paired):
        if verdict.cause in BUGS:
            note += f" That is a fault too. {_placeholder_verdict(placeholder).summary}"
        else:
            verdict = _placeholder_verdict(placeholder)
    return replace(verdict, evidence=(*verdict.evidence, note))


def _diagnose_scored_tokens(paired: PairedLogprobs, sums: MismatchSums, estimates: Mapping[str, Estimate]) -> Verdict:
    """Run the tests in order. Each assumes that the faults tested before it are absent."""
    if placeholder := detectors.detect_impossible_values(paired):
        return _placeholder_verdict(placeholder)
    if (tokens := int(sums.scored_tokens.sum())) < MIN_TOKENS:
        evidence = f"{tokens} tokens; {MIN_TOKENS} are needed."
        remedy = "Record more: a thousand tokens, in a few dozen sequences, is enough for most causes."
        return Verdict("unknown", "There is too little data.", (evidence,), remedy)

    rms_gap, max_gap = math.sqrt(2 * estimates["k2"].value), float(sums.max_gap.max())
    is_rounding = rms_gap <= _ROUNDING_RMS_GAP and max_gap <= _ROUNDING_MAX_GAP
    if is_rounding and (paired.is_control or np.ptp(paired.drop_missing().logp_sampler) > 0):
        return _match_verdict(rms_gap, max_gap)
    if paired.is_control:  # a policy that sharpens as it learns would pass for a temperature bug
        return _drift_verdict(sums, estimates, is_control=True)

    total_sequences = len(paired.lengths)
    sample = paired.take(_sequences_to_test(paired, sums, np.random.default_rng(0).permutation(total_sequences)))
    worst_indices = _sequences_to_test(paired, sums, np.argsort(-sums.squared_gap))
    worst = paired.take(worst_indices)
    if verdict := _diagnose_alignment(sample, worst, worst_indices, total_sequences):
        return verdict

    sample, worst = sample.drop_missing(), worst.drop_missing()  # only alignment needs the original positions
    mean_weight = estimates["mean_weight"].value
    if placeholder := detectors.detect_repeated_value(worst):
        return _placeholder_verdict(placeholder)
    if temperature := detectors.detect_temperature(sample):
        return _temperature_verdict(temperature, mean_weight)
    if alignment.are_unrelated(sample):
        return _unrelated_verdict()
    if truncation := detectors.detect_truncation(sample):
        return _truncation_verdict(truncation)
    if detectors.mean_weight_exceeds_one(sample):
        return _excess_weight_verdict(mean_weight)
    return _drift_verdict(sums, estimates)


def _sequences_to_test(paired: PairedLogprobs, sums: MismatchSums, order: np.ndarray) -> np.ndarray:
    """The first sequences in `order` that have scored tokens, up to the token budget."""
    return paired.limit_to_tokens(order[sums.scored_tokens[order] > 0], _MAX_TESTED_TOKENS)


def _diagnose_alignment(
    sample: PairedLogprobs, worst: PairedLogprobs, worst_indices: np.ndarray, total_sequences: int
) -> Verdict | None:
    """Test a random `sample` of the sequences for a constant shift, and the `worst` ones for change points."""
    shift = alignment.detect_shift(sample)
    gaps = alignment.lagged_gaps(sample, shift.lag) if shift else alignment.aligned_gaps(sample)
    noise = max(1e-3, float(np.nanmedian(gaps)))
    changes = alignment.detect_change_points(worst, total_sequences=total_sequences, noise=noise)
    count = len(changes.sequences)
    most_start_misaligned = changes.is_aligned_before.sum() <= 0.3 * count

    if shift and most_start_misaligned:
        evidence = f"The mean gap is {shift.mean_gap:.3g}, but {shift.mean_lagged_gap:.3g} with one side shifted."
        return _shift_verdict(shift.lag, evidence)
    if not count:
        return None

    lags, lag_counts = np.unique(changes.lags, return_counts=True)
    lag = int(lags[lag_counts.argmax()])
    how_many = f"{count} of {total_sequences:,}" if len(worst_indices) == total_sequences else f"At least {count}"
    if lag and count >= 0.25 * len(worst_indices) and most_start_misaligned:
        return _shift_verdict(lag, f"{how_many} sequences agree, from their start, only with one side shifted.")

    example = int(np.argmax(changes.is_aligned_before))
    sequence, position = int(worst_indices[changes.sequences[example]]), int(changes.positions[example])
    return Verdict(
        cause="misaligned",
        summary="Some sequences agree up to a point and then lose alignment.",
        evidence=(
            f"{how_many} sequences lose alignment; sequence {sequence} does at position {position}.",
            f"Most then agree again if {_describe_lag(lag)}." if lag else "After that they agree at no small offset.",
        ),
        remedy="Train on the ids that were sampled. Decoding to text and encoding again can merge or split tokens, as "
        "can a chat template or a tool's output that is spliced in.",
        details={"slipped": count, "sequence": sequence, "position": position},
    )


def _describe_lag(lag: int) -> str:
    ahead, behind = ("trainer", "sampler") if lag > 0 else ("sampler", "trainer")
    return f"the {ahead}'s entry i is paired with the {behind}'s entry i + {abs(lag)}"


def _shift_verdict(lag: int, evidence: str) -> Verdict:
    ahead = "trainer" if lag > 0 else "sampler"
    distance = "one position" if abs(lag) == 1 else f"{abs(lag)} positions"
    return Verdict(
        cause="shift",
        summary=f"The {ahead} is {distance} ahead: they agree when {_describe_lag(lag)}.",
        evidence=(evidence,),
        remedy="Use one index convention. The logits at position i score token i + 1; check where the prompt is cut "
        "off, and whether a start token is counted.",
        details={"ahead": ahead, "positions": abs(lag)},
    )


def _placeholder_verdict(placeholder: detectors.Placeholder) -> Verdict:
    side, value, tokens = placeholder.side, placeholder.value, placeholder.tokens
    if math.isnan(placeholder.other_side_mean):
        evidence = f"{tokens:,} unmasked entries cannot be the log-probability of a sampled token."
    else:
        evidence = (
            f"At {tokens:,} tokens that hold it exactly, the other side averages {placeholder.other_side_mean:.3g}."
        )
    remedy = f"Mask those tokens (padding, tool output, a forced end token), or have the {side} score them."
    if side == "sampler" and value == 0:
        remedy += " A sampler that decodes greedily also reports 0."
    return Verdict(
        cause="placeholder",
        summary=f"The {side} has placeholders, such as {value:g}, instead of real log-probabilities.",
        evidence=(evidence,),
        remedy=remedy,
        details={"side": side, "value": f"{value:g}", "tokens": tokens},
    )


def _temperature_verdict(temperature: detectors.TemperatureMismatch, mean_weight: float) -> Verdict:
    sharper, flatter = ("sampler", "trainer") if temperature.ratio < 1 else ("trainer", "sampler")
    ratio = min(temperature.ratio, 1 / temperature.ratio)
    if temperature.is_rescaled:
        summary = f"The {sharper}'s log-probabilities are the {flatter}'s divided by {ratio:.2f}."
        evidence = "Their ratio is the same at likely and rare tokens, which no change of distribution can do."
        remedy = "Divide the logits by the temperature, before the softmax, and use natural logs on both sides."
    else:
        summary = f"The {sharper} is sharper: it scores at about {ratio:.2f} times the {flatter}'s temperature."
        evidence = (
            "It is higher on likely tokens and lower on rare ones: the gap follows the log-odds with a "
            f"correlation of {temperature.correlation:.2f}. The mean raw weight is {mean_weight:.3f}."
        )
        remedy = (
            "Apply the sampling temperature to the logits on both sides. Either the trainer leaves it out, or the "
            "sampler reports values from before it (in vLLM, use --logprobs-mode processed_logprobs)."
        )
    return Verdict("temperature", summary, (evidence,), remedy, {"sharper": sharper, "temperature_ratio": ratio})


def _truncation_verdict(truncation: detectors.Truncation) -> Verdict:
    side, kept_mass = truncation.side, truncation.kept_mass
    evidence = [
        f"It is the higher side in {truncation.one_sided_fraction:.0%} of the gap, on likely and rare tokens alike."
    ]
    if truncation.min_kept_mass is not None:
        evidence.append(f"It never keeps much less than {truncation.min_kept_mass:.2f}, as with that top-p.")
    return Verdict(
        cause="truncation",
        summary=f"The {side} renormalises over about {kept_mass:.1%} of the probability: top-p, top-k or min-p.",
        evidence=tuple(evidence),
        remedy="Switch truncation off (top_p 1, top_k 0, min_p 0), or renormalise both sides over the set that the "
        "sampler kept.",
        details={"side": side, "kept": kept_mass},
    )


def _unrelated_verdict() -> Verdict:
    return Verdict(
        cause="unknown",
        summary="The two sides look unrelated.",
        evidence=("A token's two log-probabilities are hardly closer than those of two different tokens.",),
        remedy="Check that both fields score the same tokens, in the same order, under the same prompts.",
        is_unexplained=True,
    )


def _excess_weight_verdict(mean_weight: float) -> Verdict:
    return Verdict(
        cause="unknown",
        summary="The tokens were not drawn from the distribution that the sampler reports.",
        evidence=(f"The mean raw weight is {mean_weight:.4g}. If they had been, its expectation would be 1.",),
        remedy="Look for what the sampler applies but does not report: penalties, a temperature, or filtering.",
        is_unexplained=True,
    )


def _match_verdict(rms_gap: float, max_gap: float) -> Verdict:
    evidence = [f"The gap's root mean square is {rms_gap:.1e}, and its largest value {max_gap:.1e}."]
    if max_gap == 0:
        evidence.append("They are equal to the last bit. Make sure that one array was not saved as both.")
    return Verdict("match", "The two sides differ only by float32 rounding.", tuple(evidence), "Nothing to correct.")


def _drift_verdict(sums: MismatchSums, estimates: Mapping[str, Estimate], *, is_control: bool = False) -> Verdict:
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
            "The sampler reports its own distribution correctly, but that differs from the trainer's (precision, "
            f"quantisation or stale weights): {severity}."
        )
        weight_evidence += ", the gap has both signs, and no bug's pattern fits."
        details |= _trainer_settings(recommendation.mode, recommendation.C)

    size_evidence = (
        f"k3 is {values['k3']:.2g}. The effective sample size is {values['token_ess']:.0%} by token, and "
        f"{values['sequence_ess']:.0%} by sequence."
    )
    return Verdict("drift", summary, (weight_evidence, size_evidence), recommendation.remedy, details)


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


def _trainer_settings(mode: str, C: float | None) -> dict[str, dict[str, Any]]:
    """The settings that select a correction in verl and in TRL."""
    verl: dict[str, Any] = {"algorithm.rollout_correction.rollout_is": _VERL_LEVELS.get(mode)}
    trl: dict[str, Any] = {"vllm_importance_sampling_correction": C is not None}
    if C is not None:
        verl["algorithm.rollout_correction.rollout_is_threshold"] = C
        trl |= {"vllm_importance_sampling_mode": _TRL_MODES[mode], "vllm_importance_sampling_clip_max": C}
    return {"verl": verl, "trl": trl}
