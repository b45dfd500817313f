"""Auditing a language model's run as it goes: its mismatch is logged, and a bug sounds an alarm."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from offbeat.auditing.logbook import MismatchLog, paired_of
from offbeat.errors import RunError, notify
from offbeat.mismatch import diagnostics
from offbeat.mismatch.causes import BUGS, Verdict, diagnose

TOKENS_A_WINDOW = 1000
WINDOWS_TO_STOP = 3


class Watchdog:
    """`saved` is what `flush` returned at the checkpoint of `steps`."""

    def __init__(self, folder: Path, saved: Mapping[str, Any] | None, steps: int) -> None:
        self._log, self._strikes = MismatchLog(folder, steps), Counter[str](saved or {})
        self._window: list[tuple[np.ndarray, np.ndarray]] = []
        self._alarm: Verdict | None = None
        self._told: set[str] = set()

    def add(self, logp_train: Sequence[np.ndarray], logp_sampler: Sequence[np.ndarray], step: int) -> dict[str, float]:
        self._window += zip(logp_train, logp_sampler, strict=True)
        if sum(len(own) for own, _ in self._window) >= TOKENS_A_WINDOW:
            self._judge_window()
        return self._log.add(logp_train, logp_sampler, step)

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
            raise RunError(
                f"{told} `offbeat audit {self._log.folder.parent}` shows more; --no-stop-on-bug goes on anyway."
            )
        if verdict.cause not in self._told:
            notify(told)
        self._told.add(verdict.cause)

    def flush(self) -> dict[str, int]:
        """Returns the state to keep in the checkpoint that follows."""
        self._log.flush()
        return dict(self._strikes)

    def _judge_window(self) -> None:
        paired, self._window = paired_of(*zip(*self._window, strict=True)), []
        totals = diagnostics.totals_of(paired, 2.0)
        verdict = diagnose(paired, totals, diagnostics.estimates(totals))
        if verdict.cause in BUGS:
            self._strikes[verdict.cause] += 1
            if self._strikes[verdict.cause] >= WINDOWS_TO_STOP:
                self._strikes[verdict.cause], self._alarm = 0, verdict
