"""PPO's losses, and the interface of the two engines that minimise them: `FusedEngine` and `TorchEngine`.

With ratio = exp(clamp(logp - logp_train, -20, 20)), advantage A and importance weight w, a minibatch's losses are

    actor  = mean(-w * min(ratio * A, clip(ratio, 1 - clip, 1 + clip) * A) - entropy_coef * entropy)
    critic = value_coef * mean((value - return)^2)

A warm start adds two penalties to the actor's:

    reference.coef * mean(KL(reference || policy)) + mean over demonstrations(-loss_weight * logp)

A shared trunk gets the gradient of both losses, and steps with the actor. When the actor stops early, a critic that
shares a trunk stops too.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from offbeat.policies.inputs import NetworkInputs
from offbeat.policies.spec import Network
from offbeat.storage import Tensors

MAX_LOG_RATIO = 20.0

ACTOR_STATS = ("policy_loss", "entropy", "kl", "clip_fraction", "reference_kl", "clone_loss", "actor_grad_norm")
CRITIC_STATS = ("value_loss", "critic_grad_norm")


@dataclass(frozen=True)
class Reference:
    """The reference policy's action distribution on a batch, and the coefficient of the KL penalty towards it."""

    outputs: np.ndarray
    """(B, action width): the means and logits."""
    log_std: np.ndarray
    coef: float


@dataclass(frozen=True)
class Demonstrations:
    """Examples for the behaviour cloning loss. Each epoch splits them, in order, over its minibatches."""

    inputs: NetworkInputs
    actions: np.ndarray
    loss_weights: np.ndarray
    masks: np.ndarray | None = None


@dataclass(frozen=True)
class Batch:
    """The B transitions of one update, as float32."""

    inputs: NetworkInputs
    actions: np.ndarray
    logp_train: np.ndarray
    """PPO's old log-probabilities: the learner's, from before the update."""
    advantages: np.ndarray
    returns: np.ndarray
    """The critic's targets."""
    importance_weights: np.ndarray
    masks: np.ndarray | None = None
    reference: Reference | None = None
    demonstrations: Demonstrations | None = None


class OptimiserSettings(NamedTuple):
    """For one network's Adam. A learning rate of 0 freezes the network and its moments."""

    learning_rate: float
    max_grad_norm: float


@dataclass(frozen=True)
class UpdatePlan:
    """The minibatches and hyperparameters of one update."""

    permutations: np.ndarray
    """(epochs, n): each epoch's shuffle of the transitions or, for a recurrent policy, of the BPTT chunks."""
    n_minibatches: int
    """In each epoch. Minibatch i is `permutation[i * n // n_minibatches : (i + 1) * n // n_minibatches]`."""
    clip: float
    entropy_coef: float
    value_coef: float
    max_kl: float
    """The actor stops, without stepping, at the first minibatch whose k3 estimate of the KL is above this."""
    actor: OptimiserSettings
    critic: OptimiserSettings


class MinibatchStats(NamedTuple):
    """Two tables with a row for each minibatch that was evaluated, and the columns `ACTOR_STATS` or `CRITIC_STATS`."""

    actor: np.ndarray
    critic: np.ndarray


class Engine(Protocol):
    """Holds the networks and their optimisers, and computes forward passes and gradient steps."""

    def embed(self, inputs: NetworkInputs) -> np.ndarray:
        """The (B, width) input of both MLPs: the trunk's output, or the features if there is no trunk."""

    def outputs(self, network: Network, embedding: np.ndarray) -> np.ndarray:
        """The actor's (B, action width) means and logits, or the critic's (B, 1) values."""

    def update(self, batch: Batch, plan: UpdatePlan) -> MinibatchStats:
        """Run every epoch of minibatch gradient steps."""

    def shift_values(self, offset: float) -> None:
        """Add a constant to the critic's output."""

    def weights(self) -> Tensors:
        """A copy of the weights, named as in the policy file."""

    def optimiser_state(self) -> Tensors:
        """Adam's moments `first.NAME` and `second.NAME`, and `steps.NETWORK`. Either engine can load them."""

    def close(self) -> None: ...
