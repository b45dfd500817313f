"""Watches the mismatch during training: logs it at every step, and raises an alarm if it shows a bug."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import orjson

from offbeat import storage
from offbeat.auditing import fields
from offbeat.errors import RunError, notify
from offbeat.mismatch import diagnostics
from offbeat.mismatch.diagnosis import diagnose
from offbeat.mismatch.findings import Finding
from offbeat.mismatch.paired import PairedLogprobs

SAVED_TOKENS_PER_STEP = 4096
SAVED_ACTIONS_PER_STEP = 256
LOGGED_ESTIMATES = ("k1", "k3", "mean_weight", "token_ess", "sequence_ess")

TOKENS_PER_WINDOW = 1000
WINDOWS_TO_ALARM = 3
# Older windows are forgotten, or rare false positives would add up and stop any long run.
RECENT_WINDOWS = 10


def mismatch_metrics(paired: PairedLogprobs) -> dict[str, float]:
    """The estimates that a run logs. They are of the raw weights, before any truncation."""
    sums = diagnostics.compute_sums(paired)
    estimates = diagnostics.compute_estimates(sums)
    metrics = {f"mismatch_{name}": estimates[name].value for name in LOGGED_ESTIMATES}
    if sums.missing_tokens:
        metrics["mismatch_missing_tokens"] = sums.missing_tokens
    return metrics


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
        """Record a step's sequences, and return its `mismatch_metrics`."""
        self._step = step
        paired = PairedLogprobs.from_sequences(logp_train, logp_sampler, is_control=self._is_control)

        trainer_field, sampler_field = self._field_names
        shuffled = np.random.default_rng(step).permutation(len(logp_train))
        for index in paired.limit_to_tokens(shuffled, self._token_budget):
            row = {trainer_field: logp_train[index], sampler_field: logp_sampler[index], "step": step}
            self._pending_lines.append(orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE))

        return mismatch_metrics(paired)

    def flush(self) -> None:
        """Write the sequences recorded since the last call. Call it before each checkpoint."""
        if not self._pending_lines:
            return
        with storage.writing(self.folder):
            self.folder.mkdir(exist_ok=True)
        storage.write_atomically(self.folder / f"to-step-{self._step:012}.jsonl", b"".join(self._pending_lines))
        self._pending_lines = []


class MismatchMonitor:
    """Logs a language model's mismatch, and diagnoses each window of tokens. A bug that recurs raises an alarm.

    To resume, pass as `state` what `flush` returned for the checkpoint at `steps`.
    """

    def __init__(self, folder: Path, state: Mapping[str, int] | Sequence[str | None] | None, steps: int) -> None:
        self._log = MismatchLog(folder, steps)
        # Format 1 kept a count for each bug, with no ages, so those count as the latest windows.
        bugs = Counter(state).elements() if isinstance(state, Mapping) else state or ()
        self._recent_bugs = deque[str | None](bugs, RECENT_WINDOWS)
        """For each recent window, oldest first, the bugs that it showed or None."""
        self._window_train: list[np.ndarray] = []
        self._window_sampler: list[np.ndarray] = []
        self._alarm: Finding | None = None
        self._reported_causes: set[str] = set()

    def add(self, logp_train: Sequence[np.ndarray], logp_sampler: Sequence[np.ndarray], step: int) -> dict[str, float]:
        """Record a step's sequences, and return its mismatch metrics."""
        self._window_train.extend(logp_train)
        self._window_sampler.extend(logp_sampler)
        if sum(map(len, self._window_train)) >= TOKENS_PER_WINDOW:
            self._diagnose_window()
        return self._log.add(logp_train, logp_sampler, step)

    def report_bug(self, *, stop: bool) -> None:
        """Report the pending alarm, if any: as a RunError if `stop`, else as a notice, once for each cause."""
        bug, self._alarm = self._alarm, None
        if bug is None:
            return
        message = alarm_message(bug)
        if stop:
            run = self._log.folder.parent
            raise RunError(f"{message} `offbeat audit {run}` shows more; --no-stop-on-bug goes on anyway.")
        if bug.cause not in self._reported_causes:
            notify(message)
        self._reported_causes.add(bug.cause)

    def flush(self) -> list[str | None]:
        """Write out the log, and return the state to keep in the checkpoint that follows."""
        self._log.flush()
        return list(self._recent_bugs)

    def _diagnose_window(self) -> None:
        paired = PairedLogprobs.from_sequences(self._window_train, self._window_sampler)
        self._window_train, self._window_sampler = [], []
        sums = diagnostics.compute_sums(paired)
        verdict = diagnose(paired, sums, diagnostics.compute_estimates(sums))

        self._alarm = count_window(self._recent_bugs, verdict.bugs) or self._alarm


def count_window(recent_bugs: deque[str | None], bugs: Sequence[Finding]) -> Finding | None:
    """Append a window's bugs, as causes joined by spaces. If one has recurred enough, forget all and return it."""
    recent_bugs.append(" ".join(bug.cause for bug in bugs) or None)
    counts = Counter(cause for causes in recent_bugs for cause in (causes or "").split())
    alarm = next((bug for bug in bugs if counts[bug.cause] >= WINDOWS_TO_ALARM), None)
    if alarm is not None:
        recent_bugs.clear()
    return alarm


def alarm_message(bug: Finding) -> str:
    return (
        f"{WINDOWS_TO_ALARM} separate windows of log-probabilities, among the last {RECENT_WINDOWS}, show a bug "
        f"({bug.cause}), which no importance weight repairs. {bug.summary} {' '.join(bug.evidence)} {bug.remedy}"
    )
