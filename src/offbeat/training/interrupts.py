"""Ctrl-C, SIGTERM and SIGHUP, held back until the trainer is in a state that can be saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


class Interrupts:
    """With `waits_for_others`, a first signal waits for `raise_pending`, so that all ranks can stop at one point."""

    def __init__(self, *, waits_for_others: bool = False) -> None:
        self._waits_for_others = waits_for_others
        self.pending: int | None = None
        self._is_allowed = False
        self._before_raising: Callable[[], None] | None = None
        self._raised: BaseException | None = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Hold a signal back until an `allowed` block, or until this block ends. A second signal is never held."""
        previous_handlers = {number: signal.signal(number, self._on_signal) for number in _signals_to_handle()}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self.raise_pending()

    @contextlib.contextmanager
    def allowed(self, before_raising: Callable[[], None] | None = None) -> Iterator[None]:
        """Inside, a signal calls `before_raising` and raises at once. That includes one that was held.

        If the block swallows that exception, or turns it into another, it is raised again at the block's end.
        """
        if self._waits_for_others:
            yield
            return
        try:
            self._is_allowed, self._before_raising, self._raised = True, before_raising, None
            self.raise_pending()
            yield
        finally:
            self._is_allowed, self._before_raising = False, None
            if self._raised is not None:
                raise self._raised

    def raise_pending(self) -> None:
        """Raise KeyboardInterrupt or SystemExit if a signal is being held."""
        number, self.pending = self.pending, None
        if number is None:
            return
        self._raised = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
        if self._before_raising is not None:
            self._before_raising()
        raise self._raised

    def _on_signal(self, number: int, _frame: object) -> None:
        is_second_signal = self.pending is not None and not self._waits_for_others  # torchrun repeats each
        self.pending = number
        if self._is_allowed or is_second_signal:
            self.raise_pending()


def _signals_to_handle() -> list[int]:
    if threading.current_thread() is not threading.main_thread():  # only that one receives signals
        return []
    numbers: list[int] = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        numbers.append(signal.SIGHUP)
    return numbers
