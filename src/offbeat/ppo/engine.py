"""PPO's losses, and the interface of the two engines that minimise them: `FusedEngine` and `TorchEngine`.

With ratio = exp(clamp(logp - logp_train, -20, 20)), advantage A and importance weight w, a minibatch's losses are

    actor  = mean(-w * min(ratio * A, clip(ratio, 1 - clip, 1 + clip) * A) - entropy_coef * entropy)
             + bound_coef * mean(excess^2)
    critic = value_coef * mean((value - return)^2)

where `excess` is how far each Gaussian's mean lies beyond the action's bounds. Out there every sample is clipped to
the same action, so nothing else would bring it back.

A warm start adds two penalties to the actor's:

    reference.coef * mean(KL(reference || policy)) + mean over demonstrations(-loss_weight * logp)

A shared trunk gets the gradient of both losses, and steps with the actor. When the actor stops early, a critic that
shares a trunk stops too.

With `desired_kl`, the actor's learning rate adapts before each step, by rsl_rl's rule: it is divided by 1.5 if the
minibatch's KL is over twice that, and multiplied by 1.5 if it is under half, within 1e-5 to 1e-2.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from offbeat.policies.inputs import NetworkInputs
from offbeat.policies.spec import Network
from offbeat.storage import Tensors

Rows = TypeVar("Rows", bound=Any)

MAX_LOG_RATIO = 20.0
ADAPTATION_FACTOR, MIN_ADAPTED_RATE, MAX_ADAPTED_RATE = 1.5, 1e-5, 1e-2
ROUNDING_KL = 1e-9
"""An update's first minibatch has a KL of 0, up to this, which says nothing about the learning rate."""

ACTOR_LOSS_STATS = ("policy_loss", "entropy", "kl", "clip_fraction", "reference_kl", "clone_loss", "bound_loss")
ACTOR_STATS = (*ACTOR_LOSS_STATS, "actor_grad_norm", "learning_rate")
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


class Objective(NamedTuple):
    """The part of an `UpdatePlan`'s hyperparameters that is the same throughout a run."""

    clip: float
    value_coef: float
    bound_coef: float
    max_kl: float
    desired_kl: float


@dataclass(frozen=True)
class UpdatePlan:
    """The minibatches and hyperparameters of one update."""

    permutations: np.ndarray
    """(epochs, n): each epoch's shuffle of the transitions or, for a recurrent policy, of the BPTT chunks."""
    n_minibatches: int
    """In each epoch, as `split_evenly` divides it."""
    clip: float
    entropy_coef: float
    value_coef: float
    max_kl: float
    """The actor stops, without stepping, at the first minibatch whose k3 estimate of the KL is above this."""
    actor: OptimiserSettings
    critic: OptimiserSettings
    bound_coef: float = 0.0
    desired_kl: float = 0.0
    """0 leaves the actor's learning rate as it is."""

    @property
    def objective(self) -> Objective:
        return Objective(self.clip, self.value_coef, self.bound_coef, self.max_kl, self.desired_kl)


def split_evenly(rows: Rows, part: int, n_parts: int) -> Rows:
    """One of `n_parts` consecutive parts of an array or a tensor, whose sizes differ by at most 1."""
    return rows[part * len(rows) // n_parts : (part + 1) * len(rows) // n_parts]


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
