"""The workers, step ranges and turns that are tested apart, and where among them a fault lives."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from offbeat.mismatch.findings import MIN_TOKENS, Z_THRESHOLD, Finding, Findings
from offbeat.mismatch.rollouts import UNKNOWN
from offbeat.mismatch.statistics import bonferroni
from offbeat.mismatch.token_table import TokenTable

MAX_GROUPS = 64
_STEP_RANGES = 8
_SIGNIFICANCE_LEVEL = 1e-4


@dataclass(frozen=True, eq=False)
class Partition:
    """A division of some sequences, or of their tokens, into groups."""

    name: str
    labels: list[Any]
    groups: np.ndarray
    """Each member's index in `labels`, or UNKNOWN."""

    def take(self, indices: np.ndarray) -> "Partition":
        return Partition(self.name, self.labels, self.groups[indices])

    def where(self, groups: list[int]) -> dict[str, list[Any]]:
        """`Finding.where` for some of the groups, in ascending order. Neighbouring step ranges are joined."""
        if self.name != "step":
            return {self.name: [self.labels[group] for group in groups]}
        firsts = [self.labels[group][0] for group in groups if group - 1 not in groups]
        lasts = [self.labels[group][1] for group in groups if group + 1 not in groups]
        return {self.name: [list(pair) for pair in zip(firsts, lasts, strict=True)]}


def by_label(name: str, labels: np.ndarray, is_known: np.ndarray, squared_gaps: np.ndarray) -> list[Partition]:
    """A partition, if there are several labels. Of too many, it keeps those with the largest gaps."""
    unique, indices = np.unique(labels[is_known], return_inverse=True)
    if len(unique) < 2:
        return []
    mean_gaps = np.bincount(indices, squared_gaps[is_known]) / np.bincount(indices)
    kept = np.sort(np.argsort(-mean_gaps, kind="stable")[:MAX_GROUPS])
    group_of_label, groups = np.full(len(unique), UNKNOWN), np.full(len(labels), UNKNOWN)
    group_of_label[kept] = np.arange(len(kept))
    groups[is_known] = group_of_label[indices]
    return [Partition(name, unique[kept].tolist(), groups)]


def by_step(steps: np.ndarray) -> list[Partition]:
    """A partition into ranges of steps, if there are several steps."""
    is_known = ~np.isnan(steps)
    unique = np.unique(steps[is_known])
    if len(unique) < 2:
        return []
    ranges = np.array_split(unique, min(len(unique), _STEP_RANGES))
    groups = np.searchsorted([part[0] for part in ranges], steps, side="right") - 1
    labels = [[int(step) if step.is_integer() else step for step in part[[0, -1]].tolist()] for part in ranges]
    return [Partition("step", labels, np.where(is_known, groups, UNKNOWN))]


def find_by_group(
    test: Callable[[TokenTable, float], Findings], table: TokenTable, by_sequence: list[Partition]
) -> Findings:
    """Run a test on the whole table and on each group, with a threshold that allows for the number of groups."""
    squares = np.square(table.log_ratio)
    partitions = [partition.take(table.sequence) for partition in by_sequence]
    partitions += by_label("turn", table.turn, table.turn != UNKNOWN, squares)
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
    # Among so many tests, one fault's own pattern can pass for a small second one.
    if len(overall | found) > 1:
        largest = max(finding.share for finding in (overall | found).values())
        found = {cause: x for cause, x in found.items() if cause in overall or x.share >= 0.1 * largest}
    if found and overall.keys() - found.keys():  # a mixture of faulty and sound groups can look like a third thing
        confirmed = run(is_located, Z_THRESHOLD) | run(~is_located, Z_THRESHOLD)
        overall = {cause: finding for cause, finding in overall.items() if cause in confirmed}
    return overall | found


def locate_sequences(faulty: np.ndarray, partitions: list[Partition]) -> dict[str, list[Any]]:
    """The groups that hold all the `faulty` sequences, where chance would have spread so many more widely."""
    where: dict[str, list[Any]] = {}
    for partition in partitions:
        groups = np.unique(partition.groups[faulty])
        if groups[0] == UNKNOWN:
            continue
        fraction = np.isin(partition.groups, groups).mean()
        log_chance = math.log(math.comb(len(partition.labels), len(groups))) + len(faulty) * math.log(fraction)
        if log_chance < math.log(_SIGNIFICANCE_LEVEL):
            where |= partition.where(groups.tolist())
    return where


def describe_where(where: dict[str, list[Any]]) -> str:
    """Such as "worker 3; steps 40 to 59"."""
    parts = []
    for name, labels in where.items():
        texts = [" to ".join(map(str, dict.fromkeys(x))) if isinstance(x, list) else f"{x!s:.40}" for x in labels]
        is_plural = len(texts) > 1 or " to " in texts[0]
        parts.append(f"{name}{'s' * is_plural} {', '.join(texts[:8])}{' and more' * (len(texts) > 8)}")
    return "; ".join(parts)
