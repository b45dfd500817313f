"""PPO's training loop (Schulman et al., 2017): collect a rollout, update on it, and repeat."""

import contextlib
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
from offbeat.runs.folder import Checkpoint
from offbeat.runs.metrics import Metrics
from offbeat.runs.result import Result
from offbeat.sampling.episodes import (
    EpisodeStats,
    RolloutEpisodeTracker,
    ZeroRewardNotice,
    info_metrics,
    warn_of_unlogged_info,
)
from offbeat.sampling.evaluation import evaluate_during_training
from offbeat.sampling.local import SamplerSpec
from offbeat.sampling.rollout import Rollout, RolloutRequest, draw_noise
from offbeat.seeds import Stream, env_seed, generator
from offbeat.training.fallback import Fallback
from offbeat.training.placement import make_sampler
from offbeat.training.trainer import EvalResult, RunContext, Schedule


class PPOTrainer:
    """PPO's `Trainer`: it joins a `RolloutCollector` to a `Learner`, and keeps the metrics and checkpoints.

    Without a checkpoint, it warm-starts from the policy `start` and keeps imitating `demos`, or begins afresh.
    """

    def __init__(
        self,
        config: PPOConfig,
        source: EnvSource,
        spec: PolicySpec,
        start: Policy | None,
        demos: OfflineDataset | None,
        context: RunContext,
        checkpoint: Checkpoint | None,
    ) -> None:
        tensors, header = checkpoint or (None, {})
        self._config, self._source, self._context = config, source, context
        self.schedule = Schedule(
            total_steps=config.steps, eval_every=config.eval_every, eval_at_end=config.eval_every > 0
        )
        self.steps: int = header.get("steps", 0)
        if spec.preprocessor.image_fields:
            keep_freed_memory()

        # A stack of its own lets `finish` close the environments early.
        self._env_resources = context.resources.enter_context(contextlib.ExitStack())
        self._collector = RolloutCollector(config, source, spec, self.steps)
        self._env_resources.callback(self._collector.close)
        self._learner = Learner(config, spec, tensors, start, demos)
        context.resources.callback(self._learner.close)

        if tensors is not None:
            self._fallback = Fallback.from_checkpoint(tensors, header)
        else:
            self._fallback = None if start is None else Fallback(start.weights, start.value_scale)
        if self._fallback is not None:
            context.resources.enter_context(self._fallback.note_skipped_comparison(lambda: self.steps))

        self._episodes = EpisodeStats(header.get("episodes"))
        self._open_episodes = RolloutEpisodeTracker(config.envs)
        self._mismatch_log = MismatchLog(context.folder.logprobs, self.steps, is_control=True)
        self._metrics: Metrics = {}
        self._logged_names: set[str] = set()

    @property
    def is_finished(self) -> bool:
        return self.steps >= self._config.steps or self._episodes.has_reached(self._config.stop_at_return)

    def train(self) -> Generator[None]:
        config, context = self._config, self._context
        if self._fallback is not None and config.eval_every and self.steps == 0:
            self._fallback.save_as_best(self._policy(), self._source, context, config.eval_episodes, config.seed)

        while not self.is_finished:
            with context.collecting():
                rollout = self._collector.collect(self._learner, self.steps)
            if not rollout.valid.any():  # the environments only reset
                continue

            annealing = 1 - self.steps / config.steps if config.anneal else 1.0
            # The short rollout that ends a run gets a learning rate to match.
            learning_rate_factor = annealing * len(rollout.valid) / config.rollout_steps
            with context.updating():
                self._update(rollout, learning_rate_factor)
            yield

    def metrics(self) -> Metrics:
        self._logged_names.update(self._metrics)
        return self._metrics

    def evaluate(self) -> EvalResult:
        policy = self._policy()
        evaluation = evaluate_during_training(policy, self._source, self._config.eval_episodes, self._config.seed)
        return EvalResult(evaluation.metrics(), policy)

    def checkpoint(self) -> Checkpoint:
        self._mismatch_log.flush()
        tensors, header = self._learner.state(), {"episodes": self._episodes.state()}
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

    def _update(self, rollout: Rollout, learning_rate_factor: float) -> None:
        """Update the learner on a rollout, and record its steps, episodes and metrics."""
        update_metrics, _, logprobs = self._learner.update(rollout, learning_rate_factor)
        self.steps += int(rollout.valid.sum())
        if logprobs is not None:
            update_metrics |= self._mismatch_log.add(logprobs.logp_train, logprobs.logp_sampler, self.steps)
        self._episodes.add(self._open_episodes.add_rollout(rollout))
        self._metrics = self._episodes.metrics() | info_metrics(rollout, self._config.info_keys) | update_metrics

    def _policy(self) -> Policy:
        return self._learner.policy(self._context.metadata)


class RolloutCollector:
    """Collects the learner's rollouts, and keeps the sampler `config.lag` rollouts ahead of it.

    Requests go out at fixed points in the loop, never when a worker happens to be free. So every rollout's lag is
    known in advance, and a lagged run is as reproducible as any other.
    """

    def __init__(self, config: PPOConfig, source: EnvSource, spec: PolicySpec, steps: int) -> None:
        self._config = config
        seed = env_seed(config.seed, Stream.TRAINING_ENVS, steps)
        sampler_spec = SamplerSpec(source, spec, seed, range(config.envs), config.envs, config.info_keys)
        self._sampler = make_sampler(sampler_spec, config, config.device)
        self._pending_sizes: deque[int] = deque()
        """The transitions in each rollout that has been requested but not yet collected."""
        self._zero_rewards = ZeroRewardNotice(source.name, config.steps)

    def collect(self, learner: Learner, steps: int) -> Rollout:
        """Request rollouts from the learner's weights, and return the oldest. `steps` is the run's count so far."""
        config, pending = self._config, self._pending_sizes
        while len(pending) <= config.lag and (steps_before := steps + sum(pending)) < config.steps:
            length = min(config.rollout_steps, math.ceil((config.steps - steps_before) / config.envs))
            rng = generator(config.seed, Stream.ACTIONS, learner.updates + len(pending))
            noise = draw_noise(learner.spec.action, length, config.envs, rng)
            request = RolloutRequest(learner.weights, learner.normaliser, learner.updates, noise, steps_before)
            pending.append(length * config.envs)
            self._sampler.submit(request)

        rollout = self._sampler.collect()
        self._zero_rewards.update(rollout.rewards, steps + pending.popleft())
        return rollout

    def close(self) -> None:
        self._sampler.close()
