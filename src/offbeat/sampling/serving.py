"""The worker's side: answer each request with a rollout, and never outlive the parent."""

import contextlib
import faulthandler
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection

from offbeat.errors import InputError, RunError
from offbeat.sampling.local import LocalSampler

_SECONDS_OF_GRACE = 1.0


def serve(descriptor: str) -> None:
    # A scheduler sends SIGTERM to every process of a job. The parent saves first, then stops its workers.
    signal.signal(signal.SIGTERM, lambda *_: None)
    faulthandler.enable()
    os.set_inheritable(int(descriptor), False)
    connection = Connection(int(descriptor))
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, inbox), daemon=True).start()
    try:
        _answer_requests(connection, inbox)
    except BaseException as error:
        with contextlib.suppress(OSError):
            connection.send(error if isinstance(error, InputError | RunError) else traceback.format_exc())
    sys.stdout.flush()


def _answer_requests(connection: Connection, inbox: "queue.SimpleQueue[bytes]") -> None:
    # These pickles come from the parent process alone, over a private socket pair. An empty one means stop.
    messages = map(pickle.loads, iter(inbox.get, b""))
    if (assignment := next(messages, None)) is None:
        return
    with contextlib.closing(LocalSampler(assignment)) as sampler:
        for request in messages:
            sampler.submit(request)
            connection.send_bytes(pickle.dumps(sampler.collect(), pickle.HIGHEST_PROTOCOL))


def _listen(connection: Connection, inbox: "queue.SimpleQueue[bytes]") -> None:
    """The pipe closes when the parent dies. This thread sees that even while a simulator hangs."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            inbox.put(connection.recv_bytes())
    inbox.put(b"")
    time.sleep(_SECONDS_OF_GRACE)
    os.killpg(0, signal.SIGKILL)  # the group is this worker and whatever its simulators started
