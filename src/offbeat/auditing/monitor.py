"""Watches the mismatch during training: logs it at every step, and raises an alarm if it shows a bug."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from offbeat.auditing.mismatch_log import MismatchLog
from offbeat.errors import RunError, notify
from offbeat.mismatch import diagnostics
from offbeat.mismatch.causes import BUGS, Verdict, diagnose
from offbeat.mismatch.paired import PairedLogprobs

TOKENS_PER_WINDOW = 1000
WINDOWS_TO_ALARM = 3
# Older windows are forgotten, or rare false positives would add up and stop any long run.
RECENT_WINDOWS = 10


class MismatchMonitor:
    """Logs a language model's mismatch, and diagnoses each window of tokens. A bug that recurs raises an alarm.

    To resume, pass as `state` what `flush` returned for the checkpoint at `steps`.
    """

    def __init__(self, folder: Path, state: Mapping[str, int] | Sequence[str | None] | None, steps: int) -> None:
        self._log = MismatchLog(folder, steps)
        # Format 1 kept a count for each bug, with no ages, so those count as the latest windows.
        bugs = Counter(state).elements() if isinstance(state, Mapping) else state or ()
        self._recent_bugs = deque[str | None](bugs, RECENT_WINDOWS)
        """For each recent window, oldest first, the bug that it showed or None."""
        self._window_train: list[np.ndarray] = []
        self._window_sampler: list[np.ndarray] = []
        self._alarm: Verdict | None = None
        self._reported_causes: set[str] = set()

    def add(self, logp_train: Sequence[np.ndarray], logp_sampler: Sequence[np.ndarray], step: int) -> dict[str, float]:
        """Record a step's sequences, and return its mismatch metrics."""
        self._window_train.extend(logp_train)
        self._window_sampler.extend(logp_sampler)
        if sum(map(len, self._window_train)) >= TOKENS_PER_WINDOW:
            self._diagnose_window()
        return self._log.add(logp_train, logp_sampler, step)

    def report_bug(self, *, stops: bool) -> None:
        """Report the pending alarm, if any: as a RunError if `stops`, else as a notice, once for each cause."""
        verdict, self._alarm = self._alarm, None
        if verdict is None:
            return
        message = (
            f"{WINDOWS_TO_ALARM} separate windows of log-probabilities, among the last {RECENT_WINDOWS}, show a bug "
            f"({verdict.cause}), which no importance weight repairs. {verdict.summary} {' '.join(verdict.evidence)} "
            f"{verdict.remedy}"
        )
        if stops:
            run = self._log.folder.parent
            raise RunError(f"{message} `offbeat audit {run}` shows more; --no-stop-on-bug goes on anyway.")
        if verdict.cause not in self._reported_causes:
            notify(message)
        self._reported_causes.add(verdict.cause)

    def flush(self) -> list[str | None]:
        """Write out the log, and return the state to keep in the checkpoint that follows."""
        self._log.flush()
        return list(self._recent_bugs)

    def _diagnose_window(self) -> None:
        paired = PairedLogprobs.from_sequences(self._window_train, self._window_sampler)
        self._window_train, self._window_sampler = [], []
        sums = diagnostics.compute_sums(paired)
        verdict = diagnose(paired, sums, diagnostics.compute_estimates(sums))

        self._recent_bugs.append(verdict.cause if verdict.cause in BUGS else None)
        if self._recent_bugs.count(verdict.cause) >= WINDOWS_TO_ALARM:
            self._recent_bugs.clear()
            self._alarm = verdict
