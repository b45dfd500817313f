"""Calls of the user's code, which may hang or exit."""

import contextlib
from collections.abc import Iterator
from typing import Any

from offbeat.errors import SIGNAL_STATUSES, early_exit
from offbeat.timeouts import CallGuard, call_timeout


@contextlib.contextmanager
def guard_calls(name: str, timeout: float) -> Iterator[CallGuard]:
    """Yield a decorator under which a call raises RunError if it takes over `timeout` seconds or calls `sys.exit`."""
    with call_timeout(name, timeout) as with_timeout:

        def guard(function: Any) -> Any:
            timed_function = with_timeout(function)

            def call(*args: Any, **kwargs: Any) -> Any:
                try:
                    return timed_function(*args, **kwargs)
                except SystemExit as error:
                    if error.code in SIGNAL_STATUSES:
                        raise
                    raise early_exit(name, error) from error

            return call

        yield guard
