"""Reads a dump's optional fields: token ids, prompts, turns, workers and weight versions.

Trainers use these names for other things too, such as a count of tokens. So a field that does not fit is left out.
"""

import contextlib
import functools
import struct
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from offbeat.auditing import fields
from offbeat.data.blocks import Block
from offbeat.errors import InputError, notify
from offbeat.mismatch.rollouts import UNKNOWN, Ragged, Rollouts

_MAX_ID = np.iinfo(np.int32).max


def read_rollouts(block: Block, lengths: np.ndarray) -> Rollouts:
    """From a block with a row for each sequence. `lengths` counts each row's log-probabilities, masked or not."""
    prompts, tokens = _read_ids(block, fields.PROMPT), _read_ids(block, fields.TOKENS)
    if prompts is not None:
        prompt_mask = _read_ids(block, ("prompt_mask",))
        is_real = prompts.values >= 0
        if prompt_mask is not None and np.array_equal(prompt_mask.lengths, prompts.lengths):
            is_real &= prompt_mask.values > 0
        prompts = prompts if is_real.all() else prompts.filter(is_real)
    if tokens is not None and (tokens.lengths >= lengths).all() and (tokens.lengths > lengths).any():
        prompts, tokens = _trim_tokens(prompts, tokens, lengths)

    turns = _read_ids(block, fields.TURN)
    if turns is None and (sequence_turns := read_numbers(block, fields.TURN)) is not None:
        turns = Ragged(np.repeat(to_ids(sequence_turns), lengths), lengths)
    return Rollouts.of_lengths(
        lengths,
        tokens=_fit_lengths(block, "token ids", tokens, lengths),
        turns=_fit_lengths(block, "turns", turns, lengths),
        prompts=prompts,
        workers=read_workers(block),
        versions=read_numbers(block, fields.VERSION),
    )


def read_numbers(block: Block, names: Iterable[str]) -> np.ndarray | None:
    """The first of these columns that has a number in each cell that is not empty."""
    for name in (name for name in names if block.columns.get(name) is not None):
        with contextlib.suppress(InputError):
            return None if block.holds_lists(name) else block.numbers(name)
    return None


def read_workers(block: Block) -> np.ndarray | None:
    name = fields.find_field(fields.WORKER, block)
    if name is None or block.holds_lists(name):
        return None
    cells = block.columns[name]
    cells = cells.tolist() if isinstance(cells, np.ndarray) else cells
    labels = {cell: "" if cell is None else f"{cell!s:.60}".strip() for cell in set(map(_hashable, cells))}
    return np.array([labels[_hashable(cell)] for cell in cells], object)


def to_ids(values: np.ndarray) -> np.ndarray:
    """As int32, with UNKNOWN for whatever is no whole number from 0 up."""
    return np.where((values >= 0) & (values <= _MAX_ID) & (values == np.rint(values)), values, UNKNOWN).astype(np.int32)


def _hashable(cell: Any) -> Any:
    return str(cell) if isinstance(cell, dict | list) else cell


def _read_ids(block: Block, names: Iterable[str]) -> Ragged | None:
    """The first of these columns that holds lists of numbers. An empty cell is an empty row."""
    for name in (name for name in names if block.columns.get(name) is not None and block.holds_lists(name)):
        cells = block.columns[name]
        if set(map(type, cells)) == {list}:
            flat: list[Any] = functools.reduce(list.__iadd__, cells, [])
            with contextlib.suppress(struct.error):  # the fast path, for plain integers
                values = np.frombuffer(struct.Struct(f"{len(flat)}i").pack(*flat), np.int32)
                return Ragged(np.maximum(values, UNKNOWN), np.fromiter(map(len, cells), np.int64, len(cells)))
        if not isinstance(cells, np.ndarray):
            cells = [[] if cell is None or (isinstance(cell, str) and not cell.strip()) else cell for cell in cells]
        with contextlib.suppress(InputError):
            values, lengths = replace(block, columns={name: cells}).lists(name)
            return Ragged(to_ids(values), lengths)
    return None


def _trim_tokens(prompts: Ragged | None, tokens: Ragged, lengths: np.ndarray) -> tuple[Ragged | None, Ragged]:
    """Rows with too many ids end in an end token or padding or else, as in slime, start with their prompt."""
    positions = np.arange(len(tokens.values)) - np.repeat(tokens.starts, tokens.lengths)
    is_tail = positions >= np.repeat(lengths, tokens.lengths)
    if len(np.unique(tokens.values[is_tail])) <= (1 if is_tail.sum() < 8 else 2):
        return prompts, tokens.filter(~is_tail)
    is_head = positions < np.repeat(tokens.lengths - lengths, tokens.lengths)
    return prompts or tokens.filter(is_head), tokens.filter(~is_head)


def _fit_lengths(block: Block, what: str, rows: Ragged | None, lengths: np.ndarray) -> Ragged | None:
    """Make a row unknown if its length is not that of its log-probabilities, unless it lacks only the end token."""
    if rows is None or np.array_equal(rows.lengths, lengths):
        return rows
    fits = (rows.lengths == lengths) | (rows.lengths == lengths - 1)
    if (rows.lengths[~fits] > 0).any():
        notify(f"In {block.file}, some sequences' {what} are left out, as their log-probabilities differ in number.")
    fitted = Ragged(np.full(lengths.sum(), UNKNOWN, np.int32), lengths)
    is_known = np.arange(lengths.sum()) < np.repeat(fitted.starts + rows.lengths * fits, lengths)
    fitted.values[is_known] = rows.values[np.repeat(fits, rows.lengths)]
    return fitted if is_known.any() else None
