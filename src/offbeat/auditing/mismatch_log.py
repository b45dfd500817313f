"""Logs the mismatch during training."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import orjson

from offbeat import storage
from offbeat.auditing import fields
from offbeat.mismatch import diagnostics
from offbeat.mismatch.paired import PairedLogprobs

SAVED_TOKENS_PER_STEP = 4096
SAVED_ACTIONS_PER_STEP = 256
_LOGGED_ESTIMATES = ("k1", "k3", "mean_weight", "token_ess", "sequence_ess")


class MismatchLog:
    """Computes the mismatch metrics of each step, and saves a sample of its sequences for `offbeat audit`.

    `steps` is the step at which training starts or resumes. Files from later steps, of lost updates, are deleted.
    """

    def __init__(self, folder: Path, steps: int, *, is_control: bool = False) -> None:
        self.folder = folder
        self._step = steps
        self._is_control = is_control
        self._field_names = fields.DENSITIES if is_control else ("logp_train", "logp_sampler")
        self._token_budget = SAVED_ACTIONS_PER_STEP if is_control else SAVED_TOKENS_PER_STEP
        self._pending_lines: list[bytes] = []

        with storage.writing(folder):
            for file in folder.glob("*to-step-*.jsonl"):
                last_step = file.stem.removeprefix("to-step-")
                if storage.is_partial(file) or (last_step.isdigit() and int(last_step) > steps):
                    file.unlink()

    def add(self, logp_train: Sequence[np.ndarray], logp_sampler: Sequence[np.ndarray], step: int) -> dict[str, float]:
        """Record a step's sequences, and return its metrics. They are of the raw weights, before any truncation."""
        self._step = step
        paired = PairedLogprobs.from_sequences(logp_train, logp_sampler, is_control=self._is_control)

        trainer_field, sampler_field = self._field_names
        shuffled = np.random.default_rng(step).permutation(len(logp_train))
        for index in paired.limit_to_tokens(shuffled, self._token_budget):
            row = {trainer_field: logp_train[index], sampler_field: logp_sampler[index], "step": step}
            self._pending_lines.append(orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE))

        sums = diagnostics.compute_sums(paired)
        estimates = diagnostics.compute_estimates(sums)
        metrics = {f"mismatch_{name}": estimates[name].value for name in _LOGGED_ESTIMATES}
        if sums.missing_tokens:
            metrics["mismatch_missing_tokens"] = sums.missing_tokens
        return metrics

    def flush(self) -> None:
        """Write the sequences recorded since the last call. Call it before each checkpoint."""
        if not self._pending_lines:
            return
        with storage.writing(self.folder):
            self.folder.mkdir(exist_ok=True)
        storage.write_atomically(self.folder / f"to-step-{self._step:012}.jsonl", b"".join(self._pending_lines))
        self._pending_lines = []
