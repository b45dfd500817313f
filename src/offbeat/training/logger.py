"""Writing each row of metrics to `metrics.jsonl`, the progress display, TensorBoard and any experiment trackers."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import orjson

from offbeat import storage
from offbeat.runs.folder import RunFolder
from offbeat.runs.metrics import Metrics, keep_rows_up_to
from offbeat.training.progress import Listener, progress_display
from offbeat.training.trackers import tracker


class MetricsLogger:
    """`saved` holds the `state()` at the run's checkpoint, or is empty. Later rows are of lost updates, and are cut."""

    def __init__(
        self,
        folder: RunFolder,
        saved: Mapping[str, Any],
        total_steps: int,
        *,
        progress: bool,
        tensorboard: bool,
        trackers: Sequence[str] = (),
    ) -> None:
        self.steps: int = saved.get("steps", 0)
        """Those of the last row."""
        self.has_rows: bool = saved.get("has_rows", False)
        self._path = folder.metrics
        self._last_row_time = time.monotonic()
        self._start_time = self._last_row_time - saved.get("seconds", 0.0)

        keep_rows_up_to(self._path, self.steps if self.has_rows else None)
        with contextlib.ExitStack() as stack, storage.writing(self._path):
            self._file = stack.enter_context(self._path.open("ab", buffering=0))
            self._listeners = []
            if progress and total_steps:
                self._listeners.append(stack.enter_context(progress_display(str(folder.path), self.steps, total_steps)))
            if tensorboard:
                self._listeners.append(stack.enter_context(_tensorboard_writer(folder.tensorboard, self.steps)))
            for name in dict.fromkeys(trackers):
                self._listeners.append(stack.enter_context(tracker(name, folder)))
            self._stack = stack.pop_all()

    @property
    def seconds(self) -> float:
        """The run's total so far."""
        return time.monotonic() - self._start_time

    @property
    def seconds_since_last_row(self) -> float:
        return time.monotonic() - self._last_row_time

    def write(self, row: Metrics) -> None:
        line = orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
        with storage.writing(self._path):
            while line:  # an unbuffered write may be partial
                line = line[self._file.write(line) :]
        self.steps, self.has_rows = row["steps"], True
        self._last_row_time = time.monotonic()
        for listener in self._listeners:
            listener(row)

    def sync(self) -> None:
        """Make the rows so far reach the disk, as they must before the checkpoint that counts on them."""
        with storage.writing(self._path):
            os.fsync(self._file.fileno())

    def state(self) -> dict[str, Any]:
        return {"steps": self.steps, "seconds": self.seconds, "has_rows": self.has_rows}

    def close(self) -> None:
        self._stack.close()


@contextlib.contextmanager
def _tensorboard_writer(folder: Path, first_step: int) -> Iterator[Listener]:
    """On TensorBoard's event writer, since torch's imports torch and the public one cannot purge steps."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    with storage.writing(folder):
        writer = EventFileWriter(str(folder), flush_secs=5)

    def add_event(**content: Any) -> None:
        with storage.writing(folder):
            writer.add_event(Event(wall_time=time.time(), **content))

    def add_row(row: Mapping[str, Any]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in row.items() if name != "steps"]
        add_event(step=row["steps"], summary=Summary(value=values))

    try:
        # Tells TensorBoard to forget what a killed process logged after its last checkpoint.
        add_event(step=first_step + 1, session_log=SessionLog(status=SessionLog.START))
        yield add_row
    finally:
        with storage.writing(folder):
            writer.close()
