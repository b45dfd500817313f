"""Episode returns, lengths and success rates, accumulated step by step or rollout by rollout."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from offbeat.envs.vec_env import VecStep
from offbeat.errors import notify
from offbeat.sampling.rollout import Rollout
from offbeat.sampling.validation import transition_rewards

STATS_WINDOW = 20
MAX_STEPS_BEFORE_ZERO_REWARD_NOTICE = 4000


class Episode(NamedTuple):
    total_reward: float
    length: float
    success: float
    """`info["is_success"]`, or NaN."""


class EpisodeStats:
    """Means over the last `STATS_WINDOW` episodes, or over all that were last added if those are more."""

    def __init__(self, saved: dict[str, Any] | None = None) -> None:
        self.count: int = saved["count"] if saved else 0
        self._recent = np.array(saved["recent"] if saved else [], np.float64).reshape(-1, len(Episode._fields))

    def state(self) -> dict[str, Any]:
        return {"count": self.count, "recent": self._recent.tolist()}

    def add(self, episodes: Sequence[Episode] | np.ndarray) -> None:
        """An array has a row for each episode, with the columns of `Episode`."""
        self.count += len(episodes)
        if len(episodes):
            self._recent = np.concatenate([self._recent, episodes])[-max(STATS_WINDOW, len(episodes)) :]

    @property
    def mean_return(self) -> float | None:
        return mean_without_nan(self._recent[:, 0])

    def has_reached(self, target: float | None) -> bool:
        """Whether the mean return over a full window is at least `target`."""
        return target is not None and self.count >= STATS_WINDOW and (self.mean_return or 0.0) >= target

    def metrics(self) -> dict[str, float]:
        names = ("mean_return", "mean_length", "success_rate")
        means = dict(zip(names, map(mean_without_nan, self._recent.T), strict=True))
        return {"episodes": self.count} | {name: mean for name, mean in means.items() if mean is not None}


class EpisodeTracker:
    """Each environment's return and length so far, for a loop that takes one step at a time."""

    def __init__(self, envs: int) -> None:
        self.returns = np.zeros(envs)
        self.lengths = np.zeros(envs, np.int64)

    def add(self, step: VecStep) -> dict[int, Episode]:
        """Count a step, and return the episodes that it ended, by environment."""
        self.returns += transition_rewards(step)
        self.lengths += 1
        self.lengths[list(step.idle)] -= 1

        finished = {}
        for end in step.episode_ends:
            finished[end.env] = Episode(float(self.returns[end.env]), float(self.lengths[end.env]), end.success)
            self.returns[end.env] = self.lengths[end.env] = 0
        return finished

    def abandon(self, envs: Sequence[int]) -> None:
        self.returns[list(envs)] = self.lengths[list(envs)] = 0


class RolloutEpisodeTracker:
    """Each environment's return and length so far, carried from one rollout to the next."""

    def __init__(self, envs: int) -> None:
        self._totals = np.zeros((envs, 2))

    def add_rollout(self, rollout: Rollout) -> np.ndarray:
        """Count a rollout. Return a row of `Episode`'s columns for each episode that ended, in order of time."""
        self._totals[list(rollout.restarted)] = 0
        sums = self._totals + np.stack([rollout.rewards, rollout.valid], axis=2).cumsum(axis=0)

        # Environment by environment, an episode's totals are the sums at its end less those at the end before.
        envs, times = rollout.done.T.nonzero()
        at_ends = sums[times, envs]
        totals, follows_another = at_ends.copy(), envs[1:] == envs[:-1]
        totals[1:][follows_another] -= at_ends[:-1][follows_another]

        is_last = np.diff(envs, append=-1) != 0
        self._totals = sums[-1]
        self._totals[envs[is_last]] -= at_ends[is_last]
        return np.column_stack([totals[times.argsort(kind="stable")], rollout.success])


class ZeroRewardNotice:
    """Warns once, early in a run, if every reward so far has been 0."""

    def __init__(self, env_name: str, total_steps: int) -> None:
        self._env_name = env_name
        self._steps_before_notice = min(MAX_STEPS_BEFORE_ZERO_REWARD_NOTICE, total_steps // 4)
        self._is_active = True
        self._first_step: int | None = None

    def update(self, rewards: np.ndarray, steps_so_far: int) -> None:
        """Take the latest rewards. `steps_so_far` includes their steps."""
        if self._first_step is None:  # a resumed run does not know its earlier rewards
            self._first_step = max(0, steps_so_far - np.size(rewards))
        self._is_active = self._is_active and not np.any(rewards)

        steps = steps_so_far - self._first_step
        if self._is_active and steps >= self._steps_before_notice:
            self._is_active = False
            notify(
                f"Every reward of {self._env_name} has been 0 for {steps:,} steps, and with no reward nothing can be "
                "learned yet. Check the reward; if it is only sparse, the run must explore until it meets one."
            )


def info_metrics(rollout: Rollout, keys: Sequence[str]) -> dict[str, float]:
    """Each key's mean over the rollout's transitions (`info/KEY`), and over its episodes' ends (`final_info/KEY`)."""
    metrics = {}
    for column, key in enumerate(keys):
        values = rollout.info[:, :, column]
        for name, is_included in ((f"info/{key}", rollout.valid), (f"final_info/{key}", rollout.done)):
            included = values[is_included & ~np.isnan(values)]
            if included.size:
                metrics[name] = float(included.mean())
    return metrics


def warn_of_unlogged_info(keys: Sequence[str], logged_names: Collection[str], env_name: str) -> None:
    """Point out each of the info `keys` that no row of metrics has held, if there has been a row."""
    for key in keys:
        if logged_names and f"info/{key}" not in logged_names:
            notify(f"{env_name} never put {key!r} in its info, so it was not logged.")


def mean_without_nan(values: Sequence[float] | np.ndarray) -> float | None:
    numbers = np.asarray(values, np.float64)
    numbers = numbers[~np.isnan(numbers)]
    return float(numbers.mean()) if len(numbers) else None
