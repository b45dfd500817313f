"""Comparing groups of runs with a controller, on the episodes of their final evaluations."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from offbeat.intervals import interval95
from offbeat.pages.markup import Finding, format_count, format_interval, format_number
from offbeat.reporting.groups import Group, Run


@dataclass(frozen=True)
class Baseline:
    """A controller's returns on one task."""

    name: str
    task_key: str
    returns_by_run: Mapping[Path, Sequence[float]]
    """By a run's resolved folder. Where that run has a final evaluation, these are of its episodes."""

    @property
    def returns(self) -> list[float]:
        """Those of all the different episodes. Runs with one seed and length share theirs."""
        return [value for returns in dict.fromkeys(map(tuple, self.returns_by_run.values())) for value in returns]

    def returns_beside(self, run: Run) -> Sequence[float] | None:
        return self.returns_by_run.get(run.folder.path.resolve())


def compare_with_baselines(groups: Sequence[Group], baselines: Sequence[Baseline]) -> Iterator[Finding]:
    """A finding for each group and each of its baselines. The interval is over seeds, or over one run's episodes."""
    for baseline in baselines:
        for group in groups:
            gains = [
                [ours - theirs for ours, theirs in zip(run.evaluation.returns, returns, strict=False)]
                for run in group.runs
                if run.evaluation and (returns := baseline.returns_beside(run))
            ]
            if gains:
                yield _describe_gains(group.label, baseline, gains)


def _describe_gains(label: str, baseline: Baseline, gains_by_run: list[list[float]]) -> Finding:
    gains = gains_by_run[0] if len(gains_by_run) == 1 else list(map(fmean, gains_by_run))
    ci95, samples = interval95(gains), format_count(len(gains), "paired episode" if len(gains_by_run) == 1 else "seed")
    detail = (
        f"[{label}] less {baseline.name} is {format_interval(fmean(gains), ci95)}, over {samples}. The controller "
        f"scores {format_number(fmean(baseline.returns))}."
    )
    if ci95 is not None and ci95[0] > 0:
        return Finding("good", "It beats the controller.", detail)
    if ci95 is not None and ci95[1] < 0:
        return Finding("problem", "The controller is better.", detail)
    return Finding("note", "No clear difference from the controller.", detail)
