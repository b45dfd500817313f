"""Which group of runs is ahead on a task, and whether seeds alone could explain that."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from offbeat.intervals import difference_margin95
from offbeat.pages.markup import Finding, format_count, format_number
from offbeat.reporting.groups import Group

Caveats = Callable[[Group], Iterable[str]]


def compare_groups(groups: Sequence[Group], method_caveats: Caveats) -> list[Finding]:
    """Whether the best settings for each task really beat the runner-up."""
    # A relabelled run's return is of a reward that it does not seek.
    entrants = [
        group
        for group in groups
        if group.finals("mean_return") and not group.is_behind and not group.runs[0].setting("relabel")
    ]
    findings = []
    for task in dict.fromkeys(group.runs[0].task for group in entrants):
        rivals = [group for group in entrants if group.runs[0].task == task]
        if len(rivals) > 1:
            rivals.sort(key=lambda group: -np.mean(group.finals("mean_return")))
            findings.append(_compare_pair(rivals[0], rivals[1], method_caveats))
    return findings


def _compare_pair(first: Group, second: Group, method_caveats: Caveats) -> Finding:
    ahead, behind = first.finals("mean_return"), second.finals("mean_return")
    gap, margin = float(np.mean(ahead) - np.mean(behind)), difference_margin95(ahead, behind)
    if gap == 0:
        return Finding("note", "No clear winner.", f"[{first.label}] and [{second.label}] have the same final return.")
    lead = f"[{first.label}] leads [{second.label}] by {format_number(gap)}"
    caveats = "".join(
        f" {text}" for group in (first, second) for text in (*_if_unfinished(group), *method_caveats(group))
    )
    if len({str(group.runs[0].record.get("env_identity") or "") for group in (first, second)} - {""}) > 1:
        caveats += " Their environments share a name, but may not be the same."
    if np.isnan(margin):
        lone = " and ".join(f"[{group.label}]" for group in (first, second) if len(group.finals("mean_return")) < 2)
        detail = f"{lead}, which may be luck. An interval needs more seeds of {lone}.{caveats}"
        return Finding("note", "Too few seeds to compare.", detail)
    if gap > margin:
        return Finding("good", "One setting is clearly ahead.", f"{lead} ± {format_number(margin)}.{caveats}")
    return Finding(
        "note", "No clear winner.", f"{lead} ± {format_number(margin)}, which seeds alone could explain.{caveats}"
    )


def _if_unfinished(group: Group) -> Iterator[str]:
    run = group.runs[0]
    if not run.is_finished and run.number("steps") is not None:
        yield f"[{group.label}] is unfinished, at {format_count(run.steps, 'step')}."
