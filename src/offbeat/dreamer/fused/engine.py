"""The fused engine. The losses stay in torch; autograd sees each MLP, and the RSSM's whole sequence, as one node."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.dreamer import optimiser
from offbeat.dreamer.acceleration import Function, Interruptible, Value
from offbeat.dreamer.actor_critic import Actor
from offbeat.dreamer.fused import kernels
from offbeat.dreamer.fused.layers import Chain, ChainFunction, Layers, TwoHotLossFunction, two_hot_mean
from offbeat.dreamer.fused.rssm import FusedRSSM, ObserveFunction
from offbeat.dreamer.layers import NormSiLU, TwoHot
from offbeat.dreamer.networks import Networks
from offbeat.dreamer.optimiser import LaProp
from offbeat.dreamer.policy import Agent
from offbeat.dreamer.spec import AgentSpec
from offbeat.dreamer.world_model import ObsTensors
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
        self._are_transposes_fresh = False
        self._helper = ThreadPoolExecutor(1, "offbeat-update", torch.set_flush_denormal, (True,))
        self._chains: list[Chain] = []
        self._fused_methods = {module: self._methods_for(module) for module in networks.modules()}
        self._fused_methods = {module: methods for module, methods in self._fused_methods.items() if methods}

    def compiled(self, function: Function) -> Function:
        return function

    def warm_up(self, dry_run: Callable[[], object], interruptible: Interruptible) -> None:
        """Numba compiles each kernel when it is first called, in a few seconds altogether."""

    def run(self, update: Callable[..., Value], *arguments: object) -> Value:
        threads = torch.get_num_threads()
        if not self._networks.world.encoder.convolutions:  # torch's idle threads would spin on the helper's core
            torch.set_num_threads(1)
        try:
            with self._fused_modules():
                return update(*arguments)
        finally:
            torch.set_num_threads(threads)

    def act(self, agent: Agent, obs: ObsTensors, state: tuple[Tensor, ...], *inputs: Any) -> tuple[Tensor, ...]:
        """`Agent.step`, with noise."""
        arrays: list[Any] = [None if x is None else x.numpy() for x in inputs[:-1]]
        is_first, is_deciding, mask, is_exploring, latent_noise = arrays
        with self._fused_modules():
            embedding = agent.encoder(obs).numpy()
        h, z, previous_action = state[0].numpy(), state[1].numpy(), agent.actor.encode(state[2]).numpy()
        steps = previous_action[None], is_first[None], latent_noise[None]
        [states], _, _ = self._rssm.observe(embedding[None], h, z, *steps)

        actions = self._rssm.choose_actions(agent.actor, states, mask, inputs[-1])
        if agent.explorer is not None and is_exploring is not None:
            actions[is_exploring] = self._rssm.choose_actions(agent.explorer, states, mask, inputs[-1])[is_exploring]
        pairs = zip((states[:, : h.shape[1]], states[:, h.shape[1] :], actions), state, strict=True)
        return tuple(torch.from_numpy(np.where(is_deciding[:, None], new, old.numpy())) for new, old in pairs)

    def observe(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        states, posteriors = ObserveFunction.apply(self._rssm, *inputs)
        return states, posteriors

    def imagine(self, actor: Actor, start_states: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        states, actions, masks = self._rssm.imagine(actor, self._networks.mask_head, start_states.numpy(), noise)
        return torch.from_numpy(states), torch.from_numpy(actions), None if masks is None else torch.from_numpy(masks)

    def start(self, function: Callable[[], Value]) -> Callable[[], Value]:
        return self._helper.submit(function).result

    def backward(self, terms: Sequence[Tensor]) -> None:
        self._gradients[:] = 0
        for term in terms:  # in one call, autograd would come to the helper's nodes last, and leave it idle till then
            term.backward()
        for chain in self._chains:
            chain.wait()

    def optimiser_step(self) -> Tensor:
        laprop, self._are_transposes_fresh = self._laprop, False
        learning_rate = laprop.next_step().item()
        buffers = self._parameters, self._gradients, self._starts, self._sizes
        state = laprop.momentum.numpy(), laprop.squares.numpy()
        return torch.tensor(kernels.laprop_step(*buffers, *state, _LAPROP_CONSTANTS, int(laprop.steps), learning_rate))

    def _methods_for(self, module: nn.Module) -> dict[str, Callable[..., Tensor]]:
        if isinstance(module, TwoHot):
            bins = module.bins.numpy()
            return {"mean": partial(two_hot_mean, bins), "loss": partial(TwoHotLossFunction.apply, bins)}
        layers = list(module) if isinstance(module, nn.Sequential) else [module] if isinstance(module, NormSiLU) else []
        if not layers:
            return {}
        self._chains.append(chain := self._layers.chain(*layers))
        return {"forward": partial(ChainFunction.apply, chain, self._helper, next(module.parameters()))}

    @contextlib.contextmanager
    def _fused_modules(self) -> Iterator[None]:
        """Outside this block the modules run in torch, since the kernels' transposed weights may be out of date."""
        if not self._are_transposes_fresh:
            self._layers.refresh()
            self._are_transposes_fresh = True
        for module, methods in self._fused_methods.items():
            vars(module).update(methods)
        try:
            yield
        finally:
            for module, methods in self._fused_methods.items():
                for name in methods:
                    del vars(module)[name]
