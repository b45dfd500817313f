"""The one reader of tables: JSON Lines, JSON, CSV, TSV, workbooks, NPZ and Parquet, gzipped or not.

A file's content decides its format, whatever its name says. It is read in blocks, so memory goes only
to the columns that the caller keeps.
"""

import contextlib
import gzip
import io
import os
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from offbeat.data import workbooks
from offbeat.data.blocks import BadRowHook, Block, Rules, canonical_name
from offbeat.data.delimited import read_delimited
from offbeat.data.json_rows import read_json
from offbeat.data.limits import check_columns, check_gzip
from offbeat.data.numbers import DecimalMarks
from offbeat.data.text import read_lines
from offbeat.errors import InputError, Notice, import_extra

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".npz", ".parquet", ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

Wanted = Callable[[str], bool]

_PARQUET_ROWS = 4096
_USUAL_RULES = Rules()


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_hidden(path: Path) -> bool:
    """Also what macOS leaves in an archive, and Excel beside an open workbook."""
    return path.name.startswith((".", "~$", "__MACOSX"))


def is_table(path: Path) -> bool:
    """By its name, except that a .txt file has to show several columns."""
    if not path.is_file() or is_hidden(path) or path.parent.name == ".ipynb_checkpoints":
        return False
    if suffix_of(path) in (".txt", ".dat"):
        with contextlib.suppress(InputError):
            return len(columns_in(path)) > 1
    return suffix_of(path) in SUFFIXES


def columns_in(path: Path) -> list[str]:
    """The canonical names in the file's first rows."""
    with warnings.catch_warnings(action="ignore", category=Notice):  # they come when it is read
        return list(next(read_blocks(path, lambda _: False)).columns)


def _refuse(error: InputError) -> None:
    raise error


def read_blocks(
    name: str | os.PathLike,
    wanted: Wanted = lambda _: True,
    on_bad_row: BadRowHook = _refuse,
    rules: Rules = _USUAL_RULES,
) -> Iterator[Block]:
    """The file's rows. A column that is not `wanted` may be left unread, and is then None."""
    path, is_empty, marks = Path(name).expanduser(), True, DecimalMarks()
    try:
        with contextlib.ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            if file.peek(2).startswith(b"\x1f\x8b"):
                if file.seekable() and not rules.is_format_1:
                    check_gzip(file, str(path))
                file = stack.enter_context(gzip.open(file))
            for block in _read(file, str(path), wanted, on_bad_row, rules):
                is_empty = False
                if not block.is_all_text:  # which has its marks
                    found = {} if rules.is_format_1 else marks.of(_text_cells(block))
                    block = replace(block, decimal_marks=found, rules=rules)
                yield block
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    if is_empty:
        raise EmptyTable(f"{path} is empty: it has no rows of data.")


class EmptyTable(InputError):
    pass


def _read(file: Any, name: str, wanted: Wanted, on_bad_row: BadRowHook, rules: Rules) -> Iterator[Block]:
    start = file.peek(8)
    if start.startswith(b"PK\x03\x04"):
        file = _seekable(file)
        with zipfile.ZipFile(file) as archive:
            if not workbooks.is_workbook(archive):
                return rows_of_arrays(npz_columns(file, name, lambda key: wanted(canonical_name(key))), name)
            workbooks.check_archive(archive, name)
        file.seek(0)
        return workbooks.read_workbook(file, name, on_bad_row)
    if start.startswith(workbooks.OLD_SIGNATURE):
        return workbooks.read_workbook(_seekable(file), name, on_bad_row)
    if start.startswith(b"PAR1"):
        return _read_parquet(_seekable(file), name, wanted)
    if start.startswith(b"\x80") and start[1:2] in b"\x02\x03\x04\x05":
        raise _pickled(name)
    opening, batches = read_lines(file, name)
    if opening in (b"{", b"["):
        return read_json(batches, name, wanted, on_bad_row, rules)
    return read_delimited(batches, name, on_bad_row, rules)


def _text_cells(block: Block) -> dict[str, list[str]]:
    """A format with types may still hold numbers as text."""
    return {
        name: [cell for cell in cells if isinstance(cell, str)]
        for name, cells in block.columns.items()
        if cells is not None and getattr(cells, "dtype", np.dtype(object)).kind in "OU" and str in set(map(type, cells))
    }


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
            raise InputError(f"{name} is a zip file but neither an NPZ nor a workbook. Unpack it.")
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
        examples = {size: column for column, size in reversed(sizes.items())}
        told = ", ".join(f"{column} has {size}" for size, column in list(reversed(examples.items()))[:10])
        raise InputError(f"{name}: the arrays have unequal lengths: {told}.")
    rows, spellings = max(sizes.values(), default=1), _spellings(arrays, name)
    spread = {key: array if array is None or key in sizes else np.full(rows, array) for key, array in arrays.items()}
    if rows:
        columns = {column: spread[key] for column, key in spellings.items()}
        yield Block(name, "row", range(1, rows + 1), columns, spellings=spellings)


def _spellings(names: Iterable[str], file: str) -> dict[str, str]:
    spellings: dict[str, str] = {}
    for name in names:
        if spellings.setdefault(canonical_name(name), name) != name:
            raise InputError(f"{file}: two columns are called {canonical_name(name)!r}. Rename or remove one.")
    return spellings


def _read_parquet(file: IO[bytes], name: str, wanted: Wanted) -> Iterator[Block]:
    arrow, parquet = import_extra("pyarrow", "data"), import_extra("pyarrow.parquet", "data")
    try:
        table = parquet.ParquetFile(file)
        names = [column for column in table.schema_arrow.names if not column.startswith("__index_level_")]  # pandas's
        check_columns(len(names), name)
        spellings = _spellings(names, name)
        chosen, first = [column for column in names if wanted(canonical_name(column))], 1
        for batch in table.iter_batches(_PARQUET_ROWS, columns=chosen):
            columns = dict.fromkeys(spellings)
            for column, cells in zip(batch.schema.names, batch.columns, strict=True):
                columns[canonical_name(column)] = cells.to_numpy(zero_copy_only=False)
            places = range(first, first + len(batch))
            yield Block(name, "row", places, columns, spellings, rows_in_file=table.metadata.num_rows)
            first += len(batch)
    except arrow.ArrowException as error:
        raise InputError(f"{name} is a damaged Parquet file: {error}") from error
