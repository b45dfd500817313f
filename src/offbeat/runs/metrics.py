"""Reading `metrics.jsonl`, and cutting it back to a checkpoint."""

import math
import os
from array import array
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from offbeat import storage
from offbeat.errors import InputError

Metrics = dict[str, Any]
"""One row of `metrics.jsonl`, or a part of one."""
Curve = tuple[np.ndarray, np.ndarray]
"""The steps of the rows that have a metric, rising, and its values there."""


def read_curves(path: Path) -> dict[str, Curve]:
    """A curve for each metric that is a number."""
    # Packed arrays, since a long run has too many rows to hold as dicts.
    columns: dict[str, array] = defaultdict(lambda: array("d"))
    for row, _ in _rows(path):
        for name, value in row.items():
            if isinstance(value, int | float) and math.isfinite(value):
                columns[name].extend((row["steps"], value))
    return {name: _by_step(np.asarray(pairs)[0::2], np.asarray(pairs)[1::2]) for name, pairs in columns.items()}


def keep_rows_up_to(path: Path, steps: int | None) -> None:
    """Cut the file back to the rows of at most `steps`, or to no row for None."""
    size = 0
    for row, end in () if steps is None else _rows(path):
        if row["steps"] <= steps:
            size = end
        if row["steps"] >= steps:
            break  # what follows may be torn, and is about to go
    if path.exists():
        with storage.writing(path):
            os.truncate(path, size)
            with path.open("rb+") as file:
                file.seek(max(0, size - 1))
                if file.read() not in (b"", b"\n"):  # an editor dropped the last line's end
                    file.write(b"\n")


def _by_step(steps: np.ndarray, values: np.ndarray) -> Curve:
    """A run writes its rows in order, but an edited file may have them in any."""
    order = steps.argsort(kind="stable")
    return steps[order], values[order]


def _rows(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each row, and where its line ends. A torn last line is one that is still being written, or never was."""
    if not path.exists():
        return
    with path.open("rb") as file:
        end, lines = 0, (line for chunk in file for line in chunk.splitlines(keepends=True))
        for number, line in enumerate(lines, start=1):
            end += len(line)
            text = line.removeprefix(b"\xef\xbb\xbf").strip()
            try:
                row = orjson.loads(text)
            except orjson.JSONDecodeError:
                row = None
            if isinstance(row, dict) and isinstance(row.get("steps"), int | float):
                yield row, end
            elif text and line.endswith((b"\n", b"\r")):
                raise InputError(f"Line {number} of {path} is not a row of metrics. Mend or delete that line.")
