"""Holding the mean cost of an episode under a limit, by a Lagrange multiplier under feedback (Stooke et al., 2020).

The controller is proportional and integral. It acts on the multiplier's logarithm, on the error as a share of the
limit, and in time as a share of the run, so its gains suit any units and budget.

The limit is for the saved policy, which has no exploration noise. So the cost of training episodes, which are many, is
scaled by how that of a few deterministic ones compared with it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from offbeat.envs.sources import EnvSource
from offbeat.errors import RewardError
from offbeat.reporting.final_evaluation import cost_details
from offbeat.sampling.episodes import RolloutEpisodeTracker
from offbeat.sampling.evaluation import ActingPolicy, play
from offbeat.sampling.rollout import Rollout
from offbeat.seeds import Stream, env_seed

COST_KEY = "cost"

MIN_MULTIPLIER, MAX_MULTIPLIER = 0.02, 100.0
_PROPORTIONAL_GAIN, _INTEGRAL_GAIN = 5.0, 25.0
# Aiming at the limit itself would leave half of all runs over it.
_TARGET_SHARE = 0.96
# As shares of the run: how long the means remember, and the interval and the steps of deterministic episodes.
_COST_MEMORY, _DETERMINISTIC_MEMORY, _MEASURE_EVERY, _MEASURING_SHARE = 0.02, 0.1, 0.02, 0.1
_MAX_MEASURED_EPISODES = 20
# In a run of few episodes, each mean remembers at least so many, or the multiplier would follow their noise.
_MIN_TRAINING_EPISODES, _MIN_DETERMINISTIC_EPISODES = 6, 10
# The cost in training, that of deterministic episodes, and that in training when those were played.
_MEANS = ("cost", "deterministic_cost", "cost_beside")


@dataclass(frozen=True)
class FadingMean:
    """A mean in which a value's weight falls by a factor of e in every `memory` steps."""

    value: float = 0.0
    weight: float = 0.0
    steps: int = 0

    def add(self, values: Sequence[float], steps: int, memory: float, each_weight: float = 1.0) -> "FadingMean":
        if not values:
            return self
        old_weight = self.weight * math.exp((self.steps - steps) / memory)
        weight = old_weight + each_weight * len(values)
        return FadingMean((old_weight * self.value + each_weight * sum(values)) / weight, weight, steps)


class CostConstraint:
    """Tracks the cost of a run of `total_steps`, and sets the multiplier. `saved` is an earlier `state()`."""

    def __init__(
        self, limit: float, source: EnvSource, seed: int, total_steps: int, n_envs: int, saved: Mapping[str, Any] | None
    ) -> None:
        self._limit, self._source, self._seed, self._total_steps = limit, source, seed, total_steps
        self._open_episodes = RolloutEpisodeTracker(n_envs)
        self._integral: float = saved["integral"] if saved else math.log(MIN_MULTIPLIER)
        self._cost, self._deterministic_cost, self._cost_beside = (
            FadingMean(**saved[name]) if saved else FadingMean() for name in _MEANS
        )
        self._measured_at = self._deterministic_cost.steps

    @property
    def multiplier(self) -> float:
        return math.exp(_bounded(self._integral + _PROPORTIONAL_GAIN * self._error))

    def split_costs(self, rollout: Rollout) -> Rollout:
        """Move the last column of the rollout's `info` to its `costs`."""
        costs = np.where(rollout.valid, rollout.info[:, :, -1], 0.0)
        if not np.isfinite(costs).all():
            raise RewardError(
                f"cost_limit (--cost-limit) needs a finite info[{COST_KEY!r}] at every step, but {self._source.name} "
                "left it out, or gave NaN or infinity. Give 0 where there is no cost."
            )
        of_all_ranks = rollout.of_all_ranks and self.split_costs(rollout.of_all_ranks)
        return replace(rollout, info=rollout.info[:, :, :-1], costs=costs, of_all_ranks=of_all_ranks)

    def update(self, rollout: Rollout, steps: int) -> None:
        """Take a rollout that has its `costs`. The run's `steps` include it."""
        assert rollout.costs is not None
        costs, lengths, _ = self._open_episodes.add_rollout(replace(rollout, rewards=rollout.costs)).T
        if len(costs):
            memory = max(_COST_MEMORY * self._total_steps, _MIN_TRAINING_EPISODES * lengths.mean())
            self._cost = self._cost.add(costs.tolist(), steps, memory)
        share_of_run = int(rollout.valid.sum()) / self._total_steps
        self._integral = _bounded(self._integral + _INTEGRAL_GAIN * self._error * share_of_run)

    def episodes_due(self, steps: int, mean_length: float | None) -> int:
        """The deterministic episodes to play now. A ready environment has no second copy to play them in."""
        elapsed = steps - self._measured_at
        if self._source.is_instance or not mean_length or elapsed < _MEASURE_EVERY * self._total_steps:
            return 0
        return min(_MAX_MEASURED_EPISODES, int(_MEASURING_SHARE * elapsed / mean_length))

    def measure(self, policy: ActingPolicy, episodes: int, steps: int) -> None:
        seed, max_steps = env_seed(self._seed, Stream.COST_ENVS, steps), (steps - self._measured_at) // 2
        played = play(policy, self._source, episodes, seed, info_keys=(COST_KEY,), max_steps=max_steps)
        costs = [float(episode.info[0, 0]) for episode in played if not episode.is_cut_off]
        steps_per_episode = (steps - self._measured_at) / episodes
        memory = max(_DETERMINISTIC_MEMORY * self._total_steps, _MIN_DETERMINISTIC_EPISODES * steps_per_episode)
        self._measured_at = steps
        # An early policy may cost many times the limit, and would outweigh every later comparison.
        weight = min(1.0, self._limit / abs(self._cost.value)) if self._limit and self._cost.value else 1.0
        self._deterministic_cost = self._deterministic_cost.add(costs, steps, memory, weight)
        self._cost_beside = self._cost_beside.add([self._cost.value] * len(costs), steps, memory, weight)

    def metrics(self) -> dict[str, float]:
        return {"cost_multiplier": self.multiplier} | ({"mean_cost": self._cost.value} if self._cost.weight else {})

    def details(self) -> dict[str, Any]:
        """For a run's result, unless its final evaluation has better."""
        return cost_details(self._limit, self.metrics().get("mean_cost"))

    def state(self) -> dict[str, Any]:
        means = map(asdict, (self._cost, self._deterministic_cost, self._cost_beside))
        return {"integral": self._integral, **dict(zip(_MEANS, means, strict=True))}

    @property
    def _error(self) -> float:
        if not self._cost.weight:
            return 0.0
        cost = deterministic_cost_now(self._cost.value, self._deterministic_cost.value, self._cost_beside.value)
        excess = cost - _TARGET_SHARE * self._limit
        return excess / (max(self._limit, abs(excess)) or 1.0)


def deterministic_cost_now(training_now: float, deterministic_then: float, training_then: float) -> float:
    """A fall is taken in proportion, since an old difference could be more than all that is left of the cost."""
    if 0 <= training_now < training_then and deterministic_then >= 0:
        return deterministic_then * training_now / training_then
    return deterministic_then + training_now - training_then


def _bounded(log_multiplier: float) -> float:
    return min(max(log_multiplier, math.log(MIN_MULTIPLIER)), math.log(MAX_MULTIPLIER))
