"""Calls of the user's code, which may hang or exit."""

import contextlib
from collections.abc import Iterator
from typing import Any

from offbeat.errors import SIGNAL_STATUSES, early_exit
from offbeat.timeouts import CallGuard, call_timeout


@contextlib.contextmanager
def guard_calls(name: str, timeout: float) -> Iterator[CallGuard]:
    """Yield a decorator. A call that takes over `timeout` seconds, or calls `sys.exit`, raises RunError."""
    with call_timeout(name, timeout) as watched:

        def guard(function: Any) -> Any:
            limited = watched(function)

            def call(*arguments: Any, **keywords: Any) -> Any:
                try:
                    return limited(*arguments, **keywords)
                except SystemExit as error:
                    if error.code in SIGNAL_STATUSES:
                        raise
                    raise early_exit(name, error) from error

            return call

        yield guard
