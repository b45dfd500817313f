"""The training loop of SAC and DQN: collect a few steps, store them, take the gradient steps that are due."""

import contextlib
from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from offbeat.envs.sources import EnvSource
from offbeat.host import keep_freed_memory
from offbeat.offpolicy.collector import Collector
from offbeat.offpolicy.config import OffPolicyConfig
from offbeat.offpolicy.engine import Algorithm
from offbeat.offpolicy.experience import Experience
from offbeat.offpolicy.goals import GoalProbe, goal_functions
from offbeat.offpolicy.hindsight import Hindsight
from offbeat.offpolicy.learner import Learner
from offbeat.offpolicy.replay import Transitions
from offbeat.policies.policy import Policy
from offbeat.policies.spec import PolicySpec
from offbeat.runs.folder import Checkpoint
from offbeat.runs.metrics import Metrics
from offbeat.runs.result import Result
from offbeat.sampling.episodes import EpisodeStats, RolloutEpisodeTracker, info_metrics, warn_of_unlogged_info
from offbeat.sampling.evaluation import evaluate_during_training
from offbeat.sampling.local import SamplerSpec
from offbeat.sampling.rollout import Rollout
from offbeat.seeds import Stream, env_seed
from offbeat.training.fallback import Fallback
from offbeat.training.trainer import EvalResult, RunContext, Schedule


@dataclass(frozen=True, kw_only=True)
class RunInputs:
    """What a run is built from. One with a checkpoint has no `start` or `demos`, since that holds both."""

    algorithm: Algorithm
    config: OffPolicyConfig
    source: EnvSource
    spec: PolicySpec
    goals: GoalProbe | None
    start: Policy | None
    demos: Transitions | None


class OffPolicyTrainer:
    """The `Trainer` of SAC and DQN: it joins a `Collector` to a `Learner` through their `Experience`."""

    def __init__(self, inputs: RunInputs, context: RunContext, checkpoint: Checkpoint | None) -> None:
        tensors, header = checkpoint or (None, {})
        config, source, spec, start = inputs.config, inputs.source, inputs.spec, inputs.start
        self._config, self._source, self._context = config, source, context
        self.schedule = Schedule(
            total_steps=config.steps,
            log_every=config.log_every,
            eval_every=config.eval_every,
            eval_at_end=config.eval_every > 0,
        )
        self.steps: int = header.get("steps", 0)

        # A stack of its own lets `finish` close the environments early.
        self._env_resources = context.resources.enter_context(contextlib.ExitStack())
        info_keys = config.info_keys + (inputs.goals.info_keys if inputs.goals else ())
        seed = env_seed(config.seed, Stream.TRAINING_ENVS, self.steps)
        sampler_spec = SamplerSpec(source, spec, seed, range(config.envs), config.envs, info_keys)
        self._collector = Collector(config, inputs.algorithm, sampler_spec)
        self._env_resources.callback(self._collector.close)

        self._experience = self._make_experience(inputs, checkpoint)
        if spec.preprocessor.image_fields:
            keep_freed_memory()
        self._learner = Learner(config, spec, inputs.algorithm, self._experience, tensors, start)
        context.resources.callback(self._learner.close)

        if tensors is not None:
            self._fallback = Fallback.from_checkpoint(tensors, header)
        else:
            self._fallback = None if start is None else Fallback(start.weights, start.value_scale, spec=start.spec)
        self._start = None
        if self._fallback is not None:
            self._start = self._fallback.starting_policy(self._policy())
            context.resources.enter_context(self._fallback.note_skipped_comparison(lambda: self.steps))

        self._episodes = EpisodeStats(header.get("episodes"))
        self._open_episodes = RolloutEpisodeTracker(config.envs)
        self._info_means: dict[str, list[float]] = defaultdict(list)
        self._logged_names: set[str] = set()

    @property
    def is_finished(self) -> bool:
        return self.steps >= self._config.steps or self._episodes.has_reached(self._config.stop_at_return)

    def train(self) -> Generator[None]:
        config, context, learner = self._config, self._context, self._learner
        if self._fallback is not None and config.eval_every and self.steps == 0:
            self._fallback.save_as_best(self._policy(), self._source, context, config.eval_episodes, config.seed)

        while not self.is_finished:
            with context.collecting():
                rollout = self._collector.collect(learner.policy(), learner.updates, self.steps)
            if not rollout.valid.any():  # the environments only reset
                continue
            with context.updating():
                self._add(rollout)
                learner.update(self.steps, self._start)
            yield

    def metrics(self) -> Metrics:
        info = {name: fmean(means) for name, means in self._info_means.items()}
        self._info_means.clear()
        metrics = self._episodes.metrics() | info | self._learner.metrics()
        self._logged_names.update(metrics)
        return metrics

    def evaluate(self) -> EvalResult:
        policy = self._policy()
        evaluation = evaluate_during_training(policy, self._source, self._config.eval_episodes, self._config.seed)
        return EvalResult(evaluation.metrics(), policy)

    def checkpoint(self) -> Checkpoint:
        tensors, header = self._learner.tensors() | self._experience.tensors(), {"episodes": self._episodes.state()}
        if self._fallback is None:
            return Checkpoint(tensors, header)
        return Checkpoint(tensors | self._fallback.tensors(), header | self._fallback.header())

    def save_policy(self) -> None:
        path = self._context.folder.policy
        if self._fallback is None:
            self._policy().save(path, {"steps": self.steps})
        else:
            self._fallback.save_better(self._policy(), path, self.steps)

    def finish(self) -> Result:
        warn_of_unlogged_info(self._config.info_keys, self._logged_names, self._source.name)
        details = {}
        if self._fallback is not None:
            self._env_resources.close()  # a simulator may allow only so many copies at once
            details = self._fallback.settle(
                self._policy(), self._source, self._context, self._config.seed, self.steps, self._episodes
            )
        return Result(self._context.folder.path, self.steps, self._episodes.mean_return, details=details)

    def _make_experience(self, inputs: RunInputs, checkpoint: Checkpoint | None) -> Experience:
        hindsight = None
        if inputs.goals is not None:
            functions = self._env_resources.enter_context(goal_functions(inputs.source, inputs.goals))
            hindsight = Hindsight(inputs.spec, functions, inputs.config.her_fraction)
        experience = Experience(inputs.config, inputs.spec, hindsight, inputs.source.name)
        if inputs.goals is not None:  # real steps may never get the reward for reaching a goal
            experience.reward_scale.update(np.full((1, 1), inputs.goals.largest_reward), np.ones((1, 1), bool))
        if checkpoint is not None:
            experience.restore(checkpoint.tensors)
        elif inputs.demos is not None:
            experience.add_demos(inputs.demos)
        return experience

    def _add(self, rollout: Rollout) -> None:
        """Store a rollout, and record its steps, episodes and info."""
        if rollout.next_masks is not None and not self._learner.spec.uses_masks:
            self._learner.enable_late_masks()
        self._experience.add_rollout(rollout)
        self.steps += int(rollout.valid.sum())
        self._episodes.add(self._open_episodes.add_rollout(rollout))
        for name, mean in info_metrics(rollout, self._config.info_keys).items():
            self._info_means[name].append(mean)

    def _policy(self) -> Policy:
        return self._learner.policy(self._context.metadata)
