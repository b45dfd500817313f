"""One page for one run or several."""

import os
from pathlib import Path

from offbeat import storage
from offbeat.errors import InputError
from offbeat.runs.folder import RunFolder, find_runs
from offbeat.runs.page import write_report


def report(*runs: str | os.PathLike, out: str | os.PathLike | None = None) -> Path:
    """Write a self-contained HTML report, and return its path. Runs that differ only in seed are pooled.

    Args:
        runs: folders of runs, or folders that hold them.
        out: the file. By default `report.html`: inside the folder if one is given, else in the current one.
    """
    names = [name for entry in runs for name in (entry if isinstance(entry, list | tuple) else [entry])]
    if not names:
        raise InputError("There is nothing to report on. Give at least one run.")
    folders = {folder.path.resolve(): folder for name in names for folder in find_runs(name)}
    if out is None:
        home = Path(names[0]).expanduser() if len(names) == 1 else Path()
        out = RunFolder(home if home.is_dir() else home.parent).report
    path = storage.page_path(out)
    write_report(list(folders.values()), path)
    return path
