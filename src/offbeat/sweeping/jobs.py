"""One run of a sweep, in a process of its own, so that a crash in it ends nothing else."""

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from offbeat.envs.user_code import pickle_for_worker
from offbeat.errors import InputError, RunError, safe_to_show
from offbeat.host import SINGLE_THREADED
from offbeat.runs.folder import RunFolder
from offbeat.runs.metrics import Metrics, read_curves
from offbeat.sweeping.trials import Outcome
from offbeat.training.launch import LaunchOptions, resume_runs, start_runs

MILESTONES = (0.25, 0.5)
"""The shares of a run at which it may be pruned."""
_CHILD_CODE = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(sys.argv[1])"


@dataclass(frozen=True)
class Job:
    kind: str
    inputs: Mapping[str, Any]
    """The environment, and any encoder."""
    settings: Mapping[str, Any]
    path: Path
    registration: EnvSpec | None
    """The id's entry in Gymnasium's registry, since the job's process never ran the caller's `gym.register`."""
    thresholds: list[float | None] = field(default_factory=list)
    """For each of `MILESTONES`, any training return under which the run is pruned there."""


def run_job(job: Job) -> Outcome:
    """Train, going on from a checkpoint if the folder has one."""
    folder, total = RunFolder(job.path), job.settings["steps"]
    if job.registration is not None:
        gym.registry.setdefault(job.registration.id, job.registration)
    pending = [(share * total, low) for share, low in zip(MILESTONES, job.thresholds, strict=False) if low is not None]
    is_pruned = False

    def goes_on(row: Metrics, _run: object) -> bool:
        nonlocal is_pruned
        if pending and row["steps"] >= pending[0][0]:
            _, threshold = pending.pop(0)
            is_pruned = row.get("mean_return", threshold) < threshold
        return not is_pruned

    try:
        with warnings.catch_warnings(action="ignore"):  # the sweep has shown them once
            if folder.has_checkpoint:
                folder.check_trust({"ray"}, trust=False)  # the sweep's folder may be someone else's
                pending = [entry for entry in pending if entry[0] > folder.steps_done()]
                result = resume_runs(job.path, [folder], job.inputs, goes_on, progress=False)
            else:
                shutil.rmtree(job.path, ignore_errors=True)  # what a killed process left before it had learned
                options = LaunchOptions(job.path, seeds=None, metadata=None, callback=goes_on, progress=False)
                result = start_runs(job.kind, {**job.settings, **job.inputs}, options)
    except (InputError, RunError) as error:
        return Outcome("failed", error=str(error))
    except Exception:
        return Outcome("failed", error=safe_to_show(traceback.format_exc()))

    if result.mean_return is None:
        return Outcome("failed", error="No episode ended. Give more --steps, or --max-episode-steps.")
    steps, returns = read_curves(folder.metrics)["mean_return"]
    reached = [share * total for share in MILESTONES if share * total <= result.steps]
    milestones = [float(returns[steps.searchsorted(at)]) if steps[0] <= at else None for at in reached]
    is_feasible = result.details.get("cost_limit_met", True)
    return Outcome("pruned" if is_pruned else "complete", result.mean_return, is_feasible, milestones)


class LocalJobs:
    """Runs jobs in child processes, none of which outlives this one."""

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self._threads = ThreadPoolExecutor(slots, "offbeat-trial")
        self._children: list[subprocess.Popen] = []

    def submit(self, job: Job) -> Future[Outcome]:
        reply = tempfile.NamedTemporaryFile(prefix="offbeat-trial-")  # noqa: SIM115 (`_wait` closes it)
        child = subprocess.Popen(
            [sys.executable, "-c", _CHILD_CODE, reply.name, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=2,
            env=(SINGLE_THREADED if self.slots > 1 else {}) | dict(os.environ),
            start_new_session=True,  # Ctrl-C is for this process, which then stops its children
        )
        self._children = [*(other for other in self._children if other.returncode is None), child]
        return self._threads.submit(_wait, child, pickle_for_worker(job), reply)

    def close(self) -> None:
        """Have the runs under way save and stop."""
        for child in self._children:
            child.terminate()
        self._threads.shutdown()


def _wait(child: subprocess.Popen, message: bytes, reply: Any) -> Outcome:
    assert child.stdin is not None
    with reply, contextlib.suppress(BrokenPipeError), child.stdin:
        child.stdin.write(message)
        child.stdin.flush()
        if child.wait() == 0 and (content := reply.read()):
            return pickle.loads(content)  # from our own child, through a private file
    status = child.wait()
    cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    return Outcome("failed", error=f"Its process {cause}.")


def serve(reply_path: str) -> None:
    """A child's main function: run the job on stdin, and write its outcome. Stdin ends if the parent dies."""
    from_parent = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    job = pickle.load(from_parent)

    def exit_with_parent() -> None:
        os.read(from_parent.fileno(), 1)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    outcome = run_job(job)
    Path(reply_path).write_bytes(pickle.dumps(outcome))
