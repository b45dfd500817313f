"""Diagnosis of a sampler-trainer mismatch: every cause that can be found, and where each lives.

A fault in the pairing of the values is found first, and its tokens are realigned or set aside. The tests of the two
distributions then run on the rest: on all of it, and on each worker, step range and turn.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from offbeat.mismatch import alignment, drift, groups, placeholders
from offbeat.mismatch.diagnostics import Estimate, MismatchSums
from offbeat.mismatch.findings import MIN_TOKENS, Z_THRESHOLD, Finding, Verdict
from offbeat.mismatch.groups import Partition
from offbeat.mismatch.paired import PairedLogprobs
from offbeat.mismatch.penalties import find_penalty, noise_beside_penalty, penalty_controls
from offbeat.mismatch.rollouts import UNKNOWN, Rollouts
from offbeat.mismatch.rounding import find_rounding
from offbeat.mismatch.staleness import find_stale_weights, logit_gaps
from offbeat.mismatch.statistics import bonferroni, residuals
from offbeat.mismatch.temperature import find_second_temperature, find_temperature
from offbeat.mismatch.token_table import TokenTable, make_token_table
from offbeat.mismatch.truncation import find_truncation, mean_weight_exceeds_one

# float32 logits of size 100 are 8e-6 apart, and a forward pass adds up many such errors. fp16's are 1e-3.
_MATCH_RMS_GAP = 2e-4
_MATCH_MAX_GAP = 1e-2
# The tests for a fault in every token gain no power past this. Those for a rare fault get the worst sequences.
_MAX_TESTED_TOKENS = 60_000
_BLIND_SPOTS = (
    "Paired values cannot show a fault that both sides share, nor top-p or greedy decoding behind raw "
    "log-probabilities."
)

Findings = dict[str, Finding]
"""By cause."""


def diagnose(
    paired: PairedLogprobs, sums: MismatchSums, estimates: Mapping[str, Estimate], rollouts: Rollouts | None = None
) -> Verdict:
    """Name the causes of the mismatch. Missing tokens are counted and the rest tested, so a NaN cannot hide a bug."""
    verdict = _diagnose_scored_tokens(paired, sums, estimates, rollouts or Rollouts.of_lengths(paired.lengths))
    if not sums.missing_tokens:
        return verdict

    note = (
        f"At {sums.missing_tokens:,} of {len(paired.logp_train):,} tokens a log-probability is missing (NaN, empty "
        "or infinite), so only the others are measured and tested."
    )
    placeholder = placeholders.detect_missing_values(paired)
    if placeholder and all(bug.cause != "placeholder" for bug in verdict.bugs):
        verdict = replace(verdict, findings=(*verdict.bugs, placeholder.finding(share=0.0)), is_unexplained=False)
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

    found, table = _find_faults(paired, sums, rollouts, impossible)
    caveats = _caveats(found, paired, rollouts)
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


def _find_faults(
    paired: PairedLogprobs, sums: MismatchSums, rollouts: Rollouts, placeholder: placeholders.Placeholder | None
) -> tuple[Findings, TokenTable]:
    """The faults, and the sample of soundly paired tokens that they were looked for in."""
    partitions = [] if paired.steps is None else groups.by_step(paired.steps)
    if rollouts.workers is not None:
        mean_squares = sums.squared_gap / np.maximum(sums.scored_tokens, 1)
        partitions = groups.by_label("worker", rollouts.workers, rollouts.workers != "", mean_squares) + partitions
    sample_indices, worst_indices = (
        _sample(paired, sums, partitions),
        _first(paired, sums, np.argsort(-sums.squared_gap)),
    )
    sample, worst = paired.take(sample_indices), paired.take(worst_indices)
    found, sample, worst = _find_misalignment(sample, sample_indices, worst, worst_indices, sums, partitions)

    table = make_token_table(sample, rollouts.take(sample_indices))
    sample_partitions = [partition.take(sample_indices) for partition in partitions]
    found |= _test_groups(lambda part, _: _by_cause(find_rounding(part)), table, sample_partitions)
    rounding = found["rounding"].details if "rounding" in found else {}
    spacing = rounding.get("spacing", 0.0)

    if placeholder := placeholder or placeholders.detect_repeated_value(worst.drop_missing(), spacing):
        squares = np.square(worst.log_ratio) * placeholder.is_at(worst.logp_train, worst.logp_sampler)
        is_large = squares > max(0.1, 2 * spacing) ** 2
        faulty = worst_indices[worst.sum_per_sequence(is_large) > 0]
        where = groups.locate_sequences(faulty, partitions) if len(faulty) else {}
        found["placeholder"] = replace(placeholder.finding(_share(squares.sum(), sums)), where=where)
        table = table.select(~placeholder.is_at(table.logp_train, table.logp_sampler))

    # The shares that follow are of what the faults in the pairing have left.
    remaining = max(0.0, 1 - sum(finding.share for cause, finding in found.items() if cause != "rounding"))
    others = {"rounding": found["rounding"]} if rounding else {}
    precise = table
    if spacing:  # rounding to 0 is one-sided, as truncation is
        unrounded_side = {"sampler": table.logp_train, "trainer": table.logp_sampler}
        precise = table.select(unrounded_side.get(rounding["side"], table.mean_logp) < -1.5 * spacing)
    others |= _test_groups(partial(_find_in_distributions, known=dict(others)), precise, sample_partitions)
    if paired.steps is not None and (found or others):
        steps, levels = paired.steps[sample_indices], _noise_levels(precise, len(sample_indices), others)
        versions = None if rollouts.versions is None else rollouts.versions[sample_indices]
        if stale := next(filter(None, (find_stale_weights(steps, gaps, versions) for gaps in levels)), None):
            explained = min(1.0, sum(finding.share for finding in others.values()))
            others["stale"] = replace(stale, share=stale.share * (1 - explained))
    if paired.steps is not None and "stale" not in others:
        others |= _find_stale_workers(paired.steps, sums, rollouts, partitions)
    return found | {cause: replace(x, share=x.share * remaining) for cause, x in others.items()}, table


def _sample(paired: PairedLogprobs, sums: MismatchSums, partitions: list[Partition]) -> np.ndarray:
    """Random sequences that reach the token budget, with some from every group."""
    order = np.random.default_rng(0).permutation(len(paired.lengths))
    order = order[sums.scored_tokens[order] > 0]
    chosen = [] if partitions else [paired.limit_to_tokens(order, _MAX_TESTED_TOKENS)]
    for partition in partitions:
        ordered_groups, budget = partition.groups[order], max(2000, _MAX_TESTED_TOKENS // len(partition.labels))
        for group in range(UNKNOWN, len(partition.labels)):
            chosen.append(paired.limit_to_tokens(order[ordered_groups == group], budget))
    return np.unique(np.concatenate(chosen))


def _first(paired: PairedLogprobs, sums: MismatchSums, order: np.ndarray) -> np.ndarray:
    """The first sequences in `order` that have scored tokens, up to the token budget."""
    return paired.limit_to_tokens(order[sums.scored_tokens[order] > 0], _MAX_TESTED_TOKENS)


def _find_misalignment(
    sample: PairedLogprobs,
    sample_indices: np.ndarray,
    worst: PairedLogprobs,
    worst_indices: np.ndarray,
    sums: MismatchSums,
    partitions: list[Partition],
) -> tuple[Findings, PairedLogprobs, PairedLogprobs]:
    """Test the `sample` for a constant shift, and the `worst` sequences for change points. Returns both, mended."""
    total = len(sums.tokens)
    shift = alignment.detect_shift(sample)
    gaps = alignment.lagged_gaps(sample, shift.lag) if shift else alignment.aligned_gaps(sample)
    noise = max(1e-3, float(np.nanmedian(gaps)))
    changes = alignment.detect_change_points(worst, total_sequences=total, noise=noise)
    count, faulty = len(changes.sequences), worst_indices[changes.sequences]
    most_start_misaligned = changes.is_aligned_before.sum() <= 0.3 * count
    where = groups.locate_sequences(faulty, partitions) if count and len(worst_indices) == total else {}

    if shift and most_start_misaligned and not where:
        evidence = f"The mean gap is {shift.mean_gap:.3g}, but {shift.mean_lagged_gap:.3g} with one side shifted."
        finding = alignment.shift_finding(shift.lag, evidence, 1 - (shift.mean_lagged_gap / shift.mean_gap) ** 2)
        sample, worst = alignment.undo_shift(sample, shift.lag), alignment.undo_shift(worst, shift.lag)
        if shift.mean_lagged_gap < 0.5 * shift.mean_gap:  # or only some sequences have it, and now the others do
            return _by_cause(finding), sample, worst
        return _by_cause(finding), _cut(sample, 0 * sample.lengths), _cut(worst, 0 * worst.lengths)
    if not count:
        return {}, sample, worst

    in_sample = alignment.detect_change_points(sample, total_sequences=total, noise=noise)
    if len(worst_indices) < total and len(in_sample.sequences):  # the worst are no fair sample of the groups
        where = groups.locate_sequences(in_sample.sequences, [part.take(sample_indices) for part in partitions])
    mended_sample, mended_worst = _before_changes(sample, in_sample), _before_changes(worst, changes)
    share = max(
        _share(np.square(worst.log_ratio).sum() - np.square(mended_worst.log_ratio).sum(), sums),
        1 - np.square(mended_sample.log_ratio).sum() / max(np.square(sample.log_ratio).sum(), 1e-300),
    )
    how_many = f"{count} of {total:,}" if len(worst_indices) == total else f"At least {count}"
    lag = changes.commonest_lag()
    if lag and most_start_misaligned and (where or count >= 0.25 * len(worst_indices)):
        evidence = f"{how_many} sequences agree, from their start, only with one side shifted."
        finding = alignment.shift_finding(lag, evidence, share)
    else:
        finding = alignment.misaligned_finding(changes, worst_indices, how_many, share)
    return _by_cause(replace(finding, where=where)), mended_sample, mended_worst


def _before_changes(paired: PairedLogprobs, changes: alignment.ChangePoints) -> PairedLogprobs:
    ends = paired.lengths.copy()
    ends[changes.sequences] = changes.positions - 2  # a change point's estimate can be late
    return _cut(paired, ends)


def _cut(paired: PairedLogprobs, ends: np.ndarray) -> PairedLogprobs:
    """Make each sequence's tokens missing from its entry of `ends` on."""
    is_kept = paired.positions < paired.repeat_per_token(ends)
    return replace(paired, logp_train=np.where(is_kept, paired.logp_train, np.nan))


def _find_in_distributions(table: TokenTable, z_threshold: float, known: Findings) -> Findings:
    found = _by_cause(find_temperature(table, z_threshold), find_penalty(table, z_threshold))
    found |= _by_cause(find_truncation(table, z_threshold, found | known))
    if found and "temperature" not in found:
        found |= _by_cause(find_second_temperature(table, z_threshold, found))
    return found


def _test_groups(
    test: Callable[[TokenTable, float], Findings], table: TokenTable, by_sequence: list[Partition]
) -> Findings:
    """Run a test on the whole table and on each group, with a threshold that allows for the number of groups."""
    squares = np.square(table.log_ratio)
    partitions = [partition.take(table.sequence) for partition in by_sequence]
    partitions += groups.by_label("turn", table.turn, table.turn != UNKNOWN, squares)
    z_threshold = bonferroni(Z_THRESHOLD, sum(len(partition.labels) for partition in partitions))

    def run(rows: np.ndarray, threshold: float = z_threshold) -> Findings:
        return test(table.select(rows), threshold) if rows.sum() >= MIN_TOKENS else {}

    overall = run(np.ones(len(table), bool), Z_THRESHOLD)
    candidates: dict[str, list[tuple[float, Finding, np.ndarray]]] = {}
    for partition in partitions:
        by_group = [run(partition.groups == group) for group in range(len(partition.labels))]
        for cause in sorted({cause for findings in by_group for cause in findings}):
            hits = [group for group, findings in enumerate(by_group) if cause in findings]
            is_inside = np.isin(partition.groups, hits)
            if is_inside.all() or cause in run(~is_inside, Z_THRESHOLD):
                continue
            # A group may have been the only one with the power to show a fault that all have.
            contrast = squares[is_inside].mean() / max(squares[~is_inside].mean(), 1e-300)
            if contrast > (2 if cause in overall else 1.4):
                finding = run(is_inside).get(cause, by_group[hits[0]][cause])
                share = finding.share * table.share_of(table.log_ratio[is_inside])
                located = replace(finding, share=share, where=partition.where(hits))
                candidates.setdefault(cause, []).append((contrast, located, is_inside))

    found, is_located = {}, np.zeros(len(table), bool)
    for cause, located_findings in candidates.items():
        best_contrast, best, is_inside = max(located_findings, key=lambda candidate: candidate[0])
        where: dict[str, Any] = {}
        for contrast, finding, _ in located_findings:
            where |= finding.where if contrast > best_contrast / 2 else {}
        found[cause], is_located = replace(best, where=where), is_located | is_inside
    if found and overall.keys() - found.keys():  # a mixture of faulty and sound groups can look like a third thing
        confirmed = run(is_located, Z_THRESHOLD) | run(~is_located, Z_THRESHOLD)
        overall = {cause: finding for cause, finding in overall.items() if cause in confirmed}
    return overall | found


def _noise_levels(table: TokenTable, sequences: int, others: Findings) -> Iterator[np.ndarray]:
    """Estimates of each sequence's mean gap in log-odds, apart from what the other causes give."""
    tokens = table.rare if len(table.rare) > len(table.distinct) / 3 else table.distinct
    if len(tokens) < MIN_TOKENS:
        return
    estimates = [
        np.abs(residuals(tokens.log_odds_gap, np.column_stack([tokens.mean_log_odds, penalty_controls(tokens)])))
    ]
    if "penalty" in others:
        estimates.append(noise_beside_penalty(tokens, others["penalty"]))
    if "truncation" in others and others["truncation"].details["side"] == "sampler":
        estimates.append(tokens.log_odds_gap.clip(0, None))
    counts = np.bincount(tokens.sequence, minlength=sequences)
    for gaps in estimates:
        yield np.where(counts >= 3, np.bincount(tokens.sequence, gaps, sequences) / np.maximum(counts, 1), np.nan)


def _find_stale_workers(
    steps: np.ndarray, sums: MismatchSums, rollouts: Rollouts, partitions: list[Partition]
) -> Findings:
    """Test all the sequences, and each worker's."""
    gaps = logit_gaps(sums)

    def run(rows: np.ndarray) -> Finding | None:
        return find_stale_weights(
            steps[rows], gaps[rows], None if rollouts.versions is None else rollouts.versions[rows]
        )

    for partition in (partition for partition in partitions if partition.name == "worker"):
        hits = [group for group in range(len(partition.labels)) if run(partition.groups == group)]
        is_inside = np.isin(partition.groups, hits)
        share = _share(sums.squared_gap[is_inside].sum(), sums)
        if share > 1.5 * is_inside.mean() and not run(~is_inside) and (finding := run(is_inside)):
            return _by_cause(replace(finding, share=finding.share * share, where=partition.where(hits)))
    return _by_cause(run(np.ones(len(steps), bool)))


def _by_cause(*findings: Finding | None) -> Findings:
    return {finding.cause: finding for finding in findings if finding is not None}


def _share(squared_gap: float, sums: MismatchSums) -> float:
    return min(1.0, float(squared_gap / sums.squared_gap.sum())) if squared_gap else 0.0


def _caveats(found: Findings, paired: PairedLogprobs, rollouts: Rollouts) -> tuple[str, ...]:
    needs = {}
    if rollouts.tokens is None:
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
