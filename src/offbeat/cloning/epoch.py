"""One epoch of weighted maximum likelihood, with gradient accumulation, and `train_epoch`, its public form.

    loss = sum_i(weight_i * -log p(target_i)) / denominator

The denominator counts examples. Dividing by the batch's total weight instead would cancel the weight in a batch of
one, and make the gradient depend on which examples happen to share a batch.
"""

import math
import numbers
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from offbeat import settings
from offbeat.cloning.config import Denominator
from offbeat.errors import InputError, RunError
from offbeat.policies.torch_utils import sum_gradients
from offbeat.ranks import ALONE, Ranks

# The standard deviation of the noise on log lengths, when examples are sorted into batches.
_LENGTH_JITTER = 0.1

LossFunction = Callable[[np.ndarray], Tensor]
"""Maps the indices of examples, (n,), to their negative log-likelihoods, (n,)."""


class NonFiniteError(RunError, ValueError):
    """A loss, gradient or parameter was not finite. The module has been restored to its last finite weights."""


class StepMetrics(TypedDict):
    examples: int
    weighted_ce: float
    gradient_norm: float


@dataclass(frozen=True, kw_only=True)
class StepConfig:
    """The settings of an optimiser step."""

    effective_batch: int
    microbatch: int
    max_grad_norm: float
    loss_denominator: Denominator

    def denominator(self, batch_size: int) -> int:
        return batch_size if self.loss_denominator == "actual_batch" else self.effective_batch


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
) -> list[StepMetrics]:
    """Train an actor for one epoch of weighted behaviour cloning.

    Args:
        actor: called as `actor(ids, facing)`, with a list of each; returns log-probabilities, (batch, actions).
        rows: the examples. Each has `ids` (its token ids), `facing` (a side input, passed to the actor unchanged),
            `target` (the action's index), `weight`, and a `split` of "train".
        optimizer: takes one step for each batch.
        rng: shuffles the examples. Those of similar length share a batch.
        effective_batch: the examples in an optimiser step.
        microbatch: the examples in a forward pass. It changes memory and speed, but not the gradient.
        max_grad_norm: the accumulated gradient is clipped to this norm.
        loss_denominator: a step's sum of weight times negative log-likelihood is divided by `effective_batch`,
            or by the size of that batch (`actual_batch`).

    Returns:
        For each optimiser step: `examples`, `weighted_ce` (the loss) and `gradient_norm` (before clipping).

    Raises:
        ValueError: for bad input, before any update; and for a loss, gradient or parameter that is not
            finite, with the actor at its last finite weights.
    """
    effective_batch = settings.convert("effective_batch", effective_batch, int, {"at least": 1})
    if not (isinstance(max_grad_norm, numbers.Real) and max_grad_norm > 0):
        raise InputError(f"max_grad_norm is {max_grad_norm!r}, but must be above 0. Infinity means no clipping.")
    config = StepConfig(
        effective_batch=effective_batch,
        microbatch=settings.convert("microbatch", microbatch, int, {"at least": 1, "at most": effective_batch}),
        max_grad_norm=float(max_grad_norm),
        loss_denominator=settings.convert("loss_denominator", loss_denominator, Denominator),
    )

    examples = list(rows)
    if not examples:
        raise InputError("There are no rows to train on.")
    parsed = [_parse_row(index, row) for index, row in enumerate(examples)]
    lengths, targets, weights = map(np.array, zip(*parsed, strict=True))
    if not any(parameter.requires_grad for parameter in actor.parameters()):
        raise InputError("The actor has no trainable parameter. Unfreeze some with requires_grad_().")
    max_target, max_target_row = targets.max(), targets.argmax()

    def compute_losses(indices: np.ndarray) -> Tensor:
        batch = [examples[index] for index in indices]
        logp = actor([example["ids"] for example in batch], [example["facing"] for example in batch])
        if logp.ndim != 2 or len(logp) != len(batch):
            raise InputError(
                f"The actor returned shape {tuple(logp.shape)} for {len(batch)} rows, not (rows, actions)."
            )
        # Checked for all rows, so that the first forward pass finds it, before any update.
        if max_target >= logp.shape[1]:
            raise InputError(
                f"Row {max_target_row} has the target {max_target}, but there are {logp.shape[1]} actions."
            )
        return -logp.gather(1, torch.as_tensor(targets[indices, None], device=logp.device))[:, 0]

    batches = make_batches(len(examples), effective_batch, np.random.default_rng(rng.getrandbits(128)), lengths)
    return list(train_on_batches(actor, optimizer, compute_losses, weights, batches, config))


def make_batches(
    n_examples: int, batch_size: int, rng: np.random.Generator, lengths: np.ndarray | None = None
) -> list[np.ndarray]:
    """Shuffle the indices into batches, of which at most one is short. Examples of similar `lengths` go together."""
    if lengths is None:
        order = rng.permutation(n_examples)
    else:  # without the jitter, examples of distinct lengths would form the same batches in every epoch
        order = np.argsort((lengths + 2) * np.exp(rng.normal(0, _LENGTH_JITTER, n_examples)))

    # The short batch is at either end, so that it does not always hold the longest examples.
    remainder = n_examples % batch_size
    first_size = remainder if remainder and rng.random() < 0.5 else batch_size
    batches = np.split(order, range(first_size, n_examples, batch_size))
    return [batches[index] for index in rng.permutation(len(batches))]


def train_on_batches(
    module: nn.Module,
    optimiser: torch.optim.Optimizer,
    compute_losses: LossFunction,
    weights: np.ndarray,
    batches: Iterable[np.ndarray],
    config: StepConfig,
    ranks: Ranks = ALONE,
) -> Iterator[StepMetrics]:
    """Take an optimiser step for each batch of indices, which the ranks share out.

    A step that is not finite is undone, and raises.
    """
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    has_lazy_tensors = any(map(nn.parameter.is_lazy, (*trainable, *module.buffers())))
    snapshot = _Snapshot(module, trainable)

    def undo_step(subject: str) -> NonFiniteError:
        snapshot.restore()
        module.zero_grad()
        return NonFiniteError(
            f"{subject} is not finite, so the step was undone. Check the data, or lower the learning rate."
        )

    module.train()
    module.zero_grad()
    for batch in batches:
        optimiser.zero_grad()
        for parameter in trainable:  # the optimiser may not hold them all
            parameter.grad = None

        loss, denominator = 0.0, config.denominator(len(batch))
        own = batch[ranks.index :: ranks.count]
        with torch.enable_grad():
            for start in range(0, len(own), config.microbatch):
                microbatch = own[start : start + config.microbatch]
                microbatch_loss = weighted_sum(compute_losses(microbatch), weights[microbatch] / denominator)
                loss += microbatch_loss.item()
                if not math.isfinite(loss):
                    break
                microbatch_loss.backward()
        if not math.isfinite(loss := float(ranks.sum(loss))):
            raise undo_step(f"The loss, {loss},")
        sum_gradients(trainable, ranks)
        if has_lazy_tensors:  # the first forward pass has now created them
            snapshot = _Snapshot(module, trainable)
            has_lazy_tensors = False

        gradient_norm = _clip_grad_norm(trainable, config.max_grad_norm)
        if not math.isfinite(gradient_norm):
            raise undo_step(f"The gradient's norm, {gradient_norm},")
        optimiser.step()
        if not _are_finite(snapshot.tensors):
            raise undo_step("A parameter after the update")
        snapshot.update()
        yield {"examples": len(batch), "weighted_ce": loss, "gradient_norm": gradient_norm}


def weighted_sum(losses: Tensor, weights: np.ndarray) -> Tensor:
    """sum(weights * losses), in at least float32. An example of weight 0 adds nothing, even if its loss is infinite."""
    losses = losses.to(torch.promote_types(losses.dtype, torch.float32))
    weight_tensor = torch.as_tensor(weights, dtype=losses.dtype, device=losses.device)
    if not weights.all():
        losses = losses.masked_fill(weight_tensor == 0, 0)
    return losses @ weight_tensor


class _Snapshot:
    """A copy of what a step can change. That includes buffers, since a NaN input gets into running statistics."""

    def __init__(self, module: nn.Module, trainable: list[nn.Parameter]) -> None:
        tensors = [tensor.detach() for tensor in (*trainable, *module.buffers()) if not nn.parameter.is_lazy(tensor)]
        self.tensors = [
            tensor for tensor in tensors if tensor.is_floating_point() and tensor.numel() and tensor.isfinite().all()
        ]
        self._copies = [tensor.clone() for tensor in self.tensors]

    def update(self) -> None:
        torch._foreach_copy_(self._copies, self.tensors)

    def restore(self) -> None:
        for tensor, copy in zip(self.tensors, self._copies, strict=True):
            tensor.copy_(copy)


def _clip_grad_norm(parameters: list[nn.Parameter], max_norm: float) -> float:
    """Clip the gradient, and return its norm before clipping. Unlike torch's function, it takes sparse gradients."""
    gradients = []
    for parameter in parameters:
        if parameter.grad is None:
            continue
        if parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            gradients.append(parameter.grad.values())
        else:
            gradients.append(parameter.grad)

    norm = math.hypot(*torch.stack(torch._foreach_norm(gradients)).tolist()) if gradients else 0.0
    if max_norm < norm < math.inf:
        torch._foreach_mul_(gradients, max_norm / norm)
    return norm


def _are_finite(tensors: list[Tensor]) -> bool:
    # Sums are quick to test. One can overflow, though, so a failure is checked element by element.
    sums = [tensor.sum().item() for tensor in tensors]
    return all(map(math.isfinite, sums)) or all(tensor.isfinite().all() for tensor in tensors)


def _parse_row(index: int, row: Mapping[str, Any]) -> tuple[int, int, float]:
    """Check one of `train_epoch`'s rows, and return its length, target and weight."""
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
