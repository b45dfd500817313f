"""How wide, deep and compressed a table may be. Each limit is checked before the work that it bounds."""

import contextlib
import gzip
import zlib
from typing import IO

from offbeat.errors import InputError
from offbeat.settings import DEEPEST_NESTING

MOST_COLUMNS = 1 << 17
LONGEST_DELIMITED_LINE = 64 << 20
LARGEST_EXPANSION = 4 << 30
# Logs shrink 3 to 20 times. What shrinks over 200 times is repetition, which is let through only while it is small.
HIGHEST_RATIO, ANY_RATIO_UP_TO = 200, 128 << 20
_HIGHEST_RATIO_OF_GZIP = 1032


def check_columns(count: int, where: str) -> None:
    if count > MOST_COLUMNS:
        raise InputError(
            f"{where} has {count:,} columns or more, and the limit is {MOST_COLUMNS:,}. "
            "Save wide rows as lists in cells, or as arrays in NPZ."
        )


def too_deep(where: str) -> InputError:
    return InputError(f"{where}: a cell is nested over {DEEPEST_NESTING} deep, which is the limit. Flatten it.")


def check_expansion(packed: int, expanded: int, name: str) -> None:
    if expanded > LARGEST_EXPANSION:
        raise InputError(
            f"{name} expands to over {LARGEST_EXPANSION >> 30} GiB, the limit for a compressed table. Split it up."
        )
    if expanded > max(ANY_RATIO_UP_TO, HIGHEST_RATIO * packed):
        raise InputError(
            f"{name} expands to over {ANY_RATIO_UP_TO >> 20} MiB and over {HIGHEST_RATIO} times its size, the limit "
            "for a compressed table. If it is sound, save it uncompressed."
        )


def check_gzip(file: IO[bytes], name: str) -> None:
    """gzip does not state its size, so this inflates it once, which is far quicker than parsing. It then rewinds."""
    size, expanded = file.seek(0, 2), 0
    file.seek(0)
    if size * _HIGHEST_RATIO_OF_GZIP > ANY_RATIO_UP_TO:
        with gzip.open(file) as inflated, contextlib.suppress(EOFError, OSError, zlib.error):  # the reader tells
            while piece := inflated.read(1 << 20):
                expanded += len(piece)
                check_expansion(file.tell(), expanded, name)
        file.seek(0)
