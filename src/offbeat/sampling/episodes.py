"""Episode statistics, from whole episodes or from rollouts that cut them anywhere."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from offbeat.envs.stepping import VecStep
from offbeat.errors import notify
from offbeat.sampling.rollout import Rollout
from offbeat.sampling.validation import transition_rewards

RECENT = 20
_MOST_STEPS_BEFORE_ZERO_REWARD_NOTICE = 4000

Episode = tuple[float, float, float]
"""Its return, its length, and `info["is_success"]` or NaN."""


class EpisodeStats:
    """Averages the last `RECENT` episodes, or all of the latest batch if they are more."""

    def __init__(self, saved: dict[str, Any] | None = None) -> None:
        self.count: int = saved["count"] if saved else 0
        self._recent: list[Episode] = saved["recent"] if saved else []

    def state(self) -> dict[str, Any]:
        return {"count": self.count, "recent": self._recent}

    def add(self, ended: Sequence[Episode]) -> None:
        self.count += len(ended)
        if ended:
            self._recent = [*self._recent, *ended][-max(RECENT, len(ended)) :]

    @property
    def mean_return(self) -> float | None:
        return self._mean(0)

    def has_reached(self, target: float | None) -> bool:
        return target is not None and self.count >= RECENT and (self.mean_return or 0.0) >= target

    def metrics(self) -> dict[str, float]:
        row = {"mean_return": self._mean(0), "mean_length": self._mean(1), "success_rate": self._mean(2)}
        return {"episodes": self.count} | {name: value for name, value in row.items() if value is not None}

    def _mean(self, column: int) -> float | None:
        values = [episode[column] for episode in self._recent if not math.isnan(episode[column])]
        return sum(values) / len(values) if values else None


class EpisodeTracker:
    """Each environment's return and length so far, for a loop that sees one step at a time."""

    def __init__(self, envs: int) -> None:
        self.returns, self.lengths = np.zeros(envs), np.zeros(envs, np.int64)

    def add(self, step: VecStep) -> dict[int, Episode]:
        """Return the episodes that this step ended, by environment."""
        self.returns += transition_rewards(step)
        self.lengths += 1
        self.lengths[list(step.idle)] -= 1
        ended = {}
        for ending in step.endings:
            ended[ending.env] = (float(self.returns[ending.env]), float(self.lengths[ending.env]), ending.success)
            self.returns[ending.env], self.lengths[ending.env] = 0, 0
        return ended


class OpenEpisodes:
    """Each environment's totals so far, carried from one rollout to the next."""

    def __init__(self, envs: int) -> None:
        self._returns, self._lengths = np.zeros(envs), np.zeros(envs)

    def ended_in(self, rollout: Rollout) -> list[Episode]:
        self._returns[list(rollout.restarted)] = self._lengths[list(rollout.restarted)] = 0
        returns, lengths = rollout.rewards.cumsum(axis=0), rollout.valid.cumsum(axis=0)
        ended = []
        for t, env, success in zip(*rollout.done.nonzero(), rollout.success.tolist(), strict=True):
            totals = self._returns[env] + returns[t, env], self._lengths[env] + lengths[t, env]
            ended.append((float(totals[0]), float(totals[1]), success))
            self._returns[env], self._lengths[env] = -returns[t, env], -lengths[t, env]
        self._returns += returns[-1]
        self._lengths += lengths[-1]
        return ended


class ZeroRewardNotice:
    """Tells the user, once and early, if a run's first rewards are all 0: there is then nothing to learn from."""

    def __init__(self, env_name: str, total_steps: int) -> None:
        self._env_name = env_name
        self._due_at = min(_MOST_STEPS_BEFORE_ZERO_REWARD_NOTICE, total_steps // 4)
        self._is_settled = False
        self._began_at: int | None = None

    def see(self, rewards: np.ndarray, steps_so_far: int) -> None:
        """`rewards` are the latest ones, and `steps_so_far` counts them too."""
        if self._began_at is None:  # a resumed run does not know its earlier rewards
            self._began_at = max(0, steps_so_far - np.size(rewards))
        self._is_settled = self._is_settled or bool(np.any(rewards))
        steps = steps_so_far - self._began_at
        if not self._is_settled and steps >= self._due_at:
            self._is_settled = True
            notify(
                f"Every reward of {self._env_name} has been 0 for {steps:,} steps, and with no reward nothing can be "
                "learned yet. Check the reward; if it is only sparse, the run must explore until it meets one."
            )


def info_metrics(rollout: Rollout, keys: Sequence[str]) -> dict[str, float]:
    row = {}
    for column, key in enumerate(keys):
        values = rollout.info[:, :, column]
        for name, rows in ((f"info/{key}", rollout.valid), (f"final_info/{key}", rollout.done)):
            if (present := values[rows & ~np.isnan(values)]).size:
                row[name] = float(present.mean())
    return row
