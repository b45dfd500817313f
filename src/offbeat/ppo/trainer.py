"""PPO's training loop (Schulman et al., 2017): collect a rollout, update on it, and repeat."""

import math
from collections import deque
from collections.abc import Generator

from offbeat.auditing.monitor import MismatchLog
from offbeat.data.demos.dataset import OfflineDataset
from offbeat.envs.sources import EnvSource
from offbeat.host import keep_freed_memory
from offbeat.policies.policy import Policy
from offbeat.policies.spec import PolicySpec
from offbeat.ppo.config import PPOConfig
from offbeat.ppo.learner import Learner
from offbeat.ppo.schedules import stage_at
from offbeat.ranks import ALONE, Ranks
from offbeat.runs.folder import Checkpoint
from offbeat.runs.metrics import Metrics
from offbeat.runs.result import Result
from offbeat.sampling.episodes import (
    ZeroRewardNotice,
)
from offbeat.sampling.local import SamplerSpec
from offbeat.sampling.rollout import Rollout, RolloutRequest, draw_noise, with_outcomes_of_all_ranks
from offbeat.seeds import Stream, env_seed, generator
from offbeat.training.fallback import Fallback
from offbeat.training.online_run import OnlineRun, OnlineTrainer
from offbeat.training.placement import make_sampler
from offbeat.training.trainer import RunContext


class PPOTrainer(OnlineTrainer):
    """PPO's `Trainer`: it joins a `RolloutCollector` to a `Learner`.

    Without a checkpoint, it warm-starts from the policy `start` and keeps imitating `demos`, or begins afresh.
    """

    def __init__(
        self,
        config: PPOConfig,
        source: EnvSource,
        spec: PolicySpec,
        agents: int,
        start: Policy | None,
        demos: OfflineDataset | None,
        context: RunContext,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._config, self._context = config, context
        fallback = None if start is None else Fallback(start.weights, start.value_scale)
        run = OnlineRun(config, config.envs, source, context, checkpoint, self.policy, fallback, config.cost_limit)
        super().__init__(run, config)
        if spec.preprocessor.image_fields:
            keep_freed_memory()

        seed, info_keys = env_seed(config.seed, Stream.TRAINING_ENVS, run.steps), config.info_keys + run.cost_keys
        sampler_spec = SamplerSpec(source, spec, seed, range(config.envs), config.envs, info_keys, agents)
        self._collector = RolloutCollector(config, sampler_spec, context.ranks)
        run.env_resources.callback(self._collector.close)
        self.call_envs = self._collector.call_envs
        self._learner = Learner(config, spec, checkpoint.tensors if checkpoint else None, start, demos, context.ranks)
        context.resources.callback(self._learner.close)
        self._mismatch_log = None
        if context.ranks.is_first:
            self._mismatch_log = MismatchLog(context.folder.logprobs, run.steps, is_control=True)
        self._metrics: Metrics = {}

    def train(self) -> Generator[None]:
        run = self._run
        run.begin()
        while not run.is_finished:
            rollout = run.collect(lambda: self._collector.collect(self._learner, run.steps))
            with self._context.updating():
                self._update(rollout)
            yield

    def metrics(self) -> Metrics:
        return self._run.metrics(self._metrics)

    def checkpoint(self) -> Checkpoint:
        if self._mismatch_log is not None:
            self._mismatch_log.flush()
        return self._run.checkpoint(self._learner.state())

    def finish(self) -> Result:
        return self._run.finish(workers=self._config.envs if self._config.workers is None else self._config.workers)

    def policy(self) -> Policy:
        return self._learner.policy(self._context.metadata)

    def _update(self, rollout: Rollout) -> None:
        """Update the learner on a rollout, and record its steps, episodes and metrics."""
        config, run, metrics, logprobs = self._config, self._run, dict[str, float](), None
        if not self._context.ranks.sum(not rollout.valid.any()):  # or some rank's environments only reset
            stage = stage_at(config, run.steps, len(rollout.valid))
            metrics, _, logprobs = self._learner.update(rollout, stage, run.cost_multiplier)
        run.count(rollout.outcomes)
        if logprobs is not None and self._mismatch_log is not None:
            metrics |= self._mismatch_log.add(logprobs.logp_train, logprobs.logp_sampler, self.steps)
        self._metrics = metrics


class RolloutCollector:
    """Collects the learner's rollouts, and keeps the sampler `config.lag` rollouts ahead of it.

    Requests go out at fixed points in the loop, never when a worker happens to be free. So every rollout's lag is
    known in advance, and a lagged run is as reproducible as any other.
    """

    def __init__(self, config: PPOConfig, spec: SamplerSpec, ranks: Ranks = ALONE) -> None:
        self._config, self._ranks = config, ranks
        self._own = spec.split(ranks.count)[ranks.index]
        self._sampler = make_sampler(self._own, config, config.device)
        self.call_envs = self._sampler.apply
        self._pending_sizes: deque[int] = deque()
        """The transitions in each rollout that has been requested but not yet collected."""
        self._zero_rewards = ZeroRewardNotice(spec.source.name, config.steps)

    def collect(self, learner: Learner, steps: int) -> Rollout:
        """Request rollouts from the learner's weights, and return the oldest. `steps` is the run's count so far."""
        config, pending = self._config, self._pending_sizes
        while len(pending) <= config.lag and (steps_before := steps + sum(pending)) < config.steps:
            length = min(config.rollout_steps, math.ceil((config.steps - steps_before) / config.envs))
            rng = generator(config.seed, Stream.ACTIONS, learner.updates + len(pending))
            noise = draw_noise(learner.spec.action, length, config.envs, rng)
            request = RolloutRequest(learner.weights, learner.normaliser, learner.updates, noise, steps_before)
            pending.append(length * config.envs)
            self._sampler.submit(request.for_envs(self._own.env_ids))

        rollout = with_outcomes_of_all_ranks(self._sampler.collect(), self._ranks)
        self._zero_rewards.update(rollout.outcomes.rewards, steps + pending.popleft())
        return rollout

    def close(self) -> None:
        self._sampler.close()
