"""`report`: one HTML page for one run or several."""

import contextlib
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from offbeat import storage
from offbeat.errors import InputError
from offbeat.reporting.groups import seeds_folder
from offbeat.reporting.page import report_page
from offbeat.runs.folder import RunFolder, find_runs


def report(*runs: str | os.PathLike, out: str | os.PathLike | None = None) -> Path:
    """Write a self-contained HTML report, and return its path. Runs that differ only in seed are pooled.

    Args:
        runs: folders of runs, or folders that hold them.
        out: the file. By default, the run's own `report.html` if one is given. Otherwise it is a new file,
            `report.html` or `report-2.html` and so on: inside the folder if one is given, else in the current one.
    """
    names = [name for entry in runs for name in (entry if isinstance(entry, list | tuple) else [entry])]
    if not names:
        raise InputError("There is nothing to report on. Give at least one run.")
    given = [Path(name).expanduser() for name in names]
    places = [path.parent if path.is_file() and RunFolder(path.parent).config.is_file() else path for path in given]
    folders = list({folder.path.resolve(): folder for place in places for folder in find_runs(place)}.values())
    parent = places[0] if len(places) == 1 else Path()
    default_path = RunFolder(parent).report
    is_refreshed = len(given) == 1 and _has_a_report_from_training(parent, folders)
    if out is not None:
        path = storage.page_path(out)
        is_input = path.exists() and any(map(path.samefile, given))
        if is_input and not (is_refreshed and path.resolve() == default_path.resolve()):
            raise InputError(f"out (--out) is {str(out)!r}, which is also an input. Give another name for the page.")
    page = report_page(folders)
    if out is None:
        path = default_path if is_refreshed else _new_file(default_path)
    storage.write_atomically(path, page)
    return path


def _has_a_report_from_training(parent: Path, folders: Sequence[RunFolder]) -> bool:
    """Whether `parent` is a run, or the folder of seeds that one training command made."""
    return all(parent in (folder.path, seeds_folder(folder)) for folder in folders)


def _new_file(wanted: Path) -> Path:
    """Claims `wanted`, or the first free name after it, so that two commands at once cannot take the same."""
    for number in itertools.count(1):
        path = wanted if number == 1 else wanted.with_stem(f"{wanted.stem}-{number}")
        with storage.writing(path), contextlib.suppress(FileExistsError):
            path.touch(exist_ok=False)
            break
    return path
