"""The running record of a run: metrics, timings and progress, kept in step with the checkpoint.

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
from offbeat.runs.folder import RunFolder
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
    def __init__(
        self, folder: RunFolder, total: int, saved: Mapping[str, Any], watch: Watch, tensorboard: bool
    ) -> None:
        self.steps: int = saved.get("steps", 0)
        self.columns: set[str] = set()
        self.is_whole = True
        """False while the learner is ahead of the metrics: a checkpoint then would not be a state of the run."""
        self._saved_at, self._seconds_to_save = time.monotonic(), 0.0
        self._folder = folder
        self._started = self._saved_at - saved.get("seconds", 0.0)
        self._timings: dict[str, float] = {}
        self._has_rows: bool = saved.get("has_rows", self.steps > 0)
        keep_rows_up_to(folder.metrics, self.steps if self._has_rows else None)
        with contextlib.ExitStack() as stack, storage.writing(folder.metrics):
            self._file = stack.enter_context(folder.metrics.open("ab", buffering=0))
            self._listeners = []
            if watch.progress:
                self._listeners.append(stack.enter_context(progress_display(str(folder.path), self.steps, total)))
            if tensorboard:
                from offbeat.runs.board import event_writer

                self._listeners.append(stack.enter_context(event_writer(folder.path / "tensorboard", self.steps)))
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Add the block's duration to the next row."""
        start = time.monotonic()
        yield
        self._timings[name] = self._timings.get(name, 0.0) + time.monotonic() - start

    def begin_row(self, steps: int) -> Row:
        """The row for an update of `steps` more steps, to be filled in and given to `end_row`."""
        self.is_whole = False
        return {"steps": self.steps + steps}

    def passes_multiple(self, interval: int, row: Row) -> bool:
        return row["steps"] // interval > self.steps // interval

    def checkpoint(self, tensors: Tensors, header: Mapping[str, Any]) -> None:
        with storage.writing(self._folder.metrics):
            os.fsync(self._file.fileno())
        own = {"kind": "checkpoint", "steps": self.steps, "seconds": time.monotonic() - self._started}
        storage.save_tensors(self._folder.checkpoint, tensors, {**own, "has_rows": self._has_rows, **header})

    def save_if_due(self, seconds: float, save: Callable[[], None]) -> None:
        """A large checkpoint is saved less often than asked, to keep to its share of the time, unless 0 is asked."""
        start = time.monotonic()
        if not seconds or start - self._saved_at >= max(seconds, self._seconds_to_save / LARGEST_SHARE_FOR_SAVING):
            save()
            self._saved_at = time.monotonic()
            self._seconds_to_save = self._saved_at - start

    def end_row(self, row: Row) -> None:
        row |= self._timings | {"seconds": time.monotonic() - self._started}
        line = orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
        with storage.writing(self._folder.metrics):
            while line:
                line = line[self._file.write(line) :]
        self.steps, self._timings, self.is_whole = row["steps"], {}, True
        self._has_rows = True
        self.columns.update(row)
        for listener in self._listeners:
            listener(row)
