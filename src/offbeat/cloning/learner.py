"""The cloning learner, for any kind of row: rounds of the weighted epoch. It touches no environment and no file."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn

from offbeat import storage
from offbeat.cloning.config import SupervisedConfig
from offbeat.cloning.descent import Batching, descend, plan_batches, weighted_sum
from offbeat.policies.tensors import adam_state, copy_into, restore_adam, to_numpy
from offbeat.seeds import Stream, generator
from offbeat.storage import Tensors

SMALLEST_PROGRESS = 1e-3
ROUNDS_BEFORE_HALVING = 3


@dataclass(frozen=True)
class SupervisedTask:
    """A network, and the rows that it is to learn from."""

    module: nn.Module
    losses_of: Callable[[np.ndarray], Tensor]
    """Each of those rows' negative log-likelihood."""
    weights: np.ndarray
    train: np.ndarray
    validation: np.ndarray
    rows_a_pass: int
    """In validation."""
    lengths: np.ndarray | None = None
    rate_factors: Mapping[str, float] = field(default_factory=dict)
    floors: Mapping[str, float] = field(default_factory=dict)
    """Both are by the parameter's name."""
    rows_a_unit: float = 1.0
    """Where the lesson's "rows" are pieces of episodes: their mean length."""
    refresh: Callable[[], None] = lambda: None
    """Called whenever a round is over, and before the first."""


@dataclass(frozen=True)
class EarlyStopping:
    """Early stopping: how long the loss has failed to fall, and what that has done to the rate."""

    best: float = math.inf
    best_step: int = 0
    mark: float = math.inf
    """The loss when it last fell by `SMALLEST_PROGRESS`."""
    stale_rounds: int = 0
    rate_factor: float = 1.0

    def after(self, loss: float, step: int) -> "EarlyStopping":
        own = replace(self, best=loss, best_step=step) if loss < self.best else self
        if loss < self.mark - SMALLEST_PROGRESS:
            return replace(own, mark=loss, stale_rounds=0)
        is_time_to_halve = (self.stale_rounds + 1) % ROUNDS_BEFORE_HALVING == 0
        return replace(
            own, stale_rounds=self.stale_rounds + 1, rate_factor=self.rate_factor / (2 if is_time_to_halve else 1)
        )


class Learner:
    """`saved` is an earlier learner's `state()`."""

    def __init__(self, config: SupervisedConfig, lesson: SupervisedTask, saved: Tensors | None) -> None:
        self._config = config
        size, microbatch = (
            max(1, round(rows / lesson.rows_a_unit))
            for rows in (config.effective_batch, config.microbatch or config.effective_batch)
        )
        self._lesson = lesson
        self.trained = {name: own for name, own in lesson.module.named_parameters() if own.requires_grad}
        factors = {name: lesson.rate_factors.get(name, 1.0) for name in self.trained}
        groups = [
            {"params": [own for name, own in self.trained.items() if factors[name] == factor], "factor": factor}
            for factor in sorted(set(factors.values()))
        ]
        self._optimiser = torch.optim.Adam(
            groups, fused=next(iter(self.trained.values())).device.type in ("cpu", "cuda")
        )
        self.steps, self.plateau, self.best = 0, EarlyStopping(), to_numpy(self.trained, copy=True)
        if saved:
            self.steps, self.best = int(saved["steps"]), storage.without_prefix("best.", saved)
            self.plateau = EarlyStopping(
                **{name: value.item() for name, value in storage.without_prefix("plateau.", saved).items()}
            )
            copy_into(self.trained, storage.without_prefix("weights.", saved))
            restore_adam(self._optimiser, storage.without_prefix("adam.", saved))
        self._batching = Batching(size, microbatch, config.max_grad_norm, config.loss_denominator)
        self._batches_an_epoch = math.ceil(len(lesson.train) / size)
        self._batches = self._endless_batches(self.steps)
        lesson.refresh()

    def state(self) -> Tensors:
        return {
            "steps": np.array(self.steps),
            **storage.with_prefix("plateau.", {name: np.array(value) for name, value in asdict(self.plateau).items()}),
            **storage.with_prefix("weights.", to_numpy(self.trained)),
            **storage.with_prefix("best.", self.best),
            **storage.with_prefix("adam.", adam_state(self._optimiser)),
        }

    def update(self, steps: int) -> dict[str, float]:
        """One round: `steps` optimiser steps, then the validation loss. Losses are means by weight."""
        lesson, rate = self._lesson, self._config.learning_rate * self.plateau.rate_factor
        for group in self._optimiser.param_groups:
            group["lr"] = rate * group["factor"]
        batches, total, norms = list(itertools.islice(self._batches, steps)), 0.0, []
        for step in descend(lesson.module, self._optimiser, lesson.losses_of, lesson.weights, batches, self._batching):
            total += step["weighted_ce"] * self._batching.denominator(step["examples"])
            norms.append(step["gradient_norm"])
            for name, floor in lesson.floors.items():
                self.trained[name].data.clamp_(min=floor)
        self.steps += steps
        lesson.refresh()
        metrics = {"passes": self.steps / self._batches_an_epoch, "learning_rate": rate}
        metrics["gradient_norm"] = float(np.mean(norms))
        if weight := float(lesson.weights[np.concatenate(batches)].sum()):
            metrics["train_loss"] = total / weight
        if len(lesson.validation):
            metrics["validation_loss"] = self._validation_loss()
        self.plateau = self.plateau.after(
            metrics.get("validation_loss", metrics.get("train_loss", math.inf)), self.steps
        )
        if self.plateau.best_step == self.steps or not len(lesson.validation):
            self.best = to_numpy(self.trained, copy=True)
        return metrics

    def _endless_batches(self, done: int) -> Iterator[np.ndarray]:
        """A function of the seed and the step alone, so a resumed run meets the same rows."""
        train, lengths = self._lesson.train, self._lesson.lengths
        first_epoch, skipped = divmod(done, self._batches_an_epoch)
        for epoch in itertools.count(first_epoch):
            rng = generator(self._config.seed, Stream.MINIBATCHES, epoch)
            size, own = self._batching.effective_batch, None if lengths is None else lengths[train]
            for batch in plan_batches(len(train), size, rng, own)[skipped:]:
                yield train[batch]
            skipped = 0

    @torch.no_grad()
    def _validation_loss(self) -> float:
        lesson, rows = self._lesson, self._lesson.validation
        parts = np.split(rows, range(lesson.rows_a_pass, len(rows), lesson.rows_a_pass))
        total = sum(weighted_sum(lesson.losses_of(part), lesson.weights[part]).item() for part in parts)
        return total / float(lesson.weights[rows].sum())
