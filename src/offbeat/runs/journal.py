"""What every training loop runs inside: metrics, timings, progress, signals, and when to save and to stop.

`metrics.jsonl` reaches the disk before each checkpoint, and resuming cuts it back to that step. The rows
after it came from updates that were lost, so none is repeated and none is missing.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import orjson

from offbeat import storage
from offbeat.runs.config import RunConfig
from offbeat.runs.folder import RunFolder
from offbeat.runs.interrupts import held_interrupts
from offbeat.runs.metrics import keep_rows_up_to
from offbeat.runs.progress import progress_display
from offbeat.storage import Tensors

Row = dict[str, Any]
Callback = Callable[[Row], object]

LARGEST_SHARE_FOR_SAVING = 0.05


@dataclass(frozen=True)
class Watch:
    """How the caller follows a run. None of it affects the result, and none of it is saved."""

    callback: Callback | None = None
    progress: bool = True

    def asks_to_stop(self, row: Row) -> bool:
        answer = None if self.callback is None else self.callback(row)
        return answer is False or answer is np.False_


class Journal:
    """While it is open, a signal is held back until the loop is `waiting`, or asks whether it `goes_on`."""

    def __init__(
        self, folder: RunFolder, config: RunConfig, total: int, saved: Mapping[str, Any], watch: Watch
    ) -> None:
        self.steps: int = saved.get("steps", 0)
        self.columns: set[str] = set()
        self.is_whole = True
        """False while the learner is ahead of the metrics: a checkpoint then would not be a state of the run."""
        self._saved_at, self._seconds_to_save = time.monotonic(), 0.0
        self._logged_at = self._saved_at
        self._folder, self._config, self._watch = folder, config, watch
        self._started = self._saved_at - saved.get("seconds", 0.0)
        self._timings: dict[str, float] = {}
        self._has_rows: bool = saved.get("has_rows", self.steps > 0)
        keep_rows_up_to(folder.metrics, self.steps if self._has_rows else None)
        with contextlib.ExitStack() as stack, storage.writing(folder.metrics):
            self._file = stack.enter_context(folder.metrics.open("ab", buffering=0))
            self._listeners = []
            if watch.progress and total:
                self._listeners.append(stack.enter_context(progress_display(str(folder.path), self.steps, total)))
            if config.tensorboard:
                from offbeat.runs.board import event_writer

                self._listeners.append(stack.enter_context(event_writer(folder.path / "tensorboard", self.steps)))
            self.interrupts = stack.enter_context(held_interrupts())
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: Any) -> None:
        self._stack.__exit__(*details)

    @contextlib.contextmanager
    def saving(self, save: Callable[[], None]) -> Iterator[None]:
        """`save` is called whenever it is due, and however the block ends."""
        self._save = save
        try:
            yield
        finally:
            if self.is_whole:
                save()

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Add the block's duration to the next row."""
        start = time.monotonic()
        yield
        self._timings[name] = self._timings.get(name, 0.0) + time.monotonic() - start

    @contextlib.contextmanager
    def waiting(self, name: str) -> Iterator[None]:
        """Like `timing`, for work that can be dropped at any moment."""
        with self.interrupts.allowed(), self.timing(name):
            yield

    def begin_row(self, steps: int) -> Row:
        """The row for an update of `steps` more steps, to be filled in and given to `end_row`."""
        self.is_whole = False
        return {"steps": self.steps + steps}

    @contextlib.contextmanager
    def ending(self, row: Row) -> Iterator[None]:
        """End the row even if the block, such as an evaluation, fails: the update that it tells of is kept."""
        try:
            yield
        finally:
            self.end_row(row)

    def goes_on(self, row: Row) -> bool:
        """After each row: save if that is due, and let the callback or a signal stop the run."""
        self.save_if_due()
        with self.interrupts.allowed():
            return not self._watch.asks_to_stop(row)

    def passes_multiple(self, interval: int, row: Row) -> bool:
        return row["steps"] // interval > self.steps // interval

    def is_row_overdue(self) -> bool:
        """A checkpoint follows only a row, so a loop that is free to end one should now."""
        return 0 < self._config.checkpoint_seconds <= time.monotonic() - self._logged_at

    def checkpoint(self, tensors: Tensors, header: Mapping[str, Any]) -> None:
        with storage.writing(self._folder.metrics):
            os.fsync(self._file.fileno())
        own = {"kind": "checkpoint", "steps": self.steps, "seconds": time.monotonic() - self._started}
        header = {**own, "has_rows": self._has_rows, **header}
        storage.save_tensors(self._folder.checkpoint, tensors, header, backup=self._folder.previous_checkpoint)

    def save_if_due(self) -> None:
        """A large checkpoint is saved less often than asked, to keep to its share of the time, unless 0 is asked."""
        start, seconds = time.monotonic(), self._config.checkpoint_seconds
        if not seconds or start - self._saved_at >= max(seconds, self._seconds_to_save / LARGEST_SHARE_FOR_SAVING):
            self._save()
            self._saved_at = time.monotonic()
            self._seconds_to_save = self._saved_at - start

    def end_row(self, row: Row) -> None:
        row |= self._timings | {"seconds": time.monotonic() - self._started}
        line = orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
        with storage.writing(self._folder.metrics):
            while line:
                line = line[self._file.write(line) :]
        self.steps, self._timings, self.is_whole = row["steps"], {}, True
        self._has_rows, self._logged_at = True, time.monotonic()
        self.columns.update(row)
        for listener in self._listeners:
            listener(row)
