"""The supervised learner: Adam on the weighted loss, with validation, learning-rate decay and early stopping."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import nn

from offbeat import storage
from offbeat.cloning.config import SupervisedConfig
from offbeat.cloning.epoch import LossFunction, StepConfig, StepMetrics, make_batches, train_on_batches, weighted_sum
from offbeat.cloning.graphed_steps import FixedShapeLosses, GraphedSteps
from offbeat.policies.torch_utils import adam_state, copy_into, restore_adam, to_numpy
from offbeat.ranks import ALONE, Ranks
from offbeat.seeds import Stream, generator
from offbeat.storage import Tensors
from offbeat.training.followers import check_same_weights

MIN_IMPROVEMENT = 1e-3
VALIDATIONS_PER_HALVING = 3
_EARLY_STOPPING_KEYS = {
    "best_loss": "plateau.best",
    "best_step": "plateau.best_step",
    "reference_loss": "plateau.mark",
    "bad_validations": "plateau.stale_rounds",
    "learning_rate_factor": "plateau.rate_factor",
}
"""The key of each field of `EarlyStopping` in a checkpoint."""


@dataclass(frozen=True)
class SupervisedTask:
    """A network, its loss, and the examples to fit, which are known only by index."""

    module: nn.Module
    compute_losses: LossFunction
    weights: np.ndarray
    """The weight of each example."""
    train: np.ndarray
    """The indices of the training examples."""
    validation: np.ndarray
    """The indices of the validation examples."""
    validation_batch_size: int
    lengths: np.ndarray | None = None
    """The length of each example, if those of similar length should share a batch."""
    learning_rate_factors: Mapping[str, float] = field(default_factory=dict)
    """By parameter name. The default is 1."""
    lower_bounds: Mapping[str, float] = field(default_factory=dict)
    """By parameter name: the value to clamp it to after each step."""
    transitions_per_example: float = 1.0
    """The mean length, if an example is a BPTT chunk. Batch sizes are divided by it."""
    refresh_hidden_states: Callable[[], None] = lambda: None
    """Called before training and before each validation."""
    fixed_shapes: FixedShapeLosses | None = None
    """`compute_losses` in two parts, where its shapes depend on the number of examples alone."""


@dataclass(frozen=True)
class EarlyStopping:
    """Tracks the best loss and the validations since it last improved, and halves the learning rate on a plateau."""

    best_loss: float = math.inf
    best_step: int = 0
    reference_loss: float = math.inf
    """The loss at its last improvement of more than `MIN_IMPROVEMENT`."""
    bad_validations: int = 0
    """The number of validations since that improvement."""
    learning_rate_factor: float = 1.0

    def updated(self, loss: float, step: int) -> "EarlyStopping":
        state = replace(self, best_loss=loss, best_step=step) if loss < self.best_loss else self
        if loss < self.reference_loss - MIN_IMPROVEMENT:
            return replace(state, reference_loss=loss, bad_validations=0)

        state = replace(state, bad_validations=self.bad_validations + 1)
        if state.bad_validations % VALIDATIONS_PER_HALVING == 0:
            return replace(state, learning_rate_factor=self.learning_rate_factor / 2)
        return state

    def tensors(self) -> Tensors:
        return {key: np.array(getattr(self, name)) for name, key in _EARLY_STOPPING_KEYS.items()}

    @staticmethod
    def from_tensors(saved: Tensors) -> "EarlyStopping":
        return EarlyStopping(**{name: saved[key].item() for name, key in _EARLY_STOPPING_KEYS.items()})


class Learner:
    """Trains a task's module, and keeps its best weights. It continues from `saved`, an earlier `state()`, if given."""

    def __init__(
        self, config: SupervisedConfig, task: SupervisedTask, saved: Tensors | None, ranks: Ranks = ALONE
    ) -> None:
        self._config, self._task, self._ranks = config, task, ranks
        self.parameters = {
            name: parameter for name, parameter in task.module.named_parameters() if parameter.requires_grad
        }
        self._optimiser = _make_optimiser(self.parameters, task.learning_rate_factors)
        self.steps = 0
        self.early_stopping = EarlyStopping()
        self.best_weights = to_numpy(self.parameters, copy=True)
        """The weights with the lowest validation loss, or the latest if there is no validation data."""
        if saved:
            self._restore(saved)
        check_same_weights(self.best_weights, ranks)

        microbatch = config.microbatch or config.effective_batch
        self._step_config = StepConfig(
            effective_batch=max(1, round(config.effective_batch / task.transitions_per_example)),
            microbatch=max(1, round(microbatch / task.transitions_per_example)),
            max_grad_norm=config.max_grad_norm,
            loss_denominator=config.loss_denominator,
        )
        self._graphed_steps = None
        if task.fixed_shapes is not None and microbatch == config.effective_batch:
            bounds = [(self.parameters[name], bound) for name, bound in task.lower_bounds.items()]
            self._graphed_steps = GraphedSteps(self._optimiser, task.fixed_shapes, bounds, self._step_config, ranks)
        self._steps_per_epoch = math.ceil(len(task.train) / self._step_config.effective_batch)
        self._batches = self._batches_from(self.steps)
        task.refresh_hidden_states()

    def state(self) -> Tensors:
        return {
            "steps": np.array(self.steps),
            **self.early_stopping.tensors(),
            **storage.with_prefix("weights.", to_numpy(self.parameters)),
            **storage.with_prefix("best.", self.best_weights),
            **storage.with_prefix("adam.", adam_state(self._optimiser)),
        }

    def update(self, steps: int) -> dict[str, float]:
        """Take `steps` optimiser steps, then validate. The losses in the returned metrics are weighted means."""
        metrics = self._train(steps)
        self._task.refresh_hidden_states()
        has_validation_data = len(self._task.validation) > 0
        if has_validation_data:
            metrics["validation_loss"] = self._validation_loss()

        monitored_loss = metrics.get("validation_loss", metrics.get("train_loss", math.inf))
        self.early_stopping = self.early_stopping.updated(monitored_loss, self.steps)
        if self.early_stopping.best_step == self.steps or not has_validation_data:
            self.best_weights = to_numpy(self.parameters, copy=True)
        return metrics

    def _restore(self, saved: Tensors) -> None:
        self.steps = int(saved["steps"])
        self.early_stopping = EarlyStopping.from_tensors(saved)
        self.best_weights = storage.without_prefix("best.", saved)
        copy_into(self.parameters, storage.without_prefix("weights.", saved))
        restore_adam(self._optimiser, storage.without_prefix("adam.", saved))

    def _train(self, steps: int) -> dict[str, float]:
        task, step_config = self._task, self._step_config
        learning_rate = self._config.learning_rate * self.early_stopping.learning_rate_factor
        batches = list(itertools.islice(self._batches, steps))
        total_loss, gradient_norms = 0.0, []
        for step in self._take_steps(batches, learning_rate):
            total_loss += step["weighted_ce"] * step_config.denominator(step["examples"])
            gradient_norms.append(step["gradient_norm"])
        self.steps += steps

        metrics = {
            "passes": self.steps / self._steps_per_epoch,
            "learning_rate": learning_rate,
            "gradient_norm": float(np.mean(gradient_norms)),
        }
        if total_weight := float(task.weights[np.concatenate(batches)].sum()):
            metrics["train_loss"] = total_loss / total_weight
        return metrics

    def _take_steps(self, batches: list[np.ndarray], learning_rate: float) -> Iterator[StepMetrics]:
        task, optimiser = self._task, self._optimiser
        if self._graphed_steps is not None:
            task.module.train()
            yield from self._graphed_steps.train(task.weights, batches, learning_rate)
            return
        for group in optimiser.param_groups:
            group["lr"] = learning_rate * group["factor"]
        for step in train_on_batches(
            task.module, optimiser, task.compute_losses, task.weights, batches, self._step_config, self._ranks
        ):
            for name, lower_bound in task.lower_bounds.items():
                self.parameters[name].data.clamp_(min=lower_bound)
            yield step

    def _batches_from(self, step: int) -> Iterator[np.ndarray]:
        """Endless batches of indices. Each depends only on the seed and its step, so a resumed run gets the same."""
        train = self._task.train
        lengths = None if self._task.lengths is None else self._task.lengths[train]
        first_epoch, first_batch = divmod(step, self._steps_per_epoch)
        for epoch in itertools.count(first_epoch):
            rng = generator(self._config.seed, Stream.MINIBATCHES, epoch)
            for batch in make_batches(len(train), self._step_config.effective_batch, rng, lengths)[first_batch:]:
                yield train[batch]
            first_batch = 0

    @torch.no_grad()
    def _validation_loss(self) -> float:
        task = self._task
        batch_size = task.validation_batch_size
        batches = np.split(task.validation, range(batch_size, len(task.validation), batch_size))
        own = batches[self._ranks.index :: self._ranks.count]
        total_loss = sum(weighted_sum(task.compute_losses(batch), task.weights[batch]).item() for batch in own)
        return float(self._ranks.sum(total_loss)) / float(task.weights[task.validation].sum())


def _make_optimiser(parameters: dict[str, nn.Parameter], factors: Mapping[str, float]) -> torch.optim.Adam:
    """Adam, with a parameter group for each learning-rate factor. Checkpoints rely on the order of the groups."""
    by_factor: dict[float, list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        by_factor.setdefault(factors.get(name, 1.0), []).append(parameter)
    groups = [{"params": by_factor[factor], "factor": factor} for factor in sorted(by_factor)]
    device = next(iter(parameters.values())).device
    return torch.optim.Adam(groups, fused=device.type in ("cpu", "cuda"))
