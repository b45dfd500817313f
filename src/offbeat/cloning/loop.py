"""The cloning loop: rounds of training and validation, until the loss stops falling."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from offbeat import storage
from offbeat.cloning.config import EpochConfig
from offbeat.cloning.learner import Learner, SupervisedTask
from offbeat.envs.sources import EnvSource
from offbeat.errors import InputError
from offbeat.runs.folder import RunFolder
from offbeat.runs.journal import Journal, Watch
from offbeat.runs.result import Result
from offbeat.seeds import Stream, env_seed
from offbeat.storage import Tensors


@dataclass(frozen=True)
class Course:
    """A lesson, and what its kind of policy does with the learner's best weights."""

    lesson: SupervisedTask
    write: Callable[[Learner, dict[str, Any]], dict[str, Any]]
    """Saves the policy with this provenance, and returns its fit, for the report."""
    source: EnvSource | None
    play: Callable[[Learner, int], float]
    """Its mean return there, on the episodes of this seed."""
    fingerprint: str
    counts: Mapping[str, int]
    constants: Tensors
    """More to keep in each checkpoint."""


def run_rounds(
    folder: RunFolder, config: EpochConfig, course: Course, checkpoint: tuple[Tensors, dict] | None, watch: Watch
) -> Result:
    total, interval = config.steps, config.validate_every
    assert total is not None and interval is not None
    tensors, saved = checkpoint or (None, {})
    if saved and saved["data"] != course.fingerprint:
        raise InputError(
            f"The data has changed since {folder.path} began. Restore it, or go on with the new data as a second "
            f"stage: offbeat clone DATA --init {folder.path}"
        )
    folder.write_settings(config, course.source)
    learner, mean_return = Learner(config, course.lesson, tensors), saved.get("mean_return")
    is_validated = len(course.lesson.validation) > 0
    if total > saved.get("total", total):  # whoever asks for more steps wants another try at the plateau
        learner.plateau = replace(learner.plateau, stale_rounds=0)

    with Journal(folder, config, total, saved, watch) as journal:

        def is_over() -> bool:
            return learner.steps >= total or learner.plateau.stale_rounds >= (config.patience or math.inf)

        def save() -> None:
            header = {"data": course.fingerprint, "total": total, "mean_return": mean_return}
            journal.checkpoint(learner.state() | course.constants, header)
            best_step = learner.plateau.best_step if is_validated else None
            fit = course.write(learner, {"steps": best_step or learner.steps})
            storage.write_atomically(folder.fit, json.dumps({"best_step": best_step, **fit}).encode())

        def last_score() -> float | None:
            if not (is_over() and course.source is not None and config.eval_episodes):
                return None
            with journal.waiting("eval_seconds"):
                return course.play(learner, env_seed(config.seed, Stream.SELECTION_ENVS))

        with journal.saving(save):
            if saved and mean_return is None:
                mean_return = last_score()  # the run may have been stopped in it
            while not is_over():
                row = journal.begin_row(steps=min(interval, total - learner.steps))
                with journal.timing("update_seconds"):
                    row |= learner.update(row["steps"] - learner.steps)
                mean_return = None
                with journal.ending(row):
                    if (mean_return := last_score()) is not None:
                        row["mean_return"] = mean_return
                if not journal.goes_on(row):
                    break
    details = {"validation_loss": learner.plateau.best if is_validated else None, **course.counts}
    return Result(folder.path, journal.steps, mean_return, details=details)
