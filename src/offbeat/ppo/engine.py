"""What the learner hands an engine, and what it gets back.

With ratio = exp(clamp(logp - logp_train, -20, 20)), a minibatch's losses are

    actor  = mean(-weight * min(ratio * A, clip(ratio, 1 - clip, 1 + clip) * A)
                  - entropy_coef * entropy + reference.coef * KL(reference || policy))
             + mean over its demonstrations(-weight * logp)
    critic = value_coef * mean((value - target)^2)

A trunk descends their sum, as a part of the actor. When the actor stops, a critic that shares one stops too.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from offbeat.policies.inputs import NetworkInputs
from offbeat.policies.spec import Network
from offbeat.storage import Tensors

LOG_RATIO_LIMIT = 20.0

ACTOR_STATS = (
    "policy_loss",
    "entropy",
    "kl",
    "clip_fraction",
    "reference_kl",
    "clone_loss",
    "actor_grad_norm",
)
CRITIC_STATS = ("value_loss", "critic_grad_norm")


@dataclass(frozen=True)
class Reference:
    """A distribution to stay close to."""

    outputs: np.ndarray
    """(n, action width): its actor's means and logits."""
    log_std: np.ndarray
    coef: float


@dataclass(frozen=True)
class Demonstrations:
    """Rows to imitate. Each epoch deals them out, in order, over its minibatches."""

    inputs: NetworkInputs
    actions: np.ndarray
    weights: np.ndarray
    masks: np.ndarray | None = None


@dataclass(frozen=True)
class Batch:
    """n transitions, as float32."""

    inputs: NetworkInputs
    actions: np.ndarray
    logp_train: np.ndarray
    advantages: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    masks: np.ndarray | None = None
    reference: Reference | None = None
    demonstrations: Demonstrations | None = None


class Descent(NamedTuple):
    """How one network's Adam moves. A rate of 0 freezes the network and its moments."""

    rate: float
    max_grad_norm: float


@dataclass(frozen=True)
class Plan:
    order: np.ndarray
    """(epochs, n): each epoch's shuffle of the rows, or with memory, of the pieces."""
    minibatches: int
    """Minibatch i is order[epoch, i * n // minibatches : (i + 1) * n // minibatches]: an even split."""
    clip: float
    entropy_coef: float
    value_coef: float
    max_kl: float
    """The actor stops, without stepping, at the first minibatch whose k3 KL is above this."""
    actor: Descent
    critic: Descent


class Stats(NamedTuple):
    """A row for each minibatch that was looked at, with the columns named above."""

    actor: np.ndarray
    critic: np.ndarray


class Engine(Protocol):
    def embed(self, inputs: NetworkInputs) -> np.ndarray: ...
    def outputs(self, network: Network, embedding: np.ndarray) -> np.ndarray: ...
    def update(self, batch: Batch, plan: Plan) -> Stats: ...

    def weights(self) -> Tensors:
        """A copy, named as in the policy file."""

    def optimiser_state(self) -> Tensors:
        """Adam's `first.NAME` and `second.NAME` moments and `steps.NETWORK`, the same for every engine."""

    def close(self) -> None: ...
