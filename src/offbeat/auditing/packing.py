"""Splits packed sequences, which lie end to end with their `lengths` or their `cu_seqlens`, into rows."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from offbeat.auditing import fields
from offbeat.errors import InputError
from offbeat.mismatch.packing import packed_lengths

_PER_TOKEN = (*fields.TRAINER, *fields.SAMPLER, *fields.MASKS, *fields.TOKENS, *fields.TURN)


def is_packed(batch: Mapping[str, Any]) -> bool:
    """Whether a batch's fields give several lengths, and the trainer's values are a single row."""
    train = next((batch[name] for name in fields.TRAINER if batch.get(name) is not None), None)
    has_lengths = any(_is_row(batch.get(name)) for name in fields.PACKING)
    return has_lengths and _is_row(train) and not _is_row(_without_batch_axis(train)[0])


def unpack(batch: Mapping[str, Any]) -> dict[str, Any]:
    """A packed batch with a list of rows for each field that has a value for each token. Tensors stay on the device."""
    unpacked = {name: values for name, values in batch.items() if name not in (*fields.PACKING, "prompt_lengths")}
    total = len(_without_batch_axis(next(batch[name] for name in fields.TRAINER if batch.get(name) is not None)))
    lengths = packed_lengths(batch.get("lengths"), batch.get("cu_seqlens"), total)
    for name in (name for name in _PER_TOKEN if _is_row(batch.get(name))):
        values = _without_batch_axis(batch[name])
        if len(values) == total:
            unpacked[name] = _split(values, lengths)
        elif name not in fields.OPTIONAL:
            raise InputError(
                f"Unequal lengths: the packed sequences have {total} tokens, but {name} has {len(values)}."
            )
    if batch.get("prompt_lengths") is not None:
        for name in (name for name in fields.PROMPT if _is_row(batch.get(name))):
            values = _without_batch_axis(batch[name])
            unpacked[name] = _split(values, packed_lengths(batch["prompt_lengths"], None, len(values)))
    return unpacked


def _is_row(values: Any) -> bool:
    return (isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0) and len(values) > 0


def _without_batch_axis(values: Any) -> Any:
    """Trainers keep packed tokens as a batch of one."""
    return values[0] if len(values) == 1 and _is_row(values[0]) else values


def _split(values: Any, lengths: np.ndarray) -> list[Any]:
    return [values[start:stop] for start, stop in itertools.pairwise([0, *lengths.cumsum().tolist()])]
