"""Saves the trainer's and the sampler's log-probabilities from inside another library's training loop."""

import os
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from offbeat import settings, storage
from offbeat.auditing.fields import is_list_of_sequences, to_sequences
from offbeat.errors import InputError

# Part of the file's name, since process ids repeat across machines and restarts.
_PROCESS_TAG = uuid.uuid4().hex[:8]


class Recorder:
    """Appends log-probabilities to a JSON Lines file in `folder`, one for each process, for `offbeat audit FOLDER`.

    It holds no open file, so it needs no closing and can be pickled or forked to other workers.

    Args:
        folder: where to write. It is created if need be.
        max_sequences: the most sequences to keep from each `add`, drawn at random. None keeps all.
        seed: the seed for that draw, which leaves the trainer's random number generators alone.
    """

    def __init__(self, folder: str | os.PathLike, *, max_sequences: int | None = 64, seed: int = 0) -> None:
        self._folder = Path(folder).expanduser().absolute()
        self._max_sequences = settings.convert("max_sequences", max_sequences, int | None, {"at least": 1})
        self._rng = np.random.default_rng(seed)
        with storage.writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)

    def add(self, logp_train: Any, logp_sampler: Any, mask: Any = None, step: int | None = None) -> None:
        """Record a batch: (N, T) tensors of any library, device and dtype, or lists of rows. `mask` is 0 at padding."""
        batch = {"logp_train": logp_train, "logp_sampler": logp_sampler}
        for name, values in batch.items():
            if values is None:
                raise InputError(f"{name} is None. Have the trainer compute both sides' log-probabilities.")
        if mask is not None:
            batch["mask"] = mask
        step = None if step is None else _parse_step(step)

        batch = {name: _as_batch(name, values) for name, values in batch.items()}
        sizes = {name: len(values) for name, values in batch.items()}
        if len(set(sizes.values())) > 1:
            raise InputError(f"Unequal numbers of sequences: {sizes}.")

        # Subsample before converting, so that only these sequences leave the device.
        indices = np.sort(self._rng.permutation(sizes["logp_train"])[: self._max_sequences])
        if not len(indices):
            return
        sample = {name: to_sequences(name, _take(values, indices)) for name, values in batch.items()}
        lines = [
            _encode_sequence({name: sequences[row] for name, sequences in sample.items()}, index, step)
            for row, index in enumerate(indices)
        ]

        path = self._folder / f"logprobs-{os.getpid()}-{_PROCESS_TAG}.jsonl"
        with storage.writing(path), path.open("ab") as file:
            file.write(b"".join(lines))


def _parse_step(step: Any) -> int:
    try:
        return int(step)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(f"step is {step!r:.60}, but must be one whole number for the batch.") from error


def _as_batch(name: str, values: Any) -> Any:
    """Make a field indexable by sequence. One that already is stays on its device."""
    return values if is_list_of_sequences(values) or getattr(values, "ndim", 0) == 2 else to_sequences(name, values)


def _take(values: Any, indices: np.ndarray) -> Any:
    return [values[index] for index in indices] if is_list_of_sequences(values) else values[indices]


def _encode_sequence(sequence: dict[str, np.ndarray], index: int, step: int | None) -> bytes:
    """One line of JSON, without the masked tokens."""
    if len({len(values) for values in sequence.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(values)}" for name, values in sequence.items())
        raise InputError(f"Unequal lengths in sequence {index}: {lengths}.")
    unmasked = sequence["mask"] != 0 if "mask" in sequence else slice(None)
    row: dict[str, Any] = {name: sequence[name][unmasked].astype(np.float32) for name in ("logp_train", "logp_sampler")}
    if step is not None:
        row["step"] = step
    return orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)
