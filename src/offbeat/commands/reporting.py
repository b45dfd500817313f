"""`report`: one HTML page for one run or several."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from offbeat import storage
from offbeat.commands.acting import is_saved_policy, resolve_env_options, resolve_policy
from offbeat.errors import InputError
from offbeat.reporting.baselines import Baseline
from offbeat.reporting.groups import Run, read_run, seeds_folder
from offbeat.reporting.page import report_page
from offbeat.runs.folder import RunFolder, find_runs
from offbeat.sampling.seeded_episodes import play_seeded
from offbeat.seeds import Stream, env_seed

# Their number and first seed, beside a run that has no final evaluation.
_UNPAIRED_EPISODES = 20, env_seed(0, Stream.EVALUATION_ENVS)


def report(*runs: Any, out: str | os.PathLike | None = None, trust: bool = False) -> Path:
    """Write a self-contained HTML report, and return its path. Runs that differ only in seed are pooled.

    Args:
        runs: folders of runs, or folders that hold them, and controllers as baselines. A controller is played in the
            environments of the runs just before it, back to the last controller, or if it comes first, in all.
        out: the file. By default, the run's own `report.html` if one is given. Otherwise it is a new file,
            `report.html` or `report-2.html` and so on: inside the folder if one is given, else in the current one.
        trust: for a baseline, import the code that the runs name, even if this user did not make them.
    """
    entries = [name for entry in runs for name in (entry if isinstance(entry, list | tuple) else [entry])]
    names = [entry for entry in entries if not _is_controller(entry)]
    if not names:
        raise InputError("There is nothing to report on. Give at least one run.")
    given = [Path(name).expanduser() for name in names]
    folders = _find_all(names)
    parent = _place(names[0]) if len(names) == 1 else Path()
    default_path = RunFolder(parent).report
    is_refreshed = len(entries) == 1 and _has_a_report_from_training(parent, folders)
    if out is not None:
        path = storage.page_path(out)
        is_input = path.exists() and any(map(path.samefile, given))
        if is_input and not (is_refreshed and path.resolve() == default_path.resolve()):
            raise InputError(f"out (--out) is {str(out)!r}, which is also an input. Give another name for the page.")
    page = report_page(folders, list(_play_baselines(entries, folders, trust)))
    if out is None:
        path = default_path if is_refreshed else storage.new_file(default_path)
    storage.write_atomically(path, page)
    return path


def _is_controller(entry: Any) -> bool:
    return not is_saved_policy(entry)


def _place(name: str | os.PathLike) -> Path:
    path = Path(name).expanduser()
    return path.parent if path.is_file() and RunFolder(path.parent).config.is_file() else path


def _find_all(names: Iterable[str | os.PathLike]) -> list[RunFolder]:
    return list({folder.path.resolve(): folder for name in names for folder in find_runs(_place(name))}.values())


def _play_baselines(entries: Sequence[Any], all_folders: list[RunFolder], trust: bool) -> Iterator[Baseline]:
    folders = all_folders
    for are_controllers, neighbours in itertools.groupby(entries, _is_controller):
        if are_controllers:
            for controller in neighbours:
                yield from _play_baseline(controller, folders, trust)
        else:
            folders = _find_all(neighbours)


def _play_baseline(controller: Any, folders: list[RunFolder], trust: bool) -> Iterator[Baseline]:
    """The controller's returns for each task, on the episodes of each run's final evaluation."""
    runs_by_task = defaultdict(list)
    for run in map(read_run, folders):
        runs_by_task[run.task_key].append(run)
    for task_key, runs in runs_by_task.items():
        folder = runs[0].folder
        options = resolve_env_options(folder, None, env_kwargs=None, max_episode_steps=None, timeout=None, trust=trust)
        policy, source = resolve_policy(controller, options, seed=0, encoder=None, device="cpu")
        source = replace(source, max_episode_steps=source.max_episode_steps or _cut_off(runs))
        returns_by_run, by_episodes = {}, {}
        for run in runs:
            episodes = (len(run.evaluation.returns), run.evaluation.seed) if run.evaluation else _UNPAIRED_EPISODES
            if episodes not in by_episodes:
                by_episodes[episodes] = [episode.total_reward for episode in play_seeded(policy, source, *episodes)]
            returns_by_run[run.folder.path.resolve()] = by_episodes[episodes]
        name = getattr(policy, "name", "a loaded policy")
        yield Baseline(name if len(runs_by_task) == 1 else f"{name} in {source.name}", task_key, returns_by_run)


def _cut_off(runs: Iterable[Run]) -> int | None:
    """The length at which the runs' evaluations cut their episodes off, as a controller's must be too."""
    return next((run.evaluation.cut_off_at for run in runs if run.evaluation and run.evaluation.cut_off_at), None)


def _has_a_report_from_training(parent: Path, folders: Sequence[RunFolder]) -> bool:
    """Whether `parent` is a run, or the folder of seeds that one training command made."""
    return all(parent in (folder.path, seeds_folder(folder)) for folder in folders)
