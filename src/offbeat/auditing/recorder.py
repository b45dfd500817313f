"""Saves the trainer's and the sampler's log-probabilities from inside another library's training loop."""

import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from offbeat import settings, storage
from offbeat.auditing.fields import is_list_of_sequences, to_labels, to_sequences
from offbeat.auditing.packing import is_packed, unpack
from offbeat.errors import InputError

# Part of the file's name, since process ids repeat across machines and restarts.
_PROCESS_TAG = uuid.uuid4().hex[:8]

Row = dict[str, Any]
"""One sequence's fields, as they are saved."""


class Recorder:
    """Appends log-probabilities to a JSON Lines file in `folder`, one for each process, for `offbeat audit FOLDER`.

    It holds no open file, so it needs no closing and can be pickled or forked to other workers.

    Args:
        folder: where to write. It is created if need be.
        max_sequences: the most sequences to keep from each `add`, drawn at random. None keeps all.
        seed: the seed for that draw, which leaves the trainer's random number generators alone.
    """

    def __init__(self, folder: str | os.PathLike, *, max_sequences: int | None = 64, seed: int = 0) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self._max_sequences = settings.convert("max_sequences", max_sequences, int | None, {"at least": 1})
        self._rng = np.random.default_rng(seed)
        with storage.writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)

    def add(
        self,
        logp_train: Any,
        logp_sampler: Any,
        mask: Any = None,
        step: int | None = None,
        *,
        tokens: Any = None,
        prompt_tokens: Any = None,
        prompt_mask: Any = None,
        worker: Any = None,
        turn: Any = None,
        version: Any = None,
        lengths: Any = None,
        cu_seqlens: Any = None,
        prompt_lengths: Any = None,
    ) -> None:
        """Record a batch: (N, T) tensors of any library, device and dtype, or lists of rows, or packed rows.

        Args:
            logp_train: the trainer's log-probabilities of the sampled tokens, before it updates on them.
            logp_sampler: the sampler's.
            mask: 0 at padding, and at any token that was not sampled.
            step: the training step.
            tokens: the ids that the log-probabilities are of.
            prompt_tokens: each sequence's prompt ids.
            prompt_mask: 0 at the prompts' padding.
            worker: a name or number for the sampler of the whole batch, or of each sequence.
            turn: the turn of the conversation, for the whole batch, each sequence or each token.
            version: the number of the sampler's weights, for the whole batch or each sequence.
            lengths: for packed rows, each sequence's number of tokens.
            cu_seqlens: instead of `lengths`, their cumulative sum from 0.
            prompt_lengths: the same as `lengths`, for packed `prompt_tokens`.
        """
        batch = {"logp_train": logp_train, "logp_sampler": logp_sampler, "mask": mask, "step": step, "tokens": tokens}
        batch |= {"prompt_tokens": prompt_tokens, "prompt_mask": prompt_mask, "worker": worker, "turn": turn}
        batch |= {"version": version, "lengths": lengths, "cu_seqlens": cu_seqlens, "prompt_lengths": prompt_lengths}
        self.write(self.select_rows(batch))

    def select_rows(self, batch: Mapping[str, Any]) -> list[Row]:
        """Subsample a batch of `add`'s arguments. Only those sequences leave the device."""
        for name in ("logp_train", "logp_sampler"):
            if batch[name] is None:
                raise InputError(f"{name} is None. Have the trainer compute both sides' log-probabilities.")
        batch = {name: values for name, values in batch.items() if values is not None}
        if is_packed(batch):
            batch = unpack(batch)
        elif packing := batch.keys() & {"lengths", "cu_seqlens", "prompt_lengths"}:
            raise InputError(f"{min(packing)} is for packed sequences, in one row. For padded ones, give a mask.")
        shared = {"step": _parse_step(batch.pop("step"))} if "step" in batch else {}
        label_names = ["worker", "version"] + ["turn"] * (not _is_batch(batch.get("turn")))
        labels = {name: batch.pop(name) for name in label_names if name in batch}

        batch = {name: values if _is_batch(values) else to_sequences(name, values) for name, values in batch.items()}
        sizes = {name: len(values) for name, values in batch.items()}
        if len(set(sizes.values())) > 1:
            raise InputError(f"Unequal numbers of sequences: {sizes}.")
        labels = {name: to_labels(name, values, sizes["logp_train"]) for name, values in labels.items()}

        indices = np.sort(self._rng.permutation(sizes["logp_train"])[: self._max_sequences])
        sample = {name: to_sequences(name, _take(values, indices)) for name, values in batch.items() if len(indices)}
        return [
            _make_row({name: sequences[row] for name, sequences in sample.items()}, index)
            | shared
            | {name: values[index] for name, values in labels.items()}
            for row, index in enumerate(indices)
        ]

    def write(self, rows: list[Row]) -> None:
        lines = [orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE) for row in rows]
        if lines:
            path = self.folder / f"logprobs-{os.getpid()}-{_PROCESS_TAG}.jsonl"
            with storage.writing(path):
                self.folder.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    file.write(b"".join(lines))


def _parse_step(step: Any) -> int:
    try:
        return int(step)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(f"step is {step!r:.60}, but must be one whole number for the batch.") from error


def _is_batch(values: Any) -> bool:
    return is_list_of_sequences(values) or getattr(values, "ndim", 0) == 2


def _take(values: Any, indices: np.ndarray) -> Any:
    return [values[index] for index in indices] if is_list_of_sequences(values) else values[indices]


def _make_row(sequence: dict[str, np.ndarray], index: int) -> Row:
    """Masked tokens are dropped, unless their ids are context for later ones."""
    prompt = {name: sequence.pop(name) for name in ("prompt_tokens", "prompt_mask") if name in sequence}
    for part in (sequence, prompt):
        if len({len(values) for values in part.values()}) > 1:
            lengths = ", ".join(f"{name} has {len(values)}" for name, values in part.items())
            raise InputError(f"Unequal lengths in sequence {index}: {lengths}.")

    is_kept = is_unmasked = sequence.pop("mask", np.ones(len(sequence["logp_train"]))) != 0
    if "tokens" in sequence:
        is_kept = np.logical_or.accumulate(is_unmasked[::-1])[::-1]
    row: Row = {}
    for name, values in sequence.items():
        is_logp = name.startswith("logp")
        row[name] = (
            np.where(is_unmasked, values, 0)[is_kept].astype(np.float32) if is_logp else _ids(name, values[is_kept])
        )
    if not is_unmasked[is_kept].all():
        row["mask"] = is_unmasked[is_kept].astype(np.int8)
    if "prompt_tokens" in prompt:
        ids = prompt["prompt_tokens"]
        row["prompt_tokens"] = _ids("prompt_tokens", ids[prompt.get("prompt_mask", ids >= 0) != 0])
    return row


def _ids(name: str, values: np.ndarray) -> np.ndarray:
    if not (np.abs(values) < 2**31).all() or (values != np.rint(values)).any():
        raise InputError(f"{name} must hold whole numbers. Check the order of the arguments.")
    return values.astype(np.int32)
