"""Recognises a file's format and layout by its content, and hands it to the reader for that."""

import contextlib
import itertools
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from offbeat.data import workbooks
from offbeat.data.demos.formats import arrays, coach, d3rlpy, gail, imitation, lerobot, minari, rllib, robomimic
from offbeat.data.demos.formats.source import DataSource, ReadRequest
from offbeat.data.limits import check_dataset_size
from offbeat.data.tables import PARQUET_SIGNATURE, READ_ERRORS, read_blocks, unreadable_error
from offbeat.errors import import_extra

_HDF5_SIGNATURE = b"\x89HDF"


@contextlib.contextmanager
def open_source(location: Any, request: ReadRequest) -> Iterator[DataSource]:
    """Open one result of `locate_data`."""
    if not isinstance(location, Path):
        yield _open_arrays(arrays.in_memory(location), request)
        return
    try:
        if location.is_dir():
            yield _open_folder(location, request)
        elif _is_npz(location):
            yield _open_arrays(arrays.in_npz(location), request)
        elif _signature(location) == _HDF5_SIGNATURE:
            with import_extra("h5py", "data").File(location, "r") as file:
                if "data" in file:
                    yield robomimic.open_robomimic(str(location), file, request)
                else:
                    yield _open_arrays(arrays.in_hdf5(str(location), file), request)
        else:
            yield _open_table(location, request)
    except READ_ERRORS as error:
        raise unreadable_error(location, error) from error


def _open_folder(folder: Path, request: ReadRequest) -> DataSource:
    if lerobot.is_lerobot_folder(folder):
        return lerobot.open_lerobot(folder, request)
    if imitation.is_imitation_folder(folder):
        return imitation.open_arrow_folder(folder, request)
    return minari.open_minari(folder, request)


def _open_arrays(store: arrays.ArrayStore, request: ReadRequest) -> DataSource:
    keys = set(store.keys)
    if keys >= imitation.NPZ_KEYS:
        return imitation.open_npz(store, request)
    if not request.options.is_format_1:
        if keys >= d3rlpy.VERSION_1_KEYS:
            return d3rlpy.open_version_1(store, request)
        if keys >= d3rlpy.VERSION_2_KEYS:
            return d3rlpy.open_version_2(store)
        if keys >= gail.KEYS:
            return gail.open_gail(store)
    return arrays.open_flat_arrays(store, request)


def _open_table(path: Path, request: ReadRequest) -> DataSource:
    name, is_parquet = str(path), _signature(path) == PARQUET_SIGNATURE
    if not is_parquet:
        check_dataset_size(path.stat().st_size, name)
    blocks = read_blocks(path, on_bad_row=request.on_bad_row, options=request.options)
    first_block = next(blocks)
    source = DataSource(name, "table", itertools.chain([first_block], blocks), is_streamed=is_parquet)
    if request.options.is_format_1:
        return source
    if rllib.holds_batches(first_block):
        return rllib.open_batches(source, request)
    if first_block.columns.keys() >= rllib.ROW_COLUMNS:
        return rllib.open_rows(source, request)
    if first_block.columns.keys() >= coach.COLUMNS:
        return coach.open_coach(source)
    return source


def _is_npz(path: Path) -> bool:
    if not zipfile.is_zipfile(path) or _signature(path) == workbooks.XLS_SIGNATURE:
        return False
    with zipfile.ZipFile(path) as archive:
        return not workbooks.is_workbook(archive)


def _signature(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)
