"""Finds the data files in a folder, and leaves out duplicates."""

import gzip
import hashlib
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from offbeat.data.limits import MAX_EXPANDED_BYTES, check_gzip
from offbeat.data.tables import (
    GZIP_SIGNATURE,
    PLAIN_TEXT_SUFFIXES,
    TABLE_SUFFIXES,
    WORKBOOK_SUFFIXES,
    ColumnFilter,
    EmptyTable,
    is_hidden,
    peek_columns,
    table_suffix,
)
from offbeat.errors import InputError, notify

# Files of these kinds are as often notes or settings as data.
_AMBIGUOUS_SUFFIXES = (".json", *PLAIN_TEXT_SUFFIXES, *WORKBOOK_SUFFIXES)
_HELD_OUT_FOLDER_NAMES = {"test", "testing", "val", "valid", "validation", "dev", "eval"}
_PREFIX_BYTES = 1 << 16
_MAX_HEADER_ONLY_BYTES = 2048


def find_data_files(folder: Path, extra_suffixes: Sequence[str], indicates_data: ColumnFilter) -> list[Path]:
    """The data files in the folder or, if it has none, in its subfolders. A notice lists what is skipped.

    `indicates_data` says whether a column's name shows that its file is data.
    """
    entries = [entry for entry in sorted(folder.iterdir()) if not is_hidden(entry)]
    files = _select_data_files([entry for entry in entries if not entry.is_dir()], extra_suffixes, indicates_data)
    if not files:
        entries = _visible_files_below(folder)
        files = _select_data_files(entries, extra_suffixes, indicates_data)
        path_parts = {part.lower() for file in files for part in file.relative_to(folder).parts}
        if held_out := path_parts & _HELD_OUT_FOLDER_NAMES:
            raise InputError(
                f"{folder} has a subfolder {min(held_out)!r}. Name the subfolders that are to be trained on."
            )

    selected = set(files)
    skipped = [entry for entry in entries if entry not in selected]
    if files and skipped:
        names = [f"{entry.relative_to(folder)}{'/' if entry.is_dir() else ''}" for entry in skipped]
        notify(f"Skipped in {folder}: {abbreviate_names(names)}. To read one, name it too.")
    return files


def distinct_files(files: Iterable[Path]) -> list[Path]:
    """The files, less any that has the same content as an earlier one, gzipped or not. A notice lists the copies."""
    files = list(files)
    if len(files) < 2:
        return files
    by_prefix = defaultdict(list)
    for file in files:
        by_prefix[_content_digest(file, _PREFIX_BYTES)].append(file)

    originals_by_copy: dict[Path, Path] = {}
    for candidates in by_prefix.values():
        if len(candidates) == 1:
            continue
        by_content: dict[bytes, Path] = {}
        for file in candidates:
            original = by_content.setdefault(_content_digest(file, MAX_EXPANDED_BYTES), file)
            if original != file:
                originals_by_copy[file] = original
    notify_of_copies({str(copy): str(original) for copy, original in originals_by_copy.items()})
    return [file for file in files if file not in originals_by_copy]


def notify_of_copies(originals_by_copy: dict[str, str]) -> None:
    if originals_by_copy:
        copies = list(originals_by_copy)
        notify(
            f"Identical data counts once. Skipped: {abbreviate_names(copies)}. The first is "
            f"{originals_by_copy[copies[0]]!r} again."
        )


def has_no_rows(file: Path) -> bool:
    """Whether a small file has no rows of data, as when a logger was stopped right after it wrote the header."""
    if not file.is_file() or file.stat().st_size > _MAX_HEADER_ONLY_BYTES:
        return False
    try:
        peek_columns(file)
    except InputError as error:
        return isinstance(error, EmptyTable)
    return False


def abbreviate_names(names: Sequence[str]) -> str:
    """The first ten names, quoted, and a count of the rest."""
    listed = ", ".join(map(repr, names[:10]))
    return f"{listed} and {len(names) - 10:,} more" if len(names) > 10 else listed


def _visible_files_below(folder: Path) -> list[Path]:
    files = [entry for entry in sorted(folder.rglob("*")) if not entry.is_dir()]
    return [file for file in files if not any(is_hidden(Path(part)) for part in file.relative_to(folder).parts)]


def _select_data_files(files: list[Path], extra_suffixes: Sequence[str], indicates_data: ColumnFilter) -> list[Path]:
    """The files that are data by their suffix, and the ambiguous ones that have most of the same columns."""
    ambiguous = [file for file in files if table_suffix(file) in _AMBIGUOUS_SUFFIXES]
    certain = {file for file in files if table_suffix(file) in (*TABLE_SUFFIXES, *extra_suffixes)} - set(ambiguous)
    # A workbook beside its export has the same rows, though with other digits.
    certain_stems = set(map(_without_suffixes, certain))
    columns = {file: _try_peek_columns(file) for file in ambiguous if _without_suffixes(file) not in certain_stems}

    likely = [file for file, names in columns.items() if any(map(indicates_data, names))]
    if certain:
        reference_columns = next(filter(None, map(_try_peek_columns, sorted(certain)[:10])), set())
    elif likely:
        reference_columns = columns[max(likely, key=lambda file: file.stat().st_size)]
    else:  # reading them will say what is wrong
        return [file for file in ambiguous if table_suffix(file) not in PLAIN_TEXT_SUFFIXES or len(columns[file]) > 1]

    matching = {file for file, names in columns.items() if 2 * len(names & reference_columns) > len(reference_columns)}
    if not certain:  # an unreadable file among data files of its kind is damaged data, which must not be skipped
        data_suffixes = {table_suffix(file) for file in matching} - {".txt"}
        matching |= {file for file, names in columns.items() if not names and table_suffix(file) in data_suffixes}
    return [file for file in files if file in certain or file in matching]


def _without_suffixes(file: Path) -> Path:
    return file.parent / file.name.partition(".")[0]


def _try_peek_columns(file: Path) -> set[str]:
    try:
        return set(peek_columns(file))
    except InputError:
        return set()


def _content_digest(path: Path, max_bytes: int) -> bytes:
    """A hash of the file's first bytes, decompressed. A folder, a pipe or an unreadable file matches nothing else."""
    unique = str(path).encode(errors="replace")
    if not path.is_file():
        return unique

    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            is_gzip = file.peek(2).startswith(GZIP_SIGNATURE)
            if is_gzip and max_bytes > _PREFIX_BYTES:
                check_gzip(file, str(path))
            content = gzip.open(file) if is_gzip else file  # noqa: SIM115
            while max_bytes > 0 and (chunk := content.read(_PREFIX_BYTES)):
                digest.update(chunk)
                max_bytes -= len(chunk)
    except (OSError, EOFError, zlib.error):
        return unique
    return digest.digest()
