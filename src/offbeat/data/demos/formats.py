"""Locates demonstrations, and opens each format (tables, NPZ, HDF5, robomimic, Minari, arrays) as blocks of rows."""

import contextlib
import json
import os
import re
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from offbeat import settings
from offbeat.data import folders, workbooks
from offbeat.data.blocks import BadRowHook, Block, ReadOptions, canonical_name
from offbeat.data.demos import heuristics
from offbeat.data.demos.roles import space_key
from offbeat.data.limits import check_column_count, check_dataset_size, nesting_error
from offbeat.data.tables import READ_ERRORS, arrays_to_blocks, read_blocks, read_npz, unreadable_error
from offbeat.envs.layout import Layout, make_layout
from offbeat.envs.vec_env import MASK_KEY
from offbeat.errors import InputError, did_you_mean, import_extra, notify

_HDF5_SUFFIXES = (".hdf5", ".h5")
_HDF5_SIGNATURE = b"\x89HDF"
_NPZ_FORMAT_BY_KEY = {"indices": "imitation NPZ", "episode_starts": "stable-baselines NPZ"}
_D3RLPY_DISCRETE_KEY = "discrete_action"


@dataclass(frozen=True)
class DataSource:
    """An opened file, dataset or mapping of arrays: its rows, and whatever its format declares about them."""

    name: str
    format: str
    blocks: Iterable[Block]
    observation_space: Space | None = None
    action_space: Space | None = None
    has_discrete_actions: bool | None = None
    """For a format that declares this, but no action space."""
    has_observation_array: bool = False
    """Whether some arrays are named as the observation, so that the others are no part of it."""
    unread: tuple[str, ...] = ()
    """The arrays that were not loaded."""


def locate_data(data: Any, *, keep_all: bool = False) -> list[Any]:
    """The files, Minari folders and mappings of arrays that a DATA argument stands for.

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
        if not _is_minari_data(minari_root() / path / "data"):
            siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
            raise InputError(f"There is no file or local Minari dataset {path}.{did_you_mean(path.name, siblings)}")
        path = minari_root() / path

    minari_candidates = [path / "data", path]
    if path.name in ("main_data.hdf5", "metadata.json"):
        minari_candidates.append(path.parent)
    if minari_folder := next(filter(_is_minari_data, minari_candidates), None):
        return [minari_folder]
    if not path.is_dir():
        return [path]

    try:
        files = folders.find_data_files(path, _HDF5_SUFFIXES, _indicates_data)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if not files:
        raise InputError(f"{path} is no Minari dataset, and holds no table, NPZ or HDF5 file.")
    return list(dict.fromkeys(file.parent if _is_minari_data(file.parent) else file for file in files))


def _indicates_data(column: str) -> bool:
    return bool(heuristics.ACTION.fullmatch(column)) or column in ("target", "prompt", "messages")


def _is_single_row(entry: Any) -> bool:
    """Whether this is a mapping for one step, rather than one of whole arrays."""
    if not isinstance(entry, Mapping):
        return False
    arrays = {canonical_name(key): _as_array(value) for key, value in entry.items()}
    obs, action = arrays.get("obs", arrays.get("observation")), arrays.get("action")
    if action is None:
        return False
    return action.ndim == 0 or (obs is not None and obs.ndim == action.ndim == 1 and obs.dtype.kind == "f")


@contextlib.contextmanager
def open_source(
    location: Any, requested: Collection[str], on_bad_row: BadRowHook, options: ReadOptions
) -> Iterator[DataSource]:
    """Open one result of `locate_data`. `requested` are the canonical names of the columns that were asked for."""
    if not isinstance(location, Path):
        arrays = {key: _as_array(value) for key, value in _flatten_groups(location)}
        yield _open_arrays("the arrays", "arrays", keys=arrays, load=lambda _: dict(arrays), requested=requested)
        return

    name = str(location)
    try:
        if location.is_dir():
            yield _open_minari(location, requested)
        elif _is_npz(location):
            yield _open_npz(location, requested)
        elif _signature(location) == _HDF5_SIGNATURE:
            with import_extra("h5py", "data").File(location, "r") as file:
                open_hdf5 = _open_robomimic if "data" in file else _open_flat_hdf5
                yield open_hdf5(name, file, requested)
        else:
            check_dataset_size(location.stat().st_size, name)
            yield DataSource(name, "table", read_blocks(location, on_bad_row=on_bad_row, options=options))
    except READ_ERRORS as error:
        raise unreadable_error(location, error) from error


def _as_array(value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError:  # ragged: the row at fault is reported when it is parsed
        return np.fromiter(value, object)


def _is_npz(path: Path) -> bool:
    if not zipfile.is_zipfile(path) or _signature(path) == workbooks.XLS_SIGNATURE:
        return False
    with zipfile.ZipFile(path) as archive:
        return not workbooks.is_workbook(archive)


def _signature(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)


def _flatten_groups(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested mappings or HDF5 groups, under keys such as `obs/position`."""
    if prefix.count("/") > settings.MAX_NESTING_DEPTH:
        raise nesting_error(f"{prefix:.40}...")
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flatten_groups(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _open_npz(path: Path, requested: Collection[str]) -> DataSource:
    with zipfile.ZipFile(path) as archive:
        sizes = {member.filename.removesuffix(".npy"): member.file_size for member in archive.infolist()}

    def load(keys: list[str]) -> dict[str, Any]:
        check_dataset_size(sum(sizes[key] for key in keys), str(path))
        with path.open("rb") as file:
            return read_npz(file, str(path), set(keys).__contains__)

    format_name = next((title for key, title in _NPZ_FORMAT_BY_KEY.items() if key in sizes), "NPZ arrays")
    return _open_arrays(str(path), format_name, keys=sizes, load=load, requested=requested)


def _open_flat_hdf5(name: str, file: Any, requested: Collection[str]) -> DataSource:
    datasets = {key: value for key, value in _flatten_groups(file) if hasattr(value, "nbytes")}

    def load(keys: list[str]) -> dict[str, Any]:
        check_dataset_size(sum(datasets[key].nbytes for key in keys), name)
        return {key: datasets[key][()] for key in keys}

    return _open_arrays(name, "HDF5 arrays", keys=datasets, load=load, requested=requested)


def _open_arrays(
    name: str,
    format_name: str,
    *,
    keys: Collection[str],
    load: Callable[[list[str]], dict[str, Any]],
    requested: Collection[str],
) -> DataSource:
    """Open named arrays. If one is named as the observation, others such as `infos` or `qpos` are not loaded."""
    check_column_count(len(keys), name)
    has_observation_array = any(heuristics.OBSERVATION_ARRAY.fullmatch(canonical_name(key)) for key in keys)
    is_imitation = {"obs", "acts", "indices"} <= set(keys)

    def is_required(column: str) -> bool:
        if heuristics.has_standard_role(column) or heuristics.OBSERVATION_ARRAY.fullmatch(column):
            return True
        if column in requested or space_key(column) in requested or _is_requested_next_obs(column, requested):
            return True
        return column == "indices" if is_imitation else not (has_observation_array or heuristics.is_outcome(column))

    def is_optional(column: str) -> bool:
        may_be_metadata = heuristics.synonym_role(column) or heuristics.EPISODE_LENGTH.fullmatch(column)
        return bool(may_be_metadata or column == _D3RLPY_DISCRETE_KEY) and not is_required(column)

    required = [key for key in keys if is_required(canonical_name(key))]
    if is_imitation:
        loaded = load(required)
        arrays = _imitation_to_flat_arrays(name, {key: loaded[key] for key in required}, requested)
        return DataSource(name, format_name, arrays_to_blocks(arrays, name))

    optional = [key for key in keys if is_optional(canonical_name(key))]
    loaded = load(required + optional)
    arrays = {key: loaded[key] for key in required}
    lengths = {np.shape(array)[:1] for array in arrays.values()} - {()}
    arrays |= {key: loaded[key] for key in optional if np.shape(loaded[key])[:1] in lengths}

    discrete_flag = loaded.get(_D3RLPY_DISCRETE_KEY)
    has_discrete_flag = isinstance(discrete_flag, np.generic | np.ndarray) and discrete_flag.ndim == 0
    return DataSource(
        name,
        format_name,
        arrays_to_blocks(arrays, name),
        has_discrete_actions=bool(discrete_flag) if has_discrete_flag else None,
        has_observation_array=has_observation_array,
        unread=tuple(key for key in keys if key not in arrays),
    )


def _is_requested_next_obs(column: str, requested: Collection[str]) -> bool:
    group = re.split("[./]", column)[0]
    return group in heuristics.NEXT_OBSERVATION_ARRAYS and group in requested


def _imitation_to_flat_arrays(name: str, arrays: dict[str, Any], requested: Collection[str]) -> dict[str, Any]:
    """Convert the `imitation` library's layout: `indices` cut `acts` into episodes, each with a final observation."""
    obs, actions, cuts = (np.atleast_1d(arrays[key]) for key in ("obs", "acts", "indices"))
    steps = np.arange(len(actions))
    if len(obs) != len(actions) + len(cuts) + 1 or not np.isin(cuts, steps).all() or (np.diff(cuts) < 0).any():
        raise InputError(
            f"{name} has {len(obs)} observations, {len(actions)} actions and {len(cuts)} indices. In imitation's "
            "layout the indices rise, and each episode has one observation more than it has actions."
        )
    episode = np.searchsorted(cuts, steps, side="right")
    outcomes = {"rews": arrays["rews"]} if "rews" in arrays else {}
    if "next_obs" in requested:
        outcomes["next_obs"] = obs[steps + episode + 1]
        if np.shape(arrays.get("terminal", ())) == (len(cuts) + 1,):
            outcomes["terminal"] = (np.diff(episode, append=-1) != 0) & arrays["terminal"][episode].astype(bool)
    return {"obs": obs[steps + episode], "acts": actions, "episode": episode, **outcomes}


def _open_robomimic(name: str, file: Any, requested: Collection[str]) -> DataSource:
    try:
        demos = sorted(file["data"], key=_natural_sort_key)
        first_demo = file["data"][demos[0]]
        obs_keys = [
            key for key, array in first_demo["obs"].items() if array.ndim < 4 or canonical_name(key) in requested
        ]
        if skipped_images := sorted(first_demo["obs"].keys() - obs_keys):
            notify(f"{name}: skipping the images in {', '.join(skipped_images)}. --obs can pick them.")
        fields = [*(f"obs/{key}" for key in obs_keys), "actions"]
        if "rewards" in first_demo:
            fields.append("rewards")
        check_dataset_size(sum(file["data"][demo][field].nbytes for demo in demos for field in fields), name)
        demos_by_split = {
            split: file["mask"][split].asstr()[()] for split in ("train", "valid") if f"mask/{split}" in file
        }
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{name} lacks robomimic's data/demo_N/obs and actions ({error}).") from error

    def find_split(demo: str) -> str:
        splits = [split for split, members in demos_by_split.items() if demo in members]
        if len(splits) > 1:
            raise InputError(f"{name}: {demo} is in both mask/train and mask/valid. Keep it in one.")
        if splits:
            return splits[0]
        return "test" if "train" in demos_by_split else "train"

    def blocks() -> Iterator[Block]:
        for demo in demos:
            arrays = {field: file["data"][demo][field][()] for field in fields} | {"episode": demo}
            if demos_by_split:
                arrays["split"] = find_split(demo)
            yield from arrays_to_blocks(arrays, f"{name}, {demo}")

    action_space = spaces.Box(-1.0, 1.0, first_demo["actions"].shape[1:])
    return DataSource(name, "robomimic HDF5", blocks(), action_space=action_space)


def _natural_sort_key(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def minari_root() -> Path:
    """The folder in which Minari keeps its local datasets."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()


def _is_minari_data(folder: Path) -> bool:
    """Whether this is a Minari dataset's `data` folder, stored as HDF5 or as Arrow."""
    return (folder / "metadata.json").is_file() and ((folder / "main_data.hdf5").exists() or (folder / "0").exists())


@contextlib.contextmanager
def _explaining_minari_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (LookupError, ValueError, TypeError, AssertionError, ImportError) as error:
        raise InputError(f"minari cannot read {name}: {error!r}.") from error


def _open_minari(folder: Path, requested: Collection[str]) -> DataSource:
    minari = import_extra("minari", "data")
    name = str(folder.parent)
    with _explaining_minari_errors(name):
        # Without the spaces, minari would import and run whatever environment the file names.
        metadata = json.loads(settings.read_text(folder / "metadata.json"))
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise InputError(f"{name} does not declare its spaces. Save it again with a current minari.")
        dataset = minari.MinariDataset(folder)
        obs_layout = make_layout(dataset.observation_space, "observation")
        action_layout = make_layout(dataset.action_space, "action")
        bytes_per_step = sum(leaf.nbytes for leaf in obs_layout.zeros(1) + action_layout.zeros(1))
        check_dataset_size(dataset.total_steps * bytes_per_step, name)

    def blocks() -> Iterator[Block]:
        with _explaining_minari_errors(name):
            for episode in dataset.iterate_episodes():
                steps = len(episode.rewards)
                arrays = {
                    **_leaves_by_path(obs_layout, episode.observations, steps),
                    **_leaves_by_path(action_layout, episode.actions, steps),
                    "reward": episode.rewards,
                    "terminated": episode.terminations,
                    "truncated": episode.truncations,
                    "episode": episode.id,
                }
                if "next_observation" in requested:
                    all_obs = _leaves_by_path(obs_layout, episode.observations, steps + 1)
                    arrays |= {f"next_{key}": values[1:] for key, values in all_obs.items()}
                if MASK_KEY in (episode.infos or {}):
                    arrays[MASK_KEY] = np.asarray(episode.infos[MASK_KEY])[:steps]
                yield from arrays_to_blocks(arrays, f"{name}, episode {episode.id}")

    return DataSource(
        name, "Minari dataset", blocks(), observation_space=obs_layout.space, action_space=action_layout.space
    )


def _leaves_by_path(layout: Layout, tree: Any, steps: int) -> dict[str, np.ndarray]:
    """The first `steps` entries of each leaf of a batched value, under keys such as `observation/position`."""
    leaves = zip(layout.leaves, layout.split(tree), strict=True)
    return {"/".join(map(str, (layout.role, *leaf.path))): np.asarray(values)[:steps] for leaf, values in leaves}
