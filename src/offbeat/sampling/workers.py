"""Samplers in worker processes: one message out and one back for a whole rollout.

Workers are fresh interpreters rather than forks, which are unsafe once threads or CUDA exist, and
rather than multiprocessing's spawn, which would run the user's script again in each of them.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from offbeat.envs.sources import EnvSource
from offbeat.envs.user_files import pickle_for_worker
from offbeat.errors import InputError, RunError, notify
from offbeat.sampling.local import SamplerSpec
from offbeat.sampling.rollout import Rollout, RolloutRequest, side_by_side

_SECONDS_TO_CLOSE, _SECONDS_TO_STOP = 60.0, 3.0
# The parent's import path comes as arguments, so that the worker finds the same offbeat and user code.
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from offbeat.sampling.serving import serve; serve(sys.argv[1])"
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def why_not_in_workers(source: EnvSource, encoder: Any = None) -> str | None:
    if os.name != "posix":
        return "workers need Linux or macOS"
    if source.is_ready:
        return "the environment is already made; pass a factory instead"
    for name, sent in (("factory", source), ("encoder", encoder)):
        try:
            pickle_for_worker(sent)
        except Exception as error:
            return f"the {name} cannot be sent to another process ({error})"
    return None


@dataclass(frozen=True)
class _Worker:
    number: int
    envs: range
    process: subprocess.Popen
    connection: Connection


class WorkerSampler:
    def __init__(self, assignment: SamplerSpec, workers: int) -> None:
        self._workers: list[_Worker] = []
        self._unanswered = 0
        shares = assignment.split(workers)
        try:
            for number, share in enumerate(shares):
                self._workers.append(_start(number, share.envs))
            for worker, share in zip(self._workers, shares, strict=True):
                _send(worker, pickle_for_worker(share))
        except BaseException:
            self.close()
            raise

    def submit(self, request: RolloutRequest) -> None:
        self._unanswered += 1
        for worker in self._workers:
            _send(worker, pickle.dumps(request.share(worker.envs), pickle.HIGHEST_PROTOCOL))

    def collect(self) -> Rollout:
        waiting = {worker.connection: worker for worker in self._workers}
        parts = {}
        while waiting:
            ready: list[Any] = wait(list(waiting), timeout=1.0)
            for connection in ready:
                worker = waiting.pop(connection)
                parts[worker.number] = _receive(worker)
            # A child of a dead worker can hold its end of the pipe open.
            for worker in () if ready else waiting.values():
                if worker.process.poll() is not None and not worker.connection.poll():
                    raise _death(worker)
        self._unanswered -= 1
        return side_by_side([parts[worker.number] for worker in self._workers])

    def close(self) -> None:
        """Idle workers get time to close their simulators. One that is in mid-rollout may be stuck."""
        is_idle = self._unanswered == 0
        deadline = time.monotonic() + (_SECONDS_TO_CLOSE if is_idle else _SECONDS_TO_STOP)
        try:
            for worker in self._workers:
                _send(worker, b"")
            for worker in self._workers:
                worker.process.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            if is_idle:
                notify(f"The environments had not closed after {_SECONDS_TO_CLOSE:.0f} seconds, and were killed.")
        finally:
            for worker in self._workers:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(worker.process.pid, signal.SIGKILL)  # with whatever its simulators started
                worker.process.wait()
                worker.connection.close()


def _start(number: int, envs: range) -> _Worker:
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, str(theirs.fileno()), *map(str, sys.path)],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            env=dict.fromkeys(_THREAD_LIMITS, "1") | dict(os.environ),
            start_new_session=True,  # Ctrl-C is for the parent, which saves and then stops them
        )
    return _Worker(number, envs, process, ours)


def _send(worker: _Worker, message: bytes) -> None:
    with contextlib.suppress(OSError):  # it died, and `collect` will say how
        worker.connection.send_bytes(message)


def _receive(worker: _Worker) -> Rollout:
    try:
        answer = worker.connection.recv()
    except (EOFError, OSError):
        raise _death(worker) from None
    if isinstance(answer, InputError | RunError | MemoryError):
        raise answer
    if isinstance(answer, str):
        raise RunError(f"Worker {worker.number} failed in the environment's code:\n\n{answer}")
    return answer


def _death(worker: _Worker) -> RunError:
    try:
        code = worker.process.wait(_SECONDS_TO_STOP)
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    except subprocess.TimeoutExpired:
        how = "closed its pipe"
    return RunError(
        f"Worker {worker.number} (environments {worker.envs[0]} to {worker.envs[-1]}) {how}. "
        "The simulator may have crashed or run out of memory; --workers 0 runs it in this process."
    )
