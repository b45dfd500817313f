"""From a table's rows to sequences: a row holds one, or a batch of them, or a single token."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from offbeat.auditing import fields
from offbeat.auditing.token_columns import holds_token_columns, is_list, token_tables
from offbeat.data.blocks import Block
from offbeat.errors import notify

_TEXT_KEPT = 80
_WORDS_KEPT = 1_000_000  # enough to show; a token's text is costly to keep


@dataclass(frozen=True)
class Part:
    """Some sequences, less their masked tokens."""

    logp_train: np.ndarray
    logp_sampler: np.ndarray
    lengths: np.ndarray
    steps: np.ndarray
    origin: Block
    is_control: bool = False
    has_mask: bool = False


def parts_of(blocks: Iterable[Block], default_step: float) -> Iterator[Part]:
    blocks = iter(blocks)
    first = next(blocks)
    blocks = itertools.chain([first], blocks)
    parts: Iterable[Part]
    if holds_token_columns(first):
        tables = (table for block in blocks for table in token_tables(block))
        parts = (_from_token_rows(iter([table]), table, default_step) for table in tables)
    elif any(map(first.holds_lists, fields.sides_of(first))):
        parts = (_from_sequence_rows(_unbatched(own), default_step) for own in blocks if len(own))
    else:
        parts = [_from_token_rows(blocks, first, default_step)]
    yield from (replace(part, is_control=fields.sides_of(first) == fields.DENSITIES) for part in parts)


def _from_sequence_rows(block: Block, default_step: float) -> Part:
    trainer, sampler = fields.sides_of(block)
    train, lengths = block.lists(trainer)

    def alongside(block: Block, name: str) -> np.ndarray:
        values, own = block.lists(name)
        if (unequal := np.flatnonzero(own != lengths)).size:
            row = unequal[0]
            problem = f"unequal lengths: {trainer} has {lengths[row]} entries, but {name} has {own[row]}."
            raise block.refuse(row, f"{problem} They must cover the same tokens.")
        return values

    sampled, kept = alongside(block, sampler), None
    for name in (name for name in fields.MASKS if name in block.columns):
        cells = block.columns[name]
        if any(cell is None for cell in cells):  # a row without a mask counts whole
            cells = [[1] * length if cell is None else cell for cell, length in zip(cells, lengths, strict=True)]
        mask = _as_mask(alongside(replace(block, columns={name: cells}), name), name, block, lengths.cumsum())
        kept = mask if kept is None else kept & mask
    text = fields.first_of(fields.TEXT, block)
    origin = replace(block, columns={"text": [_opening(cell) for cell in block.columns[text]]} if text else {})
    return masked_part(train, sampled, kept, lengths, _steps(block, default_step), origin)


def _unbatched(block: Block) -> Block:
    """Where a cell is a list of lists, its row is a whole batch."""
    trainer, _ = fields.sides_of(block)
    cells = block.columns[trainer]
    if not any(is_list(cell) and len(cell) and is_list(cell[0]) for cell in cells[:8]):
        return block
    counts = [len(cell) if is_list(cell) else 1 for cell in cells]
    columns: dict[str, Any] = {name: [] for name, cells in block.columns.items() if cells is not None}
    for name, spread in columns.items():
        for row, (cell, count) in enumerate(zip(block.columns[name], counts, strict=True)):
            if is_list(cell) and len(cell) != count:
                raise block.refuse(
                    row, f"unequal lengths: {trainer} has {count} sequences, but {name} has {len(cell)}."
                )
            spread.extend(cell if is_list(cell) else [cell] * count)
    if len(block) == 1:
        return replace(block, unit="sequence", places=range(1, counts[0] + 1), columns=columns)
    return replace(block, places=np.repeat(block.places, counts).tolist(), columns=columns)


def _from_token_rows(blocks: Iterator[Block], first: Block, default_step: float) -> Part:
    """A sequence's rows may be anywhere in the file, so the whole of it is gathered first."""
    trainer, sampler = fields.sides_of(first)
    label, position, text = (fields.first_of(names, first) for names in (fields.SEQUENCE, fields.POSITION, fields.TEXT))
    numbering, layout = _Numbering(), _layout_fields(first)
    pieces = []
    words: list[Any] = []
    for block in blocks:
        if absent := {trainer, sampler, *layout} - block.columns.keys():
            raise block.refuse(0, f"the field {min(absent)!r} is missing.")
        if late := _layout_fields(block) - layout:
            raise first.refuse(0, f"the field {min(late)!r} is missing, though later rows have it. Fill it in.")
        kept, row_ends = np.ones(len(block), bool), np.arange(1, len(block) + 1)
        for name in sorted(layout.intersection(fields.MASKS)):
            kept &= _as_mask(block.numbers(name), name, block, row_ends)
        steps = _steps(block, default_step)
        labels = numbering.of(block.columns[label] if label else [None] * len(block), steps)
        positions = _filled(block, position, np.ones(len(block), bool)) if position else np.zeros(len(block))
        sampled = block.numbers(sampler)  # pandas writes a NaN as an empty cell, and orjson as null
        sides = _filled(block, trainer, kept & ~np.isnan(sampled)), sampled
        pieces.append((*sides, kept, labels, positions.astype(np.float32), np.asarray(block.places, np.int32)))
        if text and text in block.columns and len(words) < _WORDS_KEPT:
            words.extend(block.columns[text])
    train, sampled, kept, labels, positions, places = map(np.concatenate, zip(*pieces, strict=True))
    pieces.clear()

    steps = numbering.steps()
    if hole := numbering.hole():
        raise replace(first, places=places.tolist()).refuse(
            int(np.argmax(labels == hole[0])), f"its {hole[1]} is empty, so it belongs to no sequence. Fill it in."
        )
    if position and not label:  # then a sequence ends where the positions start again
        is_first = np.concatenate([[True], (np.diff(positions) <= 0) | (np.diff(labels) != 0)])
        labels, steps = is_first.cumsum() - 1, steps[labels[is_first]]
    elif not label:
        notify(f"{first.file} has no `sequence` or `position` column, so each step's tokens count as one sequence.")
    order = np.lexsort((positions, labels))
    if position and (twice := (np.diff(labels[order]) == 0) & (np.diff(positions[order]) == 0)).any():
        row = order[twice.argmax() + 1]
        raise replace(first, places=places.tolist()).refuse(
            row, f"its {label} already has a {position} {positions[row]:g}."
        )

    lengths = np.bincount(labels)
    starts = lengths.cumsum() - lengths
    openings = (order[start : start + min(length, 20)] for start, length in zip(starts, lengths, strict=True))
    texts = {"text": [_opening([words[row] for row in rows if row < len(words)]) for rows in openings]} if words else {}
    origin = replace(first, places=places[order[starts]].tolist(), columns=texts)
    mask = kept[order] if layout.intersection(fields.MASKS) else None
    return masked_part(train[order], sampled[order], mask, lengths, steps, origin)


def _layout_fields(block: Block) -> set[str]:
    """The fields of a table of tokens that say which tokens count, and where each belongs."""
    chosen = {fields.first_of(fields.SEQUENCE, block), fields.first_of(fields.POSITION, block), *fields.MASKS}
    return {name for name in block.columns if name in chosen}


class _Numbering:
    """Numbers sequences as they first appear. Labels often start again at each step."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[str, float], int] = {}

    def of(self, labels: Sequence[Any], steps: np.ndarray) -> np.ndarray:
        keys = zip(map(str.strip, map(str, labels)), np.nan_to_num(steps, nan=-np.inf).tolist(), strict=True)
        return np.array([self._numbers.setdefault(key, len(self._numbers)) for key in keys], np.int32)

    def steps(self) -> np.ndarray:
        steps = np.array([step for _, step in self._numbers])
        return np.where(np.isinf(steps), np.nan, steps)

    def hole(self) -> tuple[int, str] | None:
        """The first sequence that lacks a step or a label which others have, and which of the two it lacks."""
        lacking = {
            "step": np.isnan(self.steps()),
            "sequence": np.array([label in ("", "None") for label, _ in self._numbers]),
        }
        return next(((int(own.argmax()), name) for name, own in lacking.items() if own.any() and not own.all()), None)


def masked_part(
    train: np.ndarray,
    sampled: np.ndarray,
    kept: np.ndarray | None,
    lengths: np.ndarray,
    steps: np.ndarray,
    origin: Block,
) -> Part:
    """The tokens that are `kept`, which is None where no mask was given, and the sequences that still have any."""
    if kept is not None and not kept.all():
        lengths = np.diff(np.concatenate([[0], kept.cumsum()])[lengths.cumsum()], prepend=0)
        train, sampled = train[kept], sampled[kept]
    if not lengths.all():
        rows = np.flatnonzero(lengths)
        texts = {name: [cells[row] for row in rows] for name, cells in origin.columns.items()}
        origin = replace(origin, places=[origin.places[row] for row in rows.tolist()], columns=texts)
        lengths, steps = lengths[rows], steps[rows]
    return Part(train, sampled, lengths, steps, origin, has_mask=kept is not None)


def _filled(block: Block, name: str, needed: np.ndarray) -> np.ndarray:
    """A column that may have no empty cell in the `needed` rows. A written NaN is no hole in the file, but a value."""
    values = block.numbers(name)
    for row in np.flatnonzero(np.isnan(values) & needed).tolist():
        if str(block.columns[name][row]).strip().lower() != "nan":
            raise block.refuse(row, f"{name} is empty. Fill it in, or add a mask column and put 0 there.")
    return values


def _as_mask(values: np.ndarray, name: str, block: Block, row_ends: np.ndarray) -> np.ndarray:
    if not (sound := values >= 0).all():
        row = int(np.searchsorted(row_ends, sound.argmin(), side="right"))
        value = values[sound.argmin()]
        held = "has an empty entry" if np.isnan(value) else f"holds {value:g}"
        raise block.refuse(row, f"{name} {held}, but a mask is 1 or 0 for each token.")
    return values > 0


def _steps(block: Block, default: float) -> np.ndarray:
    name = fields.first_of(fields.STEP, block)
    steps = block.numbers(name) if name else np.full(len(block), np.nan)
    return np.where(np.isfinite(steps), steps, default)


def _opening(cell: Any) -> str:
    if not isinstance(cell, str):
        cell = " ".join(str(word).strip() for word in cell[:20]) if is_list(cell) else ""
    return cell if len(cell) <= _TEXT_KEPT else cell[: _TEXT_KEPT - 3] + "..."
