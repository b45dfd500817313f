"""Named arrays, in memory, NPZ or HDF5, and the flat layout, in which each has a row for each step."""

import zipfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from offbeat.data.blocks import canonical_name
from offbeat.data.demos import heuristics
from offbeat.data.demos.formats.source import DataSource, ReadRequest, flatten_groups
from offbeat.data.limits import check_column_count, check_dataset_size
from offbeat.data.tables import arrays_to_blocks, read_npz


@dataclass(frozen=True)
class ArrayStore:
    """Named arrays, which are loaded only when they are asked for."""

    name: str
    format: str
    keys: Collection[str]
    load: Callable[[Collection[str]], dict[str, Any]]


def as_array(value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError:  # ragged: the row at fault is reported when it is parsed
        return np.fromiter(value, object)


def in_memory(mapping: Any) -> ArrayStore:
    arrays = {key: as_array(value) for key, value in flatten_groups(mapping)}
    return ArrayStore("the arrays", "arrays", arrays, lambda keys: {key: arrays[key] for key in keys})


def in_npz(path: Path) -> ArrayStore:
    with zipfile.ZipFile(path) as archive:
        sizes = {member.filename.removesuffix(".npy"): member.file_size for member in archive.infolist()}

    def load(keys: Collection[str]) -> dict[str, Any]:
        check_dataset_size(sum(sizes[key] for key in keys), str(path))
        with path.open("rb") as file:
            arrays = read_npz(file, str(path), set(keys).__contains__)
        return {key: arrays[key] for key in keys}

    return ArrayStore(str(path), "stable-baselines NPZ" if "episode_starts" in sizes else "NPZ arrays", sizes, load)


def in_hdf5(name: str, file: Any) -> ArrayStore:
    datasets = {key: value for key, value in flatten_groups(file) if hasattr(value, "nbytes")}

    def load(keys: Collection[str]) -> dict[str, Any]:
        check_dataset_size(sum(datasets[key].nbytes for key in keys), name)
        return {key: datasets[key][()] for key in keys}

    return ArrayStore(name, "HDF5 arrays", datasets, load)


def open_flat_arrays(store: ArrayStore, request: ReadRequest) -> DataSource:
    """If one array is named as the observation, others such as `infos` or `qpos` are not loaded."""
    check_column_count(len(store.keys), store.name)
    has_observation_array = any(heuristics.OBSERVATION_ARRAY.fullmatch(canonical_name(key)) for key in store.keys)

    def is_required(column: str) -> bool:
        if heuristics.has_standard_role(column) or heuristics.OBSERVATION_ARRAY.fullmatch(column):
            return True
        if request.names(column) or (request.reads_outcomes and heuristics.NEXT_OBSERVATION_ARRAY.fullmatch(column)):
            return True
        return not (has_observation_array or heuristics.is_outcome(column))

    def is_optional(column: str) -> bool:
        may_be_metadata = heuristics.synonym_role(column) or heuristics.EPISODE_LENGTH.fullmatch(column)
        may_be_probability = request.reads_outcomes and heuristics.suggested_probability(column)
        return bool(may_be_metadata or may_be_probability) and not is_required(column)

    required = [key for key in store.keys if is_required(canonical_name(key))]
    optional = [key for key in store.keys if is_optional(canonical_name(key))]
    loaded = store.load(required + optional)
    arrays = {key: loaded[key] for key in required}
    lengths = {np.shape(array)[:1] for array in arrays.values()} - {()}
    arrays |= {key: loaded[key] for key in optional if np.shape(loaded[key])[:1] in lengths}
    return DataSource(
        store.name,
        store.format,
        arrays_to_blocks(arrays, store.name),
        has_observation_array=has_observation_array,
        unread=tuple(key for key in store.keys if key not in arrays),
    )
