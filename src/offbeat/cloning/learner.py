"""The cloning learner for control: rows in, metrics out. It touches no environment and no file."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offbeat import storage
from offbeat.cloning.config import CloneConfig
from offbeat.cloning.descent import Batching, descend, plan_batches, weighted_sum
from offbeat.cloning.rows import Rows
from offbeat.policies.modules import ActorCritic, usable_device
from offbeat.policies.policy import Policy
from offbeat.policies.spec import LOG_STD, PolicySpec, initial_weights, with_actions_mapped
from offbeat.seeds import Stream, generator
from offbeat.storage import Tensors

# A teacher with no noise would drive the deviation, and the loss with it, down for ever.
LOWEST_LOG_STD = -5.0
# Adam moves a parameter by about its rate, and the log deviation has several units to go.
LOG_STD_RATE_FACTOR = 3.0
SMALLEST_PROGRESS = 1e-3
ROUNDS_BEFORE_HALVING = 3
_ROWS_A_PASS = 8192


@dataclass(frozen=True)
class Plateau:
    """Early stopping: how long the loss has failed to fall, and what that has done to the rate."""

    best: float = math.inf
    best_step: int = 0
    mark: float = math.inf
    """The loss when it last fell by `SMALLEST_PROGRESS`."""
    stale_rounds: int = 0
    rate_factor: float = 1.0

    def after(self, loss: float, step: int) -> "Plateau":
        own = replace(self, best=loss, best_step=step) if loss < self.best else self
        if loss < self.mark - SMALLEST_PROGRESS:
            return replace(own, mark=loss, stale_rounds=0)
        halves = (self.stale_rounds + 1) % ROUNDS_BEFORE_HALVING == 0
        return replace(own, stale_rounds=self.stale_rounds + 1, rate_factor=self.rate_factor / (2 if halves else 1))


class Learner:
    """`saved` is an earlier learner's `state()`; without one, it goes on from `start`, if that is given."""

    def __init__(
        self, config: CloneConfig, spec: PolicySpec, rows: Rows, start: Policy | None, saved: Tensors | None
    ) -> None:
        self.config, self.spec, self.rows = config, spec, rows
        self._device = usable_device(config.device)
        self._features, self._actions = (torch.from_numpy(x).to(self._device) for x in (rows.features, rows.actions))
        self._model = ActorCritic(spec, storage.under("weights.", saved) if saved else self._first(start))
        actor = self._model.to(self._device).actor
        groups: list[dict[str, Any]] = [{"params": actor.layers.parameters()}, {"params": [actor.log_std]}]
        self._optimiser = torch.optim.Adam(groups, fused=self._device.type in ("cpu", "cuda"))
        self.steps, self.plateau, self._best = 0, Plateau(), self._model.weights()
        if saved:
            self._restore(saved)
        size = config.effective_batch
        self._batching = Batching(size, config.microbatch or size, config.max_grad_norm, config.loss_denominator)
        self._batches = self._endless_batches(self.steps)

    def policy(self, metadata: Mapping[str, Any] | None = None) -> Policy:
        """With the best weights so far."""
        weights = with_actions_mapped(self.spec, self._best, self.rows.action_scale, self.rows.action_centre)
        return Policy(self.spec, weights, self.rows.normaliser, value_scale=None, metadata=metadata)

    def state(self) -> Tensors:
        moments = self._optimiser.state_dict()["state"]
        return {
            "steps": np.array(self.steps),
            **storage.prefixed("plateau.", {name: np.array(value) for name, value in asdict(self.plateau).items()}),
            **storage.prefixed("weights.", self._model.weights()),
            **storage.prefixed("best.", self._best),
            **{f"adam.{index}.{key}": own[key].cpu().numpy() for index, own in moments.items() for key in own},
            **storage.prefixed("normaliser.", self.rows.normaliser.tensors() if self.rows.normaliser else {}),
        }

    def learn(self, steps: int) -> dict[str, float]:
        """One round: `steps` optimiser steps, then the validation loss. Losses are means by weight."""
        rate = self.config.learning_rate * self.plateau.rate_factor
        for group, factor in zip(self._optimiser.param_groups, (1, LOG_STD_RATE_FACTOR), strict=True):
            group["lr"] = rate * factor
        batches, weights = list(itertools.islice(self._batches, steps)), self.rows.weights
        total, norms = 0.0, []
        for step in descend(self._model.actor, self._optimiser, self._losses, weights, batches, self._batching):
            total += step["weighted_ce"] * self._batching.denominator(step["examples"])
            norms.append(step["gradient_norm"])
            self._model.actor.log_std.data.clamp_(min=LOWEST_LOG_STD)
        self.steps += steps
        metrics = {"passes": self.steps / self._batches_an_epoch, "learning_rate": rate}
        metrics["gradient_norm"] = float(np.mean(norms))
        if weight := float(weights[np.concatenate(batches)].sum()):
            metrics["train_loss"] = total / weight
        if len(self.rows.validation):
            metrics["validation_loss"] = self._loss_of(self.rows.validation)
        self.plateau = self.plateau.after(
            metrics.get("validation_loss", metrics.get("train_loss", math.inf)), self.steps
        )
        if self.plateau.best_step == self.steps or not len(self.rows.validation):
            self._best = self._model.weights()
        return metrics

    @property
    def _batches_an_epoch(self) -> int:
        return math.ceil(len(self.rows.train) / self.config.effective_batch)

    def _endless_batches(self, done: int) -> Iterator[np.ndarray]:
        """A function of the seed and the step alone, so a resumed run meets the same rows."""
        first_epoch, skipped = divmod(done, self._batches_an_epoch)
        for epoch in itertools.count(first_epoch):
            rng = generator(self.config.seed, Stream.MINIBATCHES, epoch)
            for batch in plan_batches(len(self.rows.train), self.config.effective_batch, rng)[skipped:]:
                yield self.rows.train[batch]
            skipped = 0

    def _losses(self, rows: np.ndarray) -> Tensor:
        index = torch.from_numpy(rows).to(self._device)
        features, actions = self._features.index_select(0, index), self._actions.index_select(0, index)
        clipped = None if self.rows.clipped is None else torch.from_numpy(self.rows.clipped[rows]).to(self._device)
        return -self._model.actor.distribution(features).log_prob(actions, clipped)

    @torch.no_grad()
    def _loss_of(self, rows: np.ndarray) -> float:
        parts = np.split(rows, range(_ROWS_A_PASS, len(rows), _ROWS_A_PASS))
        total = sum(weighted_sum(self._losses(part), self.rows.weights[part]).item() for part in parts)
        return total / float(self.rows.weights[rows].sum())

    def _first(self, start: Policy | None) -> Tensors:
        rng = generator(self.config.seed, Stream.WEIGHTS)
        fresh = initial_weights(self.spec, rng, actor_gain=0.01, critic_gain=1.0, log_std=0.0)
        if start is None:
            return fresh
        scale, centre = self.rows.action_scale, self.rows.action_centre
        weights = with_actions_mapped(self.spec, start.weights, 1 / scale, -centre / scale)
        weights[LOG_STD] = weights[LOG_STD].clip(LOWEST_LOG_STD, None)
        return fresh | {name: values for name, values in weights.items() if name.startswith("actor.")}

    def _restore(self, saved: Tensors) -> None:
        self.steps, self._best = int(saved["steps"]), storage.under("best.", saved)
        self.plateau = Plateau(**{name: value.item() for name, value in storage.under("plateau.", saved).items()})
        moments: dict[int, dict[str, Tensor]] = {}
        for name, values in storage.under("adam.", saved).items():
            index, key = name.split(".")
            moments.setdefault(int(index), {})[key] = torch.tensor(values)
        self._optimiser.load_state_dict({**self._optimiser.state_dict(), "state": moments})
