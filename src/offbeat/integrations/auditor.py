"""`RunAuditor`: what every hook does with the log-probabilities that it gets."""

import os
from collections import deque
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from offbeat import settings
from offbeat.auditing.dumps import Dump, dump_from_arrays
from offbeat.auditing.monitor import LOGGED_ESTIMATES, RECENT_WINDOWS, alarm_message, count_window
from offbeat.auditing.recorder import Recorder, Row
from offbeat.errors import InputError, RunError, notify
from offbeat.mismatch import diagnostics
from offbeat.mismatch.diagnosis import diagnose
from offbeat.mismatch.findings import Finding
from offbeat.mismatch.staleness import find_stale_weights, logit_gaps

OnBug = Literal["warn", "stop"]

TOKENS_PER_WINDOW = 1500
# A sound sampler may sync only now and then, and its gap creeps up as the policy changes.
_MIN_STEPS_FOR_STALE = 16
_MIN_STALE_GROWTH = 3.0
_MAX_HISTORY = 4096


class RunAuditor:
    """Records each batch, measures each step, and diagnoses each window of tokens. A bug that recurs is an alarm."""

    def __init__(self, folder: str | os.PathLike, on_bug: OnBug, max_sequences: int | None) -> None:
        self._stops = settings.convert("on_bug", on_bug, OnBug, {}) == "stop"
        self._recorder = Recorder(folder, max_sequences=max_sequences)
        self._step_rows: list[Row] = []
        self._window_rows: list[Row] = []
        self._history = np.empty((3, 0))
        """The step, the gap and the weight version of some of the sequences so far."""
        self._recent_bugs = deque[str | None](maxlen=RECENT_WINDOWS)
        self._reported_topics: set[str] = set()
        self.reason_to_stop: str | None = None

    def add(self, **batch: Any) -> None:
        """Take the arguments of `Recorder.add`."""
        rows = [row for row in self._recorder.select_rows(batch) if len(row["logp_train"])]
        for row in rows:
            if "mask" in row:  # a tool's output or a user's reply ends a turn
                row["turn"] = (np.diff(row["mask"], prepend=0) > 0).cumsum().clip(1) - 1
        self._step_rows += rows
        try:
            self._recorder.write(rows)
        except RunError as error:  # a full disk is no reason to end someone's run
            self._warn_once("writing", f"{error} The audit goes on, without recording what it cannot write.")

    def end_step(self) -> dict[str, float]:
        """The metrics of the batches since the last call. They include the verdict whenever a window is full."""
        rows, self._step_rows = self._step_rows, []
        if not rows:
            return {}
        try:
            dump = _as_dump(rows)
        except InputError as error:  # values that are no log-probabilities
            self._raise_alarm("unknown", f"The audit cannot read this trainer's values. {error}")
            return {}
        sums = diagnostics.compute_sums(dump.paired)
        estimates = diagnostics.compute_estimates(sums)
        metrics = {name: estimates[name].value for name in LOGGED_ESTIMATES} | {"missing_tokens": sums.missing_tokens}

        history = [[row["step"] for row in rows], logit_gaps(sums), [_version(row) for row in rows]]
        self._history = np.concatenate([self._history, np.array(history, float)[:, :16]], axis=1)
        if self._history.shape[1] > _MAX_HISTORY:  # the older, the more thinned
            self._history = self._history[:, ::2]

        self._window_rows += rows
        if sum(len(row["logp_train"]) for row in self._window_rows) >= TOKENS_PER_WINDOW:
            findings = self._diagnose_window()
            metrics["is_bug"] = float(any(finding.is_bug for finding in findings))
            metrics |= {f"cause/{finding.cause}": finding.share for finding in findings}
        return {f"offbeat/{name}": value for name, value in metrics.items()}

    def _diagnose_window(self) -> list[Finding]:
        dump, self._window_rows = _as_dump(self._window_rows), []
        sums = diagnostics.compute_sums(dump.paired)
        verdict = diagnose(dump.paired, sums, diagnostics.compute_estimates(sums), dump.rollouts)
        bugs = [replace(verdict.findings[0], is_bug=True)] if verdict.is_unexplained else verdict.bugs
        if len(np.unique(self._history[0])) >= _MIN_STEPS_FOR_STALE:
            stale = find_stale_weights(*self._history)
            bugs += [stale] if stale and stale.details["growth"] >= _MIN_STALE_GROWTH else []
        if bug := count_window(self._recent_bugs, bugs):
            self._raise_alarm(bug.cause, alarm_message(bug))
        return bugs or list(verdict.findings)

    def _raise_alarm(self, cause: str, message: str) -> None:
        message += f" `offbeat audit {self._recorder.folder}` shows more."
        # Growing updates, or a long time between syncs, also look stale.
        if self._stops and cause != "stale":
            self.reason_to_stop = message
        else:
            self._warn_once(cause, message)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._reported_topics:
            notify(message)
        self._reported_topics.add(topic)


def _version(row: Row) -> float:
    return row["version"] if isinstance(row.get("version"), int | float) else np.nan


def _as_dump(rows: list[Row]) -> Dump:
    """Without the steps, since a window is too short to show stale weights."""
    defaults = {"mask": np.ones, "turn": np.zeros}
    columns = {name: [row.get(name, make(len(row["logp_train"]))) for row in rows] for name, make in defaults.items()}
    names = ("logp_train", "logp_sampler", "tokens", "prompt_tokens")
    return dump_from_arrays(columns | {name: [row[name] for row in rows] for name in names})
