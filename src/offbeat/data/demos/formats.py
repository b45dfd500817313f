"""Every layout of demonstrations, as blocks of a table with a row for each action."""

import contextlib
import json
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from offbeat import settings
from offbeat.data import folders, workbooks
from offbeat.data.blocks import BadRowHook, Block, Rules, canonical_name
from offbeat.data.demos import roles, vocabulary
from offbeat.data.demos.limit import check_size
from offbeat.data.limits import check_columns, too_deep
from offbeat.data.tables import npz_columns, read_blocks, rows_of_arrays
from offbeat.envs.layout import Layout, make_layout
from offbeat.envs.stepping import MASK_KEY
from offbeat.errors import InputError, did_you_mean, import_extra, notify

_HDF5_SUFFIXES = (".hdf5", ".h5")
_NPZ_LAYOUTS = {"indices": "imitation NPZ", "episode_starts": "stable-baselines NPZ"}


@dataclass(frozen=True)
class DataSource:
    name: str
    format: str
    blocks: Iterable[Block]
    observation_space: Space | None = None
    action_space: Space | None = None
    """Where the format declares them."""
    has_discrete_actions: bool | None = None
    """Where it says only that."""
    names_its_observation: bool = False
    unread: tuple[str, ...] = ()


def locate_data(data: Any, *, is_settled: bool = False) -> list[Any]:
    """The files, Minari folders and mappings of arrays that a DATA argument stands for, less copies and empty files.

    `is_settled` is for the list that a run has stored, which is taken as it is.
    """
    found = _located(data)
    files = [entry for entry in found if isinstance(entry, Path)]
    if is_settled or len(files) < 2:
        return found
    empty = dict.fromkeys(filter(folders.has_no_rows, files))
    if len(empty) == len(found):
        return found
    notify_of_empty([str(file) for file in empty])
    kept = set(folders.distinct_files(file for file in files if file not in empty))
    return [entry for entry in found if not isinstance(entry, Path) or entry in kept]


def notify_of_empty(names: list[str]) -> None:
    if names:
        notify(f"Skipped, as they have no rows: {folders.abbreviate_names(names)}.")


def _located(data: Any) -> list[Any]:
    if isinstance(data, list | tuple):
        if len(data) > 1 and all(map(_is_row, data)):
            return [{key: [row.get(key) for row in data] for key in dict.fromkeys(key for row in data for key in row)}]
        every = [found for entry in data for found in _located(entry)]
        # A file that is read twice would put copies of its episodes in both splits.
        return list({found.resolve() if isinstance(found, Path) else id(found): found for found in every}.values())
    if hasattr(data, "items"):
        return [data]
    if not isinstance(data, str | os.PathLike):
        raise InputError(f"{data!r:.80} is no demonstration data. Give a path, or a mapping of arrays.")
    path = Path(data).expanduser()
    installed = minari_root() / path
    if not path.exists() and not _is_minari(installed / "data"):
        nearby = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        raise InputError(f"There is no file or local Minari dataset {path}.{did_you_mean(path.name, nearby)}")
    path = path if path.exists() else installed
    for folder in (path / "data", path, path.parent if path.name in ("main_data.hdf5", "metadata.json") else path):
        if _is_minari(folder):
            return [folder]
    if not path.is_dir():
        return [path]
    try:
        files = folders.tables_in(path, _HDF5_SUFFIXES, _shows_data)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if not files:
        raise InputError(f"{path} is no Minari dataset, and holds no table, NPZ or HDF5 file.")
    return list(dict.fromkeys(file.parent if _is_minari(file.parent) else file for file in files))


def _shows_data(column: str) -> bool:
    return bool(vocabulary.ACTION.fullmatch(column)) or column in ("target", "prompt", "messages")


@contextlib.contextmanager
def opened(found: Any, picked: Collection[str], on_bad_row: BadRowHook, rules: Rules) -> Iterator[DataSource]:
    """`picked` are the columns that the user asked for by name."""
    if not isinstance(found, Path):
        arrays = {name: _as_array(value) for name, value in _flattened(found, "")}
        yield _from_arrays("the arrays", "arrays", arrays, lambda _: dict(arrays), picked)
        return
    name = str(found)
    try:
        if found.is_dir():
            yield _minari(found)
        elif _is_npz(found):
            yield _npz(found, picked)
        elif _signature(found) == b"\x89HDF":
            with import_extra("h5py", "data").File(found, "r") as file:
                yield _robomimic(name, file, picked) if "data" in file else _flat_hdf5(name, file, picked)
        else:
            check_size(found.stat().st_size, name)
            yield DataSource(name, "table", read_blocks(found, on_bad_row=on_bad_row, rules=rules))
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from error


def _is_row(entry: Any) -> bool:
    """Rather than a mapping of whole arrays, whose first axes would all be the rows."""
    arrays = (
        {canonical_name(key): _as_array(value) for key, value in entry.items()} if isinstance(entry, Mapping) else {}
    )
    obs, action = arrays.get("obs", arrays.get("observation")), arrays.get("action")
    if action is None or action.ndim == 0:
        return action is not None
    return obs is not None and obs.ndim == action.ndim == 1 and obs.dtype.kind == "f"


def _as_array(value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError:  # ragged: the row at fault is named later
        return np.fromiter(value, object)


def _is_npz(path: Path) -> bool:
    if not zipfile.is_zipfile(path) or _signature(path) == workbooks.OLD_SIGNATURE:
        return False
    with zipfile.ZipFile(path) as archive:
        return not workbooks.is_workbook(archive)


def _signature(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)


def _flattened(tree: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if prefix.count("/") > settings.DEEPEST_NESTING:
        raise too_deep(f"{prefix:.40}...")
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _npz(path: Path, picked: Collection[str]) -> DataSource:
    with zipfile.ZipFile(path) as archive:
        sizes = {member.filename.removesuffix(".npy"): member.file_size for member in archive.infolist()}

    def load(names: list[str]) -> dict[str, Any]:
        check_size(sum(sizes[name] for name in names), str(path))
        with path.open("rb") as file:
            return npz_columns(file, str(path), set(names).__contains__)

    layout = next((title for telling, title in _NPZ_LAYOUTS.items() if telling in sizes), "NPZ arrays")
    return _from_arrays(str(path), layout, sizes, load, picked)


def _flat_hdf5(name: str, file: Any, picked: Collection[str]) -> DataSource:
    datasets = {key: value for key, value in _flattened(file, "") if hasattr(value, "nbytes")}

    def load(names: list[str]) -> dict[str, Any]:
        check_size(sum(datasets[key].nbytes for key in names), name)
        return {key: datasets[key][()] for key in names}

    return _from_arrays(name, "HDF5 arrays", datasets, load, picked)


def _from_arrays(
    name: str, layout: str, names: Collection[str], load: Callable[[list[str]], dict[str, Any]], picked: Collection[str]
) -> DataSource:
    """Beside an array that is called the observation, others such as `infos` or `qpos` are left unread."""
    check_columns(len(names), name)
    has_observation = any(vocabulary.OBSERVATION_ARRAY.fullmatch(canonical_name(key)) for key in names)
    is_imitation = {"obs", "acts", "indices"} <= set(names)

    def is_needed(key: str) -> bool:
        if vocabulary.has_role(key) or vocabulary.OBSERVATION_ARRAY.fullmatch(key):
            return True
        if key in picked or roles.stem(key) in picked:
            return True
        return key == "indices" if is_imitation else not (has_observation or vocabulary.follows_the_action(key, ()))

    def may_be_needed(key: str) -> bool:
        return bool(vocabulary.synonym_of(key) or vocabulary.EPISODE_LENGTH.fullmatch(key) or key == "discrete_action")

    needed = [key for key in names if is_needed(canonical_name(key))]
    optional = [key for key in names if may_be_needed(canonical_name(key)) and not is_needed(canonical_name(key))]
    loaded = load(needed + optional * (not is_imitation))
    arrays = {key: loaded[key] for key in needed}
    if is_imitation:
        return DataSource(name, layout, rows_of_arrays(_imitation_rows(name, arrays), name))
    lengths = {np.shape(array)[:1] for array in arrays.values()} - {()}
    arrays |= {key: loaded[key] for key in optional if np.shape(loaded[key])[:1] in lengths}
    kind = loaded.get("discrete_action")  # d3rlpy's
    return DataSource(
        name,
        layout,
        rows_of_arrays(arrays, name),
        has_discrete_actions=bool(kind) if isinstance(kind, np.generic | np.ndarray) and not kind.ndim else None,
        names_its_observation=has_observation,
        unread=tuple(key for key in names if key not in arrays),
    )


def _imitation_rows(name: str, arrays: dict[str, Any]) -> dict[str, Any]:
    """`indices` are the cuts between episodes of `acts`, and each episode has one observation more."""
    obs, actions, cuts = (np.atleast_1d(arrays[key]) for key in ("obs", "acts", "indices"))
    rows = np.arange(len(actions))
    if len(obs) != len(actions) + len(cuts) + 1 or not np.isin(cuts, rows).all() or (np.diff(cuts) < 0).any():
        raise InputError(
            f"{name} has {len(obs)} observations, {len(actions)} actions and {len(cuts)} indices. In imitation's "
            "layout the indices rise, and each episode has one observation more than it has actions."
        )
    episode = np.searchsorted(cuts, rows, side="right")
    rewards = {"rews": arrays["rews"]} if "rews" in arrays else {}
    return {"obs": obs[rows + episode], "acts": actions, "episode": episode, **rewards}


def _robomimic(name: str, file: Any, picked: Collection[str]) -> DataSource:
    try:
        demos = sorted(file["data"], key=lambda demo: re.sub(r"\d+", lambda digits: digits[0].zfill(20), demo))
        first = file["data"][demos[0]]
        keys = [key for key, array in first["obs"].items() if array.ndim < 4 or canonical_name(key) in picked]
        if images := sorted(first["obs"].keys() - keys):
            notify(f"{name}: skipping the images in {', '.join(images)}. --obs can pick them.")
        fields = [*(f"obs/{key}" for key in keys), "actions", *({"rewards"} & first.keys())]
        check_size(sum(file["data"][demo][field].nbytes for demo in demos for field in fields), name)
        masks = {part: file["mask"][part].asstr()[()] for part in ("train", "valid") if f"mask/{part}" in file}
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{name} lacks robomimic's data/demo_N/obs and actions ({error}).") from error

    def blocks() -> Iterator[Block]:
        for demo in demos:
            arrays = {field: file["data"][demo][field][()] for field in fields}
            listed = [part for part, members in masks.items() if demo in members]
            if len(listed) > 1:
                raise InputError(f"{name}: {demo} is in both mask/train and mask/valid. Keep it in one.")
            split = {"split": listed[0] if listed else "test" if "train" in masks else "train"} if masks else {}
            yield from rows_of_arrays(arrays | {"episode": demo} | split, f"{name}, {demo}")

    return DataSource(name, "robomimic HDF5", blocks(), None, spaces.Box(-1.0, 1.0, first["actions"].shape[1:]))


def minari_root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()


def _is_minari(folder: Path) -> bool:
    return (folder / "metadata.json").is_file() and any((folder / own).exists() for own in ("main_data.hdf5", "0"))


def _minari(folder: Path) -> DataSource:
    minari, name = import_extra("minari", "data"), str(folder.parent)

    @contextlib.contextmanager
    def explained() -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (LookupError, ValueError, TypeError, AssertionError, ImportError) as error:
            raise InputError(f"minari cannot read {name}: {error!r}.") from error

    with explained():
        # Without them, minari would import and run whatever environment the file names.
        if not {"observation_space", "action_space"} <= json.loads(settings.read_text(folder / "metadata.json")).keys():
            raise InputError(f"{name} does not declare its spaces. Save it again with a current minari.")
        dataset = minari.MinariDataset(folder)
        obs, action = make_layout(dataset.observation_space, "observation"), make_layout(dataset.action_space, "action")
        check_size(dataset.total_steps * sum(leaf.nbytes for leaf in obs.zeros(1) + action.zeros(1)), name)

    def blocks() -> Iterator[Block]:
        with explained():
            for episode in dataset.iterate_episodes():
                steps = len(episode.rewards)
                arrays = _named(obs, episode.observations, steps) | _named(action, episode.actions, steps)
                ends = np.logical_or(episode.terminations, episode.truncations)
                arrays |= {"reward": episode.rewards, "done": ends, "episode": episode.id}
                if MASK_KEY in (episode.infos or {}):
                    arrays[MASK_KEY] = np.asarray(episode.infos[MASK_KEY])[:steps]
                yield from rows_of_arrays(arrays, f"{name}, episode {episode.id}")

    return DataSource(name, "Minari dataset", blocks(), obs.space, action.space)


def _named(layout: Layout, tree: Any, steps: int) -> dict[str, np.ndarray]:
    leaves = zip(layout.leaves, layout.split(tree), strict=True)
    return {"/".join(map(str, (layout.role, *leaf.path))): np.asarray(values)[:steps] for leaf, values in leaves}
