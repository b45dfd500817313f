"""What an off-policy evaluation returns."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

Interval = tuple[float, float]


@dataclass(frozen=True)
class EstimatorResult:
    value: float
    ci95: Interval | None
    difference_ci95: Interval | None
    """Of the value less the logger's."""
    problem: str | None
    """Why it is not to be trusted, if it is not."""


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A policy's mean return for an episode, discounted by `gamma`. `value` is None if the data supports no figure."""

    value: float | None
    ci95: Interval | None
    estimator: str | None
    """Which of the `estimators` gave the value."""
    logged_value: float
    logged_ci95: Interval | None
    difference: float | None
    difference_ci95: Interval | None
    reason: str | None
    """Why there is no value."""
    gamma: float
    horizon: int | None
    episodes: int
    estimators: dict[str, EstimatorResult]
    diagnostics: dict[str, Any]
    caveats: list[str] = field(default_factory=list)
    report: Path | None = None

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Estimate":
        """The inverse of `dataclasses.asdict`."""
        estimators = {name: EstimatorResult(**result) for name, result in stored["estimators"].items()}
        return replace(Estimate(**stored), estimators=estimators)
