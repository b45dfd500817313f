"""What a training command returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Result:
    """It can stand wherever a run's path is wanted: `offbeat.load(offbeat.train(...))`."""

    run: Path
    steps: int
    mean_return: float | None
    """Of the latest training episodes, or None if none ended. With several seeds, the mean over them."""
    runs: tuple["Result", ...] = ()
    """With several seeds, each one's result."""

    def __fspath__(self) -> str:
        return str(self.run)
