"""Seeing runs through: each under its lock, and each with a report however it ends."""

import contextlib
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from offbeat.errors import InputError, RewardError, RunError, memory_explained
from offbeat.runs.folder import RunFolder, create_runs, discard_if_unbegun
from offbeat.runs.page import write_report
from offbeat.runs.result import Result
from offbeat.runs.starting import Launch

_TOO_LARGE = (
    "The run ran out of memory. Use fewer environments, a smaller batch or a smaller network; if it ran well at "
    "first, the simulator may leak memory."
)


def start_runs(launch: Launch, record: Mapping[str, Any], run: Callable[[RunFolder, int], Result]) -> Result:
    """Make a run's folder, or one for each seed, and call `run` with each and its seed."""
    top, folders = create_runs(launch.out, record, launch.seeds)
    try:
        return see_through(top, folders, lambda folder: run(folder, folder.read_config()["settings"]["seed"]))
    except Exception:
        discard_if_unbegun(top, folders, is_unnamed=launch.out is None)
        raise


def see_through(top: Path, folders: Sequence[RunFolder], run: Callable[[RunFolder], Result]) -> Result:
    """Call `run` on each folder in turn. `top` is the only folder, or holds them all."""
    results = []
    for folder in folders:
        with folder.locked():
            try:
                with memory_explained(RunError, _TOO_LARGE):
                    results.append(run(folder))
            except BaseException as error:
                if isinstance(error, InputError) and not isinstance(error, RewardError):
                    raise
                with contextlib.suppress(InputError, RunError):  # the first error is the one to tell
                    if isinstance(error, KeyboardInterrupt | SystemExit) or folder.has_begun():
                        error.add_note(f"The last good checkpoint is kept. Continue with `offbeat resume {top}`.")
                    _write_reports(folder, top, folders)
                raise
            _write_reports(folder, top, folders)
    if folders[0].path == top:
        return results[0]
    returns = [result.mean_return for result in results if result.mean_return is not None]
    mean_return = statistics.fmean(returns) if returns else None
    return Result(top, min(result.steps for result in results), mean_return, tuple(results))


def _write_reports(folder: RunFolder, top: Path, folders: Sequence[RunFolder]) -> None:
    write_report([folder], folder.report)
    if folder.path != top:
        write_report(folders, RunFolder(top).report)
