"""The one reader of tables: JSON Lines, JSON, CSV, TSV, NPZ and Parquet, gzipped or not.

A file's content decides its format, whatever its name says. It is read in blocks, so memory goes only
to the columns that the caller keeps.
"""

import contextlib
import gzip
import io
import os
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from offbeat.data.blocks import BadRowHook, Block, canonical
from offbeat.data.delimited import read_delimited
from offbeat.data.json_rows import read_json
from offbeat.data.text import lines_of
from offbeat.errors import InputError, import_extra

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".npz", ".parquet")

Wanted = Callable[[str], bool]

_PARQUET_ROWS = 4096


def is_table(path: Path) -> bool:
    return path.is_file() and path.name.lower().removesuffix(".gz").endswith(SUFFIXES)


def _refuse(error: InputError) -> None:
    raise error


def read_blocks(
    name: str | os.PathLike, wanted: Wanted = lambda _: True, on_bad_row: BadRowHook = _refuse
) -> Iterator[Block]:
    """The file's rows. A column that is not `wanted` may be left unread, and is then None."""
    path, is_empty = Path(name).expanduser(), True
    try:
        with contextlib.ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.open(file))
            for block in _read(file, str(path), wanted, on_bad_row):
                is_empty = False
                yield block
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    if is_empty:
        raise EmptyTable(f"{path} is empty: it has no rows of data.")


class EmptyTable(InputError):
    pass


def _read(file: Any, name: str, wanted: Wanted, on_bad_row: BadRowHook) -> Iterator[Block]:
    start = file.peek(8)
    if start.startswith(b"PK\x03\x04"):
        return rows_of_arrays(npz_columns(_seekable(file), name, lambda key: wanted(canonical(key))), name)
    if start.startswith(b"PAR1"):
        return _read_parquet(_seekable(file), name, wanted)
    if start.startswith(b"\x80") and start[1:2] in b"\x02\x03\x04\x05":
        raise _pickled(name)
    opening, batches = lines_of(file, name)
    if opening in (b"{", b"["):
        return read_json(batches, name, wanted, on_bad_row)
    return read_delimited(batches, name, on_bad_row)


def _seekable(file: Any) -> IO[bytes]:
    return io.BytesIO(file.read()) if isinstance(file, gzip.GzipFile) or not file.seekable() else file


def _pickled(name: str) -> InputError:
    return InputError(f"{name} is a pickle, which offbeat never opens. Save its arrays as NPZ or JSON Lines.")


def npz_columns(file: IO[bytes], name: str, wanted: Wanted) -> dict[str, Any]:
    """Each array, by its name as the file has it. One that is not `wanted` is None."""
    columns: dict[str, Any] = {}
    with zipfile.ZipFile(file) as archive:
        members = archive.namelist()
        if any(member.endswith(".pkl") for member in members):
            raise _pickled(name)
        if not all(member.endswith(".npy") for member in members):
            raise InputError(f"{name} is a zip file but no NPZ. If it is a spreadsheet, save it as CSV.")
        for member in members:
            column = member.removesuffix(".npy")
            try:
                columns[column] = np.lib.format.read_array(archive.open(member)) if wanted(column) else None
            except ValueError as error:
                advice = "Pickled object arrays are never opened: pad them into plain ones"
                raise InputError(
                    f"{name}: cannot read {member}. {advice if 'pickle' in str(error) else error}."
                ) from error
    return columns


def rows_of_arrays(arrays: Mapping[str, Any], name: str) -> Iterator[Block]:
    """One block, whose rows are the arrays' first axis. A single value stands in every row."""
    sizes = {column: len(array) for column, array in arrays.items() if np.ndim(array)}
    if len(set(sizes.values())) > 1:
        told = ", ".join(f"{column} has {size}" for column, size in sizes.items())
        raise InputError(f"{name}: the arrays have unequal lengths: {told}.")
    rows, spellings = max(sizes.values(), default=1), _spellings(arrays, name)
    spread = {key: array if array is None or key in sizes else np.full(rows, array) for key, array in arrays.items()}
    if rows:
        columns = {column: spread[key] for column, key in spellings.items()}
        yield Block(name, "row", range(1, rows + 1), columns, spellings=spellings)


def _spellings(names: Iterable[str], file: str) -> dict[str, str]:
    spellings: dict[str, str] = {}
    for name in names:
        if spellings.setdefault(canonical(name), name) != name:
            raise InputError(f"{file}: two columns are called {canonical(name)!r}. Rename or remove one.")
    return spellings


def _read_parquet(file: IO[bytes], name: str, wanted: Wanted) -> Iterator[Block]:
    arrow, parquet = import_extra("pyarrow", "data"), import_extra("pyarrow.parquet", "data")
    try:
        table = parquet.ParquetFile(file)
        names = [column for column in table.schema_arrow.names if not column.startswith("__index_level_")]  # pandas's
        spellings = _spellings(names, name)
        chosen, first = [column for column in names if wanted(canonical(column))], 1
        for batch in table.iter_batches(_PARQUET_ROWS, columns=chosen):
            columns = {canonical(column): batch[column].to_numpy(zero_copy_only=False) for column in chosen}
            yield Block(
                name, "row", range(first, first + len(batch)), dict.fromkeys(spellings) | columns, ".", spellings
            )
            first += len(batch)
    except arrow.ArrowException as error:
        raise InputError(f"{name} is a damaged Parquet file: {error}") from error
