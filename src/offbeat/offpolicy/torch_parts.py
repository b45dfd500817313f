"""What the torch engines of SAC and DQN share: networks with targets and optimisers, and the loop over batches.

A gradient step has fixed shapes, and reads nothing back from the device, so that a CUDA graph can capture it.
"""

import copy
import math
from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from offbeat import storage
from offbeat.cuda.graphs import map_tensors
from offbeat.cuda.transfers import to_device
from offbeat.offpolicy.config import OffPolicyConfig
from offbeat.offpolicy.engine import ADAM_EPSILON, Batches, UpdatePlan
from offbeat.policies.networks import MLP
from offbeat.policies.spec import ADAM_BETAS, TRUNK, PolicySpec
from offbeat.policies.torch_utils import copy_into, limit_threads, to_numpy
from offbeat.policies.trunk import Trunk, new_trunk
from offbeat.storage import Tensors

_ADAM_KEYS = {"first": "exp_avg", "second": "exp_avg_sq"}

Batch = Any
"""`Batches` with tensors in place of arrays, and without their first axis."""


class Schedules(NamedTuple):
    """An `UpdatePlan`'s values, as scalars that stay on the device."""

    learning_rate: Tensor
    imitation_coef: Tensor
    q_coef: Tensor
    cost_multiplier: Tensor
    entropy_coef: Tensor


class Networks(nn.Module):
    """A policy's MLPs and any trunk, whose parameters have the names of the policy file's tensors."""

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        self.mlps = [MLP(spec, network) for network in spec.networks]
        self._trunk: list[Trunk] = [new_trunk(spec)] if spec.has_trunk else []
        for name, mlp in zip(spec.networks, self.mlps, strict=True):
            self.add_module(name, mlp)
        for trunk in self._trunk:
            self.mlps[0].add_module("trunk", trunk)

    def embed(self, features: Tensor, images: Iterable[Tensor]) -> Tensor:
        return self._trunk[0].encode(features, list(images)) if self._trunk else features


class TorchState:
    """The networks, their targets, and the optimisers that an engine adds for groups of their parameters."""

    def __init__(self, config: OffPolicyConfig, spec: PolicySpec, state: Tensors, *scalars: str) -> None:
        """`scalars` names any parameters of the algorithm's own, which are no part of the policy."""
        self.device, self._tau = torch.device(config.device), config.tau
        self.online = Networks(spec)
        self._weight_names = list(self.online.state_dict())
        for name in scalars:
            self.online.register_parameter(name, nn.Parameter(torch.zeros(1)))
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        for row, networks in (("weights.", self.online), ("target.", self.target)):
            copy_into(networks.to(self.device).state_dict(), storage.without_prefix(row, state))

        self.schedules = Schedules(*(torch.zeros((), device=self.device) for _ in Schedules._fields))
        self._parameters = {name: value for name, value in self.online.named_parameters() if value.requires_grad}
        self._targets = dict(self.target.named_parameters())
        self._moments = {
            f"{row}.{name}": torch.tensor(state[f"{row}.{name}"], device=self.device).contiguous()
            for row in _ADAM_KEYS
            for name in self._parameters
        }
        mlp_size = sum(math.prod(shape) for network in spec.networks for shape in spec.shapes(network).values())
        self._multiply_adds = math.inf if spec.has_trunk else config.batch_size * mlp_size

    def optimiser(self, prefixes: tuple[str, ...], steps_taken: int, *, has_trunk: bool) -> "Optimiser":
        """Adam for the parameters whose names begin so. The trunk's are among them only with `has_trunk`."""
        names = [
            name for name in self._parameters if (has_trunk if name.startswith(TRUNK) else name.startswith(prefixes))
        ]
        parameters = [self._parameters[name] for name in names]
        is_on_gpu = self.device.type == "cuda"
        adam = torch.optim.Adam(
            parameters,
            self.schedules.learning_rate,
            ADAM_BETAS,
            ADAM_EPSILON,
            fused=is_on_gpu or self.device.type == "cpu",
            capturable=is_on_gpu,
        )
        for name, parameter in zip(names, parameters, strict=True):
            step = torch.tensor(float(steps_taken), device=self.device if is_on_gpu else "cpu")
            moments = {key: self._moments[f"{row}.{name}"] for row, key in _ADAM_KEYS.items()}
            adam.state[parameter] = {"step": step, **moments}
        return Optimiser(adam, parameters, [self._targets[name] for name in names], self._tau)

    def run(self, step: Callable[[Batch, int], Tensor], batches: Batches, plan: UpdatePlan, period: int = 1) -> Tensor:
        """Call `step` with each batch and the number of updates before it, modulo `period`. Stack what it returns."""
        for name, scalar in self.schedules._asdict().items():
            scalar.fill_(getattr(plan, name))
        on_device = to_device(batches, self.device)
        with limit_threads(self._multiply_adds), torch.enable_grad():
            stats = [
                step(map_tensors(itemgetter(k), on_device), (plan.updates_before + k) % period)
                for k in range(len(batches.returns))
            ]
        return torch.stack(stats)

    def weights(self) -> Tensors:
        tensors = self.online.state_dict()
        return to_numpy({name: tensors[name] for name in self._weight_names}, copy=True)

    def state(self) -> Tensors:
        tensors = self.online.state_dict(prefix="weights.") | self.target.state_dict(prefix="target.") | self._moments
        return to_numpy(tensors, copy=True)


class Optimiser(NamedTuple):
    adam: torch.optim.Adam
    parameters: list[nn.Parameter]
    targets: list[nn.Parameter]
    tau: float

    def minimise(self, loss: Tensor) -> None:
        """Take a step on these parameters alone, without computing any other's gradient."""
        self.adam.zero_grad()
        loss.backward(inputs=self.parameters)
        self.adam.step()

    @torch.no_grad()
    def update_targets(self) -> None:
        torch._foreach_lerp_(list[Tensor](self.targets), list[Tensor](self.parameters), self.tau)
