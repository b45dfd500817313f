"""The training loop of SAC and DQN: collect a few steps, store them, take the gradient steps that are due."""

from collections.abc import Generator
from dataclasses import dataclass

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
from offbeat.sampling.local import SamplerSpec
from offbeat.sampling.rollout import Rollout
from offbeat.seeds import Stream, env_seed
from offbeat.training.fallback import Fallback
from offbeat.training.online_run import OnlineRun, OnlineTrainer
from offbeat.training.trainer import RunContext


@dataclass(frozen=True, kw_only=True)
class RunInputs:
    """What a run is built from. One with a checkpoint has no `start` or `demos`, since that holds both."""

    algorithm: Algorithm
    config: OffPolicyConfig
    source: EnvSource
    spec: PolicySpec
    agents: int
    goals: GoalProbe | None
    cost_limit: float | None
    start: Policy | None
    demos: Transitions | None


class OffPolicyTrainer(OnlineTrainer):
    """The `Trainer` of SAC and DQN: it joins a `Collector` to a `Learner` through their `Experience`."""

    def __init__(self, inputs: RunInputs, context: RunContext, checkpoint: Checkpoint | None) -> None:
        config, source, spec, start = inputs.config, inputs.source, inputs.spec, inputs.start
        self._config, self._context = config, context
        fallback = (
            None
            if start is None
            else Fallback(start.weights, start.value_scale, spec=start.spec, value_offset=start.value_offset)
        )
        run = OnlineRun(config, config.envs, source, context, checkpoint, self.policy, fallback, inputs.cost_limit)
        super().__init__(run, config, config.log_every)

        info_keys = config.info_keys + (inputs.goals.info_keys if inputs.goals else ()) + run.cost_keys
        seed = env_seed(config.seed, Stream.TRAINING_ENVS, run.steps)
        sampler_spec = SamplerSpec(source, spec, seed, range(config.envs), config.envs, info_keys, inputs.agents)
        self._collector = Collector(config, inputs.algorithm, sampler_spec)
        run.env_resources.callback(self._collector.close)
        self.call_envs = self._collector.call_envs

        self._experience = self._make_experience(inputs, checkpoint)
        if spec.preprocessor.image_fields:
            keep_freed_memory()
        saved = checkpoint.tensors if checkpoint else None
        self._learner = Learner(config, spec, inputs.algorithm, self._experience, saved, start)
        context.resources.callback(self._learner.close)
        self._explorer = None
        if config.explore == "bonus":
            from offbeat.offpolicy.explorer import Explorer  # only now, so that workers start before Numba loads

            self._explorer = Explorer(config, spec, inputs.algorithm, self._experience, saved)
            context.resources.callback(self._explorer.learner.close)
        self._start = None if run.fallback is None else run.fallback.starting_policy(self.policy())

    def train(self) -> Generator[None]:
        run, learner = self._run, self._learner
        run.begin()
        while not run.is_finished:
            rollout = run.collect(lambda: self._collector.collect(self._behaviour_policy, learner.updates, run.steps))
            with self._context.updating():
                self._add(rollout)
                learner.update(run.steps, self._start, run.cost_multiplier)
                if self._explorer is not None:
                    self._explorer.learner.update(run.steps)
            yield

    def metrics(self) -> Metrics:
        return self._run.metrics(self._learner.metrics() | (self._explorer.metrics() if self._explorer else {}))

    def checkpoint(self) -> Checkpoint:
        explorer = self._explorer.tensors() if self._explorer else {}
        return self._run.checkpoint(self._learner.tensors() | self._experience.tensors() | explorer)

    def finish(self) -> Result:
        return self._run.finish(workers=self._config.envs if self._config.workers is None else self._config.workers)

    def policy(self) -> Policy:
        return self._learner.policy(self._context.metadata)

    def _behaviour_policy(self, steps_before: int) -> Policy:
        """The policy for the rollout that begins after so many steps."""
        if self._explorer is not None and self._explorer.takes_turn(steps_before):
            return self._explorer.learner.policy()
        return self._learner.policy()

    def _make_experience(self, inputs: RunInputs, checkpoint: Checkpoint | None) -> Experience:
        hindsight = None
        if inputs.goals is not None:
            functions = self._run.env_resources.enter_context(goal_functions(inputs.source, inputs.goals))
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
        is_explorers = self._explorer is not None and self._explorer.takes_turn(self._collector.latest_start)
        self._run.count(rollout, is_explorers=is_explorers)
