"""A run's `evaluation.json`: how its saved policy did on fresh episodes when the run ended."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from offbeat import storage
from offbeat.intervals import interval95
from offbeat.pages.markup import Finding, format_count, format_interval, format_number
from offbeat.runs.folder import RunFolder

UNMET_COST_LIMIT = "The cost limit was not met"


@dataclass(frozen=True)
class FinalEvaluation:
    steps: int
    """The run's count when it was made."""
    seed: int
    """Episode i began from the seed `seed + i`."""
    returns: list[float]
    costs: list[float] | None = None
    """With a cost limit, each episode's sum of `info["cost"]`."""
    cut_off_at: int | None = None
    """The length at which episodes were cut off, if any was."""

    def write(self, folder: RunFolder) -> None:
        storage.write_atomically(folder.evaluation, json.dumps(asdict(self)).encode())

    @staticmethod
    def read(folder: RunFolder, steps: int) -> "FinalEvaluation | None":
        """None unless the run has a usable one from this step. It can always be made again."""
        with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
            evaluation = FinalEvaluation(**json.loads(folder.evaluation.read_bytes()))
            if evaluation.steps == steps and interval95(evaluation.returns) is not None:
                return evaluation
        return None

    def cost_details(self, limit: float) -> dict[str, Any]:
        """The cost's entries in a result's details."""
        costs = self.costs or [0.0]
        return cost_details(limit, fmean(costs), interval95(costs))


def cost_details(limit: float, mean_cost: float | None, ci95: tuple[float, float] | None = None) -> dict[str, Any]:
    is_met = mean_cost is not None and mean_cost <= limit
    return {"cost_limit": limit, "mean_cost": mean_cost, "cost_ci95": ci95, "cost_limit_met": is_met}


def cost_finding(details: Mapping[str, Any]) -> Finding:
    """Put `cost_details` into words."""
    limit, mean_cost, ci95 = details["cost_limit"], details["mean_cost"], details["cost_ci95"]
    if mean_cost is None:
        return Finding("problem", "The cost limit could not be checked.", "No episode ended.")
    whose = "Training episodes cost" if ci95 is None else "The saved policy's episodes cost"
    detail = f"{whose} {format_interval(mean_cost, ci95)} on average, against a limit of {format_number(limit)}."
    if details["cost_limit_met"]:
        return Finding("good", "The cost limit was met.", detail)
    if ci95 is not None and ci95[0] <= limit:
        return Finding("problem", f"{UNMET_COST_LIMIT}, though chance could explain that.", detail)
    return Finding("problem", f"{UNMET_COST_LIMIT}.", f"{detail} Train for longer, or check that it can be.")


def describe_episodes(episodes: int, cut_off_at: int | None) -> str:
    text = format_count(episodes, "fresh episode")
    return text if cut_off_at is None else f"{text} of at most {cut_off_at:,} steps"
