"""The weighted epoch, for any kind of row: which rows share a batch, and the step that each batch takes.

    loss = sum(weight * negative log-likelihood) / denominator

The denominator is a count of rows. Dividing by the batch's weights instead would cancel them in a batch of
one, and make the gradient depend on how rows happen to be grouped.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.cloning.config import Denominator
from offbeat.errors import RunError

_LENGTH_JITTER = 0.1


class NotFinite(RunError, ValueError):
    """The numbers left the finite range. The module still has its last finite weights."""


class StepRecord(TypedDict):
    examples: int
    weighted_ce: float
    gradient_norm: float


@dataclass(frozen=True)
class Batching:
    effective_batch: int
    microbatch: int
    max_grad_norm: float
    loss_denominator: Denominator

    def denominator(self, rows: int) -> int:
        return rows if self.loss_denominator == "actual_batch" else self.effective_batch


def plan_batches(rows: int, size: int, rng: np.random.Generator, lengths: np.ndarray | None = None) -> list[np.ndarray]:
    """Every row once, in batches of `size` and at most one shorter. Rows of similar `lengths` go together."""
    if lengths is None:
        order = rng.permutation(rows)
    else:  # jittered, or rows whose lengths all differ would meet the same neighbours in every epoch
        order = np.argsort((lengths + 2) * np.exp(rng.normal(0, _LENGTH_JITTER, rows)))
    # The short batch is at either end, so that it does not always hold the longest rows.
    first_cut = rows % size if rows % size and rng.random() < 0.5 else size
    batches = np.split(order, range(first_cut, rows, size))
    return [batches[index] for index in rng.permutation(len(batches))]


def descend(
    module: nn.Module,
    optimiser: torch.optim.Optimizer,
    losses_of: Callable[[np.ndarray], Tensor],
    weights: np.ndarray,
    batches: Iterable[np.ndarray],
    batching: Batching,
) -> Iterator[StepRecord]:
    """An optimiser step for each batch. `losses_of(rows)` is each of those rows' negative log-likelihood."""
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    is_lazy = any(map(nn.parameter.is_lazy, (*trainable, *module.buffers())))
    state, last_finite = _snapshot(module, trainable)

    def fail(what: str) -> NotFinite:
        for tensor, kept in zip(state, last_finite, strict=True):
            tensor.copy_(kept)
        module.zero_grad()
        return NotFinite(f"{what} is not finite, so the step was undone. Check the rows, or lower the learning rate.")

    module.train()
    module.zero_grad()
    for rows in batches:
        optimiser.zero_grad()
        for parameter in trainable:  # the optimiser may not hold them all
            parameter.grad = None
        loss = 0.0
        with torch.enable_grad():
            for first in range(0, len(rows), batching.microbatch):
                part = rows[first : first + batching.microbatch]
                share = weighted_sum(losses_of(part), weights[part] / batching.denominator(len(rows)))
                loss += share.item()
                if not math.isfinite(loss):
                    raise fail(f"The loss, {loss},")
                share.backward()
        if is_lazy:  # its first forward pass has now made its parameters
            is_lazy, (state, last_finite) = False, _snapshot(module, trainable)
        norm = _clip(trainable, batching.max_grad_norm)
        if not math.isfinite(norm):
            raise fail(f"The gradient's norm, {norm},")
        optimiser.step()
        if not _are_finite(state):
            raise fail("A parameter after the update")
        torch._foreach_copy_(last_finite, state)
        yield {"examples": len(rows), "weighted_ce": loss, "gradient_norm": norm}


def weighted_sum(losses: Tensor, weights: np.ndarray) -> Tensor:
    """In at least float32. A row of weight 0 adds nothing, even if its action is impossible."""
    losses = losses.to(torch.promote_types(losses.dtype, torch.float32))
    factors = torch.as_tensor(weights, dtype=losses.dtype, device=losses.device)
    return (losses if weights.all() else losses.masked_fill(factors == 0, 0)) @ factors


def _snapshot(module: nn.Module, trainable: list[nn.Parameter]) -> tuple[list[Tensor], list[Tensor]]:
    """What a step can change, and a copy. Buffers too: a pass that meets a NaN writes it into running statistics."""
    made = [tensor.detach() for tensor in (*trainable, *module.buffers()) if not nn.parameter.is_lazy(tensor)]
    state = [tensor for tensor in made if tensor.is_floating_point() and tensor.numel() and tensor.isfinite().all()]
    return state, [tensor.clone() for tensor in state]


def _clip(parameters: list[nn.Parameter], max_norm: float) -> float:
    """Returns the norm before clipping. Unlike torch's own, it takes the sparse gradients of an embedding."""
    gradients = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            gradients.append(parameter.grad.values())
        elif parameter.grad is not None:
            gradients.append(parameter.grad)
    norm = math.hypot(*torch.stack(torch._foreach_norm(gradients)).tolist()) if gradients else 0.0
    if max_norm < norm < math.inf:
        torch._foreach_mul_(gradients, max_norm / norm)
    return norm


def _are_finite(tensors: list[Tensor]) -> bool:
    sums = [tensor.sum().item() for tensor in tensors]  # a quick test, which only an overflow fails wrongly
    return all(map(math.isfinite, sums)) or all(tensor.isfinite().all() for tensor in tensors)
