"""The workers, step ranges and turns that are tested apart, and where among them a fault lives."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from offbeat.mismatch.rollouts import UNKNOWN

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
