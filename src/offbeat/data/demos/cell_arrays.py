"""Arrays that are written as text in a cell: matrices as Python or NumPy prints them, and numbers between spaces."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from offbeat.data.blocks import Block
from offbeat.data.numbers import parse_number

_SAMPLE_ROWS = 200
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_SPACED_NUMBERS = re.compile(rf"\s*{_NUMBER}(\s+{_NUMBER})+\s*")
_TOKEN = re.compile(r"[\[\]]|[^\[\],\s]+")


def to_array(cell: Any) -> np.ndarray:
    """Nested lists, or their text, as float64. The array is empty if they are ragged or not numeric."""
    try:
        return np.array(_parse_brackets(cell) if isinstance(cell, str) else list(cell), np.float64)
    except (TypeError, ValueError, OverflowError, IndexError):
        return np.empty(0)


def with_spaced_cells_as_lists(blocks: Iterator[Block]) -> Iterator[Block]:
    """Split the cells of any column that has vectors such as `1 0 2`."""
    first_block = next(blocks, None)
    if first_block is None:
        return
    names = [name for name, cells in first_block.columns.items() if _holds_spaced_vectors(cells)]
    for block in itertools.chain([first_block], blocks):
        lists = {name: [str(cell).split() for cell in block.columns[name]] for name in names if name in block.columns}
        yield replace(block, columns={**block.columns, **lists}) if lists else block


def _parse_brackets(text: str) -> list[Any]:
    stack: list[list[Any]] = [[]]
    for token in _TOKEN.findall(text):
        if token == "[":
            stack.append([])
        elif token == "]":
            stack[-2].append(stack.pop())
        else:
            stack[-1].append(float(token))
    ((parsed,),) = stack
    return list(parsed)


def _holds_spaced_vectors(cells: Any) -> bool:
    """Whether nearly every cell has several numbers. A space that marks thousands is followed by three digits."""
    if not isinstance(cells[0], str) or " " not in cells[0].strip():
        return False
    sample = [cell for cell in cells[:_SAMPLE_ROWS] if isinstance(cell, str) and _SPACED_NUMBERS.fullmatch(cell)]
    return len(sample) >= 0.9 * len(cells[:_SAMPLE_ROWS]) and sum(map(_is_one_number, sample)) < len(sample) / 2


def _is_one_number(cell: str) -> bool:
    with contextlib.suppress(ValueError):
        parse_number(cell, ".")
        return True
    return False
