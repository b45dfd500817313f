"""The course of a sweep: the trials, the finalists' runs on fresh seeds, and the choice of a winner."""

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Protocol

import numpy as np

from offbeat.envs.sources import EnvSource
from offbeat.errors import InputError, RunError
from offbeat.pages.markup import format_number
from offbeat.sweeping.config import SweepConfig
from offbeat.sweeping.jobs import Job
from offbeat.sweeping.study import suggest
from offbeat.sweeping.trials import Outcome, SweepFolder, Trial
from offbeat.training.method import SearchSpace
from offbeat.training.progress import show_lines

# At each of `MILESTONES`, a trial is pruned if it is under this quantile of the earlier ones.
_PRUNING_QUANTILES = (0.25, 0.5)
_MIN_TRIALS_FOR_PRUNING = 4


class Jobs(Protocol):
    slots: int

    def submit(self, job: Job) -> Future[Outcome]: ...

    def close(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Sweep:
    folder: SweepFolder
    config: SweepConfig
    kind: str
    source: EnvSource
    inputs: Mapping[str, Any]
    fixed: Mapping[str, Any]
    """The settings of every trial, with `steps` and `seed`."""
    space: SearchSpace
    defaults: Mapping[str, Any]
    """The first trial's values of the settings in `space`."""
    show_progress: bool

    @property
    def fresh_seeds(self) -> range:
        return range(self.fixed["seed"] + 1, self.fixed["seed"] + 1 + self.config.final_seeds)


Task = tuple[Trial, int | None]
"""A trial's own run, or its run on a fresh seed."""


def search(sweep: Sweep, jobs: Jobs) -> list[Trial]:
    """Run whatever the sweep's folder still lacks, and return all the trials."""
    trials = sweep.folder.read_trials()
    if any(trial.number != index or trial.settings.keys() - sweep.space.keys() for index, trial in enumerate(trials)):
        raise InputError(f"{sweep.folder.trials} does not fit this sweep's search space. Restore it from a copy.")

    def trial_tasks() -> Iterator[Task]:
        yield from [(trial, None) for trial in trials if trial.outcome is None]
        while len(trials) < sweep.config.trials:
            settings = suggest(sweep.space, trials, sweep.defaults, sweep.fixed["seed"]) if trials else {}
            if settings is None:
                return
            trials.append(Trial(len(trials), settings))
            sweep.folder.write_trials(trials)
            yield trials[-1], None

    _run_tasks(sweep, jobs, trials, trial_tasks())
    chosen = finalists(trials, sweep.config.finalists)
    if not chosen:
        assert trials[0].outcome is not None
        raise RunError(f"Every trial of {sweep.folder.path} failed. The first: {trials[0].outcome.error}")
    reruns = [(trial, seed) for seed in sweep.fresh_seeds for trial in chosen if str(seed) not in trial.reruns]
    _run_tasks(sweep, jobs, trials, iter(reruns))
    return trials


def finalists(trials: Sequence[Trial], count: int) -> list[Trial]:
    """The defaults and the `count` best others, of those that ran to their end."""
    ranks = {
        trial.number: (outcome.is_feasible, outcome.mean_return)
        for trial in trials
        if (outcome := trial.outcome) is not None and outcome.state == "complete"
    }
    others = sorted(ranks.keys() - {0}, key=lambda number: (ranks[number], -number), reverse=True)
    return [trials[number] for number in (0, *others[:count]) if number in ranks]


def fresh_returns(trial: Trial) -> list[float]:
    """A finalist's return on each fresh seed that did not fail, in order of the seeds."""
    outcomes = (trial.reruns[seed] for seed in sorted(trial.reruns, key=int))
    return [outcome.mean_return for outcome in outcomes if outcome.mean_return is not None]


def winner(candidates: Sequence[Trial]) -> Trial:
    """The finalist with the fewest failures and missed limits on fresh seeds, and then the best mean return."""

    def rank(trial: Trial) -> tuple[int, float]:
        successes = sum(outcome.score is not None for outcome in trial.reruns.values())
        return successes, fmean(fresh_returns(trial) or [-math.inf])

    return max(candidates, key=rank)


def _run_tasks(sweep: Sweep, jobs: Jobs, trials: list[Trial], tasks: Iterator[Task]) -> None:
    """Keep every slot busy. A task is drawn only when a slot is free, so that it can learn from those that ended."""
    running: dict[Future[Outcome], Task] = {}
    while True:
        while len(running) < jobs.slots and (task := next(tasks, None)) is not None:
            running[jobs.submit(_job(sweep, trials, *task))] = task
        if not running:
            return
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            (trial, fresh_seed), outcome = running.pop(future), future.result()
            if fresh_seed is None:
                trial.outcome = outcome
            else:
                trial.reruns[str(fresh_seed)] = outcome
            sweep.folder.write_trials(trials)
            if sweep.show_progress:
                show_lines([f"{sweep.folder.run_path(trial, fresh_seed)}: {describe_outcome(outcome)}"])


def _job(sweep: Sweep, trials: Sequence[Trial], trial: Trial, fresh_seed: int | None) -> Job:
    """Trials share their seed, and with it the episodes that they are scored on."""
    settings = {**sweep.fixed, **trial.settings} | ({} if fresh_seed is None else {"seed": fresh_seed})
    # Under a cost limit, a high return early on may only mean that the limit is not yet held.
    is_prunable = sweep.config.prune and trial.number > 0 and fresh_seed is None and settings.get("cost_limit") is None
    thresholds = pruning_thresholds(trials) if is_prunable else []
    path = sweep.folder.run_path(trial, fresh_seed)
    return Job(sweep.kind, sweep.inputs, settings, path, sweep.source.registration, thresholds)


def pruning_thresholds(trials: Sequence[Trial]) -> list[float | None]:
    thresholds: list[float | None] = []
    for index, quantile in enumerate(_PRUNING_QUANTILES):
        reached = [trial.outcome.milestones[index : index + 1] for trial in trials if trial.outcome is not None]
        values = [value for entry in reached for value in entry if value is not None]
        thresholds.append(float(np.quantile(values, quantile)) if len(values) >= _MIN_TRIALS_FOR_PRUNING else None)
    return thresholds


def describe_outcome(outcome: Outcome) -> str:
    if outcome.state == "failed":
        return f"failed: {outcome.error.strip().splitlines()[-1]}"
    if outcome.state == "pruned":
        return "pruned"
    return f"return {format_number(outcome.mean_return)}" + ("" if outcome.is_feasible else ", over the cost limit")
