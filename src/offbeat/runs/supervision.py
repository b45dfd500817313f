"""Seeing runs through: each under its lock, and each with a report however it ends."""

import contextlib
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from offbeat.errors import InputError, RunError
from offbeat.runs.folder import RunFolder
from offbeat.runs.page import write_report
from offbeat.runs.result import Result


def see_through(top: Path, folders: Sequence[RunFolder], run: Callable[[RunFolder], Result]) -> Result:
    """Call `run` on each folder in turn. `top` is the only folder, or holds them all."""
    results = [_see_one_through(folder, run) for folder in folders]
    if folders[0].path == top:
        return results[0]
    write_report(folders, RunFolder(top).report)
    returns = [result.mean_return for result in results if result.mean_return is not None]
    mean_return = statistics.fmean(returns) if returns else None
    return Result(top, min(result.steps for result in results), mean_return, tuple(results))


def _see_one_through(folder: RunFolder, run: Callable[[RunFolder], Result]) -> Result:
    with folder.locked():
        try:
            result = run(folder)
        except BaseException as error:
            if folder.checkpoint.exists() and not isinstance(error, InputError):
                error.add_note(f"The last good checkpoint is kept. Continue with `offbeat resume {folder.path}`.")
                with contextlib.suppress(InputError, RunError):  # the first error is the one to tell
                    write_report([folder], folder.report)
            raise
        write_report([folder], folder.report)
    return result
