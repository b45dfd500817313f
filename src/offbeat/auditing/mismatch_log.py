"""A run's own record of its mismatch: metrics at every step, and a sample of the log-probabilities on disk."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import orjson

from offbeat import storage
from offbeat.auditing import fields
from offbeat.mismatch import diagnostics
from offbeat.mismatch.paired import PairedLogprobs

MOST_TOKENS_KEPT_A_STEP, MOST_ACTIONS_KEPT_A_STEP = 4096, 256
_LOGGED = ("k1", "k3", "mean_weight", "token_ess", "sequence_ess")


def paired_of(
    logp_train: Sequence[np.ndarray], logp_sampler: Sequence[np.ndarray], is_control: bool = False
) -> PairedLogprobs:
    train, sampler = (np.concatenate(side, dtype=np.float64) for side in (logp_train, logp_sampler))
    return PairedLogprobs(train, sampler, np.array([len(own) for own in logp_train]), is_control=is_control)


class MismatchLog:
    """`steps` is the checkpoint's. Files from after that are of lost updates."""

    def __init__(self, folder: Path, steps: int, *, is_control: bool = False) -> None:
        self.folder, self._step, self._is_control = folder, steps, is_control
        self._names = fields.DENSITIES if is_control else ("logp_train", "logp_sampler")
        self._most = MOST_ACTIONS_KEPT_A_STEP if is_control else MOST_TOKENS_KEPT_A_STEP
        self._lines: list[bytes] = []
        with storage.writing(folder):
            for file in folder.glob("*to-step-*.jsonl"):
                number = file.stem.removeprefix("to-step-")
                if storage.is_partial(file) or (number.isdigit() and int(number) > steps):
                    file.unlink()

    def add(self, logp_train: Sequence[np.ndarray], logp_sampler: Sequence[np.ndarray], step: int) -> dict[str, float]:
        """Take a step's sequences, and return its metrics. They are of the raw weights, before any clipping."""
        paired, self._step = paired_of(logp_train, logp_sampler, self._is_control), step
        for index in paired.first_tokens(np.random.default_rng(step).permutation(len(logp_train)), self._most):
            row = {self._names[0]: logp_train[index], self._names[1]: logp_sampler[index], "step": step}
            self._lines.append(orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE))
        totals = diagnostics.totals_of(paired, 2.0)
        estimates = diagnostics.estimates(totals)
        metrics = {f"mismatch_{name}": estimates[name].value for name in _LOGGED}
        if totals.missing_tokens:
            metrics["mismatch_missing_tokens"] = totals.missing_tokens
        return metrics

    def flush(self) -> None:
        """Write the steps since the last call. It goes before each checkpoint."""
        if self._lines:
            with storage.writing(self.folder):
                self.folder.mkdir(exist_ok=True)
            storage.write_atomically(self.folder / f"to-step-{self._step:012}.jsonl", b"".join(self._lines))
            self._lines = []
