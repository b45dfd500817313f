"""Which of a folder's files are its tables, each counted once."""

import gzip
import hashlib
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from offbeat.data.limits import LARGEST_EXPANSION, check_gzip
from offbeat.data.tables import SUFFIXES, EmptyTable, columns_in, is_hidden, suffix_of
from offbeat.errors import InputError, notify

# Files of these kinds are as often notes or settings as data.
_DOUBTFUL_SUFFIXES = (".json", ".txt", ".dat", ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_SPLIT_NAMES = {"test", "testing", "val", "valid", "validation", "dev", "eval"}
_OPENING_BYTES, _SMALL_FILE = 1 << 16, 2048


def tables_in(folder: Path, other_suffixes: Sequence[str], is_telling: Callable[[str], bool]) -> list[Path]:
    """Those in the folder itself or, if it has none, in its subfolders. The rest is listed in a notice.

    `is_telling` says whether a column's name shows that its file is data.
    """
    entries = [entry for entry in sorted(folder.iterdir()) if not is_hidden(entry)]
    files = _data_among([entry for entry in entries if not entry.is_dir()], other_suffixes, is_telling)
    if not files:
        entries = [entry for entry in sorted(folder.rglob("*")) if not entry.is_dir()]
        entries = [entry for entry in entries if not any(map(is_hidden, map(Path, entry.relative_to(folder).parts)))]
        files = _data_among(entries, other_suffixes, is_telling)
        if held := {part.lower() for file in files for part in file.relative_to(folder).parts} & _SPLIT_NAMES:
            raise InputError(f"{folder} has a subfolder {held.pop()!r}. Name the subfolders that are to be trained on.")
    chosen = set(files)
    skipped = [f"{entry.relative_to(folder)}{'/' * entry.is_dir()}" for entry in entries if entry not in chosen]
    if files and skipped:
        notify(f"Skipped in {folder}: {abbreviate_names(skipped)}. To read one, name it too.")
    return files


def distinct_files(files: Iterable[Path]) -> list[Path]:
    """The first of any that have the same content, gzipped or not. A notice lists the copies."""
    files = list(files)
    by_opening = defaultdict(list)
    for file in files if len(files) > 1 else ():
        by_opening[_digest(file, _OPENING_BYTES)].append(file)
    copies: dict[Path, Path] = {}
    for alike in by_opening.values():
        originals: dict[bytes, Path] = {}
        for file in alike if len(alike) > 1 else ():
            if (original := originals.setdefault(_digest(file, LARGEST_EXPANSION), file)) != file:
                copies[file] = original
    notify_of_copies({str(copy): str(original) for copy, original in copies.items()})
    return [file for file in files if file not in copies]


def notify_of_copies(originals: dict[str, str]) -> None:
    if originals:
        first = next(iter(originals))
        notify(
            f"Identical data counts once. Skipped: {abbreviate_names(list(originals))}. The first is "
            f"{originals[first]!r} again."
        )


def has_no_rows(file: Path) -> bool:
    """As when a logger was stopped right after it wrote the header."""
    if not file.is_file() or file.stat().st_size > _SMALL_FILE:
        return False
    try:
        columns_in(file)
    except InputError as error:
        return isinstance(error, EmptyTable)
    return False


def abbreviate_names(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:10])) + (f" and {len(names) - 10:,} more" if len(names) > 10 else "")


def _data_among(files: list[Path], other_suffixes: Sequence[str], is_telling: Callable[[str], bool]) -> list[Path]:
    doubtful = [file for file in files if suffix_of(file) in _DOUBTFUL_SUFFIXES]
    certain = {file for file in files if suffix_of(file) in (*SUFFIXES, *other_suffixes)}.difference(doubtful)
    # A workbook beside its export has the same rows, though with other digits.
    stems = {(file.parent, file.name.partition(".")[0]) for file in certain}
    columns = {file: _columns(file) for file in doubtful if (file.parent, file.name.partition(".")[0]) not in stems}
    telling = [file for file in columns if any(map(is_telling, columns[file]))]
    if certain:
        reference = next(filter(None, map(_columns, sorted(certain)[:10])), set())
    elif telling:
        reference = columns[max(telling, key=lambda file: file.stat().st_size)]
    else:  # reading them says what is wrong
        return [file for file in doubtful if suffix_of(file) not in (".txt", ".dat") or len(columns[file]) > 1]
    alike = {file for file, names in columns.items() if 2 * len(names & reference) > len(reference)}
    if not certain:  # one that cannot be read, among others of its kind that are data, is damaged
        kinds = {suffix_of(file) for file in alike} - {".txt"}
        alike |= {file for file, names in columns.items() if not names and suffix_of(file) in kinds}
    return [file for file in files if file in certain or file in alike]


def _columns(file: Path) -> set[str]:
    try:
        return set(columns_in(file))
    except InputError:
        return set()


def _digest(path: Path, most_bytes: int) -> bytes:
    """Of its first bytes. A folder, a pipe or a file that cannot be read is like no other."""
    digest, unique = hashlib.sha256(), str(path).encode(errors="replace")
    if not path.is_file():
        return unique
    try:
        with path.open("rb") as file:
            is_gzip = file.peek(2).startswith(b"\x1f\x8b")
            if is_gzip and most_bytes > _OPENING_BYTES:
                check_gzip(file, str(path))
            content = gzip.open(file) if is_gzip else file  # noqa: SIM115
            while most_bytes > 0 and (piece := content.read(_OPENING_BYTES)):
                digest.update(piece)
                most_bytes -= len(piece)
    except (OSError, EOFError, zlib.error):
        return unique
    return digest.digest()
