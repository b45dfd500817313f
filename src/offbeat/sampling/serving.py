"""The worker's side: answer each request with a rollout, and never outlive the parent."""

import contextlib
import faulthandler
import os
import pickle
import queue
import signal
import threading
import time
import traceback
from multiprocessing.connection import Connection

from offbeat.cli import streams
from offbeat.errors import InputError, RunError
from offbeat.sampling.local import LocalSampler

_SECONDS_OF_GRACE = 1.0

Box = queue.SimpleQueue[bytes]


def serve(descriptor: str) -> None:
    # A scheduler sends SIGTERM to every process of a job. The parent saves first, then stops its workers.
    signal.signal(signal.SIGTERM, lambda *_: None)
    faulthandler.enable()
    os.set_inheritable(int(descriptor), False)
    connection = Connection(int(descriptor))
    inbox, outbox, is_dismissed = Box(), Box(), threading.Event()
    threading.Thread(target=_listen, args=(connection, inbox, is_dismissed), daemon=True).start()
    # A thread of its own, so that a lagged worker goes on while the learner is too busy to read.
    threading.Thread(target=_tell, args=(connection, outbox), daemon=True).start()
    try:
        with streams.tolerant_stdout(), streams.tolerant_stderr():
            _answer_requests(inbox, outbox, is_dismissed)
    except BaseException as error:
        is_explained = isinstance(error, InputError | RunError | MemoryError)
        outbox.put(pickle.dumps(error if is_explained else traceback.format_exc()))
        is_dismissed.wait()


def _answer_requests(inbox: Box, outbox: Box, is_dismissed: threading.Event) -> None:
    # These pickles come from the parent process alone, over a private socket pair. An empty one means stop.
    messages = map(pickle.loads, iter(inbox.get, b""))
    if (assignment := next(messages, None)) is None:
        return
    with contextlib.closing(LocalSampler(assignment)) as sampler:
        for request in messages:
            if is_dismissed.is_set():
                return
            sampler.submit(request)
            outbox.put(pickle.dumps(sampler.collect(), pickle.HIGHEST_PROTOCOL))


def _tell(connection: Connection, outbox: Box) -> None:
    with contextlib.suppress(OSError):
        while True:
            connection.send_bytes(outbox.get())


def _listen(connection: Connection, inbox: Box, is_dismissed: threading.Event) -> None:
    """The pipe closes when the parent dies. This thread sees that even while a simulator hangs."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            if not (message := connection.recv_bytes()):
                is_dismissed.set()
            inbox.put(message)
    is_dismissed.set()
    inbox.put(b"")
    time.sleep(_SECONDS_OF_GRACE)
    os.killpg(0, signal.SIGKILL)  # the group is this worker and whatever its simulators started
