"""Reward scaling, which keeps the critic's targets near 1 whatever the simulator's units."""

from dataclasses import dataclass, field, replace

import numpy as np

from offbeat.policies.normaliser import RunningMeanStd
from offbeat.ppo.advantages import returns_so_far
from offbeat.sampling.rollout import Rollout
from offbeat.storage import Tensors

LARGEST_SCALED_REWARD = 10.0


@dataclass(frozen=True, eq=False)
class RewardScale:
    returns: RunningMeanStd = field(default_factory=lambda: RunningMeanStd.identity(1))
    largest_reward: float = 0.0
    running: np.ndarray = field(default_factory=lambda: np.zeros(()))
    """Each environment's discounted return so far. Episodes start afresh on resuming, so it is not saved."""
    inherited_unit: float = 0.0
    """The unit of a critic that an earlier run trained, or 0."""

    @property
    def unit(self) -> float:
        """What rewards are divided by: the deviation of the discounted return, unless that is too small.

        The usual guard, clipping the scaled reward, changes the task: rewards of 20 and 21 become equal.
        """
        measured = max(float(np.sqrt(self.returns.var[0])), self.largest_reward / LARGEST_SCALED_REWARD)
        if not self.inherited_unit:
            return measured or 1.0
        # A trained critic's values are in its own unit, which holds unless the rewards are of another order.
        if not self.largest_reward:
            return self.inherited_unit
        return min(max(self.inherited_unit, measured / 10), measured * 100)

    def updated(self, rollout: Rollout, gamma: float) -> "RewardScale":
        running = (
            self.running * ~np.isin(np.arange(rollout.valid.shape[1]), rollout.restarted)
            if rollout.restarted
            else self.running
        )
        returns = returns_so_far(rollout.rewards, rollout.done, running, gamma)
        return replace(
            self,
            returns=self.returns.updated(returns[rollout.valid][:, None]),
            largest_reward=max(self.largest_reward, float(np.abs(rollout.rewards).max())),
            running=np.where(rollout.done[-1], 0.0, returns[-1]),
        )

    def tensors(self) -> Tensors:
        return self.returns.tensors() | {
            "largest": np.array(self.largest_reward),
            "inherited": np.array(self.inherited_unit),
        }

    @staticmethod
    def from_tensors(tensors: Tensors) -> "RewardScale":
        inherited = float(tensors.get("inherited", 0.0))  # format 1 has none
        return RewardScale(RunningMeanStd.from_tensors(tensors), float(tensors["largest"]), inherited_unit=inherited)
