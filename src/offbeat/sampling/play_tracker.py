"""Summing an evaluation's rewards and `info` over each copy's episode, and over its agents if it has several."""

import math
from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

import numpy as np

from offbeat.envs.vec_env import VecStep
from offbeat.sampling.episodes import Episode, EpisodeTracker, mean_without_nan


class PlayedEpisode(NamedTuple):
    """One copy's episode. With several agents, each number is the mean over the episodes that they had in it."""

    total_reward: float
    length: float
    success: float = math.nan
    info: np.ndarray = np.empty((3, 0))
    """(3, info keys): each key's sum, the number of steps that gave it, and its last value or NaN."""
    is_cut_off: bool = False


class PlayTracker:
    """Tracks `n_envs` environments, of which every `agents` consecutive ones are a copy."""

    def __init__(self, n_envs: int, agents: int, n_info_keys: int) -> None:
        self._agents, self._tracker = agents, EpisodeTracker(n_envs)
        self._info = np.zeros((n_envs, 3, n_info_keys))
        self._steps, self._first_steps = 0, np.zeros(n_envs // agents, np.int64)
        self._departed: dict[int, list[PlayedEpisode]] = defaultdict(list)
        """By copy, the episodes of the agents that have left."""
        self.lengths = self._tracker.lengths
        """Of each environment's episode so far."""

    @property
    def longest(self) -> int:
        """The steps of the copy that has gone longest without a reset."""
        return self._steps - int(self._first_steps.min())

    def add(self, step: VecStep) -> dict[int, PlayedEpisode]:
        """Count a step, and return the episodes that it ended, by copy."""
        self._steps += 1
        if step.info is not None:
            is_given = ~np.isnan(step.info)
            is_given[list(step.idle)] = False
            self._info[:, 0] += np.where(is_given, step.info, 0)
            self._info[:, 1] += is_given
            self._info[:, 2] = step.info
        finished = self._tracker.add(step)
        for env, episode in finished.items():
            self._depart(env, episode)
        return {copy: self._end(copy) for copy in (finished if step.ended_copies is None else step.ended_copies)}

    def cut_off(self, copy: int) -> PlayedEpisode:
        """The copy's episode as far as it has got."""
        for env in range(copy * self._agents, (copy + 1) * self._agents):
            if self.lengths[env] or self._agents == 1:
                self._depart(env, Episode(float(self._tracker.returns[env]), float(self.lengths[env]), math.nan))
        return self._end(copy)._replace(is_cut_off=True)

    def _depart(self, env: int, episode: Episode) -> None:
        played = PlayedEpisode(episode.total_reward, episode.length, episode.success, self._info[env].copy())
        self._departed[env // self._agents].append(played)
        self._info[env] = 0

    def _end(self, copy: int) -> PlayedEpisode:
        self._first_steps[copy] = self._steps
        returns, lengths, successes, info, _ = zip(*self._departed.pop(copy), strict=True)
        success = mean_without_nan(successes)
        return PlayedEpisode(fmean(returns), fmean(lengths), math.nan if success is None else success, np.mean(info, 0))
