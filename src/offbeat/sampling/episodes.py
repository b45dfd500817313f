"""Episode statistics, from rollouts that cut episodes anywhere."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from offbeat.sampling.rollout import Rollout

RECENT = 20


class EpisodeLog:
    """Averages the last `RECENT` episodes, or all that ended in the latest rollout if they are more."""

    def __init__(self, envs: int, info_keys: Sequence[str] = (), saved: dict[str, Any] | None = None) -> None:
        self._info_keys = info_keys
        self._returns, self._lengths = np.zeros(envs), np.zeros(envs)
        self.count: int = saved["count"] if saved else 0
        self._recent: list[Sequence[float]] = saved["recent"] if saved else []

    def state(self) -> dict[str, Any]:
        return {"count": self.count, "recent": self._recent}

    def add(self, rollout: Rollout) -> None:
        returns, lengths = rollout.rewards.cumsum(axis=0), rollout.valid.cumsum(axis=0)
        ended = []
        for t, env, success in zip(*rollout.done.nonzero(), rollout.success.tolist(), strict=True):
            totals = self._returns[env] + returns[t, env], self._lengths[env] + lengths[t, env]
            ended.append((float(totals[0]), float(totals[1]), success))
            self._returns[env], self._lengths[env] = -returns[t, env], -lengths[t, env]
        self._returns += returns[-1]
        self._lengths += lengths[-1]
        self.count += len(ended)
        if ended:
            self._recent = [*self._recent, *ended][-max(RECENT, len(ended)) :]

    @property
    def mean_return(self) -> float | None:
        return self._mean(0)

    def has_reached(self, target: float | None) -> bool:
        return target is not None and self.count >= RECENT and (self.mean_return or 0.0) >= target

    def metrics(self, rollout: Rollout) -> dict[str, float]:
        row = {"mean_return": self._mean(0), "mean_length": self._mean(1), "success_rate": self._mean(2)}
        for column, key in enumerate(self._info_keys):
            values = rollout.info[:, :, column]
            for name, rows in ((f"info/{key}", rollout.valid), (f"final_info/{key}", rollout.done)):
                present = values[rows & ~np.isnan(values)]
                row[name] = float(present.mean()) if present.size else None
        return {"episodes": self.count} | {name: value for name, value in row.items() if value is not None}

    def _mean(self, column: int) -> float | None:
        values = [episode[column] for episode in self._recent if not math.isnan(episode[column])]
        return sum(values) / len(values) if values else None
