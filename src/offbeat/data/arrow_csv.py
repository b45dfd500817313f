"""Parses the regular bulk of a large CSV file with pyarrow, which is many times faster than the `csv` module.

It takes only what the careful reader in `delimited` would read the same way, and leaves the rest to that.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offbeat.data.blocks import Block

_PLAIN_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")
_PLAIN_NUMBER = re.compile(r" *([-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)?")
_SAMPLE_ROWS = 256


def column_type(block: Block, name: str, *, has_decimal_points: bool) -> str:
    """The Arrow type to parse the next rows of a column as, going by its cells in this block.

    A column is taken as floats only once its decimal mark is settled, and never if it may hold labels.
    """
    cells = block.columns[name][:_SAMPLE_ROWS]
    if all(map(_PLAIN_INTEGER.fullmatch, cells)) and not has_decimal_points:
        return "int64"
    is_label = block.options.is_label is not None and block.options.is_label(name)
    return "float64" if has_decimal_points and not is_label and all(map(_PLAIN_NUMBER.fullmatch, cells)) else "string"


def parse_lines(lines: Sequence[bytes], separator: str, types: Mapping[int, str], width: int) -> list[Any] | None:
    """Each column's cells: an array of numbers where `types` has a numeric one for its position, and else of texts.

    None unless every line is one row of `width` cells, which fit their types.
    """
    import pyarrow
    from pyarrow import csv

    content = b"".join(lines)
    if b'"' in content and _has_doubtful_quotes(content):
        return None
    if "int64" in types.values() and any(letter in content and b"0" + letter in content for letter in (b"x", b"X")):
        # pyarrow would take it for hexadecimal.
        return None
    names = list(map(str, range(width)))
    try:
        table = csv.read_csv(
            pyarrow.py_buffer(content),
            csv.ReadOptions(column_names=names, block_size=1 << 19),
            csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            csv.ConvertOptions(
                column_types={name: types.get(position, "string") for position, name in enumerate(names)},
                null_values=[""],
            ),
        )
    except pyarrow.ArrowInvalid:
        return None
    return list(map(_to_numpy, table.columns)) if len(table) == len(lines) else None


def _has_doubtful_quotes(content: bytes) -> bool:
    """Whether a quote is never closed, or opens after a space, which only the careful reader skips."""
    characters = np.frombuffer(content, np.uint8)
    quotes = np.flatnonzero(characters == ord('"'))
    return bool(len(quotes) % 2 or (characters[quotes[::2] - 1] == ord(" ")).any())


def _to_numpy(column: Any) -> np.ndarray:
    """Through DLPack where it can, since `to_numpy` first imports pandas, which takes as long as a million rows."""
    array = column.combine_chunks()
    if array.type != "string":
        return array.to_numpy(zero_copy_only=False) if array.null_count else np.from_dlpack(array)
    encoded = array.dictionary_encode()  # so that a repeated text becomes one Python object
    texts = np.array([text.lstrip(" ") for text in encoded.dictionary.to_pylist()], object)
    return texts[np.from_dlpack(encoded.indices).view(np.int32)]
