"""Saving both sides' log-probabilities from inside someone else's trainer."""

import os
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from offbeat import settings, storage
from offbeat.auditing.arrays import is_ragged, rows_of
from offbeat.errors import InputError


class Recorder:
    """Appends to a JSON Lines file of this process's own in `folder`, which `offbeat audit FOLDER` reads.

    It holds no open file, so it needs no closing and can be pickled or forked to other workers.

    Args:
        folder: made if it is absent.
        max_sequences: the most to keep from each `add`, drawn at random; None keeps all. Sequences stay whole.
        seed: for that draw, which leaves the trainer's own generators alone.
    """

    def __init__(self, folder: str | os.PathLike, *, max_sequences: int | None = 64, seed: int = 0) -> None:
        self._folder = Path(folder).expanduser().absolute()
        self._most = settings.convert("max_sequences", max_sequences, int | None, {"at least": 1})
        self._rng = np.random.default_rng(seed)
        with storage.writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)

    def add(self, logp_train: Any, logp_sampler: Any, mask: Any = None, step: int | None = None) -> None:
        """Record a batch: (N, T) tensors of any library, device and dtype, or lists of rows. `mask` is 0 at padding."""
        given = {"logp_train": logp_train, "logp_sampler": logp_sampler} | ({} if mask is None else {"mask": mask})
        if absent := [name for name, x in given.items() if x is None]:
            raise InputError(f"{absent[0]} is None. Have the trainer compute both sides' log-probabilities.")
        stamp = {} if step is None else {"step": _whole(step)}
        given = {
            name: x if is_ragged(x) or getattr(x, "ndim", 0) == 2 else rows_of(name, x) for name, x in given.items()
        }
        if len({len(values) for values in given.values()}) > 1:
            raise InputError(
                f"Unequal numbers of sequences: { {name: len(values) for name, values in given.items()} }."
            )
        count = len(given["logp_train"])
        chosen = np.sort(self._rng.permutation(count)[: self._most])
        if not len(chosen):
            return
        # Chosen first, so that only these rows leave the device.
        columns = [rows_of(name, [x[i] for i in chosen] if is_ragged(x) else x[chosen]) for name, x in given.items()]

        lines = []
        for index, rows in zip(chosen, zip(*columns, strict=True), strict=True):
            if len({len(row) for row in rows}) > 1:
                told = ", ".join(f"{name} has {len(row)}" for name, row in zip(given, rows, strict=True))
                raise InputError(f"Unequal lengths in sequence {index}: {told}.")
            kept = slice(None) if mask is None else rows[2] != 0
            record = {"logp_train": rows[0][kept].astype(np.float32), "logp_sampler": rows[1][kept].astype(np.float32)}
            lines.append(orjson.dumps(record | stamp, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE))
        path = self._folder / f"logprobs-{os.getpid()}-{_PROCESS}.jsonl"
        with storage.writing(path), path.open("ab") as file:
            file.write(b"".join(lines))


def _whole(step: Any) -> int:
    try:
        return int(step)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(f"step is {step!r:.60}, but must be one whole number for the batch.") from error


# Process ids alone repeat, across machines and restarts.
_PROCESS = uuid.uuid4().hex[:8]
