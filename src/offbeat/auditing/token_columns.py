"""A table of tokens that was saved by columns, so that one row of lists holds many sequences end to end."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from offbeat.auditing import fields
from offbeat.data.blocks import Block

_ROWS_TRIED = 8


def holds_token_columns(block: Block) -> bool:
    """Whether a row's list of sequence labels or of positions shows that it has more than one sequence.

    Lists under those names may also be token ids, but they seldom equal or follow the one before.
    """
    trainer, _ = fields.sides_of(block)
    label, position = fields.first_of(fields.SEQUENCE, block), fields.first_of(fields.POSITION, block)
    for row in range(min(len(block), _ROWS_TRIED)):
        logps = block.columns[trainer][row]
        if not is_list(logps) or len(logps) < 2 or is_list(logps[0]):
            continue
        labels, positions = (_parallel_list(block, name, row, len(logps)) for name in (label, position))
        if labels is not None and 0.5 <= np.mean(labels[1:] == labels[:-1]) < 1:
            return True
        if positions is not None and np.char.isdecimal(positions).all():
            rises = np.diff(positions.astype(np.float64))
            if np.isin(rises, (0, 1)).mean() >= 0.5 and (rises <= 0).any():
                return True
    return False


def token_tables(block: Block) -> Iterator[Block]:
    """Each row as a table of its own, with a row for each token. A cell that is no list stands in all of them."""
    trainer, _ = fields.sides_of(block)
    for row, logps in enumerate(block.columns[trainer]):
        if not is_list(logps):
            raise block.refuse(row, f"{trainer} is {logps!r:.60}, but should be a list of numbers.")
        columns = {}
        for name, cells in block.columns.items():
            if cells is None or cells[row] is None or name not in fields.KNOWN:
                continue
            columns[name] = cells[row] if is_list(cells[row]) else [cells[row]] * len(logps)
            if len(columns[name]) != len(logps):
                told = f"{trainer} has {len(logps)} entries, but {name} has {len(columns[name])}"
                raise block.refuse(row, f"unequal lengths: {told}.")
        if len(logps):
            yield replace(block, file=block.where(row), unit="entry", places=range(1, len(logps) + 1), columns=columns)


def is_list(cell: Any) -> bool:
    return isinstance(cell, list | np.ndarray)


def _parallel_list(block: Block, name: str | None, row: int, length: int) -> np.ndarray | None:
    """A cell's entries as text, if it has one for each token."""
    cell = block.columns[name][row] if name else None
    if not (isinstance(cell, list | np.ndarray) and len(cell) == length):
        return None
    return np.array([str(entry)[:80].removesuffix(".0") for entry in cell])
