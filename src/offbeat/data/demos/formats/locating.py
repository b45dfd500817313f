"""From a DATA argument to the files, dataset folders and mappings of arrays that it stands for."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offbeat.data import folders
from offbeat.data.blocks import canonical_name
from offbeat.data.demos import heuristics
from offbeat.data.demos.formats.arrays import as_array
from offbeat.data.demos.formats.imitation import is_imitation_folder
from offbeat.data.demos.formats.lerobot import is_lerobot_folder
from offbeat.data.demos.formats.minari import is_minari_data, minari_root
from offbeat.errors import InputError, did_you_mean, notify

_HDF5_SUFFIXES = (".hdf5", ".h5")


def locate_data(data: Any, *, keep_all: bool = False) -> list[Any]:
    """The files, dataset folders and mappings of arrays that a DATA argument stands for.

    Copies and empty files are left out, unless `keep_all`, which is for the list that a format-1 run has stored.
    """
    locations = _expand(data)
    files = [location for location in locations if isinstance(location, Path)]
    if keep_all or len(files) < 2:
        return locations

    empty_files = dict.fromkeys(filter(folders.has_no_rows, files))
    if len(empty_files) == len(locations):
        return locations
    notify_of_empty_files([str(file) for file in empty_files])
    kept = set(folders.distinct_files(file for file in files if file not in empty_files))
    return [location for location in locations if not isinstance(location, Path) or location in kept]


def notify_of_empty_files(names: list[str]) -> None:
    if names:
        notify(f"Skipped, as they have no rows: {folders.abbreviate_names(names)}.")


def _expand(data: Any) -> list[Any]:
    if isinstance(data, list | tuple):
        if len(data) > 1 and all(map(_is_single_row, data)):
            keys = dict.fromkeys(key for row in data for key in row)
            return [{key: [row.get(key) for row in data] for key in keys}]
        locations = [location for entry in data for location in _expand(entry)]
        # A file that is read twice would put copies of its episodes in both splits.
        distinct = {entry.resolve() if isinstance(entry, Path) else id(entry): entry for entry in locations}
        return list(distinct.values())
    if hasattr(data, "items"):
        return [data]
    if not isinstance(data, str | os.PathLike):
        raise InputError(f"{data!r:.80} is no demonstration data. Give a path, or a mapping of arrays.")
    return _expand_path(Path(data).expanduser())


def _expand_path(path: Path) -> list[Path]:
    if not path.exists():
        if not is_minari_data(minari_root() / path / "data"):
            siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
            raise InputError(f"There is no file or local Minari dataset {path}.{did_you_mean(path.name, siblings)}")
        path = minari_root() / path

    minari_candidates = [path / "data", path]
    if path.name in ("main_data.hdf5", "metadata.json"):
        minari_candidates.append(path.parent)
    if minari_folder := next(filter(is_minari_data, minari_candidates), None):
        return [minari_folder]
    if not path.is_dir() or is_lerobot_folder(path) or is_imitation_folder(path):
        return [path]

    try:
        files = folders.find_data_files(path, _HDF5_SUFFIXES, _indicates_data)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if not files:
        raise InputError(f"{path} is no Minari dataset, and holds no table, NPZ or HDF5 file.")
    return list(dict.fromkeys(file.parent if is_minari_data(file.parent) else file for file in files))


def _indicates_data(column: str) -> bool:
    return bool(heuristics.ACTION.fullmatch(column)) or column in ("target", "prompt", "messages")


def _is_single_row(entry: Any) -> bool:
    """Whether this is a mapping for one step, rather than one of whole arrays."""
    if not isinstance(entry, Mapping):
        return False
    arrays = {canonical_name(key): as_array(value) for key, value in entry.items()}
    obs, action = arrays.get("obs", arrays.get("observation")), arrays.get("action")
    if action is None:
        return False
    return action.ndim == 0 or (obs is not None and obs.ndim == action.ndim == 1 and obs.dtype.kind == "f")
