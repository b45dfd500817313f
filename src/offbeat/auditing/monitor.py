"""Auditing a language model's run as it goes: its mismatch is logged, and a bug sounds an alarm."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from offbeat.auditing.mismatch_log import MismatchLog, paired_of
from offbeat.errors import RunError, notify
from offbeat.mismatch import diagnostics
from offbeat.mismatch.causes import BUGS, Verdict, diagnose

TOKENS_A_WINDOW = 1000
WINDOWS_TO_STOP = 3
# Only so many of the latest count, or rare false alarms would add up and stop any long run.
RECENT_WINDOWS = 10


class MismatchMonitor:
    """`saved` is what `flush` returned at the checkpoint of `steps`."""

    def __init__(self, folder: Path, saved: Mapping[str, int] | Sequence[str | None] | None, steps: int) -> None:
        self._log = MismatchLog(folder, steps)
        # Format 1 kept a count for each bug, with no ages, so those count as the latest windows.
        bugs = Counter(saved).elements() if isinstance(saved, Mapping) else saved or ()
        self._recent_bugs = deque[str | None](bugs, RECENT_WINDOWS)
        """For each recent window, oldest first, the bug that it showed or None."""
        self._window: list[tuple[np.ndarray, np.ndarray]] = []
        self._alarm: Verdict | None = None
        self._told: set[str] = set()

    def add(self, logp_train: Sequence[np.ndarray], logp_sampler: Sequence[np.ndarray], step: int) -> dict[str, float]:
        self._window += zip(logp_train, logp_sampler, strict=True)
        if sum(len(own) for own, _ in self._window) >= TOKENS_A_WINDOW:
            self._judge_window()
        return self._log.add(logp_train, logp_sampler, step)

    def report_bug(self, *, stops: bool) -> None:
        """If the last step made the third recent window with one bug. The count then starts again."""
        verdict, self._alarm = self._alarm, None
        if verdict is None:
            return
        told = (
            f"{WINDOWS_TO_STOP} separate windows of log-probabilities, among the last {RECENT_WINDOWS}, show a bug "
            f"({verdict.cause}), which no importance weight repairs. {verdict.summary} {' '.join(verdict.evidence)} "
            f"{verdict.remedy}"
        )
        if stops:
            raise RunError(
                f"{told} `offbeat audit {self._log.folder.parent}` shows more; --no-stop-on-bug goes on anyway."
            )
        if verdict.cause not in self._told:
            notify(told)
        self._told.add(verdict.cause)

    def flush(self) -> list[str | None]:
        """Returns the state to keep in the checkpoint that follows."""
        self._log.flush()
        return list(self._recent_bugs)

    def _judge_window(self) -> None:
        paired, self._window = paired_of(*zip(*self._window, strict=True)), []
        totals = diagnostics.totals_of(paired, 2.0)
        verdict = diagnose(paired, totals, diagnostics.estimates(totals))
        self._recent_bugs.append(verdict.cause if verdict.cause in BUGS else None)
        if self._recent_bugs.count(verdict.cause) >= WINDOWS_TO_STOP:
            self._recent_bugs.clear()
            self._alarm = verdict
