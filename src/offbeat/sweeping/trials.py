"""A sweep's folder, and its record of trials."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from offbeat import settings, storage
from offbeat.errors import InputError
from offbeat.runs.folder import RunFolder


@dataclass(frozen=True)
class Outcome:
    """How one run of a sweep ended."""

    state: Literal["complete", "pruned", "failed"]
    mean_return: float | None = None
    """The saved policy's, on fresh episodes if they fit."""
    is_feasible: bool = True
    """False if it missed a cost limit."""
    milestones: list[float | None] = field(default_factory=list)
    """Its training return at each share of the run where trials are pruned, as far as it got."""
    error: str = ""

    @property
    def score(self) -> float | None:
        """What trials are ranked by. None for one that cannot win."""
        return self.mean_return if self.state == "complete" and self.is_feasible else None


@dataclass
class Trial:
    """A set of settings. Trial 0 has none, and so is the defaults."""

    number: int
    settings: dict[str, Any]
    outcome: Outcome | None = None
    reruns: dict[str, Outcome] = field(default_factory=dict)
    """A finalist's runs, by seed."""


@dataclass(frozen=True)
class SweepFolder(RunFolder):
    """Its `config` is like a run's, and so has the same relative paths, trust and privacy."""

    @property
    def config(self) -> Path:
        return self.path / "sweep.json"

    @property
    def trials(self) -> Path:
        return self.path / "trials.json"

    @property
    def best_settings(self) -> Path:
        return self.path / "best.toml"

    def run_path(self, trial: Trial, fresh_seed: int | None = None) -> Path:
        if fresh_seed is None:
            return self.path / f"trial-{trial.number}"
        return self.path / f"finalist-{trial.number}" / f"seed-{fresh_seed}"

    def write_trials(self, trials: list[Trial]) -> None:
        storage.write_atomically(self.trials, json.dumps(list(map(asdict, trials)), indent=1).encode())

    def read_trials(self) -> list[Trial]:
        if not self.trials.exists():
            return []
        text = settings.read_text(self.trials)
        try:
            return [
                Trial(
                    int(record["number"]),
                    dict(record["settings"]),
                    record["outcome"] and Outcome(**record["outcome"]),
                    {seed: Outcome(**outcome) for seed, outcome in record["reruns"].items()},
                )
                for record in json.loads(text)
            ]
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise InputError(f"{self.trials} is damaged ({error!r}). Restore it from a copy.") from error
