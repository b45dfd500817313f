"""TensorBoard events, written with TensorBoard's own writer so that torch stays unimported."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from offbeat import storage
from offbeat.errors import import_extra
from offbeat.runs.progress import Listener


def require_tensorboard() -> None:
    import_extra("tensorboard", "tensorboard")


@contextlib.contextmanager
def event_writer(folder: Path, first_step: int) -> Iterator[Listener]:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    with storage.writing(folder):
        writer = EventFileWriter(str(folder), flush_secs=5)

    def add(**content: Any) -> None:
        with storage.writing(folder):
            writer.add_event(Event(wall_time=time.time(), **content))

    try:
        # Tells TensorBoard to forget what a killed process logged after its last checkpoint.
        add(step=first_step + 1, session_log=SessionLog(status=SessionLog.START))

        def listen(row: Mapping[str, Any]) -> None:
            values = [Summary.Value(tag=name, simple_value=value) for name, value in row.items() if name != "steps"]
            add(step=row["steps"], summary=Summary(value=values))

        yield listen
    finally:
        with storage.writing(folder):
            writer.close()
