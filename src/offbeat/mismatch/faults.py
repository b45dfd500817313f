"""The search for every fault.

One in the pairing of the values is found first, and its tokens are realigned or set aside. The tests of the two
distributions then run on the rest: on all of it, and on each worker, step range and turn.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from offbeat.mismatch import alignment, groups, placeholders
from offbeat.mismatch.diagnostics import MismatchSums
from offbeat.mismatch.findings import MIN_TOKENS, Z_THRESHOLD, Finding, Findings, by_cause
from offbeat.mismatch.groups import Partition, find_by_group
from offbeat.mismatch.misalignment import find_misalignment
from offbeat.mismatch.paired import PairedLogprobs
from offbeat.mismatch.penalties import find_penalty, find_second_penalty, noise_beside_penalty, penalty_controls
from offbeat.mismatch.rollouts import UNKNOWN, Rollouts
from offbeat.mismatch.rounding import find_rounding
from offbeat.mismatch.staleness import find_stale_weights, logit_gaps
from offbeat.mismatch.statistics import residuals
from offbeat.mismatch.temperature import find_second_temperature, find_temperature
from offbeat.mismatch.token_table import TokenTable, make_token_table
from offbeat.mismatch.truncation import find_truncation

# The tests for a fault in every token gain no power past this. Those for a rare fault get the worst sequences.
_MAX_TESTED_TOKENS = 60_000


def find_faults(
    paired: PairedLogprobs, sums: MismatchSums, rollouts: Rollouts, placeholder: placeholders.Placeholder | None
) -> tuple[Findings, TokenTable]:
    """The faults, and the sample of soundly paired tokens that they were looked for in."""
    partitions = partition_sequences(paired, sums, rollouts)
    sample_indices = _sample(paired, sums, partitions)
    worst_indices = _first(paired, sums, np.argsort(-sums.squared_gap))
    sample, worst = paired.take(sample_indices), paired.take(worst_indices)
    found, sample, worst = find_misalignment(sample, sample_indices, worst, worst_indices, sums, partitions)

    table = make_token_table(sample, rollouts.take(sample_indices))
    if len(table) > 3 * _MAX_TESTED_TOKENS:  # many groups, each with a whole long sequence
        table = table.select(np.random.default_rng(0).random(len(table)) < 3 * _MAX_TESTED_TOKENS / len(table))
    sample_partitions = [partition.take(sample_indices) for partition in partitions]
    found |= find_by_group(lambda part, _: by_cause(find_rounding(part)), table, sample_partitions)
    rounding = found["rounding"].details if "rounding" in found else {}
    spacing = rounding.get("spacing", 0.0)

    if placeholder := placeholder or placeholders.detect_repeated_value(worst.drop_missing(), spacing):
        squares = np.square(worst.log_ratio) * placeholder.is_at(worst.logp_train, worst.logp_sampler)
        is_large = squares > max(0.1, 2 * spacing) ** 2
        faulty = worst_indices[worst.sum_per_sequence(is_large) > 0]
        where = groups.locate_sequences(faulty, partitions) if len(faulty) else {}
        found["placeholder"] = replace(placeholder.finding(sums.share_of(squares.sum())), where=where)
        table = table.select(~placeholder.is_at(table.logp_train, table.logp_sampler))

    if alignment.are_unrelated(table.logp_train, table.logp_sampler) and not find_temperature(table, Z_THRESHOLD):
        return found, table

    # The shares that follow are of what the faults in the pairing have left.
    remaining = max(0.0, 1 - sum(finding.share for cause, finding in found.items() if cause != "rounding"))
    others = {"rounding": found["rounding"]} if rounding else {}
    precise = table
    if spacing:  # rounding to 0 is one-sided, as truncation is
        unrounded_side = {"sampler": table.logp_train, "trainer": table.logp_sampler}
        precise = table.select(unrounded_side.get(rounding["side"], table.mean_logp) < -1.5 * spacing)
    others |= find_by_group(partial(_find_in_distributions, known=dict(others)), precise, sample_partitions)
    if paired.steps is not None:
        steps = paired.steps.copy()
        for finding in (found | others).values():  # a fault that begins late is no growth of the noise
            for first, last in finding.where.get("step", ()):
                steps[(steps >= first) & (steps <= last)] = np.nan
        versions = None if rollouts.versions is None else rollouts.versions[sample_indices]
        levels = _noise_levels(precise, len(sample_indices), others) if found or others else ()
        if stale := next(filter(None, (find_stale_weights(steps[sample_indices], x, versions) for x in levels)), None):
            explained = min(1.0, sum(finding.share for finding in others.values()))
            others["stale"] = replace(stale, share=stale.share * (1 - explained))
        else:
            others |= _find_stale_workers(steps, sums, rollouts, partitions)
    return found | {cause: replace(x, share=x.share * remaining) for cause, x in others.items()}, table


def partition_sequences(paired: PairedLogprobs, sums: MismatchSums, rollouts: Rollouts) -> list[Partition]:
    """By worker and by step, where there are several."""
    by_step = [] if paired.steps is None else groups.by_step(paired.steps)
    if rollouts.workers is None:
        return by_step
    mean_squares = sums.squared_gap / np.maximum(sums.scored_tokens, 1)
    return groups.by_label("worker", rollouts.workers, rollouts.workers != "", mean_squares) + by_step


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


def _find_in_distributions(table: TokenTable, z_threshold: float, known: Findings) -> Findings:
    found = by_cause(find_temperature(table, z_threshold), find_penalty(table, z_threshold))
    found |= by_cause(find_truncation(table, z_threshold, found | known))
    if found and "temperature" not in found:
        found |= by_cause(find_second_temperature(table, z_threshold, found))
    if "temperature" in found and "penalty" not in found:
        found |= by_cause(find_second_penalty(table, z_threshold))
    return found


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
        share = sums.share_of(sums.squared_gap[is_inside].sum())
        if share > 1.5 * is_inside.mean() and not run(~is_inside) and (finding := run(is_inside)):
            return by_cause(replace(finding, share=finding.share * share, where=partition.where(hits)))
    return by_cause(run(np.ones(len(steps), bool)))
