"""The one loop around every trainer. It owns logs, evaluation, checkpoints, signals and the user's callback.

A checkpoint always follows a row of metrics at the same step, and resuming cuts `metrics.jsonl` back to that row.
So after any crash, no row is repeated and none is missing.
"""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from offbeat import storage
from offbeat.ranks import ALONE, Ranks
from offbeat.runs.config import RunConfig
from offbeat.runs.folder import RunFolder
from offbeat.runs.metrics import Metrics
from offbeat.runs.result import Result
from offbeat.training.callback import Callback, LiveRun, asks_to_stop, takes_run
from offbeat.training.followers import agree_to_save, agree_to_stop
from offbeat.training.logger import MetricsLogger
from offbeat.training.trainer import RunContext, SavablePolicy, Trainer, TrainerFactory

MAX_SHARE_OF_TIME_FOR_SAVING = 0.05


def run(
    make_trainer: TrainerFactory,
    folder: RunFolder,
    config: RunConfig,
    callback: Callback | None,
    show_progress: bool,
    ranks: Ranks = ALONE,
) -> Result:
    """Train from the folder's checkpoint, or from the start if it has none. However it ends, progress is saved."""
    with contextlib.ExitStack() as resources:
        context = RunContext(folder, resources, show_progress=show_progress, ranks=ranks)
        checkpoint = folder.read_checkpoint()
        header = checkpoint.header if checkpoint else {}
        trainer = make_trainer(context, checkpoint)
        del checkpoint  # it may hold a second copy of a replay buffer

        total_steps = trainer.schedule.total_steps
        logger = MetricsLogger(
            folder, header, total_steps, progress=show_progress, tensorboard=config.tensorboard, trackers=config.logger
        )
        with contextlib.closing(logger), context.interrupts.held():
            runner = _Runner(trainer, context, logger, config.checkpoint_seconds, header)
            try:
                runner.train(callback)
                runner.save()
                return trainer.finish()
            finally:
                if context.is_consistent:
                    runner.save()


def save_if_best(policy: SavablePolicy, folder: RunFolder, eval_return: float, steps: int) -> None:
    """The file holds its own score, so no crash can leave the two at odds."""
    best_return = (
        storage.load_tensors(folder.best)[1]["provenance"]["eval_return"] if folder.best.exists() else -math.inf
    )
    if eval_return >= best_return:
        policy.save(folder.best, {"steps": steps, "eval_return": eval_return})


class _Runner:
    """`header` is that of the checkpoint that the trainer continues from, or empty."""

    def __init__(
        self,
        trainer: Trainer,
        context: RunContext,
        logger: MetricsLogger,
        checkpoint_seconds: float,
        header: Mapping[str, Any],
    ) -> None:
        self._trainer, self._context, self._logger = trainer, context, logger
        self._checkpoint_seconds = checkpoint_seconds
        self._evaluated_at_step: int | None = header.get("evaluated_at")
        self._last_save_time = time.monotonic()
        self._last_save_duration = 0.0
        self._is_stopped = False

    def train(self, callback: Callback | None) -> None:
        trainer, schedule = self._trainer, self._trainer.schedule
        # One that takes the live run can add to the row. Any other finds the row and its checkpoint on the disk.
        late_callback: Any = None if callback is None or takes_run(callback) else callback
        early_callback = None if late_callback else callback
        if schedule.eval_at_start and not self._logger.has_rows:
            self._log({}, evaluate=True)

        with contextlib.closing(trainer.train()) as iterations:
            for _ in iterations:
                row = self._log_if_due(early_callback)
                self._save_if_due()
                with self._context.interrupts.allowed():
                    if callback is not None:  # the other ranks' callbacks get the same row
                        self._context.ranks.gather(row)
                    if row is not None and late_callback and asks_to_stop(late_callback(row)):
                        self._is_stopped = True
                    if agree_to_stop(self._context, wants_to=self._is_stopped):
                        return

        if schedule.eval_at_end and self._evaluated_at_step != trainer.steps:
            self._evaluate()  # the run had been stopped in its last evaluation

    def save(self) -> None:
        trainer, context, folder = self._trainer, self._context, self._context.folder
        if trainer.steps > self._logger.steps:
            self._log(trainer.metrics() or {}, evaluate=False)
        if not context.has_unsaved_changes or (context.shards is not None and not context.shards.is_gathered):
            return
        self._logger.sync()
        tensors, header = trainer.checkpoint()
        header = {**header, "kind": "checkpoint", **self._logger.state(), "evaluated_at": self._evaluated_at_step}
        storage.save_tensors(folder.checkpoint, tensors, header, backup=folder.previous_checkpoint)
        trainer.save_policy()
        context.has_unsaved_changes = False

    def _save_if_due(self) -> None:
        """A large checkpoint is saved less often than asked, to bound its share of the time. 0 seconds is always."""
        start = time.monotonic()
        interval = max(self._checkpoint_seconds, self._last_save_duration / MAX_SHARE_OF_TIME_FOR_SAVING)
        is_due = self._checkpoint_seconds == 0 or start - self._last_save_time >= interval
        if agree_to_save(self._context, wants_to=is_due and self._trainer.steps == self._logger.steps):
            self.save()
            self._last_save_time = time.monotonic()
            self._last_save_duration = self._last_save_time - start

    def _log_if_due(self, callback: Callable[..., object] | None) -> Metrics | None:
        """Return the row that was logged, if one was."""
        trainer, schedule, logger = self._trainer, self._trainer.schedule, self._logger
        if logger.has_rows and trainer.steps == logger.steps:
            return None
        is_eval_due = (schedule.eval_at_end and trainer.is_finished) or self._has_passed(schedule.eval_every)
        # A checkpoint needs a row, so one that is due brings the row forward.
        is_checkpoint_due = 0 < self._checkpoint_seconds <= logger.seconds_since_last_row
        is_at_an_end = trainer.steps == 0 or trainer.is_finished
        if not (self._has_passed(schedule.log_every) or is_eval_due or is_checkpoint_due or is_at_an_end):
            return None
        metrics = trainer.metrics()
        return None if metrics is None else self._log(metrics, evaluate=is_eval_due, callback=callback)

    def _has_passed(self, interval: int) -> bool:
        """Whether the steps have reached a new multiple of `interval` since the last row."""
        return interval > 0 and self._trainer.steps // interval > self._logger.steps // interval

    def _log(self, metrics: Metrics, *, evaluate: bool, callback: Callable[..., object] | None = None) -> Metrics:
        context, logger = self._context, self._logger
        row = {"steps": self._trainer.steps, **metrics}
        try:
            if evaluate:
                row |= self._evaluate()
            if callback is not None:
                shown = row | context.phase_seconds | {"seconds": logger.seconds}
                with context.interrupts.allowed():
                    self._is_stopped = asks_to_stop(callback(shown, LiveRun(self._trainer, context.folder.path, row)))
        finally:  # the update is kept even if its evaluation or the callback fails
            row |= {**context.phase_seconds, "seconds": logger.seconds}
            context.phase_seconds.clear()
            with context.changing_state():
                logger.write(dict(row))
        return row

    def _evaluate(self) -> Metrics:
        context, steps = self._context, self._trainer.steps
        with context.interrupts.allowed(), context.timed("eval"):
            metrics, candidate = self._trainer.evaluate()
            if candidate is not None:
                save_if_best(candidate, context.folder, metrics["eval_return"], steps)
        self._evaluated_at_step = steps
        context.has_unsaved_changes = True
        return metrics
