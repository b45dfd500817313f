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
_SIZE, _LONGEST_TICK = 16, 1.0
_SHORTEST_GRACE, _LONGEST_GRACE = 2.0, 10.0

_Check = Callable[[Any], None]
_open_checks: list[_Check] = []
"""One for each open sentry. They share a signal, and so its one handler."""
_usual_handler: Any = None


class _Overdue(BaseException):
    """No Exception, which the user's code might catch and carry on from."""


class CallGuard(Protocol):
    def __call__(self, function: Function, /) -> Function:
        """The same function, with a limit on each call."""


@contextlib.contextmanager
def call_timeout(name: str, seconds: float) -> Iterator[CallGuard]:
    """A call that takes over `seconds` raises RunError. There is no limit at 0, or where no signal can be received."""
    import subprocess  # here, so that the watching process starts sooner
    import tempfile
    import threading

    from offbeat.errors import RunError

    if not seconds or os.name != "posix" or threading.current_thread() is not threading.main_thread():
        yield lambda function: function
        return
    complaint = f"{name} has not answered for {seconds:g} seconds"
    places: list[str] = []

    def give_up_if_overdue(frame: Any) -> None:
        if board[_CALLS] == board[_OVERDUE] != 0:
            places.append(f", and is at line {frame.f_lineno} of {frame.f_code.co_filename}")
            raise _Overdue

    def watched(function: Any) -> Any:
        def call(*arguments: Any, **keywords: Any) -> Any:
            board[_CALLS] += 1
            try:
                answer = function(*arguments, **keywords)
            except _Overdue:
                if not places:  # the limit of an enclosing call
                    raise
            finally:
                board[_CALLS] += 1
            if places:  # even if a bare `except` caught it, since the answer is then of work that was cut short
                raise RunError(f"{complaint}{places.pop()}. If it is only slow, give a larger --timeout, or 0.")
            return answer

        return call

    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            file.write(bytes(_SIZE))
            board = memoryview(mmap.mmap(file.fileno(), _SIZE)).cast("q")
            # Blocked signals stay so in the child. Ctrl-C is for the owner, but Ctrl-Z must stop them both.
            usual = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
            try:
                words = [sys.executable, "-I", "-S", __file__, file.fileno(), os.getpid(), seconds, complaint]
                process = subprocess.Popen(list(map(str, words)), stdin=subprocess.PIPE, pass_fds=[file.fileno()])
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, usual)
        except OSError:  # a full disk, say, which is better reported by whatever must write to it
            process = None
        if process is None:
            yield lambda function: function
            return
        stack.enter_context(_checking_on_alarm(give_up_if_overdue))
        stack.enter_context(process)
        stack.callback(process.kill)
        yield watched


@contextlib.contextmanager
def _checking_on_alarm(check: _Check) -> Iterator[None]:
    """Sentries may overlap, and close in any order."""
    global _usual_handler
    if not _open_checks:
        _usual_handler = signal.signal(signal.SIGVTALRM, _on_alarm) or signal.SIG_DFL
    _open_checks.append(check)
    try:
        yield
    finally:
        _open_checks.remove(check)
        if not _open_checks:
            signal.signal(signal.SIGVTALRM, _usual_handler)


def _on_alarm(_number: int, frame: Any) -> None:
    for check in _open_checks:
        check(frame)


def _keep_watch(descriptor: int, owner: int, seconds: float, complaint: str) -> None:
    """Ticks are counted rather than time, which would pass while the job is suspended."""
    board, tick = memoryview(mmap.mmap(descriptor, _SIZE)).cast("q"), min(_LONGEST_TICK, seconds / 4)
    seen, waited = 0, 0.0
    while not select.select([sys.stdin], [], [], tick)[0] and os.getppid() == owner:
        waited = waited + tick * (not _is_stopped(owner)) if board[_CALLS] == seen and seen % 2 else 0.0
        seen = board[_CALLS]
        if waited >= seconds + min(max(seconds, _SHORTEST_GRACE), _LONGEST_GRACE):
            with contextlib.suppress(OSError):
                told = "and cannot be interrupted, so its process is killed. What was saved before is kept."
                print(f"offbeat: {complaint} {told}", file=sys.stderr, flush=True)
            os.kill(owner, signal.SIGKILL)
            return
        if waited >= seconds and board[_OVERDUE] != seen:
            board[_OVERDUE] = seen
            os.kill(owner, signal.SIGVTALRM)


def _is_stopped(process: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{process}/stat", "rb") as file:  # noqa: PTH123
        return file.read().rpartition(b")")[2].split()[0] in b"Tt"
    return False


if __name__ == "__main__":
    _keep_watch(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), sys.argv[4])
