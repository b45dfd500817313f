"""The interface between a method's training loop and the runner that drives it."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from offbeat.ranks import ALONE, Ranks
from offbeat.runs.folder import Checkpoint, RunFolder
from offbeat.runs.metrics import Metrics
from offbeat.runs.result import Result
from offbeat.training.interrupts import Interrupts


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """When the runner logs and evaluates, in the unit of `Trainer.steps`."""

    total_steps: int
    log_every: int = 1
    eval_every: int = 0
    """0 means no periodic evaluation."""
    eval_at_start: bool = False
    eval_at_end: bool = False


class SavablePolicy(Protocol):
    def save(self, path: Path, provenance: Mapping[str, Any]) -> None: ...


class EvalResult(NamedTuple):
    metrics: Metrics
    candidate: SavablePolicy | None = None
    """The policy to keep as best.safetensors, if `metrics["eval_return"]` is the run's highest so far."""


class Trainer(Protocol):
    """A method's training loop, with the state that it changes. `offbeat.training.runner.run` drives it.

    For a callback, it may also have `policy()`, which returns the current one, and `call_envs(EnvCall)`.
    """

    schedule: Schedule

    @property
    def steps(self) -> int:
        """The progress so far: transitions, or optimiser steps."""

    @property
    def is_finished(self) -> bool: ...

    def train(self) -> Generator[None]:
        """Train until finished, yielding after each iteration. There the runner may log, evaluate, save or stop."""

    def metrics(self) -> Metrics | None:
        """The metrics of the iterations since the last call, or None if they are not to be logged yet."""

    def evaluate(self) -> EvalResult:
        """Score the current policy. A signal may cut this short."""

    def checkpoint(self) -> Checkpoint:
        """Write out any logs that the trainer keeps, and return all that it needs to resume."""

    def save_policy(self) -> None:
        """Write policy.safetensors, and anything else that follows from the checkpoint that was just saved."""

    def finish(self) -> Result:
        """Called once the run has finished or the callback has stopped it, after a checkpoint."""


class Shards(Protocol):
    """State that is split among the ranks, so that the first cannot save it alone."""

    is_gathered: bool
    """Whether the first rank has all of the current state."""

    def gather(self) -> None:
        """Every rank must call it."""


class RunContext:
    """What the runner lends a trainer: the run's folder, and blocks that say which phase the loop is in.

    Outside `collecting` and `interrupts.allowed`, a signal waits for the trainer's next yield.
    """

    def __init__(
        self,
        folder: RunFolder,
        resources: contextlib.ExitStack,
        *,
        show_progress: bool,
        ranks: Ranks = ALONE,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.folder, self.ranks = folder, ranks
        """Only the first rank may write in the folder."""
        self.metadata: dict[str, Any] = folder.read_config()["metadata"] if metadata is None else dict(metadata)
        """The user's, to be kept in each policy file."""
        self.resources = resources
        """Closed after the last checkpoint, since closing a simulator can hang."""
        self.show_progress = show_progress
        self.interrupts = Interrupts(waits_for_others=ranks.count > 1)
        self.phase_seconds: dict[str, float] = defaultdict(float)
        """Since the last row of metrics."""
        self.is_consistent = True
        """False inside `changing_state`, and for good if that block fails."""
        self.has_unsaved_changes = True
        self.shards: Shards | None = None
        """Set by a trainer whose state is split among the ranks."""

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """For gathering data, which a signal may cut short at any moment."""
        with self.interrupts.allowed(), self.timed("collect"):
            yield

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """For an update of the weights and the counters."""
        with self.changing_state(), self.timed("update"):
            yield

    @contextlib.contextmanager
    def changing_state(self) -> Iterator[None]:
        """For a change that must be saved whole or not at all. If the block fails, the last checkpoint stays."""
        self.is_consistent, self.has_unsaved_changes = False, True
        yield
        self.is_consistent = True

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Add the block's duration to the metric `PHASE_seconds`."""
        start = time.monotonic()
        yield
        self.phase_seconds[f"{phase}_seconds"] += time.monotonic() - start


TrainerFactory = Callable[[RunContext, Checkpoint | None], Trainer]
"""Makes a trainer that continues from the checkpoint, or a fresh one if there is none."""
