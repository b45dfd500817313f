"""Continuing a run from its checkpoint."""

import os
from pathlib import Path
from typing import Any

from offbeat.commands.kinds import RUN_CHANGES, RUN_CONTINUERS, handler
from offbeat.envs.sources import EnvLike
from offbeat.errors import InputError
from offbeat.runs.folder import RunFolder, find_runs, not_resumable
from offbeat.runs.journal import Callback, Watch
from offbeat.runs.result import Result
from offbeat.runs.supervision import see_through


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
    own = {"env": env, "encoder": encoder, "reward": reward, "relabel": relabel}
    own |= {"stop_on_bug": stop_on_bug, "workers": workers, "ray": ray}
    given = own | {"steps": steps, "device": device, "timeout": timeout}
    changes = {name: value for name, value in given.items() if value is not None and name != "env"}
    for folder in folders:
        folder.check_trust({key for key in ("env", "reward", "relabel", "ray", "model") if own.get(key) is None}, trust)

    def go_on(folder: RunFolder) -> Result:
        kind = folder.read_config()["kind"]
        continue_run = handler(RUN_CONTINUERS, kind, folder.config)
        for name in own.keys() - RUN_CHANGES[kind]:
            if own[name] is not None:
                raise InputError(f"{folder.path} is a {kind} run, which takes no {name}. Leave it out.")
        return continue_run(folder, env, changes, Watch(callback, progress))

    return see_through(path if path.is_dir() else path.parent, folders, go_on)
