"""Settings over several tasks: the interquartile mean, with a stratified bootstrap (Agarwal et al., 2021)."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np
from markupsafe import Markup

from offbeat.pages.markup import format_number, section, table, tag
from offbeat.redaction import redacted
from offbeat.reporting.baselines import Baseline
from offbeat.reporting.groups import Group, chosen_settings, groups_by_task, return_metric, varied_names

_RESAMPLES = 2000
_EXPLANATION = (
    "On each task, 0 is the lowest return that a run began with, and 1 is the best controller's or, without one that "
    "is above 0, the best settings'. The interval comes from resampling each task's seeds."
)


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """The mean along the last axis, without the lowest and the highest quarter, each rounded down."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(axis=-1)


def bootstrap_interval(scores_by_task: Sequence[np.ndarray]) -> tuple[float, float] | None:
    """The 95% percentile interval of the interquartile mean. None if any task has a single seed."""
    if min(map(len, scores_by_task)) < 2:
        return None
    rng = np.random.default_rng(0)
    resampled = np.hstack([rng.choice(scores, (_RESAMPLES, len(scores))) for scores in scores_by_task])
    low, high = np.quantile(interquartile_mean(resampled), [0.025, 0.975])
    return float(low), float(high)


def across_tasks_section(groups: Sequence[Group], baselines: Sequence[Baseline]) -> Iterator[Markup]:
    """A table of the settings that were run on every task, if there are several tasks."""
    tasks = groups_by_task(groups)
    scores: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for key, task_groups in tasks.items():
        controllers = [fmean(baseline.returns) for baseline in baselines if baseline.task_key == key]
        for group, group_scores in _normalised_scores(task_groups, controllers):
            scores[json.dumps(chosen_settings(group.runs[0]), sort_keys=True)][key] = group_scores

    complete = {settings: list(by_task.values()) for settings, by_task in scores.items() if len(by_task) == len(tasks)}
    if len(tasks) < 2 or not complete:
        return
    configs = [redacted(json.loads(settings)) for settings in complete]
    rows = []
    for config, scores_by_task in zip(configs, complete.values(), strict=True):
        shown = [f"{name}={json.dumps(config[name])}" for name in varied_names(configs) if name in config]
        label = config["kind"] if len({other["kind"] for other in configs}) > 1 or not shown else ""
        mean, ci95 = float(interquartile_mean(np.hstack(scores_by_task))), bootstrap_interval(scores_by_task)
        interval = "needs more seeds" if ci95 is None else " to ".join(map(format_number, ci95))
        rows.append(
            [label or ", ".join(shown), len(tasks), sum(map(len, scores_by_task)), format_number(mean), interval]
        )
    header = ["Settings", "Tasks", "Runs", "Interquartile mean", "95% interval"]
    yield section("Across tasks", tag("p", _EXPLANATION, class_="quiet"), table(header, rows))


def _normalised_scores(groups: Sequence[Group], controllers: Sequence[float]) -> Iterator[tuple[Group, np.ndarray]]:
    metric = return_metric(groups)
    finals = [np.array(group.final_values(metric)) for group in groups]
    low = min(run.values("mean_return")[0] for group in groups for run in group.runs if "mean_return" in run.curves)
    high = max([value for value in controllers if value > low] or [values.mean() for values in finals])
    for group, values in zip(groups, finals, strict=True):
        yield group, (values - low) / (high - low) if high > low else np.zeros_like(values)
