"""Runs, grouped by their settings, so that those differing only in the seed are pooled."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from offbeat.intervals import margin95
from offbeat.pages.markup import format_count
from offbeat.redaction import redacted
from offbeat.runs.folder import RunFolder
from offbeat.runs.metrics import Curve, read_curves

# These change how a run is carried out or watched, but not what it can be expected to learn.
_INCIDENTAL = {
    "seed",
    "workers",
    "ray",
    "timeout",
    "checkpoint_seconds",
    "tensorboard",
    "info_keys",
    "eval_every",
    "eval_episodes",
    "log_every",
    "compile",
}
_LONGEST_LABEL = 60
# A run that is unfinished is pooled only with others that are unfinished and about as far on.
_SHARE_OF_THE_FURTHEST = 0.9
# Cloning's patience counts the rounds in which the loss fell by less than this.
_SMALLEST_PROGRESS = 1e-3
_TASK_SETTINGS = ("env_kwargs", "max_episode_steps", "prompts", "reward", "reward_weights")


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    record: dict[str, Any]
    """Its config.json."""
    curves: dict[str, Curve]

    def values(self, metric: str) -> np.ndarray:
        return self.curves[metric][1] if metric in self.curves else np.empty(0)

    def last(self, metric: str) -> float | None:
        if metric not in self.curves:
            return None
        # A clone keeps its best weights, so its lowest loss is the one that it ends with.
        return float(self.values(metric).min() if metric == "validation_loss" else self.values(metric)[-1])

    def setting(self, name: str) -> Any:
        return self.record["settings"].get(name)

    def number(self, name: str) -> float | None:
        """A setting that is a number. None if it is off, absent, or has been edited into something else."""
        value = self.setting(name)
        return value if isinstance(value, int | float) and abs(value) < 1e300 else None

    @property
    def steps(self) -> int:
        return int(self.last("steps") or 0)

    @property
    def has_reached_its_target(self) -> bool:
        target, latest = self.number("stop_at_return"), self.last("mean_return")
        return target is not None and latest is not None and latest >= target

    @property
    def has_run_out_of_patience(self) -> bool:
        patience = int(self.number("patience") or 0)
        losses = self.values("validation_loss" if "validation_loss" in self.curves else "train_loss")
        if not 0 < patience < len(losses):
            return False
        return bool(losses[-patience:].min() >= losses[:-patience].min() - _SMALLEST_PROGRESS)

    @property
    def is_finished(self) -> bool:
        total = self.number("steps")
        has_all_steps = bool(self.curves) and total is not None and self.steps >= total
        return has_all_steps or self.has_reached_its_target or self.has_run_out_of_patience

    @property
    def task(self) -> str:
        """Equal for runs whose returns can be compared, as far as names and settings tell."""
        described = [self.record["env_name"], *map(self.setting, _TASK_SETTINGS)]
        return json.dumps([part or None for part in described], sort_keys=True)


@dataclass(frozen=True)
class Group:
    label: str
    runs: list[Run]
    is_behind: bool = False
    """Whether other seeds of the same settings got further."""

    def finals(self, metric: str) -> list[float]:
        return [value for run in self.runs if (value := run.last(metric)) is not None]

    def pooled(self, metric: str, points: int) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """The steps that every run with this metric has logged, the mean there, and its 95% margin."""
        curves = [run.curves[metric] for run in self.runs if metric in run.curves]
        if not curves:
            return None
        first, last = max(steps[0] for steps, _ in curves), min(steps[-1] for steps, _ in curves)
        curves = [thinned(curve, points) for curve in curves]
        steps = min((steps for steps, _ in curves), key=lambda steps: steps[-1])
        steps = steps[(first <= steps) & (steps <= last)]
        values = np.array([np.interp(steps, *curve) for curve in curves])
        return steps, values.mean(axis=0), margin95(values)


def group_runs(folders: Sequence[RunFolder]) -> list[Group]:
    """Each group is labelled with the settings that set it apart, or if they are many, with its folder."""
    alike: list[list[Run]] = []
    for folder in folders:
        run = Run(folder, folder.read_config(), read_curves(folder.metrics))
        runs = next((runs for runs in alike if all(_is_another_seed(run, other) for other in runs)), None)
        if runs is None:
            alike.append([run])
        else:
            runs.append(run)
    return [group for label, runs in zip(_labels(alike), alike, strict=True) for group in _by_progress(label, runs)]


def seeds_folder(folder: RunFolder) -> Path | None:
    """The folder that holds this run, if it is one of several seeds there."""
    return folder.path.parent if re.fullmatch(r"seed-\d+", folder.path.name) else None


def _labels(alike: list[list[Run]]) -> list[str]:
    identities = [_identity(runs[0]) for runs in alike]
    names = dict.fromkeys(name for identity in identities for name in identity)
    differing = [name for name in names if any(other.get(name) != identities[0].get(name) for other in identities)]
    labels = [_label(runs[0], differing) for runs in alike]
    if max(map(len, labels)) > _LONGEST_LABEL and len(alike) > 1:
        labels = list(map(_folder_of, alike))
    return [
        label if labels.count(label) == 1 else f"{label} in {_folder_of(runs)}"
        for label, runs in zip(labels, alike, strict=True)
    ]


def _by_progress(label: str, runs: list[Run]) -> list[Group]:
    """The finished seeds, then the others by how far they got, each cut to the steps that its group has reached."""
    finished = [run for run in runs if run.is_finished]
    groups = [Group(label, finished)] if finished else []
    left = [run for run in runs if not run.is_finished]
    while left:
        least = _SHARE_OF_THE_FURTHEST * max(max(run.steps for run in left), 0)
        pooled = [run for run in left if run.steps >= least] or left
        left = [run for run in left if not any(run is other for other in pooled)]
        steps = min(run.steps for run in pooled)
        progress = f"unfinished at {format_count(steps, 'step')}" if steps else "not begun"
        cut = [_up_to(run, steps) for run in pooled] if len(pooled) > 1 else pooled
        groups.append(Group(f"{label}, {progress}" if groups else label, cut, is_behind=bool(groups)))
    return groups


def _up_to(run: Run, last_step: int) -> Run:
    curves = {}
    for name, (steps, values) in run.curves.items():
        if count := int(np.searchsorted(steps, last_step, side="right")):
            curves[name] = steps[:count], values[:count]
    return replace(run, curves=curves)


def _is_another_seed(run: Run, other: Run) -> bool:
    """Two runs with one seed are no independent samples: they differ in their code, or not at all."""
    if run.setting("seed") == other.setting("seed") or _identity(run) != _identity(other):
        return False
    if any(run.record.get(key) != other.record.get(key) for key in ("env", "policy", "data")):
        return False
    digests = run.record.get("env_identity"), other.record.get("env_identity")
    if all(digests) and digests[0] != digests[1]:
        return False
    if _has_unnamed_inputs(run) or _has_unnamed_inputs(other):
        return _is_named_for_its_seed(run) and _is_named_for_its_seed(other) and _home(run) == _home(other)
    return True


def _has_unnamed_inputs(run: Run) -> bool:
    """Whether it was given a Python object that its config.json cannot tell from another, such as a lambda."""
    record = run.record
    has_env_object = record["env"] is None and record.get("has_env", True) and not record.get("env_identity")
    has_data_in_memory = not record["settings"].get("prompts", True) or not record.get("data", True)
    rewards = run.setting("reward")
    functions = [*(rewards if isinstance(rewards, list) else ()), run.setting("relabel")]
    has_function_object = any(name is not None and ".py:" not in str(name) for name in functions)
    network = (record.get("policy") or {}).get("network")
    has_encoder = isinstance(network, dict) and network.get("encoder_width")
    return bool(has_env_object or has_data_in_memory or has_function_object or has_encoder)


def _is_named_for_its_seed(run: Run) -> bool:
    return run.folder.path.resolve().name.removeprefix("seed-") == str(run.setting("seed"))


def _home(run: Run) -> Path:
    return run.folder.path.resolve().parent


def _folder_of(runs: list[Run]) -> str:
    first = runs[0].folder
    return str((len(runs) > 1 and seeds_folder(first)) or first.path)


def thinned(curve: Curve, points: int) -> Curve:
    """Means over consecutive stretches of rows, if there are more rows than `points`."""
    steps, values = curve
    if len(steps) <= points:
        return curve
    starts = np.arange(points) * len(steps) // points
    lengths = np.diff(starts, append=len(steps))
    return np.add.reduceat(steps, starts) / lengths, np.add.reduceat(values, starts) / lengths


def _identity(run: Run) -> dict[str, Any]:
    settings = {name: value for name, value in run.record["settings"].items() if name not in _INCIDENTAL}
    return {"env": run.record["env_name"], "kind": run.record["kind"], **settings}


def _label(run: Run, differing: list[str]) -> str:
    own = redacted(_identity(run))
    # A critic's setting that merely follows the actor's says nothing new.
    shown = [name for name in differing if name in own and not _echoes(name, own, differing)]
    if not shown or ({"env", "kind"} & set(shown) and len(shown) > 4):
        return ", ".join(str(own[name]) for name in ("env", "kind", "steps") if name == "env" or name in shown)
    return ", ".join(
        own[name] if name == "env" else f"{name}={json.dumps(own[name], ensure_ascii=False)}" for name in shown
    )


def _echoes(name: str, own: dict[str, Any], differing: list[str]) -> bool:
    followed = name.removeprefix("critic_")
    return followed != name and followed in differing and own.get(followed) == own[name]
