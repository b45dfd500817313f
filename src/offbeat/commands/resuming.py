"""Continuing a run from its checkpoint."""

import os
from pathlib import Path
from typing import Any

from offbeat.envs.sources import EnvLike
from offbeat.runs.folder import RunFolder, find_runs, not_resumable
from offbeat.runs.result import Result
from offbeat.training.launch import resume_runs
from offbeat.training.runner import Callback


def resume(
    run: str | os.PathLike,
    *,
    steps: int | None = None,
    env: EnvLike | None = None,
    encoder: Any = None,
    reward: Any = None,
    relabel: Any = None,
    stop_on_bug: bool | None = None,
    workers: int | None = None,
    ray: str | None = None,
    device: str | None = None,
    timeout: float | None = None,
    trust: bool = False,
    callback: Callback | None = None,
    progress: bool = True,
) -> Result:
    """Restore a run's learner, counters and generators, start fresh episodes, and train to its total.

    Args:
        run: a run's folder, or a folder of runs such as `seeds` makes.
        steps: a new total, which the rates then anneal against.
        env: the environment, where the run began from a factory or a ready one, or its file has moved.
        encoder: the run's own, if it has one.
        reward: like `env`, a tuning run's reward functions.
        relabel: likewise, the function that relabels a Dreamer's replay.
        stop_on_bug: whether a bug in a tuning run's log-probabilities stops it.
        workers: a new number of worker processes.
        ray: a new Ray cluster's address, or "none" to go on without one.
        device: a new device.
        timeout: new seconds to wait for a call of the simulator or a reward function; 0 is for ever.
        trust: import the code that the run names, though this user did not make the run. It is remembered.
        callback: gets each update's row of metrics. Returning False saves and stops.
        progress: whether to show progress on stderr.
    """
    path = Path(run).expanduser()
    if path.is_file() and path == RunFolder(path.parent).policy:
        raise not_resumable(path)
    folders = find_runs(path)
    arguments = {
        "steps": steps,
        "env": env,
        "encoder": encoder,
        "reward": reward,
        "relabel": relabel,
        "stop_on_bug": stop_on_bug,
        "workers": workers,
        "ray": ray,
        "device": device,
        "timeout": timeout,
    }
    changes = {name: value for name, value in arguments.items() if value is not None}
    for folder in folders:
        folder.check_trust({"env", "reward", "relabel", "ray", "model"} - changes.keys(), trust)
    return resume_runs(path if path.is_dir() else path.parent, folders, changes, callback, progress)
