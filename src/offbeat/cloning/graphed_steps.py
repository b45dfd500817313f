"""`train_on_batches` for a control policy, in steps that read nothing from the device, and so fit a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from offbeat.cloning.epoch import StepConfig, StepMetrics
from offbeat.cuda.graphs import Graphed
from offbeat.cuda.transfers import read, to_device
from offbeat.errors import RunError
from offbeat.ranks import Ranks


class FixedShapeLosses(NamedTuple):
    arrays: Callable[[np.ndarray], tuple[Any, ...]]
    """From the indices of examples to their arrays, in nested tuples."""
    losses: Callable[..., Tensor]
    """From those, as tensors, to each example's negative log-likelihood."""


class GraphedSteps:
    """Steps `optimiser`, a fused Adam whose groups each have a learning rate `factor`, and then applies the bounds."""

    def __init__(
        self,
        optimiser: torch.optim.Adam,
        task: FixedShapeLosses,
        lower_bounds: Sequence[tuple[Tensor, float]],
        config: StepConfig,
        ranks: Ranks,
    ) -> None:
        self._optimiser, self._task, self._lower_bounds = optimiser, task, lower_bounds
        self._config, self._ranks = config, ranks
        self._parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
        self._device = device = self._parameters[0].device
        for group in optimiser.param_groups:
            group |= {"lr": torch.zeros((), device=device), "capturable": device.type == "cuda"}

        sizes = [parameter.numel() for parameter in self._parameters]
        self._sums = torch.zeros(1 + sum(sizes), device=device)
        """The loss, and then every gradient."""
        for parameter, gradient in zip(self._parameters, self._sums[1:].split(sizes), strict=True):
            parameter.grad = gradient.view_as(parameter)
        self._backward, self._step = Graphed(self._compute_sums, device), Graphed(self._apply_sums, device)

    def train(self, weights: np.ndarray, batches: Sequence[np.ndarray], learning_rate: float) -> list[StepMetrics]:
        """Take a step for each batch of indices. If one is not finite, the error comes after them all."""
        for group in self._optimiser.param_groups:
            group["lr"].fill_(learning_rate * group["factor"])
        rows = []
        for batch in batches:
            own = batch[self._ranks.index :: self._ranks.count]
            shares = (weights[own] / self._config.denominator(len(batch))).astype(np.float32)
            if len(own):
                self._backward(*to_device((shares, *self._task.arrays(own)), self._device))
            else:
                self._sums.zero_()
            self._ranks.sum_in_place(self._sums)
            rows.append(self._step())

        norms = torch.stack(torch._foreach_norm([parameter.detach() for parameter in self._parameters]))
        values = read({"steps": torch.stack(rows), "norms": norms})
        if not all(np.isfinite(array).all() for array in values.values()):
            raise RunError("The loss or its gradient is not finite. Check the data, or lower the learning rate.")
        return [
            {"examples": len(batch), "weighted_ce": loss, "gradient_norm": norm}
            for batch, (loss, norm) in zip(batches, values["steps"].tolist(), strict=True)
        ]

    @torch.enable_grad()
    def _compute_sums(self, weights: Tensor, *tensors: Any) -> None:
        """An example of weight 0 adds nothing, even if its loss is infinite."""
        loss = (self._task.losses(*tensors).masked_fill(weights == 0, 0) * weights).sum()
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        torch.cat([loss.detach()[None], *(gradient.detach().flatten() for gradient in gradients)], out=self._sums)

    @torch.no_grad()
    def _apply_sums(self) -> Tensor:
        loss, gradient = self._sums[0], self._sums[1:]
        norm = gradient.norm()
        gradient *= (self._config.max_grad_norm / norm).clamp(max=1)
        self._optimiser.step()
        for parameter, bound in self._lower_bounds:
            parameter.clamp_(min=bound)
        return torch.stack([loss, norm])
