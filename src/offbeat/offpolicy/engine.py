"""What an algorithm gives the shared learner: engines that take gradient steps on batches, and its exploration."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from offbeat.policies.spec import FIRST_ACTOR_WEIGHT, PolicySpec
from offbeat.storage import Tensors

ADAM_EPSILON = 1e-8
STATE_ROWS = ("weights", "first", "second", "target")
"""What is kept of each parameter: itself, Adam's moments, and its target's copy. A state names them ROW.NAME."""


class Batches(NamedTuple):
    """The batches of K gradient steps. Arrays are (K, batch size, ...), and one that does not apply has no columns."""

    features: np.ndarray
    next_features: np.ndarray
    """Those of the observation that the return bootstraps from."""
    actions: np.ndarray
    returns: np.ndarray
    """n-step returns, scaled."""
    discounts: np.ndarray
    masks: np.ndarray
    next_masks: np.ndarray
    starting_actions: np.ndarray
    """What the starting policy would do."""
    noise: np.ndarray
    next_noise: np.ndarray
    """Standard normal, for sampling a Box action in the observation and in the next one."""
    cost_returns: np.ndarray
    """Like `returns`, under a cost limit."""
    images: tuple[np.ndarray, ...] = ()
    next_images: tuple[np.ndarray, ...] = ()


class UpdatePlan(NamedTuple):
    """What changes from one call of an engine to the next."""

    updates_before: int
    learning_rate: float
    imitation_coef: float = 0.0
    q_coef: float = 1.0
    """Of the Q-value in SAC's actor loss. It is 0 while the critics are still learning the starting policy's."""
    has_terminations: bool = False
    """Whether any episode has terminated so far."""
    cost_multiplier: float = 0.0
    entropy_coef: float = 1.0
    """Multiplies SAC's temperature. With 0, and no `noise` in the batches, the actor is deterministic, as TD3's is."""


class Engine(Protocol):
    """Holds the networks, their targets and their optimisers."""

    def update(self, batches: Batches, plan: UpdatePlan) -> np.ndarray:
        """Take a gradient step on each batch. Return (K, the algorithm's `stats`), with NaN for one not computed."""

    def weights(self) -> Tensors:
        """A copy of the weights, named as in the policy file."""

    def state(self) -> Tensors:
        """A copy of all `STATE_ROWS`. Either engine can go on from it."""

    def close(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """SAC or DQN. Its functions take its own config."""

    stats: tuple[str, ...]
    initial_weights: Callable[[Any, PolicySpec, np.random.Generator], Tensors]
    make_engine: Callable[[Any, PolicySpec, Tensors, int], Engine]
    """From a config, a spec, a state and the number of updates that led to it."""
    draw_noise: Callable[[Any, PolicySpec, int, tuple[int, int], np.random.Generator], np.ndarray]
    """From a config, a spec, the steps so far and (T, N) to independent exploration noise, (T, N, action columns)."""


def initial_state(weights: Tensors) -> Tensors:
    """The state before any update: no moments, and targets that equal the weights."""
    return {
        f"{row}.{name}": values if row in ("weights", "target") else np.zeros_like(values)
        for row in STATE_ROWS
        for name, values in weights.items()
    }


def initial_mlp_weights(spec: PolicySpec, rng: np.random.Generator) -> Tensors:
    """Uniform weights for the hidden layers, zeros for the last ones, and those of any trunk."""
    weights = {}
    for network in spec.networks:
        sizes = spec.sizes(network)
        for name, shape in spec.shapes(network).items():
            layer = int(name.split(".")[2])
            bound = 0.0 if layer == len(sizes) - 2 else sizes[layer] ** -0.5
            if name.endswith("bias") and layer == 0 and bound:
                bound = 0.5  # without a large bias, layer normalisation would hide the size of the inputs
            weights[name] = rng.uniform(-bound, bound, shape).astype(np.float32)
    weights[FIRST_ACTOR_WEIGHT] *= spec.is_actor_input
    if spec.has_trunk:
        from offbeat.policies.trunk import initial_trunk_weights

        weights |= initial_trunk_weights(spec, int(rng.integers(2**63)))
    return weights
