"""Running the user's `async` reward functions and tools."""

import asyncio
import functools
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any


def start(coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
    return asyncio.run_coroutine_threadsafe(coroutine, _event_loop())


def result_of(future: Future[Any], timeout: float | None = None) -> Any:
    try:
        return future.result(timeout)
    finally:
        if future.cancel():  # the wait was given up, and the function may be blocking its loop for good
            _event_loop.cache_clear()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """It is reused, since clients and semaphores bind to it. It runs in a thread, since a notebook's has a loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="offbeat-async", daemon=True).start()
    return loop
