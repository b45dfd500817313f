"""Advantages and returns by GAE or V-trace, and the scaling of the rewards that go into them.

Time is the first axis of every array, and any others are independent environments.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from offbeat.errors import InputError
from offbeat.policies.preprocessing import RunningMeanStd
from offbeat.ranks import ALONE, Ranks
from offbeat.sampling.rollout import Rollout
from offbeat.sampling.scans import backward_scan, running_returns
from offbeat.storage import Tensors

MAX_SCALED_REWARD = 10.0
# With all of the time baseline taken from its targets, a critic would not learn a time that it can observe.
BASELINE_SHARE_FOR_CRITIC = 0.95
# Nearer to 1, the level of the values would grow past what float32 can resolve.
MAX_GAMMA_FOR_CENTRING = 0.9999


def gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: float = 0.99,
    lam: float = 0.95,
) -> tuple[np.ndarray, np.ndarray]:
    """Generalised advantage estimates (Schulman et al., 2016) and returns, the critic's targets, as float64.

    All arrays share one shape, (T,) or (T, N). `next_values[t]` is the value of the observation that
    step t led to: where an episode ended, its true final one, not the next episode's first.

        delta[t] = rewards[t] + gamma * next_values[t] * (1 - terminated[t]) - values[t]
        advantages[t] = delta[t] + gamma * lam * (1 - done[t]) * advantages[t + 1]
        returns = advantages + values

    A step is done if it is terminated or truncated. Both cut the trace, but only a truncated step bootstraps.
    """
    return vtrace(rewards, values, next_values, terminated, truncated, None, gamma, lam)


def vtrace(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    log_ratios: ArrayLike | None,
    gamma: float = 0.99,
    lam: float = 0.95,
) -> tuple[np.ndarray, np.ndarray]:
    """V-trace advantages and returns (Espeholt et al., 2018): `gae`, corrected for another policy's actions.

    `log_ratios` is logp_train - logp_sampler, and None gives plain GAE. The other arguments, and delta, are `gae`'s.

        rho[t] = min(1, exp(log_ratios[t]))
        advantages[t] = delta[t] + gamma * lam * (1 - done[t]) * rho[t + 1] * advantages[t + 1]
        returns = rho * advantages + values

    The paper's advantage has a leading rho[t]. It is left out, so that the caller's importance weight is the only one.
    """
    rewards, values, next_values = (np.asarray(x, np.float64) for x in (rewards, values, next_values))
    terminated, truncated = np.asarray(terminated, bool), np.asarray(truncated, bool)
    shapes = [x.shape for x in (rewards, values, next_values, terminated, truncated)]
    if log_ratios is not None:
        shapes.append(np.shape(log_ratios))
    if len(set(shapes)) > 1 or not shapes[0]:
        raise InputError(f"The arrays must share one shape, (T,) or (T, N), but got {shapes}.")
    if not (0 <= gamma <= 1 and 0 <= lam <= 1):
        raise InputError(f"gamma and lam must be from 0 to 1, but are {gamma} and {lam}.")

    deltas = rewards + gamma * np.where(terminated, 0.0, next_values) - values
    rho = np.ones_like(values) if log_ratios is None else np.exp(np.minimum(log_ratios, 0, dtype=np.float64))
    next_rho = np.roll(rho, -1, axis=0)
    advantages = backward_scan(deltas, np.where(terminated | truncated, 0.0, gamma * lam * next_rho))
    return advantages, rho * advantages + values


def value_offset(
    rewards: np.ndarray, values: np.ndarray, next_values: np.ndarray, gamma: float, ranks: Ranks = ALONE
) -> float:
    """The constant that, added to every value, makes the mean TD error 0. No step may have terminated.

    Without terminations, nothing anchors the values' level, and bootstrapping takes many updates to find it. Until then
    every TD error is off by the same amount, so an advantage mostly counts the steps that are left in its trace.
    Removing that is reward centring (Naik et al., 2024).
    """
    if gamma > MAX_GAMMA_FOR_CENTRING:
        return 0.0
    total, count = ranks.sum([np.sum(rewards + gamma * next_values - values), len(rewards)])
    return float(total / count / (1 - gamma))


def time_baseline(advantages: np.ndarray, valid: np.ndarray, ranks: Ranks = ALONE) -> np.ndarray:
    """(T, 1): how far the mean of the (T, N) advantages at each step lies from their overall mean.

    Copies whose episodes have one length move in step. Whatever depends on the time, but is missing from the
    observation, then moves all their advantages alike. No action caused that, and a critic that tried to predict it
    would reward the actions that betray the time. So most of it is taken from the critic's targets too.
    """
    sums, counts = ranks.sum([(advantages * valid).sum(axis=1), valid.sum(axis=1)])
    return (sums / counts.clip(1) - sums.sum() / counts.sum())[:, None]


def terminates_early(rollout: Rollout) -> bool:
    """Whether an episode terminated while another went on. Then its length depends on its actions."""
    return bool((rollout.terminated.any(axis=1) & (rollout.valid & ~rollout.done).any(axis=1)).any())


@dataclass(eq=False)
class RewardScaler:
    """Tracks the scale of the rewards, to keep the critic's targets near 1 whatever the simulator's units."""

    return_stats: RunningMeanStd = field(default_factory=lambda: RunningMeanStd.identity(1))
    max_abs_reward: float = 0.0
    inherited_scale: float = 0.0
    """The scale of a critic that an earlier run trained, or 0."""
    last_returns: np.ndarray = field(default_factory=lambda: np.zeros(()))
    """Each environment's discounted return so far. Episodes start afresh on resuming, so it is not saved."""

    @property
    def scale(self) -> float:
        """What rewards are divided by: the standard deviation of the discounted return, unless that is too small.

        A floor on the scale replaces the common clipping of scaled rewards, which would make 20 and 21 equal.
        """
        measured = max(float(np.sqrt(self.return_stats.var[0])), self.max_abs_reward / MAX_SCALED_REWARD)
        if not self.inherited_scale:
            return measured or 1.0
        # A trained critic keeps its scale, unless the rewards are of another order of magnitude.
        if not self.max_abs_reward:
            return self.inherited_scale
        return min(max(self.inherited_scale, measured / 10), measured * 100)

    def update(self, rollout: Rollout, gamma: float) -> None:
        """Add a rollout's rewards to the running statistics."""
        last_returns = self.last_returns
        if rollout.restarted:
            was_restarted = np.isin(np.arange(rollout.valid.shape[1]), rollout.restarted)
            last_returns = np.where(was_restarted, 0.0, last_returns)
        returns = running_returns(rollout.rewards, rollout.done, last_returns, gamma)

        self.return_stats = self.return_stats.combine(returns[rollout.valid][:, None])
        self.max_abs_reward = max(self.max_abs_reward, float(np.abs(rollout.rewards).max()))
        self.last_returns = np.where(rollout.done[-1], 0.0, returns[-1])

    def tensors(self) -> Tensors:
        return {
            **self.return_stats.tensors(),
            "largest": np.array(self.max_abs_reward),
            "inherited": np.array(self.inherited_scale),
        }

    @staticmethod
    def from_tensors(tensors: Tensors) -> "RewardScaler":
        return RewardScaler(
            return_stats=RunningMeanStd.from_tensors(tensors),
            max_abs_reward=float(tensors["largest"]),
            inherited_scale=float(tensors.get("inherited", 0.0)),  # format 1 has none
        )
