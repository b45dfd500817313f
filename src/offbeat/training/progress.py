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
_METRIC_LABELS = {
    "mean_return": "return",
    "explorer_return": "explorer's return",
    "eval_return": "eval",
    "success_rate": "success",
    "validation_loss": "validation loss",
}


def progress_display(name: str, first_step: int, total: int) -> contextlib.AbstractContextManager[Listener]:
    """A context that yields a function to call with each row of metrics."""
    return (_bar if sys.stderr.isatty() else _plain_lines)(escape_controls(name), total, _Status(first_step))


def show_lines(lines: Iterable[str]) -> None:
    """Print on stderr, whose reader may have gone."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            print(*map(escape_controls, lines), sep="\n", file=sys.stderr, flush=True)


class _Status:
    def __init__(self, first_step: int) -> None:
        self.first_step = self.steps = first_step
        self._started = time.monotonic()
        self._latest: dict[str, float] = {}

    def update(self, row: Mapping[str, Any]) -> None:
        self.steps = row["steps"]
        self._latest |= {label: row[name] for name, label in _METRIC_LABELS.items() if name in row}

    def __str__(self) -> str:
        steps_per_second = (self.steps - self.first_step) / max(time.monotonic() - self._started, 1e-9)
        shown = [f"{label} {format_number(value)}" for label, value in self._latest.items()]
        return ", ".join([*shown, f"{format_number(steps_per_second)} steps/s"])


@contextlib.contextmanager
def _plain_lines(name: str, total: int, status: _Status) -> Iterator[Listener]:
    next_line_time, printed_steps = 0.0, status.steps

    def show() -> None:
        nonlocal next_line_time, printed_steps
        next_line_time, printed_steps = time.monotonic() + _SECONDS_BETWEEN_LINES, status.steps
        show_lines([f"{name}: {status.steps:,} of {total:,} steps, {status}"])

    def listen(row: Mapping[str, Any]) -> None:
        status.update(row)
        if time.monotonic() >= next_line_time:
            show()

    yield listen
    if printed_steps != status.steps:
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
