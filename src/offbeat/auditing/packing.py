"""Splits packed sequences, which lie end to end with their `lengths` or their `cu_seqlens`, into rows."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from offbeat.auditing import fields
from offbeat.errors import InputError, notify
from offbeat.mismatch.packing import packed_lengths

_PER_TOKEN = (*fields.TRAINER, *fields.SAMPLER, *fields.MASKS, *fields.TOKENS, *fields.TURN, *fields.TEXT)
_TOKEN_TABLE = (*fields.SEQUENCE, *fields.POSITION)


def is_packed(batch: Mapping[str, Any]) -> bool:
    """Whether a batch gives lengths, and the trainer's values are a single row that nothing else divides."""
    train: Any = next((batch[name] for name in fields.TRAINER if batch.get(name) is not None), None)
    if not (any(_is_row(batch.get(name)) for name in fields.PACKING) and _is_row(train)):
        return False
    train = _without_batch_axis(train)
    is_token_table = any(_is_row(batch.get(name)) and len(batch[name]) == len(train) > 1 for name in _TOKEN_TABLE)
    return not _is_row(train[0]) and not is_token_table


def unpack(batch: Mapping[str, Any]) -> dict[str, Any]:
    """A packed batch with a list of rows for each field that has a value for each token. Tensors stay on the device."""
    unpacked = {name: values for name, values in batch.items() if name not in (*fields.PACKING, "prompt_lengths")}
    total = len(_without_batch_axis(next(batch[name] for name in fields.TRAINER if batch.get(name) is not None)))
    lengths = packed_lengths(batch.get("lengths"), batch.get("cu_seqlens"), total, _last_unmasked(batch, total))
    for name in (name for name in _PER_TOKEN if _is_row(batch.get(name))):
        values = _without_batch_axis(batch[name])
        if len(values) == total:
            unpacked[name] = _split(values, lengths)
        elif name in (*fields.TRAINER, *fields.SAMPLER, *fields.MASKS):
            raise InputError(f"Unequal lengths: the packed row has {total} tokens, but {name} has {len(values)}.")
    if batch.get("prompt_lengths") is not None:
        for name in (name for name in (*fields.PROMPT, "prompt_mask") if _is_row(batch.get(name))):
            values = _without_batch_axis(batch[name])
            unpacked[name] = _split(values, packed_lengths(batch["prompt_lengths"], None, len(values)))
    return unpacked


def unpack_if_it_fits(batch: Mapping[str, Any], where: str) -> Mapping[str, Any]:
    """For a file, in which those names may mean something else."""
    try:
        return unpack(batch) if is_packed(batch) else batch
    except InputError:
        notify(f"In {where}, lengths or cu_seqlens does not fit the tokens, so such a row is not taken to be packed.")
        return batch


def _last_unmasked(batch: Mapping[str, Any], total: int) -> int:
    """The number of tokens before any padding at the end of the row."""
    name = next((name for name in fields.MASKS if _is_row(batch.get(name))), None)
    if name is None:
        return total
    return int(np.flatnonzero(fields.to_sequences(name, _without_batch_axis(batch[name]))[0]).max(initial=-1)) + 1


def _is_row(values: Any) -> bool:
    return (isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0) and len(values) > 0


def _without_batch_axis(values: Any) -> Any:
    """Trainers keep packed tokens as a batch of one."""
    return values[0] if len(values) == 1 and _is_row(values[0]) else values


def _split(values: Any, lengths: np.ndarray) -> list[Any]:
    return [values[start:stop] for start, stop in itertools.pairwise([0, *lengths.cumsum().tolist()])]
