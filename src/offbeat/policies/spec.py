"""What a policy looks like, and its first weights.

The actor reads `obs.width` features and writes `action.width` outputs: a mean for each continuous
column, then a logit for each option of each choice. A *raw action* is a float32 row holding the
Gaussian samples, unclipped, then the chosen indices.
"""

import itertools
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from offbeat.envs.layout import Layout, layout_of
from offbeat.envs.spaces import space_from_json, space_to_json
from offbeat.errors import InputError
from offbeat.storage import Tensors

Activation = Literal["tanh", "relu"]
Network = Literal["actor", "critic"]
NETWORKS: tuple[Network, ...] = ("actor", "critic")
LOG_STD = "actor.log_std"
ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-5


@dataclass(frozen=True)
class PolicySpec:
    obs: Layout
    action: Layout
    hidden: tuple[int, ...]
    activation: Activation

    @property
    def action_columns(self) -> int:
        return self.action.n_continuous + len(self.action.choice_sizes)

    def sizes(self, network: Network) -> tuple[int, ...]:
        return (self.obs.width, *self.hidden, self.action.width if network == "actor" else 1)

    def shapes(self, network: Network) -> dict[str, tuple[int, ...]]:
        """Every parameter's name and shape. Weights are (outputs, inputs), as in torch."""
        shapes: dict[str, tuple[int, ...]] = {}
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(self.sizes(network))):
            shapes[f"{network}.layers.{layer}.weight"] = (outputs, inputs)
            shapes[f"{network}.layers.{layer}.bias"] = (outputs,)
        if network == "actor":
            shapes[LOG_STD] = (self.action.n_continuous,)
        return shapes

    def check_fits(self, obs: Layout, action: Layout, env_name: str) -> None:
        for own, other in ((self.obs, obs), (self.action, action)):
            # An observation's bounds are never used, but an action's decide what the outputs mean.
            if own.signature != other.signature or (own is self.action and not _same_bounds(own, other)):
                raise InputError(
                    f"The policy's {own.role} space is {own.space}, but {env_name} has {other.space}. "
                    "Give an environment with the spaces that it was trained on."
                )

    def to_json(self) -> dict[str, Any]:
        return {
            "observation_space": space_to_json(self.obs.space),
            "action_space": space_to_json(self.action.space),
            "network": {"hidden": list(self.hidden), "activation": self.activation},
        }

    @staticmethod
    def from_json(described: dict[str, Any]) -> "PolicySpec":
        return PolicySpec(
            layout_of(space_from_json(described["observation_space"]), "observation"),
            layout_of(space_from_json(described["action_space"]), "action"),
            tuple(described["network"]["hidden"]),
            described["network"]["activation"],
        )


def initial_weights(
    spec: PolicySpec, rng: np.random.Generator, *, actor_gain: float, critic_gain: float, log_std: float
) -> Tensors:
    """Orthogonal weights and zero biases. Hidden layers have gain sqrt(2), and the last ones the given gains."""
    weights = {}
    for network, last_gain in zip(NETWORKS, (actor_gain, critic_gain), strict=True):
        for name, shape in spec.shapes(network).items():
            if name.endswith("weight"):
                is_last = name == f"{network}.layers.{len(spec.hidden)}.weight"
                value = _orthogonal(rng, *shape) * (last_gain if is_last else np.sqrt(2))
            else:
                value = np.full(shape, log_std if name == LOG_STD else 0.0)
            weights[name] = value.astype(np.float32)
    return weights


def _same_bounds(first: Layout, second: Layout) -> bool:
    boxes = [(a.space, b.space) for a, b in zip(first.leaves, second.leaves, strict=True) if a.is_continuous]
    return all(np.allclose([a.low, a.high], [b.low, b.high], rtol=1e-6, atol=0) for a, b in boxes)


def _orthogonal(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))  # makes the draw uniform over orthogonal matrices
    return q if rows >= columns else q.T
