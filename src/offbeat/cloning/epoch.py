"""The weighted epoch, for callers who bring their own actor."""

import math
import numbers
import random
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offbeat import settings
from offbeat.cloning.config import Denominator
from offbeat.cloning.descent import Batching, StepRecord, descend, plan_batches
from offbeat.errors import InputError


def train_epoch(
    actor: nn.Module,
    rows: Iterable[Mapping[str, Any]],
    optimizer: torch.optim.Optimizer,
    rng: random.Random,
    *,
    effective_batch: int = 32,
    microbatch: int = 1,
    max_grad_norm: float = 1.0,
    loss_denominator: Denominator = "effective_batch",
) -> list[StepRecord]:
    """Visit each row once, and return `examples`, `weighted_ce` and `gradient_norm` for each optimiser step.

    Args:
        actor: called as `actor(list of ids, list of facing)`; returns (rows, actions) log-probabilities.
        rows: each has `ids`, `facing`, `target`, `weight` and a `split` of "train".
        optimizer: takes one step a batch.
        rng: decides the batches. Rows of similar length share one.
        effective_batch: rows in a step.
        microbatch: rows in a forward pass. It changes memory and speed, but not the gradient.
        max_grad_norm: the gradient is clipped to this, once a step.
        loss_denominator: a step's sum of weight times negative log-likelihood is divided by `effective_batch`,
            or by the rows that the batch really has (`actual_batch`).

    Raises:
        ValueError: for bad input, before any update; and for a loss, gradient or parameter that is not
            finite, with the actor at its last finite weights.
    """
    size = settings.convert("effective_batch", effective_batch, int, {"at least": 1})
    if not (isinstance(max_grad_norm, numbers.Real) and max_grad_norm > 0):
        raise InputError(f"max_grad_norm is {max_grad_norm!r}, but must be above 0. Infinity means no clipping.")
    batching = Batching(
        size,
        settings.convert("microbatch", microbatch, int, {"at least": 1, "at most": size}),
        float(max_grad_norm),
        settings.convert("loss_denominator", loss_denominator, Denominator),
    )
    listed = list(rows)
    if not listed:
        raise InputError("There are no rows to train on.")
    lengths, targets, weights = map(np.array, zip(*(_checked(*entry) for entry in enumerate(listed)), strict=True))
    if not any(parameter.requires_grad for parameter in actor.parameters()):
        raise InputError("The actor has no trainable parameter. Unfreeze some with requires_grad_().")
    highest = targets.argmax()

    def losses_of(part: np.ndarray) -> Tensor:
        logp = actor([listed[row]["ids"] for row in part], [listed[row]["facing"] for row in part])
        if logp.ndim != 2 or len(logp) != len(part):
            raise InputError(f"The actor returned shape {tuple(logp.shape)} for {len(part)} rows, not (rows, actions).")
        if targets[highest] >= logp.shape[1]:
            raise InputError(f"Row {highest} has the target {targets[highest]}, but there are {logp.shape[1]} actions.")
        return -logp.gather(1, torch.as_tensor(targets[part, None], device=logp.device))[:, 0]

    batches = plan_batches(len(listed), size, np.random.default_rng(rng.getrandbits(128)), lengths)
    return list(descend(actor, optimizer, losses_of, weights, batches, batching))


def _checked(index: int, row: Mapping[str, Any]) -> tuple[int, int, float]:
    """A row's length, target and weight."""
    if missing := [key for key in ("split", "ids", "facing", "target", "weight") if key not in row]:
        raise InputError(f"Row {index} has no {missing[0]!r}. A row needs ids, facing, target, weight and split.")
    if row["split"] != "train":
        raise InputError(
            f"Row {index} has the split {row['split']!r}. Only rows whose split is 'train' are trained on."
        )
    try:
        length, target, weight = len(row["ids"]), int(row["target"]), float(row["weight"])
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"Row {index} needs a list of ids, a whole target and a number for weight: {error}.") from None
    if not (math.isfinite(weight) and weight >= 0):
        raise InputError(f"Row {index} has the weight {weight}, but a weight must be finite and not negative.")
    if target < 0 or target != row["target"]:
        raise InputError(f"Row {index} has the target {row['target']!r}, but a target is an action's index, from 0.")
    return length, target, weight
