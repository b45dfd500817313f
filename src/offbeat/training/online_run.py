"""What the trainers of PPO, SAC and DQN keep besides a learner: episodes, a cost constraint, and the policy to save."""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import Any

import numpy as np

from offbeat.envs.sources import EnvSource
from offbeat.policies.policy import Policy
from offbeat.runs.folder import Checkpoint
from offbeat.runs.metrics import Metrics
from offbeat.runs.result import Result
from offbeat.sampling.episodes import EpisodeStats, RolloutEpisodeTracker, info_metrics, warn_of_unlogged_info
from offbeat.sampling.evaluation import evaluate_during_training
from offbeat.sampling.rollout import Rollout
from offbeat.storage import Tensors
from offbeat.training.config import OnlineConfig
from offbeat.training.constraint import COST_KEY, CostConstraint
from offbeat.training.fallback import Fallback
from offbeat.training.final_evaluation import with_final_evaluation
from offbeat.training.trainer import EvalResult, RunContext, Schedule


class OnlineRun:
    """Follows a run from `checkpoint`, or from its start. `policy` gives the learner's policy as it is now.

    `fallback` is the starting policy of a new warm start.
    """

    def __init__(
        self,
        config: OnlineConfig,
        n_envs: int,
        source: EnvSource,
        context: RunContext,
        checkpoint: Checkpoint | None,
        policy: Callable[[], Policy],
        fallback: Fallback | None,
        cost_limit: float | None,
    ) -> None:
        header = checkpoint.header if checkpoint else {}
        self._config, self._source, self._context, self._policy = config, source, context, policy
        self.steps: int = header.get("steps", 0)
        self.env_resources = context.resources.enter_context(contextlib.ExitStack())
        """What holds the training environments. `finish` closes it, since a simulator may allow only so many copies."""
        self.fallback = Fallback.from_checkpoint(*checkpoint) if checkpoint else fallback
        if self.fallback is not None:
            context.resources.enter_context(self.fallback.note_skipped_comparison(lambda: self.steps))

        self._episodes = EpisodeStats(header.get("episodes"))
        self._open_episodes = RolloutEpisodeTracker(n_envs)
        self._is_explored = np.zeros(n_envs, bool)
        """Where an explorer has acted in the episode that is under way."""
        self._logged_names: set[str] = set()
        self._info_means: dict[str, list[float]] = defaultdict(list)
        self._constraint = None
        if cost_limit is not None:
            saved = header.get("constraint")
            self._constraint = CostConstraint(cost_limit, source, config.seed, config.steps, n_envs, saved)

    @property
    def is_finished(self) -> bool:
        return self.steps >= self._config.steps or self._episodes.has_reached(self._config.stop_at_return)

    @property
    def cost_keys(self) -> tuple[str, ...]:
        """What the samplers must read from `info`, after every other key."""
        return () if self._constraint is None else (COST_KEY,)

    @property
    def cost_multiplier(self) -> float:
        return 0.0 if self._constraint is None else self._constraint.multiplier

    def begin(self) -> None:
        config = self._config
        if self.fallback is not None and config.eval_every and self.steps == 0 and self._context.ranks.is_first:
            self.fallback.save_as_best(self._policy(), self._source, self._context, config.eval_episodes, config.seed)

    def collect(self, collect_rollout: Callable[[], Rollout]) -> Rollout:
        """The next rollout that has a transition, with its costs if they are limited."""
        constraint = self._constraint
        with self._context.collecting():
            while not (rollout := collect_rollout()).outcomes.valid.any():  # the environments only reset
                pass
            if constraint is None:
                return rollout
            if episodes := constraint.episodes_due(self.steps, self._episodes.metrics().get("mean_length")):
                constraint.measure(self._policy(), episodes, self.steps)
            return constraint.split_costs(rollout)

    def count(self, rollout: Rollout, *, is_explorers: bool = False) -> None:
        """Record a rollout's steps, episodes, info and costs. An episode that an explorer had a part in is left out."""
        episodes = self._open_episodes.add_rollout(rollout)
        if is_explorers:
            episodes, self._is_explored = episodes[:0], ~rollout.done[-1]
        elif self._is_explored.any():
            is_first_end = rollout.done.cumsum(axis=0) == 1
            episodes = episodes[~(is_first_end & self._is_explored)[rollout.done]]
            self._is_explored &= ~rollout.done.any(axis=0)
        self.count_episodes(int(rollout.valid.sum()), episodes)
        self.add_info(info_metrics(rollout, self._config.info_keys))
        if self._constraint is not None:
            self._constraint.update(rollout, self.steps)

    def count_episodes(self, transitions: int, episodes: np.ndarray) -> None:
        self.steps += transitions
        self._episodes.add(episodes)

    def add_info(self, means: Metrics) -> None:
        """Take a rollout's means of the info keys. The next row has their means over its rollouts."""
        for name, mean in means.items():
            self._info_means[name].append(mean)

    def metrics(self, others: Metrics) -> Metrics:
        """A row of the episodes' and the info's metrics, and the `others`."""
        others = {name: fmean(means) for name, means in self._info_means.items()} | others
        self._info_means.clear()
        self._logged_names.update(others)
        return self._episodes.metrics() | (self._constraint.metrics() if self._constraint else {}) | others

    def evaluate(self) -> EvalResult:
        policy = self._policy()
        evaluation = evaluate_during_training(policy, self._source, self._config.eval_episodes, self._config.seed)
        return EvalResult(evaluation.metrics(), policy)

    def checkpoint(self, tensors: Tensors) -> Checkpoint:
        """The learner's `tensors`, with the state here."""
        header: dict[str, Any] = {"episodes": self._episodes.state()}
        if self._constraint is not None:
            header["constraint"] = self._constraint.state()
        if self.fallback is None:
            return Checkpoint(tensors, header)
        return Checkpoint(tensors | self.fallback.tensors(), header | self.fallback.header())

    def save_policy(self) -> None:
        path = self._context.folder.policy
        if self.fallback is None:
            self._policy().save(path, {"steps": self.steps})
        else:
            self.fallback.save_better(self._policy(), path, self.steps)

    def finish(self, workers: int) -> Result:
        config, context, policy = self._config, self._context, self._policy()
        warn_of_unlogged_info(config.info_keys, self._logged_names, self._source.name)
        self.env_resources.close()
        details = {} if self._constraint is None else self._constraint.details()
        if self.fallback is not None:
            details |= self.fallback.settle(policy, self._source, context, config.seed, self.steps, self._episodes)
            policy = self.fallback.starting_policy(policy) if self.fallback.keeps_start else policy
        result = Result(context.folder.path, self.steps, self._episodes.mean_return, details=details)
        return with_final_evaluation(result, policy, self._source, context, config, self._episodes, workers)


class OnlineTrainer:
    """The part of a `Trainer` that its `OnlineRun` answers."""

    def __init__(self, run: OnlineRun, config: OnlineConfig, log_every: int = 1) -> None:
        self._run, self.evaluate, self.save_policy = run, run.evaluate, run.save_policy
        self.schedule = Schedule(
            total_steps=config.steps,
            log_every=log_every,
            eval_every=config.eval_every,
            eval_at_end=config.eval_every > 0,
        )

    @property
    def steps(self) -> int:
        return self._run.steps

    @property
    def is_finished(self) -> bool:
        return self._run.is_finished
