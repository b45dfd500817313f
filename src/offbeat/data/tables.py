"""Reads any table: JSON Lines, JSON, CSV, TSV, workbooks, NPZ and Parquet, gzipped or not.

A file's content decides its format, whatever its name says. It is read in blocks, so only the columns that the caller
keeps take up memory.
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
from offbeat.data.blocks import BadRowHook, Block, ReadOptions, canonical_name
from offbeat.data.delimited import read_delimited
from offbeat.data.json_rows import read_json
from offbeat.data.limits import check_column_count, check_gzip
from offbeat.data.numbers import DecimalMarkDetector
from offbeat.data.text import BufferedFile, read_lines
from offbeat.errors import InputError, Notice, import_extra

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".npz", ".parquet", *WORKBOOK_SUFFIXES)
PLAIN_TEXT_SUFFIXES = (".txt", ".dat")
GZIP_SIGNATURE, PARQUET_SIGNATURE = b"\x1f\x8b", b"PAR1"
READ_ERRORS = (OSError, EOFError, zlib.error, zipfile.BadZipFile)
"""What reading a missing or damaged file may raise."""

ColumnFilter = Callable[[str], bool]

_PARQUET_ROWS_PER_BLOCK = 4096
_DEFAULT_OPTIONS = ReadOptions()


class EmptyTable(InputError):
    """A table has no rows of data."""


ReadArrays = Callable[[IO[bytes], str, ColumnFilter], dict[str, Any]]
"""Stands in for `read_npz`, to reshape the arrays before their first axis is taken as the rows."""


def _raise(error: InputError) -> None:
    raise error


def read_blocks(
    file_name: str | os.PathLike,
    is_wanted: ColumnFilter = lambda _: True,
    on_bad_row: BadRowHook = _raise,
    options: ReadOptions = _DEFAULT_OPTIONS,
    *,
    read_arrays: ReadArrays | None = None,
) -> Iterator[Block]:
    """Stream a table's rows. A column whose canonical name is not wanted may be left unread, and is then None."""
    path = Path(file_name).expanduser()
    mark_detector = DecimalMarkDetector()
    is_empty = True
    try:
        with contextlib.ExitStack() as stack:
            raw_file = stack.enter_context(path.open("rb"))
            file: BufferedFile = raw_file
            if raw_file.peek(2).startswith(GZIP_SIGNATURE):
                if raw_file.seekable() and not options.is_format_1:
                    check_gzip(raw_file, str(path))
                file = stack.enter_context(gzip.open(raw_file))

            for block in _read_by_signature(file, str(path), is_wanted, on_bad_row, options, read_arrays or read_npz):
                is_empty = False
                if not block.is_all_text:  # the CSV reader has inferred its marks already
                    marks = {} if options.is_format_1 else mark_detector.update(_text_cells(block))
                    block = replace(block, decimal_marks=marks, options=options)
                yield block
    except READ_ERRORS as error:
        raise unreadable_error(path, error) from error
    if is_empty:
        raise EmptyTable(f"{path} is empty: it has no rows of data.")


def unreadable_error(path: Path, cause: Exception) -> InputError:
    return InputError(f"Cannot read {path}: {getattr(cause, 'strerror', None) or cause}.")


def peek_columns(path: Path) -> list[str]:
    """The canonical names of the columns in the file's first block."""
    with warnings.catch_warnings(action="ignore", category=Notice):  # they are given when the file is read
        first_block = next(read_blocks(path, is_wanted=lambda _: False))
    return list(first_block.columns)


def table_suffix(path: Path) -> str:
    """The file's suffix in lower case, ignoring a final .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_hidden(path: Path) -> bool:
    """Whether it is a dot file, Excel's lock file, or what macOS leaves in an archive."""
    return path.name.startswith((".", "~$", "__MACOSX"))


def is_table(path: Path) -> bool:
    """Whether a file is a table, by its name. A .txt or .dat file must have several columns."""
    if not path.is_file() or is_hidden(path) or path.parent.name == ".ipynb_checkpoints":
        return False
    if table_suffix(path) in PLAIN_TEXT_SUFFIXES:
        with contextlib.suppress(InputError):
            return len(peek_columns(path)) > 1
    return table_suffix(path) in TABLE_SUFFIXES


def _read_by_signature(
    file: BufferedFile,
    name: str,
    is_wanted: ColumnFilter,
    on_bad_row: BadRowHook,
    options: ReadOptions,
    read_arrays: ReadArrays,
) -> Iterator[Block]:
    signature = file.peek(8)
    if signature.startswith(b"PK\x03\x04"):
        return _read_zip(_seekable(file), name, is_wanted, on_bad_row, read_arrays)
    if signature.startswith(workbooks.XLS_SIGNATURE):
        return workbooks.read_workbook(_seekable(file), name, on_bad_row)
    if signature.startswith(PARQUET_SIGNATURE):
        return _read_parquet(_seekable(file), name, is_wanted)
    if signature.startswith(b"\x80") and signature[1:2] in b"\x02\x03\x04\x05":
        raise _pickle_error(name)

    first_character, batches = read_lines(file, name)
    if first_character in (b"{", b"["):
        return read_json(batches, name, is_wanted, on_bad_row, options)
    return read_delimited(batches, name, on_bad_row, options)


def _read_zip(
    file: IO[bytes], name: str, is_wanted: ColumnFilter, on_bad_row: BadRowHook, read_arrays: ReadArrays
) -> Iterator[Block]:
    with zipfile.ZipFile(file) as archive:
        if not workbooks.is_workbook(archive):
            arrays = read_arrays(file, name, lambda key: is_wanted(canonical_name(key)))
            return arrays_to_blocks(arrays, name)
        workbooks.check_workbook_size(archive, name)
    file.seek(0)
    return workbooks.read_workbook(file, name, on_bad_row)


def _text_cells(block: Block) -> dict[str, list[str]]:
    """Each column's cells that are text, since a typed format may still hold numbers as text."""
    text_cells = {}
    for name, cells in block.columns.items():
        if cells is None or (isinstance(cells, np.ndarray) and cells.dtype.kind not in "OU"):
            continue
        types = set(map(type, cells))
        if str in types:
            text_cells[name] = (
                list(dict.fromkeys(cells)) if types == {str} else [cell for cell in cells if isinstance(cell, str)]
            )
    return text_cells


def _seekable(file: BufferedFile) -> IO[bytes]:
    return io.BytesIO(file.read()) if isinstance(file, gzip.GzipFile) or not file.seekable() else file


def _pickle_error(name: str) -> InputError:
    return InputError(f"{name} is a pickle, which offbeat never opens. Save its arrays as NPZ or JSON Lines.")


def read_npz(file: IO[bytes], name: str, is_wanted: ColumnFilter) -> dict[str, Any]:
    """An NPZ file's arrays, by their original names. An array that is not wanted is None."""
    arrays: dict[str, Any] = {}
    with zipfile.ZipFile(file) as archive:
        members = archive.namelist()
        if any(member.endswith(".pkl") for member in members):
            raise _pickle_error(name)
        if not all(member.endswith(".npy") for member in members):
            raise InputError(f"{name} is a zip file but neither an NPZ nor a workbook. Unpack it.")

        for member in members:
            key = member.removesuffix(".npy")
            try:
                arrays[key] = np.lib.format.read_array(archive.open(member)) if is_wanted(key) else None
            except ValueError as error:
                reason = str(error)
                if "pickle" in reason:
                    reason = "Pickled object arrays are never opened: pad them into plain ones"
                raise InputError(f"{name}: cannot read {member}. {reason}.") from error
    return arrays


def arrays_to_blocks(arrays: Mapping[str, Any], name: str) -> Iterator[Block]:
    """Yield one block whose rows are the arrays' first axis, unless that is empty. A scalar fills its column."""
    lengths = {key: len(array) for key, array in arrays.items() if np.ndim(array)}
    if len(set(lengths.values())) > 1:
        first_key_by_length = {length: key for key, length in reversed(lengths.items())}
        examples = [f"{key} has {length}" for length, key in reversed(first_key_by_length.items())]
        raise InputError(f"{name}: the arrays have unequal lengths: {', '.join(examples[:10])}.")

    row_count = max(lengths.values(), default=1)
    original_names = _by_canonical_name(arrays, name)
    columns = {}
    for column, key in original_names.items():
        is_scalar = arrays[key] is not None and key not in lengths
        columns[column] = np.full(row_count, arrays[key]) if is_scalar else arrays[key]
    if row_count:
        yield Block(name, "row", range(1, row_count + 1), columns, original_names)


def _by_canonical_name(names: Iterable[str], file_name: str) -> dict[str, str]:
    original_names: dict[str, str] = {}
    for name in names:
        if original_names.setdefault(canonical_name(name), name) != name:
            raise InputError(f"{file_name}: two columns are called {canonical_name(name)!r}. Rename or remove one.")
    return original_names


def _read_parquet(file: IO[bytes], name: str, is_wanted: ColumnFilter) -> Iterator[Block]:
    arrow, parquet = import_extra("pyarrow", "data"), import_extra("pyarrow.parquet", "data")
    try:
        table = parquet.ParquetFile(file, buffer_size=1 << 18, pre_buffer=False)  # or it reads whole row groups
        pandas_index_prefix = "__index_level_"
        names = [column for column in table.schema_arrow.names if not column.startswith(pandas_index_prefix)]
        check_column_count(len(names), name)
        original_names = _by_canonical_name(names, name)
        wanted_names = [column for column in names if is_wanted(canonical_name(column))]

        # Beside nested lists, a list of numbers may run over an episode's steps.
        stacks_lists = not any(
            hasattr(getattr(field.type, "value_type", None), "value_type") for field in table.schema_arrow
        )
        first_row = 1
        for batch in table.iter_batches(_PARQUET_ROWS_PER_BLOCK, columns=wanted_names):
            columns = dict.fromkeys(original_names)
            for column, cells in zip(batch.schema.names, batch.columns, strict=True):
                matrix = _as_matrix(cells) if stacks_lists else None
                columns[canonical_name(column)] = cells.to_numpy(zero_copy_only=False) if matrix is None else matrix
            row_numbers = range(first_row, first_row + len(batch))
            yield Block(name, "row", row_numbers, columns, original_names, rows_in_file=table.metadata.num_rows)
            first_row += len(batch)
    except arrow.ArrowException as error:
        raise InputError(f"{name} is a damaged Parquet file: {error}") from error


def _as_matrix(cells: Any) -> np.ndarray | None:
    """An Arrow column of equally long lists of floats as one array, which spares an object for each row."""
    if str(getattr(cells.type, "value_type", "")) not in ("float", "double") or not hasattr(cells, "flatten"):
        return None
    lengths = np.asarray(cells.value_lengths().fill_null(-1))
    if lengths.min() < 1 or lengths.min() != lengths.max():
        return None
    return cells.flatten().to_numpy(zero_copy_only=False).reshape(len(cells), -1)
