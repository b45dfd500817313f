"""Reward scaling, which keeps the critic's targets near 1 whatever the simulator's units."""

from dataclasses import dataclass, field

import numpy as np

from offbeat.policies.normaliser import Normaliser
from offbeat.ppo.advantages import returns_so_far
from offbeat.sampling.rollout import Rollout
from offbeat.storage import Tensors

LARGEST_SCALED_REWARD = 10.0


@dataclass(frozen=True, eq=False)
class RewardScale:
    returns: Normaliser = field(default_factory=lambda: Normaliser.identity(1))
    largest_reward: float = 0.0
    running: np.ndarray = field(default_factory=lambda: np.zeros(()))
    """Each environment's discounted return so far. Episodes start afresh on resuming, so it is not saved."""

    @property
    def unit(self) -> float:
        """What rewards are divided by: the deviation of the discounted return, unless that is too small.

        The usual guard, clipping the scaled reward, changes the task: rewards of 20 and 21 become equal.
        """
        return max(float(np.sqrt(self.returns.var[0])), self.largest_reward / LARGEST_SCALED_REWARD) or 1.0

    def updated(self, rollout: Rollout, gamma: float) -> "RewardScale":
        running = (
            self.running * ~np.isin(np.arange(rollout.valid.shape[1]), rollout.restarted)
            if rollout.restarted
            else self.running
        )
        returns = returns_so_far(rollout.rewards, rollout.done, running, gamma)
        return RewardScale(
            self.returns.updated(returns[rollout.valid][:, None]),
            max(self.largest_reward, float(np.abs(rollout.rewards).max())),
            np.where(rollout.done[-1], 0.0, returns[-1]),
        )

    def tensors(self) -> Tensors:
        return self.returns.tensors() | {"largest": np.array(self.largest_reward)}

    @staticmethod
    def from_tensors(tensors: Tensors) -> "RewardScale":
        return RewardScale(Normaliser.from_tensors(tensors), float(tensors["largest"]))
