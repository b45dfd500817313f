"""Ending a call of the user's code that hangs.

Compiled code can hang while it holds the interpreter's lock, and then no thread can act. So a small process of
its own watches a counter that is odd during each call. It first asks for an exception, which lets the run save,
and kills its owner if that goes unheard. That process runs this file, with the standard library alone.
"""

import contextlib
import mmap
import os
import select
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_CALLS, _OVERDUE = range(2)
_COUNTER_BYTES, _MAX_TICK_SECONDS = 16, 1.0
_MIN_GRACE_SECONDS, _MAX_GRACE_SECONDS = 2.0, 10.0

_Check = Callable[[Any], None]
_open_checks: list[_Check] = []
"""One for each open `call_timeout`. They share a signal, and so its one handler."""
_previous_handler: Any = None


class _Overdue(BaseException):
    """Raised inside a call that hangs. It is no Exception, which the user's code might catch and carry on from."""


class CallGuard(Protocol):
    def __call__(self, function: Function, /) -> Function:
        """The same function, with a limit on each call."""


@contextlib.contextmanager
def call_timeout(name: str, seconds: float) -> Iterator[CallGuard]:
    """Yield a decorator, under which a call that takes over `seconds` raises RunError.

    There is no limit at 0, or where no signal can be received.
    """
    import subprocess  # here, so that the watching process starts sooner
    import tempfile
    import threading

    from offbeat.errors import RunError

    if not seconds or os.name != "posix" or threading.current_thread() is not threading.main_thread():
        yield lambda function: function
        return
    message = f"{name} has not answered for {seconds:g} seconds"
    locations: list[str] = []

    def raise_if_overdue(frame: Any) -> None:
        if counters[_CALLS] == counters[_OVERDUE] != 0:
            locations.append(f", and is at line {frame.f_lineno} of {frame.f_code.co_filename}")
            raise _Overdue

    def with_timeout(function: Any) -> Any:
        def call(*arguments: Any, **keywords: Any) -> Any:
            counters[_CALLS] += 1
            try:
                result = function(*arguments, **keywords)
            except _Overdue:
                if not locations:  # the limit of an enclosing call
                    raise
            finally:
                counters[_CALLS] += 1
            if locations:  # even if a bare `except` caught it, since the answer is then of work that was cut short
                raise RunError(f"{message}{locations.pop()}. If it is only slow, give a larger --timeout, or 0.")
            return result

        return call

    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            file.write(bytes(_COUNTER_BYTES))
            counters = memoryview(mmap.mmap(file.fileno(), _COUNTER_BYTES)).cast("q")
            # Blocked signals stay so in the child. Ctrl-C is for the owner, but Ctrl-Z must stop them both.
            previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
            try:
                command = [sys.executable, "-I", "-S", __file__, file.fileno(), os.getpid(), seconds, message]
                process = subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, pass_fds=[file.fileno()])
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        except OSError:  # a full disk, say, which is better reported by whatever must write to it
            process = None
        if process is None:
            yield lambda function: function
            return
        stack.enter_context(_checking_on_alarm(raise_if_overdue))
        stack.enter_context(process)
        stack.callback(process.kill)
        yield with_timeout


@contextlib.contextmanager
def _checking_on_alarm(check: _Check) -> Iterator[None]:
    """Timeouts may overlap, and close in any order."""
    global _previous_handler
    if not _open_checks:
        _previous_handler = signal.signal(signal.SIGVTALRM, _on_alarm) or signal.SIG_DFL
    _open_checks.append(check)
    try:
        yield
    finally:
        _open_checks.remove(check)
        if not _open_checks:
            signal.signal(signal.SIGVTALRM, _previous_handler)


def _on_alarm(_number: int, frame: Any) -> None:
    for check in _open_checks:
        check(frame)


def _watch_owner(descriptor: int, owner: int, seconds: float, message: str) -> None:
    """Ticks are counted rather than time, which would pass while the job is suspended."""
    counters, tick = memoryview(mmap.mmap(descriptor, _COUNTER_BYTES)).cast("q"), min(_MAX_TICK_SECONDS, seconds / 4)
    last_count, waited = 0, 0.0
    while not select.select([sys.stdin], [], [], tick)[0] and os.getppid() == owner:
        is_in_the_same_call = counters[_CALLS] == last_count and last_count % 2 == 1
        if not is_in_the_same_call:
            waited = 0.0
        elif not _is_stopped(owner):
            waited += tick
        last_count = counters[_CALLS]
        if waited >= seconds + min(max(seconds, _MIN_GRACE_SECONDS), _MAX_GRACE_SECONDS):
            with contextlib.suppress(OSError):
                consequence = "and cannot be interrupted, so its process is killed. What was saved before is kept."
                print(f"offbeat: {message} {consequence}", file=sys.stderr, flush=True)
            os.kill(owner, signal.SIGKILL)
            return
        if waited >= seconds and counters[_OVERDUE] != last_count:
            counters[_OVERDUE] = last_count
            os.kill(owner, signal.SIGVTALRM)


def _is_stopped(process: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{process}/stat", "rb") as file:  # noqa: PTH123
        return file.read().rpartition(b")")[2].split()[0] in b"Tt"
    return False


if __name__ == "__main__":
    _watch_owner(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), sys.argv[4])
