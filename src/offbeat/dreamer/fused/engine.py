"""The fused engine. The losses stay in torch; autograd sees each MLP, and the RSSM's whole sequence, as one node."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.dreamer import optimiser
from offbeat.dreamer.acceleration import Function, Interruptible, Value
from offbeat.dreamer.actor_critic import Actor
from offbeat.dreamer.fused import kernels
from offbeat.dreamer.fused.layers import ChainFunction, Layers
from offbeat.dreamer.fused.rssm import FusedRSSM, ObserveFunction
from offbeat.dreamer.networks import Networks
from offbeat.dreamer.optimiser import LaProp
from offbeat.dreamer.spec import AgentSpec
from offbeat.policies.compiled import aligned_zeros

_FLOATS_IN_CACHE_LINE = 16
_LAPROP_CONSTANTS = (
    optimiser.BETA1,
    optimiser.BETA2,
    optimiser.EPSILON,
    optimiser.CLIP_RATIO,
    optimiser.MIN_PARAMETER_NORM,
)


class FusedEngine:
    """An `Engine` for small networks on the CPU. It moves the parameters, and their gradients, into flat buffers."""

    def __init__(self, spec: AgentSpec, networks: Networks, laprop: LaProp) -> None:
        self._networks, self._laprop = networks, laprop
        self._sizes = np.array([parameter.numel() for parameter in laprop.trainable])
        padded_sizes = -(-self._sizes // _FLOATS_IN_CACHE_LINE) * _FLOATS_IN_CACHE_LINE
        self._starts = padded_sizes.cumsum() - padded_sizes
        self._parameters, self._gradients = aligned_zeros(2, padded_sizes.sum())
        for parameter, start, size in zip(laprop.trainable, self._starts, self._sizes, strict=True):
            values, gradient = (
                torch.from_numpy(flat[start : start + size]) for flat in (self._parameters, self._gradients)
            )
            parameter.data = values.view_as(parameter).copy_(parameter.detach())
            parameter.grad = gradient.view_as(parameter)

        self._layers = Layers(networks)
        self._rssm = FusedRSSM(spec, networks.world.rssm, self._layers)
        self._fused_forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {
            mlp: partial(ChainFunction.apply, self._layers.chain(*mlp), next(mlp.parameters()))
            for mlp in networks.modules()
            if isinstance(mlp, nn.Sequential)
        }

    def compiled(self, function: Function) -> Function:
        return function

    def warm_up(self, dry_run: Callable[[], object], interruptible: Interruptible) -> None:
        """Numba compiles each kernel when it is first called, in a few seconds altogether."""

    def run(self, update: Callable[..., Value], *arguments: object) -> Value:
        self._layers.refresh()
        with self._fused_mlps():
            return update(*arguments)

    def observe(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        states, posteriors = ObserveFunction.apply(self._rssm, *inputs)
        return states, posteriors

    def imagine(self, actor: Actor, start_states: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        states, actions, masks = self._rssm.imagine(actor, self._networks.mask_head, start_states.numpy(), noise)
        return torch.from_numpy(states), torch.from_numpy(actions), None if masks is None else torch.from_numpy(masks)

    def backward(self, loss: Tensor) -> None:
        self._gradients[:] = 0
        loss.backward()

    def optimiser_step(self) -> Tensor:
        laprop = self._laprop
        learning_rate = laprop.next_step().item()
        buffers = self._parameters, self._gradients, self._starts, self._sizes
        state = laprop.momentum.numpy(), laprop.squares.numpy()
        return torch.tensor(kernels.laprop_step(*buffers, *state, _LAPROP_CONSTANTS, int(laprop.steps), learning_rate))

    @contextlib.contextmanager
    def _fused_mlps(self) -> Iterator[None]:
        """Outside an update the MLPs run in torch, since the kernels' transposed weights may be out of date."""
        for mlp, forward in self._fused_forwards.items():
            vars(mlp)["forward"] = forward
        try:
            yield
        finally:
            for mlp in self._fused_forwards:
                del vars(mlp)["forward"]
