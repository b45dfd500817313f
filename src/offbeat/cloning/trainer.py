"""The supervised training loop, for control policies and language models: train and validate until early stopping."""

import json
from collections.abc import Generator
from dataclasses import replace
from typing import Any, Protocol

from offbeat import storage
from offbeat.cloning.config import SupervisedConfig
from offbeat.cloning.learner import Learner, SupervisedTask
from offbeat.envs.sources import EnvSource
from offbeat.runs.folder import Checkpoint
from offbeat.runs.metrics import Metrics
from offbeat.runs.result import Result
from offbeat.seeds import Stream, env_seed
from offbeat.storage import Tensors
from offbeat.training.trainer import EvalResult, RunContext, Schedule


class ClonedModel(Protocol):
    """The network that is trained, with its data. Its methods use the learner's best weights so far."""

    task: SupervisedTask
    data_fingerprint: str
    data_counts: dict[str, int]
    constants: Tensors
    """What the checkpoint must keep besides the learner's state."""

    def save_policy(self, learner: Learner, steps: int) -> dict[str, Any]:
        """Write the policy file, marked as trained for `steps` steps. Return its fit to the data, for the report."""

    def mean_return(self, learner: Learner, source: EnvSource, episodes: int, seed: int) -> float: ...


class CloningTrainer:
    """A `Trainer` that logs after each validation. Given an environment, it evaluates the policy once, at the end."""

    def __init__(
        self,
        config: SupervisedConfig,
        model: ClonedModel,
        source: EnvSource | None,
        context: RunContext,
        checkpoint: Checkpoint | None,
    ) -> None:
        tensors, header = checkpoint or (None, {})
        self._config, self._model, self._source, self._context = config, model, source, context
        self.schedule = Schedule(total_steps=config.steps, eval_at_end=source is not None and config.eval_episodes > 0)
        self._learner = Learner(config, model.task, tensors, context.ranks)
        self.steps = self._learner.steps
        if config.steps > header.get("total", config.steps):  # asking for more steps resets the patience
            self._learner.early_stopping = replace(self._learner.early_stopping, bad_validations=0)
        self._has_validation_data = len(model.task.validation) > 0
        self._mean_return: float | None = header.get("mean_return")
        self._metrics: Metrics = {}

    @property
    def is_finished(self) -> bool:
        patience = self._config.patience
        has_stopped_early = patience is not None and self._learner.early_stopping.bad_validations >= patience
        return self.steps >= self._config.steps or has_stopped_early

    def train(self) -> Generator[None]:
        while not self.is_finished:
            steps = min(self._config.validate_every, self._config.steps - self.steps)
            with self._context.updating():
                self._metrics = self._learner.update(steps)
                self.steps += steps
                self._mean_return = None
            yield

    def metrics(self) -> Metrics:
        return self._metrics

    def evaluate(self) -> EvalResult:
        assert self._source is not None  # or the schedule has no evaluation
        seed = env_seed(self._config.seed, Stream.SELECTION_ENVS)
        self._mean_return = self._model.mean_return(self._learner, self._source, self._config.eval_episodes, seed)
        return EvalResult({"mean_return": self._mean_return})

    def checkpoint(self) -> Checkpoint:
        header = {"data": self._model.data_fingerprint, "total": self._config.steps, "mean_return": self._mean_return}
        return Checkpoint(self._learner.state() | self._model.constants, header)

    def save_policy(self) -> None:
        best_step = self._learner.early_stopping.best_step if self._has_validation_data else None
        fit = self._model.save_policy(self._learner, best_step or self.steps)
        storage.write_atomically(self._context.folder.fit, json.dumps({"best_step": best_step, **fit}).encode())

    def finish(self) -> Result:
        best_loss = self._learner.early_stopping.best_loss if self._has_validation_data else None
        details = {"validation_loss": best_loss, **self._model.data_counts}
        return Result(self._context.folder.path, self.steps, self._mean_return, details=details)
