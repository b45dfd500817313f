"""Limits on the size of data files. Each is checked before the work that it bounds."""

import contextlib
import gzip
import os
import zlib
from typing import IO

from offbeat.errors import InputError, explain_out_of_memory
from offbeat.settings import MAX_NESTING_DEPTH

MAX_COLUMNS = 1 << 17
MAX_DELIMITED_LINE_BYTES = 64 << 20
MAX_EXPANDED_BYTES = 4 << 30
# Logs compress 3 to 20 times. A ratio over 200 means repetition, which is accepted only while the result is small.
MAX_COMPRESSION_RATIO = 200
MAX_BYTES_AT_ANY_RATIO = 128 << 20
_GZIP_MAX_RATIO = 1032
MAX_DATASET_BYTES = 4 << 30
_DATASET_ADVICE = "Save it as Parquet or as a Minari dataset, which are streamed, or use part of it."

explain_memory_errors = explain_out_of_memory(InputError, f"The demonstrations do not fit in memory. {_DATASET_ADVICE}")


def check_column_count(count: int, where: str) -> None:
    if count > MAX_COLUMNS:
        raise InputError(
            f"{where} has {count:,} columns or more, and the limit is {MAX_COLUMNS:,}. "
            "Save wide rows as lists in cells, or as arrays in NPZ."
        )


def nesting_error(where: str) -> InputError:
    return InputError(f"{where}: a cell is nested over {MAX_NESTING_DEPTH} deep, which is the limit. Flatten it.")


def check_expansion(compressed_bytes: int, expanded_bytes: int, name: str) -> None:
    """Refuse a compressed table that expands too far, in bytes or as a ratio."""
    if expanded_bytes > MAX_EXPANDED_BYTES:
        raise InputError(
            f"{name} expands to over {MAX_EXPANDED_BYTES >> 30} GiB, the limit for a compressed table. Split it up."
        )
    if expanded_bytes > max(MAX_BYTES_AT_ANY_RATIO, MAX_COMPRESSION_RATIO * compressed_bytes):
        raise InputError(
            f"{name} expands to over {MAX_BYTES_AT_ANY_RATIO >> 20} MiB and over {MAX_COMPRESSION_RATIO} times its "
            "size, the limit for a compressed table. If that is expected, save it uncompressed."
        )


def check_gzip(file: IO[bytes], name: str) -> None:
    """Check how far a gzip file expands, and rewind it.

    gzip does not state its size, so this inflates the file once, which is far quicker than parsing it.
    """
    compressed_bytes = file.seek(0, os.SEEK_END)
    file.seek(0)
    if compressed_bytes * _GZIP_MAX_RATIO <= MAX_BYTES_AT_ANY_RATIO:
        return

    expanded_bytes = 0
    with gzip.open(file) as inflated, contextlib.suppress(EOFError, OSError, zlib.error):  # the reader reports these
        while chunk := inflated.read(1 << 20):
            expanded_bytes += len(chunk)
            check_expansion(file.tell(), expanded_bytes, name)
    file.seek(0)


def check_dataset_size(size_in_bytes: float, subject: str) -> None:
    """Refuse demonstrations that are too large to hold in memory. `subject` begins the message."""
    if size_in_bytes > MAX_DATASET_BYTES:
        raise InputError(
            f"{subject} would take {size_in_bytes / 2**30:,.1f} GiB, and the limit for demonstrations is "
            f"{MAX_DATASET_BYTES / 2**30:g} GiB. {_DATASET_ADVICE}"
        )
