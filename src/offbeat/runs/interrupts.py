"""Ctrl-C, SIGTERM and SIGHUP, held back until the learner is in a state that can be saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


class Interrupts:
    def __init__(self) -> None:
        self._pending: int | None = None
        self._is_allowed = False
        self._before_raising: Callable[[], None] | None = None
        self._raised: BaseException | None = None

    @contextlib.contextmanager
    def allowed(self, before_raising: Callable[[], None] | None = None) -> Iterator[None]:
        """Inside, a signal calls `before_raising` and raises at once. That includes one that was held.

        If the block swallows that exception, or turns it into another, it is raised again at the block's end.
        """
        try:
            self._is_allowed, self._before_raising, self._raised = True, before_raising, None
            self.raise_pending()
            yield
        finally:
            self._is_allowed, self._before_raising = False, None
            if self._raised is not None:
                raise self._raised

    def on_signal(self, number: int, _frame: object) -> None:
        is_insistent = self._pending is not None
        self._pending = number
        if self._is_allowed or is_insistent:
            self.raise_pending()

    def raise_pending(self) -> None:
        number, self._pending = self._pending, None
        if number is not None:
            self._raised = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
            if self._before_raising is not None:
                self._before_raising()
            raise self._raised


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
