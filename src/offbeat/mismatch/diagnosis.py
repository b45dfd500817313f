"""Diagnosis of a sampler-trainer mismatch: a match, its faults, or else drift, and what could not be tested."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from offbeat.mismatch import alignment, drift, placeholders
from offbeat.mismatch.diagnostics import Estimate, MismatchSums
from offbeat.mismatch.faults import find_faults, partition_sequences
from offbeat.mismatch.findings import MIN_TOKENS, Finding, Findings, Verdict
from offbeat.mismatch.groups import locate_sequences
from offbeat.mismatch.paired import PairedLogprobs
from offbeat.mismatch.rollouts import UNKNOWN, Rollouts
from offbeat.mismatch.token_table import TokenTable
from offbeat.mismatch.truncation import mean_weight_exceeds_one

# float32 logits of size 100 are 8e-6 apart, and a forward pass adds up many such errors. fp16's are 1e-3.
_MATCH_RMS_GAP = 2e-4
_MATCH_MAX_GAP = 1e-2
_BLIND_SPOTS = (
    "Paired values cannot show a fault that both sides share, nor top-p or greedy decoding behind raw "
    "log-probabilities."
)


def diagnose(
    paired: PairedLogprobs, sums: MismatchSums, estimates: Mapping[str, Estimate], rollouts: Rollouts | None = None
) -> Verdict:
    """Name the causes of the mismatch. Missing tokens are counted and the rest tested, so a NaN cannot hide a bug."""
    rollouts = rollouts or Rollouts.of_lengths(paired.lengths)
    verdict = _diagnose_scored_tokens(paired, sums, estimates, rollouts)
    if not sums.missing_tokens:
        return verdict

    note = (
        f"At {sums.missing_tokens:,} of {len(paired.logp_train):,} tokens a log-probability is missing (NaN, empty "
        "or infinite), so only the others are measured and tested."
    )
    placeholder = placeholders.detect_missing_values(paired)
    if placeholder and all(bug.cause != "placeholder" for bug in verdict.bugs):
        faulty = np.flatnonzero(sums.scored_tokens < sums.tokens)
        where = locate_sequences(faulty, partition_sequences(paired, sums, rollouts))
        caveats = tuple(caveat.replace(" placeholder,", "") for caveat in verdict.caveats)
        verdict = Verdict((*verdict.bugs, replace(placeholder.finding(share=0.0), where=where)), verdict.notes, caveats)
    return replace(verdict, notes=(*verdict.notes, note))


def _diagnose_scored_tokens(
    paired: PairedLogprobs, sums: MismatchSums, estimates: Mapping[str, Estimate], rollouts: Rollouts
) -> Verdict:
    impossible = placeholders.detect_impossible_values(paired)
    tokens = int(sums.scored_tokens.sum())
    if impossible and (paired.is_control or tokens < MIN_TOKENS):
        return Verdict((impossible.finding(share=1.0),))
    if tokens < MIN_TOKENS:
        remedy = "Record more: a thousand tokens, in a few dozen sequences, is enough for most causes."
        return _unknown("There is too little data.", f"{tokens} tokens; {MIN_TOKENS} are needed.", remedy)

    rms_gap, max_gap = math.sqrt(2 * estimates["k2"].value), float(sums.max_gap.max())
    is_match = rms_gap <= _MATCH_RMS_GAP and max_gap <= _MATCH_MAX_GAP and not impossible
    if is_match and (paired.is_control or np.ptp(paired.drop_missing().logp_sampler) > 0):
        return Verdict((_match_finding(rms_gap, max_gap),), caveats=() if paired.is_control else (_BLIND_SPOTS,))
    if paired.is_control:  # a policy that sharpens as it learns would pass for a temperature bug
        return Verdict((drift.drift_finding(sums, estimates, is_control=True),))

    found, table = find_faults(paired, sums, rollouts, impossible)
    caveats = _caveats(found, paired, table)
    if bugs := [finding for finding in found.values() if finding.is_bug]:
        # Every other cause may make a few large gaps.
        return Verdict(tuple(sorted(bugs, key=lambda bug: -bug.share)), tuple(drift.describe_start(table)), caveats)
    if alignment.are_unrelated(table.logp_train, table.logp_sampler):
        evidence = "A token's two log-probabilities are hardly closer than those of two different tokens."
        remedy = "Check that both fields score the same tokens, in the same order, under the same prompts."
        return replace(_unknown("The two sides look unrelated.", evidence, remedy), is_unexplained=True)

    notes = tuple(drift.describe_start(table) or drift.describe_outliers(table))
    if mean_weight_exceeds_one(table):
        verdict = _unknown(
            "The tokens were not drawn from the distribution that the sampler reports.",
            f"The mean raw weight is {estimates['mean_weight'].value:.4g}. Otherwise its expectation would be 1.",
            "Look for what the sampler applies but does not report: penalties, a temperature, or filtering.",
        )
        return replace(verdict, notes=notes, caveats=caveats, is_unexplained=True)
    return Verdict(tuple(found.values()) or (drift.drift_finding(sums, estimates),), notes, caveats)


def _caveats(found: Findings, paired: PairedLogprobs, table: TokenTable) -> tuple[str, ...]:
    needs = {}
    if 2 * np.count_nonzero(table.token != UNKNOWN) < len(table) and "penalty" not in found:
        needs["penalty"] = "`tokens`"
    if paired.steps is None or len(np.unique(paired.steps)) < 5:
        needs["stale"] = "five values of `step`"
    causes = ("temperature", "truncation", "penalty", "stale", "rounding", "shift", "placeholder", "misaligned")
    caveats = [f"Not found: {', '.join(cause for cause in causes if cause not in found | needs)}."]
    if needs:
        caveats.append(f"Not tested: {'; '.join(f'{cause}, which needs {need}' for cause, need in needs.items())}.")
    return (*caveats, _BLIND_SPOTS)


def _unknown(summary: str, evidence: str, remedy: str) -> Verdict:
    return Verdict((Finding("unknown", summary, (evidence,), remedy, share=1.0, is_bug=False),))


def _match_finding(rms_gap: float, max_gap: float) -> Finding:
    evidence = [f"The gap's root mean square is {rms_gap:.1e}, and its largest value {max_gap:.1e}."]
    if max_gap == 0:
        evidence.append("They are equal to the last bit. Make sure that one array was not saved as both.")
    summary = "The two sides differ only by float32 rounding."
    return Finding("match", summary, tuple(evidence), "Nothing to correct.", share=1.0, is_bug=False)
