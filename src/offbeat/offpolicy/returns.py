"""n-step returns, and the scale that brings returns into the range of the networks' outputs."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from offbeat.policies.squashed_gaussian import MAX_VALUE
from offbeat.sampling.scans import running_returns
from offbeat.storage import Tensors

# What the largest return so far is scaled to. The rest of SAC's atoms leave room for a better policy.
SCALED_LARGEST_RETURN = 0.8 * MAX_VALUE
MAX_HORIZON = 1000
"""The most steps that a return is taken to last, which matters only for a discount near 1."""


class NStepReturns(NamedTuple):
    """Each is (batch size,). The target of a transition's Q-value is `returns + discounts * value`."""

    returns: np.ndarray
    discounts: np.ndarray
    lengths: np.ndarray
    """The steps from the transition's observation to the one whose value that is."""


def n_step_returns(rewards: np.ndarray, terminated: np.ndarray, available: np.ndarray, gamma: float) -> NStepReturns:
    """Sum windows of rewards, (batch size, n), over their `available` steps or up to their first termination."""
    steps = np.arange(rewards.shape[1])
    is_available = steps < available[:, None]
    terminated = terminated & is_available
    is_counted = is_available & (terminated.cumsum(axis=1) == terminated)  # no step before it terminated
    lengths = is_counted.sum(axis=1)
    returns = np.where(is_counted, rewards, 0) @ gamma**steps
    return NStepReturns(returns, np.where(terminated.any(axis=1), 0.0, gamma**lengths), lengths)


@dataclass(eq=False)
class RewardScale:
    """Tracks the largest discounted sum of rewards so far. Rewards are divided by `scale`, and never shifted."""

    gamma: float
    bounds_by_reward: bool = False
    """Allow for the largest reward at every step. Real returns do not bound those under other goals."""
    inherited: float = 0.0
    """The scale of the critics that the run started from, if any."""
    largest_return: float = 0.0
    _running: np.ndarray = field(default_factory=lambda: np.zeros(1))

    @property
    def scale(self) -> float:
        measured = self.largest_return / SCALED_LARGEST_RETURN
        if not measured:
            return self.inherited or 1.0
        return min(max(self.inherited, measured), 10 * measured)

    def update(self, rewards: np.ndarray, terminated: np.ndarray) -> None:
        """Take (T, N) steps that follow on from the last ones.

        A sum runs on through a truncation, as the values that bootstrap there do.
        """
        gamma = min(self.gamma, 1 - 1 / MAX_HORIZON)
        if self.bounds_by_reward:
            returns = rewards / (1 - gamma)
        else:
            returns = running_returns(rewards, terminated, self._running, gamma)
            self._running = np.where(terminated[-1], 0.0, returns[-1])
        self.largest_return = max(self.largest_return, float(np.abs(returns).max()))

    def restart(self) -> None:
        """Forget the sums under way, before steps that do not follow on from them."""
        self._running = np.zeros(1)

    def tensors(self) -> Tensors:
        return {"inherited": np.array(self.inherited), "largest_return": np.array(self.largest_return)}

    def restore(self, saved: Tensors) -> None:
        self.inherited, self.largest_return = float(saved["inherited"]), float(saved["largest_return"])
