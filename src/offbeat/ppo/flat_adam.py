"""Adam with gradient clipping, whose learning rate and whether to step at all are tensors that stay on the device."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from offbeat.policies.spec import ADAM_BETAS, ADAM_EPSILON
from offbeat.policies.torch_utils import copy_into, to_numpy
from offbeat.storage import Tensors


class FlatAdam:
    """Optimises one network's `parameters`, from the state `saved` unless that is empty.

    The gradient and each moment are one vector, so that a step is a few kernels, and ranks exchange one message.
    """

    def __init__(self, network: str, parameters: Mapping[str, Tensor], saved: Tensors) -> None:
        self.parameters = list(parameters.values())
        self._sizes = [parameter.numel() for parameter in self.parameters]
        self.size = sum(self._sizes)
        self._first, self._second = torch.zeros(2, self.size, device=self.parameters[0].device)
        self._steps = self._first.new_zeros(1)
        self._steps_name = f"steps.{network}"
        self._state = {self._steps_name: self._steps}
        for moment, flat in (("first", self._first), ("second", self._second)):
            self._state |= {f"{moment}.{name}": view for name, view in zip(parameters, self._split(flat), strict=True)}
        if saved:
            copy_into(self._state, saved)

    @torch.no_grad()
    def step(self, gradient: Tensor, learning_rate: Tensor, max_grad_norm: float, is_active: Tensor) -> Tensor:
        """Return the gradient's norm before clipping. Unless `is_active`, nothing changes, and that is 0."""
        beta1, beta2 = ADAM_BETAS
        gradient = torch.where(is_active, gradient, 0.0)
        norm = gradient.norm()
        gradient *= (max_grad_norm / (norm + 1e-6)).clamp(max=1)

        gate = is_active.float()
        self._steps += gate
        self._first.lerp_(gradient, gate * (1 - beta1))
        self._second.lerp_(gradient.square_(), gate * (1 - beta2))

        first_bias, second_bias = (-(self._steps.clamp(min=1) * math.log(beta)).expm1() for beta in ADAM_BETAS)
        denominator = (self._second / second_bias).sqrt_().add_(ADAM_EPSILON)
        update = (self._first * (gate * learning_rate / first_bias)).div_(denominator)
        torch._foreach_sub_(self.parameters, self._split(update))
        return norm

    def state(self) -> Tensors:
        return to_numpy(self._state | {self._steps_name: self._steps.long()}, copy=True)

    def _split(self, flat: Tensor) -> list[Tensor]:
        return [part.view_as(like) for part, like in zip(flat.split(self._sizes), self.parameters, strict=True)]
