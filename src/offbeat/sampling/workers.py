"""Sampling in worker processes, with one message each way for each request, which may be for a whole rollout.

Workers are fresh interpreters. A fork is unsafe once threads or CUDA exist, and multiprocessing's spawn would run the
user's script again in each worker.

The parent sends a pickled `EnvRange`, then pickled requests and calls, then `_STOP`. The worker replies to each with
a rollout or the call's results, or with an error: one of `_USER_FACING_ERRORS`, or any other's traceback as a string.
"""

import contextlib
import faulthandler
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import deque
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Generic

from offbeat import streams
from offbeat.envs.calls import EnvCall
from offbeat.envs.sources import EnvSource
from offbeat.envs.user_code import pickle_for_worker
from offbeat.errors import InputError, RunError, notify
from offbeat.host import SINGLE_THREADED
from offbeat.sampling.sampler import EnvRange, Reply, Request, Sampler

_STOP = b""
_USER_FACING_ERRORS = (InputError, RunError, MemoryError)
_IDLE_EXIT_SECONDS = 60.0
_BUSY_EXIT_SECONDS = 3.0
_ORPHAN_EXIT_SECONDS = 1.0
# The parent's import path comes as arguments, so that the worker finds the same offbeat and user code.
_WORKER_CODE = (
    f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import run_worker; run_worker(int(sys.argv[1]))"
)

_MessageQueue = queue.SimpleQueue[bytes]


def why_not_in_workers(source: EnvSource, encoder: Any = None) -> str | None:
    """The reason that the environment and the encoder cannot run in workers, or None if they can."""
    if os.name != "posix":
        return "workers need Linux or macOS"
    if source.is_instance:
        return "the environment is already made; pass a factory instead"
    for name, value in (("factory", source), ("encoder", encoder)):
        try:
            pickle_for_worker(value)
        except Exception as error:
            return f"the {name} cannot be sent to another process ({error})"
    return None


class WorkerSampler(Generic[Request, Reply]):
    """A `Sampler` that divides the environments among worker processes."""

    def __init__(self, spec: EnvRange[Request, Reply], workers: int) -> None:
        self._workers: list[_Worker] = []
        self._pending_requests = 0
        self._ready: deque[Reply] = deque()
        self._join = spec.join
        worker_specs = spec.split(workers)
        try:
            # Start them all before sending, which can block until a worker has finished its imports.
            for index, worker_spec in enumerate(worker_specs):
                self._workers.append(_Worker.start(index, worker_spec.env_ids))
            for worker, worker_spec in zip(self._workers, worker_specs, strict=True):
                worker.send(pickle_for_worker(worker_spec))
        except BaseException:
            self.close()
            raise

    def submit(self, request: Request) -> None:
        self._pending_requests += 1
        for worker in self._workers:
            worker.send(pickle.dumps(request.for_envs(worker.env_ids), pickle.HIGHEST_PROTOCOL))

    def collect(self) -> Reply:
        return self._ready.popleft() if self._ready else self._receive_reply()

    def apply(self, call: EnvCall) -> list[Any]:
        message = pickle_for_worker(call)
        while self._pending_requests:
            self._ready.append(self._receive_reply())
        results: list[Any] = []
        for worker in self._workers:  # one at a time, so that no reply is left unread after an error
            worker.send(message)
            results.extend(*_receive_from([worker]))
        return results

    def _receive_reply(self) -> Reply:
        parts = _receive_from(self._workers)
        self._pending_requests -= 1
        return self._join(parts)

    def close(self) -> None:
        """Stop the workers. Idle ones get time to close their simulators; one in mid-rollout may be stuck."""
        is_idle = self._pending_requests == 0
        deadline = time.monotonic() + (_IDLE_EXIT_SECONDS if is_idle else _BUSY_EXIT_SECONDS)
        try:
            for worker in self._workers:
                worker.send(_STOP)
            for worker in self._workers:
                worker.process.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            if is_idle:
                notify(f"The environments had not closed after {_IDLE_EXIT_SECONDS:.0f} seconds, and were killed.")
        finally:
            for worker in self._workers:
                worker.kill()


def _receive_from(workers: list["_Worker"]) -> list[Any]:
    """Each worker's next reply. The first error to come is raised."""
    waiting = {worker.connection: worker for worker in workers}
    replies = {}
    while waiting:
        ready: list[Any] = wait(list(waiting), timeout=1.0)
        for connection in ready:
            worker = waiting.pop(connection)
            replies[worker.index] = worker.receive()
        if not ready:
            for worker in waiting.values():
                worker.check_alive()
    return [replies[worker.index] for worker in workers]


@dataclass(frozen=True)
class _Worker:
    """The parent's handle on one worker process."""

    index: int
    env_ids: range
    process: subprocess.Popen
    connection: Connection

    @staticmethod
    def start(index: int, env_ids: range) -> "_Worker":
        parent_end, worker_end = Pipe()
        with worker_end:
            process = subprocess.Popen(
                [sys.executable, "-c", _WORKER_CODE, str(worker_end.fileno()), *map(str, sys.path)],
                pass_fds=[worker_end.fileno()],
                stdin=subprocess.DEVNULL,
                env=SINGLE_THREADED | dict(os.environ),
                start_new_session=True,  # Ctrl-C is for the parent, which saves and then stops its workers
            )
        return _Worker(index, env_ids, process, parent_end)

    def send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # the worker has died, and `receive` will say how
            self.connection.send_bytes(message)

    def receive(self) -> Any:
        try:
            reply = self.connection.recv()
        except (EOFError, OSError):
            raise self._death_error() from None
        if isinstance(reply, _USER_FACING_ERRORS):
            raise reply
        if isinstance(reply, str):
            raise RunError(f"Worker {self.index} failed in the environment's code:\n\n{reply}")
        return reply

    def check_alive(self) -> None:
        """Raise if the worker has died. Its pipe does not show that while a child process holds it open."""
        if self.process.poll() is not None and not self.connection.poll():
            raise self._death_error()

    def kill(self) -> None:
        """Kill the worker and whatever its simulators started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.connection.close()

    def _death_error(self) -> RunError:
        try:
            status = self.process.wait(_BUSY_EXIT_SECONDS)
            cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        except subprocess.TimeoutExpired:
            cause = "closed its pipe"
        return RunError(
            f"Worker {self.index} (environments {self.env_ids[0]} to {self.env_ids[-1]}) {cause}. "
            "The simulator may have crashed or run out of memory; --workers 0 runs it in this process."
        )


def run_worker(descriptor: int) -> None:
    """A worker's main function. It serves the requests that arrive on `descriptor`, and never outlives the parent."""
    # A scheduler sends SIGTERM to every process of a job. The parent saves first, then stops its workers.
    signal.signal(signal.SIGTERM, lambda *_: None)
    faulthandler.enable()
    os.set_inheritable(descriptor, False)

    connection = Connection(descriptor)
    inbox, outbox = _MessageQueue(), _MessageQueue()
    should_stop = threading.Event()
    threading.Thread(target=_receive_messages, args=(connection, inbox, should_stop), daemon=True).start()
    threading.Thread(target=_send_messages, args=(connection, outbox), daemon=True).start()

    try:
        with streams.tolerant_stdout(), streams.tolerant_stderr():
            _serve_requests(inbox, outbox, should_stop)
    except BaseException as error:
        outbox.put(_pickled_error(error))
        should_stop.wait()


def _pickled_error(error: BaseException) -> bytes:
    return pickle.dumps(error if isinstance(error, _USER_FACING_ERRORS) else traceback.format_exc())


def _answer(call: EnvCall, sampler: Sampler) -> bytes:
    """The worker outlives a call that fails, since the callback that made it may catch the error."""
    try:
        return pickle_for_worker(sampler.apply(call))
    except Exception as error:
        return _pickled_error(error)


def _serve_requests(inbox: _MessageQueue, outbox: _MessageQueue, should_stop: threading.Event) -> None:
    # These pickles come only from the parent process, over a private socket pair.
    messages = map(pickle.loads, iter(inbox.get, _STOP))
    spec = next(messages, None)
    if spec is None:
        return
    with contextlib.closing(spec.start()) as sampler:
        for request in messages:
            if should_stop.is_set():
                return
            if isinstance(request, EnvCall):
                outbox.put(_answer(request, sampler))
            else:
                sampler.submit(request)
                outbox.put(pickle.dumps(sampler.collect(), pickle.HIGHEST_PROTOCOL))


def _send_messages(connection: Connection, outbox: _MessageQueue) -> None:
    """Send replies from a thread, so that a lagged worker keeps sampling while the learner is too busy to read."""
    with contextlib.suppress(OSError):
        while True:
            connection.send_bytes(outbox.get())


def _receive_messages(connection: Connection, inbox: _MessageQueue, should_stop: threading.Event) -> None:
    """Queue the parent's messages, and kill the worker when the parent dies, even if a simulator is hanging."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            message = connection.recv_bytes()
            if message == _STOP:
                should_stop.set()
            inbox.put(message)

    should_stop.set()
    inbox.put(_STOP)
    time.sleep(_ORPHAN_EXIT_SECONDS)
    os.killpg(0, signal.SIGKILL)  # the process group is this worker and whatever its simulators started
