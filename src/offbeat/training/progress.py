"""Progress on stderr: a bar on a terminal, and a plain line now and then anywhere else."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from offbeat.pages.markup import format_number
from offbeat.pages.terminal import escape_controls

Listener = Callable[[Mapping[str, Any]], None]

_SECONDS_BETWEEN_LINES = 5.0
_SHOWN = {
    "mean_return": "return",
    "explorer_return": "explorer's return",
    "eval_return": "eval",
    "success_rate": "success",
    "validation_loss": "validation loss",
}


def progress_display(name: str, first: int, total: int) -> contextlib.AbstractContextManager[Listener]:
    return (_bar if sys.stderr.isatty() else _lines)(escape_controls(name), total, _Status(first))


def show_lines(lines: Iterable[str]) -> None:
    """Print on stderr, whose reader may have gone."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            print(*map(escape_controls, lines), sep="\n", file=sys.stderr, flush=True)


class _Status:
    def __init__(self, first: int) -> None:
        self.first = self.steps = first
        self._started = time.monotonic()
        self._latest: dict[str, float] = {}

    def update(self, row: Mapping[str, Any]) -> None:
        self.steps = row["steps"]
        self._latest |= {label: row[name] for name, label in _SHOWN.items() if name in row}

    def __str__(self) -> str:
        rate = (self.steps - self.first) / max(time.monotonic() - self._started, 1e-9)
        shown = [f"{label} {format_number(value)}" for label, value in self._latest.items()]
        return ", ".join([*shown, f"{format_number(rate)} steps/s"])


@contextlib.contextmanager
def _lines(name: str, total: int, status: _Status) -> Iterator[Listener]:
    due, printed = 0.0, status.steps

    def show() -> None:
        nonlocal due, printed
        due, printed = time.monotonic() + _SECONDS_BETWEEN_LINES, status.steps
        with contextlib.suppress(OSError):  # nobody is reading, which is no reason to stop
            print(f"{name}: {status.steps:,} of {total:,} steps, {status}", file=sys.stderr, flush=True)

    def listen(row: Mapping[str, Any]) -> None:
        status.update(row)
        if time.monotonic() >= due:
            show()

    yield listen
    if printed != status.steps:
        show()


@contextlib.contextmanager
def _bar(name: str, total: int, status: _Status) -> Iterator[Listener]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=None),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[status]}", markup=False),
        progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as bar:
        task = bar.add_task(name[-24:], total=total, completed=status.steps, status="starting (a first run compiles)")

        def listen(row: Mapping[str, Any]) -> None:
            status.update(row)
            bar.update(task, completed=status.steps, status=status)

        yield listen
