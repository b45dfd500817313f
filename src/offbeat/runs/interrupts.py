"""Ctrl-C, SIGTERM and SIGHUP, held back until the learner is in a state that can be saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class Interrupts:
    def __init__(self) -> None:
        self._pending: int | None = None
        self._is_allowed = False

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """Inside, a signal raises at once. That includes one that was held."""
        try:
            self._is_allowed = True
            self.raise_pending()
            yield
        finally:
            self._is_allowed = False

    def on_signal(self, number: int, _frame: object) -> None:
        is_insistent = self._pending is not None
        self._pending = number
        if self._is_allowed or is_insistent:
            self.raise_pending()

    def raise_pending(self) -> None:
        number, self._pending = self._pending, None
        if number is not None:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextlib.contextmanager
def held_interrupts() -> Iterator[Interrupts]:
    """Hold signals back except where they are `allowed()`. A second one is never held."""
    interrupts, previous = Interrupts(), {}
    if threading.current_thread() is threading.main_thread():  # only that one receives signals
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            number = getattr(signal, name, None)
            if number is not None and (name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN):  # nohup
                previous[number] = signal.signal(number, interrupts.on_signal)
    try:
        yield interrupts
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    interrupts.raise_pending()
