"""PPO's training loop (Schulman et al., 2017): collect a rollout, update on it, and repeat."""

import contextlib
from collections.abc import Generator

from offbeat.auditing.mismatch_log import MismatchLog
from offbeat.data.demos.reading import OfflineDataset
from offbeat.envs.sources import EnvSource
from offbeat.errors import notify
from offbeat.host import keep_freed_memory
from offbeat.policies.policy import Policy
from offbeat.policies.spec import PolicySpec
from offbeat.ppo.config import PPOConfig
from offbeat.ppo.fallback import Fallback
from offbeat.ppo.learner import Learner
from offbeat.ppo.pipeline import Pipeline
from offbeat.runs.folder import Checkpoint
from offbeat.runs.metrics import Metrics
from offbeat.runs.result import Result
from offbeat.sampling.episodes import EpisodeStats, OpenEpisodes, info_metrics
from offbeat.sampling.evaluation import evaluate_during_training
from offbeat.training.progress import show_lines
from offbeat.training.runner import save_if_best
from offbeat.training.trainer import EvalResult, RunContext, Schedule


class PPOTrainer:
    """Without a checkpoint, it begins from the policy `start` and keeps imitating `demos`, or from fresh weights."""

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

        self._sampling = context.resources.enter_context(contextlib.ExitStack())
        self._pipeline = self._sampling.enter_context(contextlib.closing(Pipeline(config, source, spec, self.steps)))
        self._learner = context.resources.enter_context(
            contextlib.closing(Learner(config, spec, tensors, start, demos))
        )
        self._fallback = Fallback.of_run(start, tensors, header)
        if self._fallback is not None:
            context.resources.enter_context(self._fallback.explaining_a_stop(lambda: self.steps))

        self._episodes = EpisodeStats(header.get("episodes"))
        self._open_episodes = OpenEpisodes(config.envs)
        self._mismatch_log = MismatchLog(context.folder.logprobs, self.steps, is_control=True)
        self._metrics: Metrics = {}
        self._logged_names: set[str] = set()

    @property
    def is_finished(self) -> bool:
        return self.steps >= self._config.steps or self._episodes.has_reached(self._config.stop_at_return)

    def train(self) -> Generator[None]:
        config, context = self._config, self._context
        if self._fallback is not None and config.eval_every and self.steps == 0:
            self._make_starting_policy_the_best(self._fallback)

        while not self.is_finished:
            with context.collecting():
                rollout = self._pipeline.next_rollout(self._learner, self.steps)
            if not rollout.valid.any():  # the environments only reset
                continue

            annealing = 1 - self.steps / config.steps if config.anneal else 1.0
            # The short rollout that ends a run gets a learning rate to match.
            learning_rate_factor = annealing * len(rollout.valid) / config.rollout_steps
            with context.updating():
                update_metrics, logprobs = self._learner.update(rollout, learning_rate_factor)
                self.steps += int(rollout.valid.sum())
                if logprobs is not None:
                    update_metrics |= self._mismatch_log.add(logprobs.logp_train, logprobs.logp_sampler, self.steps)
                self._episodes.add(self._open_episodes.ended_in(rollout))
                self._metrics = self._episodes.metrics() | info_metrics(rollout, config.info_keys) | update_metrics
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
        for key in self._config.info_keys:
            if self._logged_names and f"info/{key}" not in self._logged_names:
                notify(f"{self._source.name} never put {key!r} in its info, so it was not logged.")
        details = {} if self._fallback is None else self._compare_with_starting_policy(self._fallback)
        return Result(self._context.folder.path, self.steps, self._episodes.mean_return, details=details)

    def _policy(self) -> Policy:
        return self._learner.policy(self._context.metadata)

    def _make_starting_policy_the_best(self, fallback: Fallback) -> None:
        """So that best.safetensors is never worse than the policy that the run began from."""
        config, context = self._config, self._context
        with context.interrupts.allowed(), context.timed("eval"):
            policy = fallback.starting_policy(self._policy())
            evaluation = evaluate_during_training(policy, self._source, config.eval_episodes, config.seed)
            save_if_best(policy, context.folder, evaluation.mean_return, steps=0)

    def _compare_with_starting_policy(self, fallback: Fallback) -> Metrics:
        """Settle which of the two is saved, and return the comparison."""
        context = self._context
        if fallback.settled_at != self.steps:
            self._sampling.close()  # a simulator may allow only so many copies at once
            if context.show_progress:
                show_lines([f"{context.folder.path}: comparing with the starting policy"])
            mean_length = self._episodes.metrics().get("mean_length", 0.0)
            context.has_unsaved_changes = True
            with context.interrupts.allowed():
                fallback.compare(self._policy(), self._source, self._config.seed, self.steps, mean_length)
        if fallback.keeps_start:
            notify(
                f"The trained policy scored below the starting policy, so {context.folder.policy} is the "
                "starting policy."
            )
        return fallback.record()
