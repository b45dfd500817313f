"""From paired log-probabilities to a verdict: the cause of their gap, the evidence, and the remedy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from offbeat.mismatch import alignment, fingerprints
from offbeat.mismatch.advice import advice_for
from offbeat.mismatch.diagnostics import Estimate, Totals
from offbeat.mismatch.paired import PairedLogprobs

Cause = Literal[
    "match", "drift", "temperature", "truncation", "shift", "placeholder", "misaligned", "misreported", "unknown"
]
BUGS = ("temperature", "truncation", "shift", "placeholder", "misaligned", "misreported")

FEWEST_TOKENS = 100
# float32 logits of size 100 are 8e-6 apart, and a forward pass adds up many such errors. fp16's are 1e-3.
_ROUNDING_RMS, _ROUNDING_MAX = 2e-4, 1e-2
# The tests for a fault in every token gain nothing past this. Those for a rare one get the worst sequences.
_TOKENS_TESTED = 100_000


@dataclass(frozen=True)
class Verdict:
    cause: Cause
    summary: str
    evidence: tuple[str, ...]
    remedy: str
    details: dict[str, Any] = field(default_factory=dict)
    is_unexplained: bool = False
    """The cause is unknown, but the two sides cannot be a sound sampler and its trainer."""


def diagnose(paired: PairedLogprobs, totals: Totals, estimates: Mapping[str, Estimate]) -> Verdict:
    """Missing tokens are counted and the rest are judged, so that a NaN cannot hide a bug."""
    verdict = _judge_scored_tokens(paired, totals, estimates)
    if not totals.missing_tokens:
        return verdict
    count = (
        f"At {totals.missing_tokens:,} of {len(paired.logp_train):,} tokens a log-probability is missing (NaN, empty "
        "or infinite), so only the others are measured and tested."
    )
    if filler := fingerprints.missing_as_filler(paired):
        if verdict.cause in BUGS:
            count += f" That is a fault too. {_placeholder(filler).summary}"
        else:
            verdict = _placeholder(filler)
    return replace(verdict, evidence=(*verdict.evidence, count))


def _judge_scored_tokens(paired: PairedLogprobs, totals: Totals, estimates: Mapping[str, Estimate]) -> Verdict:
    """The order matters: each test assumes that the faults before it are absent."""
    tokens, sequences = int(totals.scored.sum()), len(paired.lengths)
    if filler := fingerprints.impossible_values(paired):
        return _placeholder(filler)
    if tokens < FEWEST_TOKENS:
        remedy = "Record more: a thousand tokens, in a few dozen sequences, is enough for most causes."
        return Verdict(
            "unknown", "There is too little data.", (f"{tokens} tokens; {FEWEST_TOKENS} are needed.",), remedy
        )

    rms, largest = math.sqrt(2 * estimates["k2"].value), float(totals.largest_gap.max())
    is_rounding = rms <= _ROUNDING_RMS and largest <= _ROUNDING_MAX
    if is_rounding and (paired.is_control or np.ptp(paired.without_missing().logp_sampler) > 0):
        return _match(rms, largest)
    if paired.is_control:  # a policy that sharpens as it learns would pass for a temperature bug
        return _drift(totals, estimates, is_control=True)

    shuffled, by_gap = np.random.default_rng(0).permutation(sequences), np.argsort(-totals.squared_gap)
    typical = paired.take(paired.first_tokens(shuffled[totals.scored[shuffled] > 0], _TOKENS_TESTED))
    worst = paired.first_tokens(by_gap[totals.scored[by_gap] > 0], _TOKENS_TESTED)
    suspects = paired.take(worst)
    if verdict := _misalignment(typical, suspects, worst, sequences):
        return verdict
    typical, suspects = typical.without_missing(), suspects.without_missing()  # only alignment needs the positions
    if filler := fingerprints.repeated_filler(suspects):
        return _placeholder(filler)
    if tempering := fingerprints.tempering(typical):
        return _temperature(tempering, estimates["mean_weight"].value)
    if alignment.are_unrelated(typical):
        evidence = "A token's two scores are hardly closer than those of two different tokens."
        remedy = "Check that both fields score the same tokens, in the same order, under the same prompts."
        return Verdict("unknown", "The two sides look unrelated.", (evidence,), remedy, is_unexplained=True)
    if truncation := fingerprints.truncation(typical):
        return _truncation(truncation)
    if fingerprints.overweight(typical):
        evidence = f"The mean raw weight is {estimates['mean_weight'].value:.4g}, where an honest sampler's is 1."
        remedy = "Look for what the sampler applies but does not report: penalties, a temperature, or filtering."
        summary = "The tokens were not drawn from the law that the sampler reports."
        return Verdict("unknown", summary, (evidence,), remedy, is_unexplained=True)
    return _drift(totals, estimates)


def _misalignment(
    typical: PairedLogprobs, suspects: PairedLogprobs, numbers: np.ndarray, sequences: int
) -> Verdict | None:
    shift = alignment.best_shift(typical)
    gaps = alignment.lagged_gaps(typical, shift.lag) if shift else alignment.aligned_gaps(typical)
    slips = alignment.find_slips(suspects, sequences, noise=max(1e-3, float(np.nanmedian(gaps))))
    midway = slips.agreed_first
    if shift and midway.sum() <= 0.3 * len(midway):
        moved = f"The mean gap is {shift.gap:.3g} as they stand, and {shift.lagged_gap:.3g} with one side moved."
        return _shift(shift.lag, moved)
    if not len(midway):
        return None
    lags, counts = np.unique(slips.lags, return_counts=True)
    lag, first = int(lags[counts.argmax()]), int(np.argmax(midway))
    found = f"{len(midway)} of {sequences:,}" if len(numbers) == sequences else f"At least {len(midway)}"
    if lag and len(midway) >= 0.25 * len(numbers) and midway.sum() <= 0.3 * len(midway):
        return _shift(lag, f"{found} sequences agree, from their start, only with one side moved.")
    after = f"Most then agree again if {_ahead(lag)}." if lag else "After that they agree at no small offset."
    example = {"sequence": int(numbers[slips.sequences[first]]), "position": int(slips.positions[first])}
    return Verdict(
        "misaligned",
        "Some sequences agree up to a point and then slip.",
        (f"{found} sequences slip; sequence {example['sequence']} does at position {example['position']}.", after),
        "Train on the ids that were sampled. Decoding to text and encoding again can merge or split tokens, as can "
        "a chat template or a tool's output that is spliced in.",
        {"slipped": len(midway), **example},
    )


def _ahead(lag: int) -> str:
    side, other = ("trainer", "sampler") if lag > 0 else ("sampler", "trainer")
    return f"the {side}'s entry i is paired with the {other}'s entry i + {abs(lag)}"


def _shift(lag: int, evidence: str) -> Verdict:
    ahead = "trainer" if lag > 0 else "sampler"
    distance = "one position" if abs(lag) == 1 else f"{abs(lag)} positions"
    return Verdict(
        "shift",
        f"The {ahead} is {distance} ahead: they agree when {_ahead(lag)}.",
        (evidence,),
        "Use one index convention. The logits at position i score token i + 1; check where the prompt is cut off, "
        "and whether a start token is counted.",
        {"ahead": ahead, "positions": abs(lag)},
    )


def _placeholder(filler: fingerprints.Filler) -> Verdict:
    if math.isnan(filler.other_mean):
        evidence = f"{filler.tokens:,} unmasked entries cannot be the log-probability of a sampled token."
    else:
        evidence = f"At {filler.tokens:,} tokens that hold it exactly, the other side averages {filler.other_mean:.3g}."
    greedy = (
        " A sampler that decodes greedily also reports 0." if filler.side == "sampler" and filler.value == 0 else ""
    )
    return Verdict(
        "placeholder",
        f"The {filler.side} has filler, such as {filler.value:g}, in place of real log-probabilities.",
        (evidence,),
        f"Mask those tokens (padding, tool output, a forced end token), or have the {filler.side} score them.{greedy}",
        {"side": filler.side, "value": f"{filler.value:g}", "tokens": filler.tokens},
    )


def _temperature(found: fingerprints.Tempering, mean_weight: float) -> Verdict:
    sharper, flatter = ("sampler", "trainer") if found.ratio < 1 else ("trainer", "sampler")
    ratio = min(found.ratio, 1 / found.ratio)
    if found.is_rescaled:
        summary = f"The {sharper}'s log-probabilities are the {flatter}'s divided by {ratio:.2f}."
        evidence = "Their ratio is the same at likely and rare tokens, which no change of distribution can do."
        remedy = "Divide the logits by the temperature, before the softmax, and use natural logs on both sides."
    else:
        summary = f"The {sharper} is sharper: it scores at about {ratio:.2f} times the {flatter}'s temperature."
        evidence = (
            f"It is higher on likely tokens and lower on rare ones: the gap follows the log-odds with a "
            f"correlation of {found.explained:.2f}. The mean raw weight is {mean_weight:.3f}."
        )
        remedy = (
            "Apply the sampling temperature to the logits on both sides. Either the trainer leaves it out, or the "
            "sampler reports values from before it (in vLLM, use --logprobs-mode processed_logprobs)."
        )
    return Verdict("temperature", summary, (evidence,), remedy, {"sharper": sharper, "temperature_ratio": ratio})


def _truncation(found: fingerprints.Truncation) -> Verdict:
    evidence = [f"It is the higher side in {found.one_sided:.0%} of the gap, on likely and rare tokens alike."]
    if found.floor is not None:
        evidence.append(f"It never keeps much less than {found.floor:.2f}, as with that top-p.")
    return Verdict(
        "truncation",
        f"The {found.side} renormalises over about {found.kept:.1%} of the probability: top-p, top-k or min-p.",
        tuple(evidence),
        "Switch truncation off (top_p 1, top_k 0, min_p 0), or renormalise both sides over the set that the "
        "sampler kept.",
        {"side": found.side, "kept": found.kept},
    )


def _match(rms: float, largest: float) -> Verdict:
    evidence = [f"The gap's root mean square is {rms:.1e}, and its largest value {largest:.1e}."]
    if largest == 0:
        evidence.append("They are equal to the last bit. Make sure that one array was not saved as both.")
    return Verdict("match", "The two sides differ only by float32 rounding.", tuple(evidence), "Nothing to correct.")


def _drift(totals: Totals, estimates: Mapping[str, Estimate], *, is_control: bool = False) -> Verdict:
    value = {name: estimate.value for name, estimate in estimates.items()}
    advice = advice_for(totals, value)
    evidence = (
        f"The mean raw weight is {value['mean_weight']:.4f}, the gap has both signs, and no bug's pattern fits.",
        f"k3 is {value['k3']:.2g}. Weighting keeps {value['token_ess']:.0%} of the sample by token, and "
        f"{value['sequence_ess']:.0%} by sequence.",
    )
    if is_control:
        weight = f"The mean raw weight is {value['mean_weight']:.4f}. The bugs of token samplers were not looked for."
        details = {name: own for name, own in advice.details.items() if name not in ("verl", "trl")}
        summary = f"The sampler acted by another policy, such as a stale one: {advice.size}."
        return Verdict("drift", summary, (weight, evidence[1]), advice.remedy, details)
    summary = (
        f"The sampler is honest but has a different law (precision, quantisation or stale weights): {advice.size}."
    )
    return Verdict("drift", summary, evidence, advice.remedy, advice.details)
