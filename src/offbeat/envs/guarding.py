"""Calls of the user's code, which may hang or exit."""

import contextlib
from collections.abc import Iterator
from typing import Any

from offbeat.errors import SIGNAL_STATUSES, early_exit
from offbeat.sentry import Watched, sentry


@contextlib.contextmanager
def guarded(name: str, timeout: float) -> Iterator[Watched]:
    """Yield a decorator. A call that takes over `timeout` seconds, or calls `sys.exit`, raises RunError."""
    with sentry(name, timeout) as watched:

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
