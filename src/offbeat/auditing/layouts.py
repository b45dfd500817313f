"""Turns the rows of a table into sequences, in each layout that a dump may have.

A row holds one sequence, a batch of sequences, padded or packed, or a single token. A table with a row for each token
may also have been saved by columns, so that one row of lists holds many sequences end to end.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from offbeat.auditing import fields
from offbeat.auditing.packing import unpack_if_it_fits
from offbeat.auditing.rollout_fields import read_numbers, read_rollouts, read_workers, to_ids
from offbeat.data.blocks import Block
from offbeat.errors import notify
from offbeat.mismatch.rollouts import Ragged, Rollouts

_ROWS_TO_DETECT_LAYOUT = 8
_PREVIEW_CHARACTERS = 80
_PREVIEW_TOKENS = 20
_EXTRAS = {"tokens": fields.TOKENS, "turns": fields.TURN, "versions": fields.VERSION, "workers": fields.WORKER}
_MAX_TOKEN_TEXTS = 1_000_000  # enough for previews; a string for each token takes much memory


@dataclass(frozen=True)
class SequenceBatch:
    """Sequences from one file, concatenated."""

    logp_train: np.ndarray
    logp_sampler: np.ndarray
    lengths: np.ndarray
    steps: np.ndarray
    origin: Block
    """A row for each sequence, with its place in the file and, if there is any, a preview of its text."""
    rollouts: Rollouts
    is_control: bool = False
    has_mask: bool = False

    def apply_mask(self, mask: np.ndarray | None) -> "SequenceBatch":
        """Drop the tokens where `mask` is false, and the sequences that are then empty. None keeps every token.

        Only one mask may be applied.
        """
        train, sampler = self.logp_train, self.logp_sampler
        lengths, steps, origin, rollouts = self.lengths, self.steps, self.origin, self.rollouts
        if mask is not None and not mask.all():
            rollouts, kept = replace(rollouts, mask=Ragged(mask, lengths)), Ragged(train, lengths).filter(mask)
            train, sampler, lengths = kept.values, sampler[mask], kept.lengths
        if not lengths.all():
            rows = np.flatnonzero(lengths)
            columns = {name: [cells[row] for row in rows] for name, cells in origin.columns.items()}
            origin = replace(origin, row_numbers=[origin.row_numbers[row] for row in rows.tolist()], columns=columns)
            lengths, steps, rollouts = lengths[rows], steps[rows], rollouts.take(rows)
        return SequenceBatch(train, sampler, lengths, steps, origin, rollouts, self.is_control, mask is not None)


def parse_batches(blocks: Iterable[Block], default_step: float = np.nan) -> Iterator[SequenceBatch]:
    """The unmasked tokens of one table. Its first block decides the layout."""
    blocks = map(_unpack_rows, blocks)
    first = next(blocks)
    blocks = itertools.chain([first], blocks)
    logprob_fields = fields.logprob_fields(first)

    batches: Iterable[SequenceBatch]
    if is_columnar_token_table(first):
        tables = (table for block in blocks for table in _columns_to_token_rows(block))
        batches = (_parse_token_rows([table], table, default_step) for table in tables)
    elif any(map(first.holds_lists, logprob_fields)):
        batches = (_parse_sequence_rows(_split_batch_rows(block), default_step) for block in blocks if len(block))
    else:
        batches = [_parse_token_rows(blocks, first, default_step)]
    for batch in batches:
        yield replace(batch, is_control=logprob_fields == fields.DENSITIES)


# A row for each sequence, or for each batch


def _parse_sequence_rows(block: Block, default_step: float) -> SequenceBatch:
    trainer_field, sampler_field = fields.logprob_fields(block)
    logp_train, lengths = block.lists(trainer_field)

    def read_token_values(source: Block, name: str) -> np.ndarray:
        values, field_lengths = source.lists(name)
        if (unequal_rows := np.flatnonzero(field_lengths != lengths)).size:
            row = unequal_rows[0]
            sizes = f"{trainer_field} has {lengths[row]} entries, but {name} has {field_lengths[row]}"
            raise source.error_at(row, f"unequal lengths: {sizes}. They must cover the same tokens.")
        return values

    logp_sampler = read_token_values(block, sampler_field)
    masks = []
    for name in (name for name in fields.MASKS if name in block.columns):
        cells = block.columns[name]
        if any(cell is None for cell in cells):  # a row without a mask keeps all its tokens
            cells = [[1] * length if cell is None else cell for cell, length in zip(cells, lengths, strict=True)]
        values = read_token_values(replace(block, columns={name: cells}), name)
        masks.append(_parse_mask(values, name, block, row_ends=lengths.cumsum()))

    text_field = fields.find_field(fields.TEXT, block)
    previews = {"text": [_preview(cell) for cell in block.columns[text_field]]} if text_field else {}
    steps = _parse_steps(block, default_step)
    batch = SequenceBatch(
        logp_train, logp_sampler, lengths, steps, replace(block, columns=previews), read_rollouts(block, lengths)
    )
    return batch.apply_mask(np.logical_and.reduce(masks) if masks else None)


def _unpack_rows(block: Block) -> Block:
    """Make each row that is a packed batch a list of lists."""
    if not any(block.columns.get(name) is not None and block.holds_lists(name) for name in fields.PACKING):
        return block
    columns = {name: list(cells) for name, cells in block.columns.items() if cells is not None}
    for row in range(len(block)):
        batch = unpack_if_it_fits({name: cells[row] for name, cells in columns.items()}, block.file)
        for name, cells in columns.items():
            cells[row] = batch.get(name)
    return replace(block, columns=columns)


def _split_batch_rows(block: Block) -> Block:
    """Give each sequence a row, if each row is a whole batch: a list of lists."""
    trainer_field, _ = fields.logprob_fields(block)
    trainer_cells = block.columns[trainer_field]
    if not any(_is_list(cell) and len(cell) and _is_list(cell[0]) for cell in trainer_cells[:_ROWS_TO_DETECT_LAYOUT]):
        return block

    batch_sizes = [len(cell) if _is_list(cell) else 1 for cell in trainer_cells]
    columns: dict[str, Any] = {name: [] for name, cells in block.columns.items() if cells is not None}
    for name, split_cells in columns.items():
        for row, (cell, batch_size) in enumerate(zip(block.columns[name], batch_sizes, strict=True)):
            if _is_list(cell) and len(cell) != batch_size and name in fields.OPTIONAL:
                cell = None
            elif _is_list(cell) and len(cell) != batch_size:
                sizes = f"{trainer_field} has {batch_size} sequences, but {name} has {len(cell)}"
                raise block.error_at(row, f"unequal lengths: {sizes}.")
            split_cells.extend(cell if _is_list(cell) else [cell] * batch_size)

    if len(block) == 1:
        return replace(block, unit="sequence", row_numbers=range(1, batch_sizes[0] + 1), columns=columns)
    return replace(block, row_numbers=np.repeat(block.row_numbers, batch_sizes).tolist(), columns=columns)


# A row for each token


class _TokenRows(NamedTuple):
    """The columns of a table with a row for each token, in the file's order."""

    logp_train: np.ndarray
    logp_sampler: np.ndarray
    mask: np.ndarray
    sequence_ids: np.ndarray
    positions: np.ndarray
    row_numbers: np.ndarray
    extras: np.ndarray
    """(rows, columns): those of `_EXTRAS` that the first block has. A worker is its index in order of appearance."""


class _SequenceIds:
    """Numbers the sequences in order of appearance. The key is (label, step), as labels often restart at each step."""

    def __init__(self) -> None:
        self._ids: dict[tuple[str, float], int] = {}
        self.workers: dict[str, int] = {"": 0}

    def assign(self, labels: Sequence[Any], steps: np.ndarray) -> np.ndarray:
        comparable_steps = np.nan_to_num(steps, nan=-np.inf).tolist()  # NaN never equals itself
        keys = zip(map(str.strip, map(str, labels)), comparable_steps, strict=True)
        return np.array([self._ids.setdefault(key, len(self._ids)) for key in keys], np.int32)

    def steps(self) -> np.ndarray:
        """Each sequence's step, or NaN."""
        steps = np.array([step for _, step in self._ids])
        return np.where(np.isinf(steps), np.nan, steps)

    def find_incomplete_key(self) -> tuple[int, str] | None:
        """The first sequence that lacks a step or a label which others have, and the name of what it lacks."""
        is_missing_by_field = {
            "step": np.isnan(self.steps()),
            "sequence": np.array([label in ("", "None") for label, _ in self._ids]),
        }
        for name, is_missing in is_missing_by_field.items():
            if is_missing.any() and not is_missing.all():
                return int(is_missing.argmax()), name
        return None


def _parse_token_rows(blocks: Iterable[Block], first: Block, default_step: float) -> SequenceBatch:
    """Group and sort tokens into sequences. A sequence's rows may be anywhere, so the whole table is read first."""
    label_field, position_field = fields.find_field(fields.SEQUENCE, first), fields.find_field(fields.POSITION, first)
    ids = _SequenceIds()
    tokens, texts = _read_token_table(blocks, first, ids, default_step)
    sequence_ids, positions, steps = tokens.sequence_ids, tokens.positions, ids.steps()

    def error_at(row: int, problem: str) -> Exception:
        return replace(first, row_numbers=tokens.row_numbers.tolist()).error_at(row, problem)

    if incomplete := ids.find_incomplete_key():
        sequence_id, name = incomplete
        row = int(np.argmax(sequence_ids == sequence_id))
        raise error_at(row, f"its {name} is empty, so it belongs to no sequence. Fill it in.")

    if position_field and not label_field:  # a sequence ends where the positions restart
        starts_sequence = np.concatenate([[True], (np.diff(positions) <= 0) | (np.diff(sequence_ids) != 0)])
        steps = steps[sequence_ids[starts_sequence]]
        sequence_ids = starts_sequence.cumsum() - 1
    elif not label_field:
        notify(f"{first.file} has no `sequence` or `position` column, so each step's tokens count as one sequence.")

    order = np.lexsort((positions, sequence_ids))
    if position_field:
        is_duplicate = (np.diff(sequence_ids[order]) == 0) & (np.diff(positions[order]) == 0)
        if is_duplicate.any():
            row = order[is_duplicate.argmax() + 1]
            raise error_at(row, f"its {label_field} already has a {position_field} {positions[row]:g}.")

    lengths = np.bincount(sequence_ids)
    starts = lengths.cumsum() - lengths
    previews = {"text": _preview_token_texts(texts, order, starts, lengths)} if texts else {}
    origin = replace(first, row_numbers=tokens.row_numbers[order[starts]].tolist(), columns=previews)
    extras: dict[str, Any] = {}
    for name, values in zip(_extra_names(first), tokens.extras.T, strict=True):
        if name in ("tokens", "turns"):
            extras[name] = Ragged(to_ids(values[order]), lengths)
        else:
            firsts = values[order[starts]]
            extras[name] = firsts if name == "versions" else np.array([*ids.workers], object)[firsts.astype(int)]
    rollouts = Rollouts.of_lengths(lengths, **extras)
    batch = SequenceBatch(tokens.logp_train[order], tokens.logp_sampler[order], lengths, steps, origin, rollouts)
    return batch.apply_mask(tokens.mask[order] if fields.find_field(fields.MASKS, first) else None)


def _read_token_table(
    blocks: Iterable[Block], first: Block, ids: _SequenceIds, default_step: float
) -> tuple[_TokenRows, list[Any]]:
    """Concatenate the blocks, which must all have the first one's fields. Also returns the first tokens' texts."""
    required_fields = {*fields.logprob_fields(first), *_layout_fields(first)}
    text_field = fields.find_field(fields.TEXT, first)
    chunks = []
    texts: list[Any] = []
    for block in blocks:
        if missing := required_fields - block.columns.keys():
            raise block.error_at(0, f"the field {min(missing)!r} is missing.")
        if added := _layout_fields(block) - required_fields:
            raise first.error_at(0, f"the field {min(added)!r} is missing, though later rows have it. Fill it in.")
        chunks.append(_read_token_block(block, first, ids, default_step))
        if text_field and text_field in block.columns and len(texts) < _MAX_TOKEN_TEXTS:
            texts.extend(block.columns[text_field])
    return _TokenRows(*map(np.concatenate, zip(*chunks, strict=True))), texts


def _read_token_block(block: Block, first: Block, ids: _SequenceIds, default_step: float) -> _TokenRows:
    trainer_field, sampler_field = fields.logprob_fields(first)
    label_field, position_field = fields.find_field(fields.SEQUENCE, first), fields.find_field(fields.POSITION, first)
    count = len(block)

    mask = np.ones(count, bool)
    for name in sorted(first.columns.keys() & fields.MASKS):
        mask &= _parse_mask(block.numbers(name), name, block, row_ends=np.arange(1, count + 1))
    steps = _parse_steps(block, default_step)
    sequence_ids = ids.assign(block.columns[label_field] if label_field else [None] * count, steps)
    positions = _required_numbers(block, position_field, np.ones(count, bool)) if position_field else np.zeros(count)

    # The sampler's cell may be empty: pandas writes a NaN so, and orjson writes it as null.
    logp_sampler = block.numbers(sampler_field)
    logp_train = _required_numbers(block, trainer_field, mask & ~np.isnan(logp_sampler))
    row_numbers = np.asarray(block.row_numbers, np.int32)
    extras = np.zeros((count, len(_extra_names(first))), np.float32)
    for column, name in zip(extras.T, _extra_names(first), strict=True):
        if name != "workers":
            values = read_numbers(block, _EXTRAS[name])
            column[:] = np.nan if values is None else values
        elif (workers := read_workers(block)) is not None:
            column[:] = [ids.workers.setdefault(worker, len(ids.workers)) for worker in workers]
    return _TokenRows(logp_train, logp_sampler, mask, sequence_ids, positions.astype(np.float32), row_numbers, extras)


def _extra_names(block: Block) -> list[str]:
    return [name for name, field_names in _EXTRAS.items() if fields.find_field(field_names, block)]


def _layout_fields(block: Block) -> set[str]:
    """The fields of a table of tokens that say which tokens count, and where each belongs."""
    names = {fields.find_field(fields.SEQUENCE, block), fields.find_field(fields.POSITION, block), *fields.MASKS}
    return {name for name in block.columns if name in names}


def _preview_token_texts(texts: list[Any], order: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> list[str]:
    previews = []
    for start, length in zip(starts, lengths, strict=True):
        rows = order[start : start + min(length, _PREVIEW_TOKENS)]
        previews.append(_preview([texts[row] for row in rows if row < len(texts)]))
    return previews


# A table of tokens that was saved by columns


def is_columnar_token_table(block: Block) -> bool:
    """Whether a row's list of sequence labels, or of positions, shows that the row has more than one sequence.

    Lists under those names may also be token ids, but an id seldom equals the one before it or exceeds it by 1.
    """
    trainer_field, _ = fields.logprob_fields(block)
    for row in range(min(len(block), _ROWS_TO_DETECT_LAYOUT)):
        logprobs = block.columns[trainer_field][row]
        if not _is_list(logprobs) or len(logprobs) < 2 or _is_list(logprobs[0]):
            continue
        labels = _per_token_strings(block, fields.SEQUENCE, row, len(logprobs))
        if labels is not None and 0.5 <= np.mean(labels[1:] == labels[:-1]) < 1:
            return True
        positions = _per_token_strings(block, fields.POSITION, row, len(logprobs))
        if positions is not None and np.char.isdecimal(positions).all():
            increments = np.diff(positions.astype(np.float64))
            if np.isin(increments, (0, 1)).mean() >= 0.5 and (increments <= 0).any():
                return True
    return False


def _per_token_strings(block: Block, names: Iterable[str], row: int, length: int) -> np.ndarray | None:
    """The entries of a row's field as strings, if the field exists and has an entry for each token."""
    name = fields.find_field(names, block)
    cell = block.columns[name][row] if name else None
    if cell is None or not _is_list(cell) or len(cell) != length:
        return None
    return np.array([str(entry)[:80].removesuffix(".0") for entry in cell])


def _columns_to_token_rows(block: Block) -> Iterator[Block]:
    """Turn each row into a table with a row for each token. A cell that is not a list is broadcast."""
    trainer_field, _ = fields.logprob_fields(block)
    for row, logprobs in enumerate(block.columns[trainer_field]):
        if not _is_list(logprobs):
            raise block.error_at(row, f"{trainer_field} is {logprobs!r:.60}, but should be a list of numbers.")
        count = len(logprobs)
        columns = {}
        for name, cells in block.columns.items():
            if cells is None or cells[row] is None or name not in fields.KNOWN:
                continue
            columns[name] = cells[row] if _is_list(cells[row]) else [cells[row]] * count
            if len(columns[name]) != count and name in fields.OPTIONAL:
                del columns[name]
            elif len(columns[name]) != count:
                sizes = f"{trainer_field} has {count} entries, but {name} has {len(columns[name])}"
                raise block.error_at(row, f"unequal lengths: {sizes}.")
        if count:
            yield replace(block, file=block.where(row), unit="entry", row_numbers=range(1, count + 1), columns=columns)


# Cells


def _required_numbers(block: Block, name: str, is_required: np.ndarray) -> np.ndarray:
    """A numeric column that may have no empty cell where `is_required`. A cell that spells out NaN is not empty."""
    values = block.numbers(name)
    for row in np.flatnonzero(np.isnan(values) & is_required).tolist():
        if str(block.columns[name][row]).strip().lower() != "nan":
            raise block.error_at(row, f"{name} is empty. Fill it in, or add a mask column and put 0 there.")
    return values


def _parse_mask(values: np.ndarray, name: str, block: Block, *, row_ends: np.ndarray) -> np.ndarray:
    """Convert a mask to booleans. `row_ends` gives the index at which each row's values end, for the error."""
    is_valid = values >= 0
    if not is_valid.all():
        index = is_valid.argmin()
        row = int(np.searchsorted(row_ends, index, side="right"))
        problem = "has an empty entry" if np.isnan(values[index]) else f"holds {values[index]:g}"
        raise block.error_at(row, f"{name} {problem}, but a mask is 1 or 0 for each token.")
    return values > 0


def _parse_steps(block: Block, default: float) -> np.ndarray:
    name = fields.find_field(fields.STEP, block)
    steps = block.numbers(name) if name else np.full(len(block), np.nan)
    return np.where(np.isfinite(steps), steps, default)


def _preview(cell: Any) -> str:
    """The start of a text, or of a list of tokens' texts."""
    if not isinstance(cell, str):
        cell = " ".join(str(token).strip() for token in cell[:_PREVIEW_TOKENS]) if _is_list(cell) else ""
    return cell if len(cell) <= _PREVIEW_CHARACTERS else cell[: _PREVIEW_CHARACTERS - 3] + "..."


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list | np.ndarray)
