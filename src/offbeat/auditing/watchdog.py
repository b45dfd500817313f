"""Auditing a run as it goes: the mismatch at every step, the log-probabilities on disk, and an alarm for bugs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from offbeat import storage
from offbeat.errors import RunError, notify
from offbeat.mismatch import diagnostics
from offbeat.mismatch.causes import BUGS, Verdict, diagnose
from offbeat.mismatch.paired import Paired

TOKENS_A_WINDOW = 1000
WINDOWS_TO_STOP = 3
MOST_TOKENS_KEPT_A_STEP = 4096
_LOGGED = ("k1", "k3", "mean_weight", "token_ess", "sequence_ess")


def paired_of(logp_train: Sequence[np.ndarray], logp_sampler: Sequence[np.ndarray]) -> Paired:
    train, sampler = (np.concatenate(side, dtype=np.float64) for side in (logp_train, logp_sampler))
    return Paired(train, sampler, np.array([len(own) for own in logp_train]))


class Watchdog:
    """`saved` is what `flush` returned at the checkpoint of `steps`. Files from after that are of lost updates."""

    def __init__(self, folder: Path, saved: Mapping[str, Any] | None, steps: int) -> None:
        self._folder, self._strikes = folder, Counter[str](saved or {})
        self._window: list[tuple[np.ndarray, np.ndarray]] = []
        self._lines: list[bytes] = []
        self._step = steps
        self._alarm: Verdict | None = None
        with storage.writing(folder):
            for file in folder.glob("to-step-*.jsonl"):
                if (number := file.stem.removeprefix("to-step-")).isdigit() and int(number) > steps:
                    file.unlink()

    def add(self, logp_train: Sequence[np.ndarray], logp_sampler: Sequence[np.ndarray], step: int) -> dict[str, float]:
        """Take a step's sequences, and return its metrics. They are of the raw weights, before any clipping."""
        paired, pairs = paired_of(logp_train, logp_sampler), list(zip(logp_train, logp_sampler, strict=True))
        self._step = step
        for index in paired.first_tokens(np.random.default_rng(step).permutation(len(pairs)), MOST_TOKENS_KEPT_A_STEP):
            row = {"logp_train": pairs[index][0], "logp_sampler": pairs[index][1], "step": step}
            self._lines.append(orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE))
        self._window += pairs
        if sum(len(own) for own, _ in self._window) >= TOKENS_A_WINDOW:
            self._judge_window()
        estimates = diagnostics.estimates(diagnostics.totals_of(paired, 2.0))
        return {f"mismatch_{name}": estimates[name].value for name in _LOGGED}

    def sound_alarm(self, *, stops: bool) -> None:
        """If the last step made the third window with one bug. The count then starts again."""
        verdict, self._alarm = self._alarm, None
        if verdict is None:
            return
        told = (
            f"{WINDOWS_TO_STOP} separate windows of log-probabilities show a bug ({verdict.cause}), which no "
            f"importance weight repairs. {verdict.summary} {' '.join(verdict.evidence)} {verdict.remedy}"
        )
        if stops:
            raise RunError(f"{told} `offbeat audit {self._folder.parent}` shows more; --no-stop-on-bug goes on anyway.")
        notify(told)

    def flush(self) -> dict[str, int]:
        """Write the steps since the last call. Returns the state to keep in the checkpoint that follows."""
        if self._lines:
            with storage.writing(self._folder):
                self._folder.mkdir(exist_ok=True)
            storage.write_atomically(self._folder / f"to-step-{self._step:012}.jsonl", b"".join(self._lines))
            self._lines = []
        return dict(self._strikes)

    def _judge_window(self) -> None:
        paired, self._window = paired_of(*zip(*self._window, strict=True)), []
        totals = diagnostics.totals_of(paired, 2.0)
        verdict = diagnose(paired, totals, diagnostics.estimates(totals))
        if verdict.cause in BUGS:
            self._strikes[verdict.cause] += 1
            if self._strikes[verdict.cause] >= WINDOWS_TO_STOP:
                self._strikes[verdict.cause], self._alarm = 0, verdict
