"""What a training command returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Result:
    """How a run did. It can stand wherever a run's path is wanted: `offbeat.load(offbeat.train(...))`."""

    run: Path
    steps: int
    mean_return: float | None
    """The saved policy's on fresh episodes or, where those do not fit, that of the latest training episodes.

    None if no episode ended. With several seeds, the mean over them.
    """
    runs: tuple["Result", ...] = ()
    """With several seeds, each one's result."""
    details: dict[str, Any] = field(default_factory=dict)
    """What only this method reports."""
    ci95: tuple[float, float] | None = None
    """The 95% interval of `mean_return`, if that is of fresh episodes or of several seeds."""

    def __fspath__(self) -> str:
        return str(self.run)
