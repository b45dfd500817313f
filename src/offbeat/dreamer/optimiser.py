"""DreamerV3's optimiser: LaProp (Ziyin et al., 2020) with adaptive gradient clipping (Brock et al., 2021)."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

BETA1 = 0.9
BETA2 = 0.999
EPSILON = 1e-20
CLIP_RATIO = 0.3
MIN_PARAMETER_NORM = 1e-3


class LaProp(nn.Module):
    """Like Adam, but it normalises the gradient g first, and applies momentum second:

    squares    = BETA2 * squares + (1 - BETA2) * g^2
    momentum   = BETA1 * momentum + (1 - BETA1) * g / (sqrt(squares / (1 - BETA2^t)) + EPSILON)
    parameter -= learning_rate * momentum / (1 - BETA1^t)

    Its state is in flat buffers on the device, so a step is a few kernels and reads nothing on the host.
    """

    steps: Tensor
    momentum: Tensor
    squares: Tensor
    learning_rate_factor: Tensor
    """Multiplies the learning rate. The caller sets it in place, to anneal."""

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float, warmup_steps: int) -> None:
        super().__init__()
        self._learning_rate, self._warmup_steps = learning_rate, warmup_steps
        self.trainable = [parameter for parameter in parameters if parameter.requires_grad]
        self._sizes = [parameter.numel() for parameter in self.trainable]

        device = self.trainable[0].device
        self.register_buffer("steps", torch.zeros((), dtype=torch.float32, device=device))
        self.register_buffer("momentum", torch.zeros(sum(self._sizes), device=device))
        self.register_buffer("squares", torch.zeros(sum(self._sizes), device=device))
        self.register_buffer("learning_rate_factor", torch.ones((), device=device), persistent=False)

    def add_parameters(self, parameters: Iterable[Tensor]) -> None:
        """Train these parameters too, as if their gradients had been 0 so far."""
        added = list(parameters)
        sizes = [parameter.numel() for parameter in added]
        self.trainable += added
        self._sizes += sizes
        self.momentum = nn.functional.pad(self.momentum, (0, sum(sizes)))
        self.squares = nn.functional.pad(self.squares, (0, sum(sizes)))

    def compute_gradients(self, loss: Tensor) -> tuple[Tensor, ...]:
        """The gradient for each parameter, which is 0 for those that the loss does not depend on."""
        return torch.autograd.grad(loss, self.trainable, materialize_grads=True)

    def next_step(self) -> Tensor:
        """Count a step, and return its learning rate."""
        warmup_factor = (self.steps / self._warmup_steps).clamp(max=1) if self._warmup_steps else 1
        self.steps += 1
        return self._learning_rate * self.learning_rate_factor * warmup_factor

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor]) -> Tensor:
        """Update the parameters, and return the gradient's global norm before clipping."""
        gradient, gradient_norm = self._clip_and_flatten(gradients)
        learning_rate = self.next_step()
        self.squares.lerp_(gradient.square(), 1 - BETA2)
        gradient /= (self.squares / (1 - torch.pow(BETA2, self.steps))).sqrt_().add_(EPSILON)
        self.momentum.lerp_(gradient, 1 - BETA1)

        flat_updates = (self.momentum * (learning_rate / (1 - torch.pow(BETA1, self.steps)))).split(self._sizes)
        updates = [update.view_as(parameter) for update, parameter in zip(flat_updates, self.trainable, strict=True)]
        torch._foreach_sub_(self.trainable, updates)
        return gradient_norm

    def _clip_and_flatten(self, gradients: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Clip each gradient's norm to `CLIP_RATIO` of its parameter's. Also returns the global norm before that."""
        gradient_norms = torch.stack(torch._foreach_norm(list(gradients)))
        parameter_norms = torch.stack(torch._foreach_norm(self.trainable))
        max_norms = CLIP_RATIO * parameter_norms.clamp(min=MIN_PARAMETER_NORM)
        divisors = (gradient_norms / max_norms).clamp(min=1)
        clipped = torch._foreach_div(list(gradients), divisors.unbind())
        return torch.cat([gradient.flatten() for gradient in clipped]), gradient_norms.norm()
