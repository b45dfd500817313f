"""Groups runs that differ only in their seed, and compares the groups' final returns."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from offbeat.intervals import difference_margin95, margin95
from offbeat.pages.markup import Finding, format_count, format_number
from offbeat.redaction import redacted
from offbeat.reporting.final_evaluation import FinalEvaluation
from offbeat.runs.folder import RunFolder
from offbeat.runs.metrics import Curve, read_curves

# These change how a run is executed or logged, but not what it can be expected to learn.
_NON_HYPERPARAMETERS = {
    "seed",
    "workers",
    "ray",
    "concurrency",
    "retry_seconds",
    "timeout",
    "checkpoint_seconds",
    "tensorboard",
    "info_keys",
    "eval_every",
    "eval_episodes",
    "log_every",
    "compile",
    "logger",
    "final_episodes",
}
_TASK_SETTINGS = ("env_kwargs", "max_episode_steps", "prompts", "reward", "reward_weights", "tools")
FINAL_RETURN = "final_return"
_MAX_LABEL_LENGTH = 60
# Unfinished runs are pooled only if they have at least this fraction of the furthest one's steps.
_MIN_RELATIVE_PROGRESS = 0.9
# In behaviour cloning, a smaller fall in the loss does not reset the patience.
_EARLY_STOPPING_MIN_DELTA = 1e-3


@dataclass(frozen=True)
class Run:
    """A run's settings and logged metrics, as read from its folder."""

    folder: RunFolder
    config: dict[str, Any]
    """The contents of config.json."""
    curves: dict[str, Curve]
    evaluation: FinalEvaluation | None = None
    """Its mean is also the one point of the curve `FINAL_RETURN`."""

    def values(self, metric: str) -> np.ndarray:
        """A metric's logged values. Empty if it was never logged."""
        return self.curves[metric][1] if metric in self.curves else np.empty(0)

    def last(self, metric: str) -> float | None:
        """A metric's final value. For the validation loss that is its minimum, since the best weights are kept."""
        if metric not in self.curves:
            return None
        values = self.values(metric)
        return float(values.min() if metric == "validation_loss" else values[-1])

    def setting(self, name: str) -> Any:
        return self.config["settings"].get(name)

    def number(self, name: str) -> float | None:
        """A numeric setting. None if it is off, absent, or has been edited into something else."""
        value = self.setting(name)
        return value if isinstance(value, int | float) and abs(value) < 1e300 else None

    @property
    def steps(self) -> int:
        return int(self.last("steps") or 0)

    @property
    def has_reached_target_return(self) -> bool:
        target, latest = self.number("stop_at_return"), self.last("mean_return")
        return target is not None and latest is not None and latest >= target

    @property
    def has_stopped_early(self) -> bool:
        """Whether the loss has stopped falling for as long as early stopping allows."""
        patience = int(self.number("patience") or 0)
        losses = self.values("validation_loss" if "validation_loss" in self.curves else "train_loss")
        if not 0 < patience < len(losses):
            return False
        return bool(losses[-patience:].min() >= losses[:-patience].min() - _EARLY_STOPPING_MIN_DELTA)

    @property
    def is_finished(self) -> bool:
        total_steps = self.number("steps")
        has_all_steps = bool(self.curves) and total_steps is not None and self.steps >= total_steps
        return has_all_steps or self.has_reached_target_return or self.has_stopped_early

    @property
    def task_key(self) -> str:
        """A key that is equal for runs whose returns are comparable, as far as names and settings show."""
        parts = [self.config["env_name"], *map(self.setting, _TASK_SETTINGS)]
        return json.dumps([part or None for part in parts], sort_keys=True)


class MeanCurve(NamedTuple):
    """A metric's mean over seeds, with the half-width of its 95% confidence interval."""

    steps: np.ndarray
    mean: np.ndarray
    margin: np.ndarray


@dataclass(frozen=True)
class Group:
    """Runs with the same hyperparameters and different seeds."""

    label: str
    runs: list[Run]
    is_behind: bool = False
    """Whether other seeds with the same hyperparameters have trained for longer."""

    def final_values(self, metric: str) -> list[float]:
        """The final value in each run that logged the metric."""
        return [value for run in self.runs if (value := run.last(metric)) is not None]

    def mean_curve(self, metric: str, max_points: int) -> MeanCurve | None:
        """The mean over the runs that logged the metric, on the range of steps that they share."""
        curves = [run.curves[metric] for run in self.runs if metric in run.curves]
        if not curves:
            return None
        first_step, last_step = max(steps[0] for steps, _ in curves), min(steps[-1] for steps, _ in curves)

        curves = [downsample(curve, max_points) for curve in curves]
        grid = min((steps for steps, _ in curves), key=lambda steps: steps[-1])
        grid = grid[(first_step <= grid) & (grid <= last_step)]
        values = np.array([np.interp(grid, *curve) for curve in curves])
        return MeanCurve(grid, values.mean(axis=0), margin95(values))


def downsample(curve: Curve, max_points: int) -> Curve:
    """Reduce a curve to at most `max_points` points, by averaging consecutive ones."""
    steps, values = curve
    if len(steps) <= max_points:
        return curve
    starts = np.arange(max_points) * len(steps) // max_points
    lengths = np.diff(starts, append=len(steps))
    return np.add.reduceat(steps, starts) / lengths, np.add.reduceat(values, starts) / lengths


def seeds_folder(folder: RunFolder) -> Path | None:
    """The folder that holds this run, if it is one of several seeds there."""
    return folder.path.parent if re.fullmatch(r"seed-\d+", folder.path.name) else None


# Grouping


def read_run(folder: RunFolder) -> Run:
    run = Run(folder, folder.read_config(), read_curves(folder.metrics))
    if (evaluation := FinalEvaluation.read(folder, run.steps)) is None:
        return run
    point = np.array([run.steps], float), np.array([np.mean(evaluation.returns)])
    return replace(run, curves=run.curves | {FINAL_RETURN: point}, evaluation=evaluation)


def return_metric(groups: Iterable[Group]) -> str:
    """What to compare by: the saved policies' returns if every run has one, or else the returns in training."""
    return FINAL_RETURN if all(run.evaluation for group in groups for run in group.runs) else "mean_return"


def chosen_settings(run: Run) -> dict[str, Any]:
    """The algorithm, and those hyperparameters that were not automatic, apart from the task and its budget."""
    left_out = ["env", "steps", "stop_at_return", *_TASK_SETTINGS, *run.config["automatic"]]
    return {name: value for name, value in _hyperparameters(run).items() if name not in left_out}


def group_runs(folders: Sequence[RunFolder]) -> list[Group]:
    """Read the runs, and pool those that differ only in their seed and have made similar progress."""
    experiments: list[list[Run]] = []
    for folder in folders:
        run = read_run(folder)
        for runs in experiments:
            if all(_differ_only_in_seed(run, other) for other in runs):
                runs.append(run)
                break
        else:
            experiments.append([run])

    groups = []
    for label, runs in zip(_make_labels(experiments), experiments, strict=True):
        groups.extend(_split_by_progress(label, runs))
    return groups


def _hyperparameters(run: Run) -> dict[str, Any]:
    settings = {name: value for name, value in run.config["settings"].items() if name not in _NON_HYPERPARAMETERS}
    for name in ("cost_limit", "critic_keys"):  # older runs lack them
        if settings.get(name) in (None, []):
            settings.pop(name, None)
    return {"env": run.config["env_name"], "kind": run.config["kind"], **settings}


def _differ_only_in_seed(run: Run, other: Run) -> bool:
    # Two runs with one seed are not independent samples: they differ in their code, or not at all.
    if run.setting("seed") == other.setting("seed") or _hyperparameters(run) != _hyperparameters(other):
        return False
    if any(run.config.get(key) != other.config.get(key) for key in ("env", "policy", "data")):
        return False
    digest, other_digest = run.config.get("env_identity"), other.config.get("env_identity")
    if digest and other_digest and digest != other_digest:
        return False
    if _has_anonymous_inputs(run) or _has_anonymous_inputs(other):
        are_siblings = run.folder.path.resolve().parent == other.folder.path.resolve().parent
        return are_siblings and _is_named_after_seed(run) and _is_named_after_seed(other)
    return True


def _has_anonymous_inputs(run: Run) -> bool:
    """Whether the run was given a Python object that config.json cannot identify, such as a lambda."""
    config = run.config
    has_env_object = config["env"] is None and config.get("has_env", True) and not config.get("env_identity")
    has_data_in_memory = not config["settings"].get("prompts", True) or not config.get("data", True)

    rewards = run.setting("reward")
    function_names = [*(rewards if isinstance(rewards, list) else ()), run.setting("relabel")]
    has_function_object = any(name is not None and ".py:" not in str(name) for name in function_names)

    network = (config.get("policy") or {}).get("network")
    has_encoder = isinstance(network, dict) and network.get("encoder_width")
    return bool(has_env_object or has_data_in_memory or has_function_object or has_encoder)


def _is_named_after_seed(run: Run) -> bool:
    return run.folder.path.resolve().name.removeprefix("seed-") == str(run.setting("seed"))


def _split_by_progress(label: str, runs: list[Run]) -> list[Group]:
    """One group of the finished runs, then groups of unfinished ones, each cut to the steps that all have reached."""
    finished = [run for run in runs if run.is_finished]
    groups = [Group(label, finished)] if finished else []

    remaining = [run for run in runs if not run.is_finished]
    while remaining:
        furthest = max(run.steps for run in remaining)
        min_steps = _MIN_RELATIVE_PROGRESS * furthest if furthest >= 0 else -np.inf
        members = [run for run in remaining if run.steps >= min_steps]
        remaining = [run for run in remaining if run.steps < min_steps]

        common_steps = min(run.steps for run in members)
        if len(members) > 1:
            members = [_truncate(run, common_steps) for run in members]
        if groups:
            progress = f"unfinished at {format_count(common_steps, 'step')}" if common_steps else "not begun"
            groups.append(Group(f"{label}, {progress}", members, is_behind=True))
        else:
            groups.append(Group(label, members))
    return groups


def _truncate(run: Run, last_step: int) -> Run:
    curves = {}
    for metric, (steps, values) in run.curves.items():
        if count := int(np.searchsorted(steps, last_step, side="right")):
            curves[metric] = steps[:count], values[:count]
    return replace(run, curves=curves)


# Labels


def varied_names(configs: Sequence[dict[str, Any]]) -> list[str]:
    """The settings that are not the same in all of `configs`."""
    names = dict.fromkeys(name for config in configs for name in config)
    return [name for name in names if any(config.get(name) != configs[0].get(name) for config in configs)]


def _make_labels(experiments: list[list[Run]]) -> list[str]:
    """Label each set of seeds with the hyperparameters that distinguish it or, if they are many, with its folder."""
    configs = [_hyperparameters(runs[0]) for runs in experiments]
    varied = varied_names(configs)

    labels = [_hyperparameter_label(redacted(config), varied) for config in configs]
    if len(experiments) > 1 and max(map(len, labels)) > _MAX_LABEL_LENGTH:
        labels = [_folder_label(runs) for runs in experiments]
    return [
        label if labels.count(label) == 1 else f"{label} in {_folder_label(runs)}"
        for label, runs in zip(labels, experiments, strict=True)
    ]


def _hyperparameter_label(config: dict[str, Any], varied: list[str]) -> str:
    def repeats_actor_setting(name: str) -> bool:
        actor_name = name.removeprefix("critic_")
        return actor_name != name and actor_name in varied and config.get(actor_name) == config[name]

    shown = [name for name in varied if name in config and not repeats_actor_setting(name)]
    # With another environment or method, many automatic settings differ too, and would only be noise.
    if not shown or (("env" in shown or "kind" in shown) and len(shown) > 4):
        return ", ".join(str(config[name]) for name in ("env", "kind", "steps") if name == "env" or name in shown)
    return ", ".join(
        config[name] if name == "env" else f"{name}={json.dumps(config[name], ensure_ascii=False)}" for name in shown
    )


def _folder_label(runs: list[Run]) -> str:
    folder = runs[0].folder
    parent = seeds_folder(folder) if len(runs) > 1 else None
    return str(parent or folder.path)


# Comparison


def compare_groups(groups: Sequence[Group], method_caveats: Callable[[Group], Iterable[str]]) -> list[Finding]:
    """For each task, test whether the group with the highest final return is significantly ahead of the second."""
    findings = []
    for task_groups in groups_by_task(groups).values():
        if len(task_groups) > 1:
            metric = return_metric(task_groups)
            best, second, *_ = sorted(task_groups, key=lambda group: -np.mean(group.final_values(metric)))
            caveats = _comparison_caveats(best, second, method_caveats if metric != FINAL_RETURN else lambda group: ())
            findings.append(_compare_pair(best, second, metric, caveats))
    return findings


def groups_by_task(groups: Sequence[Group]) -> dict[str, list[Group]]:
    """The groups whose final returns can be compared, by `Run.task_key`."""
    by_task: dict[str, list[Group]] = {}
    for group in groups:
        run = group.runs[0]
        # A relabelled run logs the return of a reward that it does not optimise.
        if group.final_values("mean_return") and not group.is_behind and not run.setting("relabel"):
            by_task.setdefault(run.task_key, []).append(group)
    return by_task


def _compare_pair(best: Group, second: Group, metric: str, caveats: list[str]) -> Finding:
    """Compare final returns by Welch's 95% confidence interval for the difference of their means."""
    best_returns, second_returns = best.final_values(metric), second.final_values(metric)
    difference = float(np.mean(best_returns) - np.mean(second_returns))
    if difference == 0:
        return Finding("note", "No clear winner.", f"[{best.label}] and [{second.label}] have the same final return.")

    margin = difference_margin95(best_returns, second_returns)
    lead = f"[{best.label}] leads [{second.label}] by {format_number(difference)}"
    if np.isnan(margin):
        labels = [f"[{group.label}]" for group in (best, second) if len(group.final_values(metric)) < 2]
        detail = f"{lead}, which may be luck. An interval needs more seeds of {' and '.join(labels)}."
        return Finding("note", "Too few seeds to compare.", " ".join([detail, *caveats]))
    lead += f" ± {format_number(margin)}"
    if difference > margin:
        return Finding("good", "One setting is clearly ahead.", " ".join([f"{lead}.", *caveats]))
    return Finding("note", "No clear winner.", " ".join([f"{lead}, which seeds alone could explain.", *caveats]))


def _comparison_caveats(best: Group, second: Group, method_caveats: Callable[[Group], Iterable[str]]) -> list[str]:
    caveats = []
    for group in (best, second):
        run = group.runs[0]
        if not run.is_finished and run.number("steps") is not None:
            caveats.append(f"[{group.label}] is unfinished, at {format_count(run.steps, 'step')}.")
        caveats.extend(method_caveats(group))

    digest, other_digest = (group.runs[0].config.get("env_identity") for group in (best, second))
    if digest and other_digest and digest != other_digest:
        caveats.append("Their environments share a name, but may not be the same.")
    return caveats
