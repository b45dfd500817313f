"""Runs, grouped by their settings, so that those differing only in the seed are pooled."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from offbeat.intervals import margin95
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


@dataclass(frozen=True)
class Group:
    label: str
    runs: list[Run]

    def finals(self, metric: str) -> list[float]:
        return [value for run in self.runs if (value := run.last(metric)) is not None]

    def pooled(self, metric: str, points: int) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """Steps, the mean over the runs that got that far, and its 95% margin."""
        curves = [thinned(run.curves[metric], points) for run in self.runs if metric in run.curves]
        if not curves:
            return None
        steps = max((steps for steps, _ in curves), key=lambda steps: steps[-1])
        slack = np.diff(steps).max(initial=0)  # seeds do not log at quite the same steps
        values = np.array([np.interp(steps, *curve) for curve in curves])
        present = np.array([steps <= own[-1] + slack for own, _ in curves])
        columns = [column[there] for column, there in zip(values.T, present.T, strict=True)]
        return (
            steps,
            np.array([column.mean() for column in columns]),
            np.array([margin95(c) for c in columns]),
        )


def group_runs(folders: Sequence[RunFolder]) -> list[Group]:
    """Each group is labelled with the settings that set it apart, or if they are many, with its folder."""
    groups: list[list[Run]] = []
    for folder in folders:
        run = Run(folder, folder.read_config(), read_curves(folder.metrics))
        group = next((group for group in groups if all(_is_another_seed(run, other) for other in group)), None)
        if group is None:
            groups.append([run])
        else:
            group.append(run)
    identities = [_identity(runs[0]) for runs in groups]
    names = dict.fromkeys(name for identity in identities for name in identity)
    differing = [name for name in names if any(other.get(name) != identities[0].get(name) for other in identities)]
    labels = [_label(runs[0], differing) for runs in groups]
    if max(map(len, labels)) > _LONGEST_LABEL and len(groups) > 1:
        labels = list(map(_folder_of, groups))
    return [
        Group(label if labels.count(label) == 1 else f"{label} in {runs[0].folder.path}", _begun(runs))
        for label, runs in zip(labels, groups, strict=True)
    ]


def _is_another_seed(run: Run, other: Run) -> bool:
    """Two runs with one seed are no independent samples: they differ in their code, or not at all."""
    is_same_task = all(run.record.get(key) == other.record.get(key) for key in ("env", "policy", "data"))
    has_own_seed = run.record["settings"].get("seed") != other.record["settings"].get("seed")
    return is_same_task and has_own_seed and _identity(run) == _identity(other)


def _folder_of(runs: list[Run]) -> str:
    first = runs[0].folder.path
    return str(first.parent if len(runs) > 1 and first.name.startswith("seed-") else first)


def _begun(runs: list[Run]) -> list[Run]:
    return [run for run in runs if run.curves] or runs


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
    own = _identity(run)
    # A critic's setting that merely follows the actor's says nothing new.
    shown = [name for name in differing if name in own and not _echoes(name, own, differing)]
    if not shown or ({"env", "kind"} & set(shown) and len(shown) > 4):
        return ", ".join(str(own[name]) for name in ("env", "kind", "steps") if name == "env" or name in shown)
    return ", ".join(own[name] if name == "env" else f"{name}={json.dumps(own[name])}" for name in shown)


def _echoes(name: str, own: dict[str, Any], differing: list[str]) -> bool:
    followed = name.removeprefix("critic_")
    return followed != name and followed in differing and own.get(followed) == own[name]
