"""LaProp with adaptive gradient clipping: Adam's two averages, but normalised first and smoothed second."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

CLIP, LEAST_NORM = 0.3, 1e-3
MOMENTUM, SQUARES_DECAY, EPSILON = 0.9, 0.999, 1e-20


class LaProp(nn.Module):
    """Its state is its buffers. They are flat and on the device, so a step is a few kernels and no host read."""

    steps: Tensor
    momentum: Tensor
    squares: Tensor
    factor: Tensor
    """On the rate, for the caller to set."""

    def __init__(self, parameters: Iterable[Tensor], rate: float, warmup: int) -> None:
        super().__init__()
        self._trained = [parameter for parameter in parameters if parameter.requires_grad]
        self._rate, self._warmup = rate, warmup
        sizes, device = [parameter.numel() for parameter in self._trained], self._trained[0].device
        self.register_buffer("steps", torch.zeros((), dtype=torch.float32, device=device))
        self.register_buffer("momentum", torch.zeros(sum(sizes), device=device))
        self.register_buffer("squares", torch.zeros(sum(sizes), device=device))
        self.register_buffer("factor", torch.ones((), device=device), persistent=False)
        self._split = sizes

    def add_parameters(self, parameters: Iterable[Tensor]) -> None:
        """After the others, and as if their gradients had been 0 so far."""
        added = list(parameters)
        sizes = [parameter.numel() for parameter in added]
        self._trained += added
        self._split += sizes
        self.momentum = nn.functional.pad(self.momentum, (0, sum(sizes)))
        self.squares = nn.functional.pad(self.squares, (0, sum(sizes)))

    def gradients_of(self, loss: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(loss, self._trained, materialize_grads=True)

    @torch.no_grad()
    def step(self, gradients: tuple[Tensor, ...]) -> Tensor:
        """Returns the gradient's norm before clipping. Each tensor is clipped alone, against its own size."""
        norms, sizes = (torch.stack(torch._foreach_norm(tensors)) for tensors in (gradients, self._trained))
        excess = (norms / (CLIP * sizes.clamp(min=LEAST_NORM))).clamp(min=1)
        flat = torch.cat([gradient.flatten() for gradient in torch._foreach_div(gradients, excess.unbind())])
        rate = self._rate * self.factor * ((self.steps / self._warmup).clamp(max=1) if self._warmup else 1)
        self.steps += 1
        self.squares.lerp_(flat.square(), 1 - SQUARES_DECAY)
        flat /= (self.squares / (1 - SQUARES_DECAY**self.steps)).sqrt_().add_(EPSILON)
        self.momentum.lerp_(flat, 1 - MOMENTUM)
        moves = (self.momentum * (rate / (1 - MOMENTUM**self.steps))).split(self._split)
        torch._foreach_sub_(self._trained, [move.view_as(own) for move, own in zip(moves, self._trained, strict=True)])
        return norms.norm()
