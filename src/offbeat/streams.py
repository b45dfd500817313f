"""Standard streams that outlive their reader, as with `offbeat train ... 2>&1 | head`."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO


class _BrokenPipeTolerant:
    """A text stream that goes silent once it cannot be written. Nobody reading is no reason to lose a run."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            return self._stream.write(text)
        except OSError:
            silence(self._stream)
            return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            silence(self._stream)


def silence(stream: TextIO) -> None:
    """Send whatever the stream still holds, or is given later, to the null device."""
    with open(os.devnull, "wb") as null:  # noqa: PTH123
        os.dup2(null.fileno(), stream.fileno())


def reopen_closed_streams() -> None:
    """After `>&-`, the next file opened would take the stream's number, and get what is printed."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            null = os.open(os.devnull, os.O_RDWR)
            os.dup2(null, descriptor)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r", closefd=False))


@contextlib.contextmanager
def tolerant_stderr() -> Iterator[None]:
    stream: Any = _BrokenPipeTolerant(sys.stderr)
    with contextlib.redirect_stderr(stream):
        yield


@contextlib.contextmanager
def tolerant_stdout() -> Iterator[None]:
    stream: Any = _BrokenPipeTolerant(sys.stdout)
    with contextlib.redirect_stdout(stream):
        try:
            yield
        finally:
            stream.flush()
