"""DreamerV3's training loop: act in the environment, store the step, and update on replayed sequences."""

import contextlib
from collections import defaultdict
from collections.abc import Generator
from typing import Any

import numpy as np

from offbeat import host, storage
from offbeat.dreamer import checkpointing
from offbeat.dreamer.collector import Collector
from offbeat.dreamer.config import DreamerConfig
from offbeat.dreamer.open_loop import open_loop_prediction
from offbeat.dreamer.policy import Agent, DreamerPolicy
from offbeat.dreamer.preprocessing import refit_reward_unit
from offbeat.dreamer.replay import Frontier, RewardFunction
from offbeat.dreamer.spec import AgentSpec
from offbeat.dreamer.state_bonus import StateBonus
from offbeat.envs.calls import EnvCall
from offbeat.envs.sources import EnvSource
from offbeat.envs.user_code import guard_calls
from offbeat.errors import InputError
from offbeat.exploration.bonus import explorer_share
from offbeat.runs.folder import Checkpoint
from offbeat.runs.metrics import Metrics
from offbeat.runs.result import Result
from offbeat.sampling.episodes import EpisodeStats, ZeroRewardNotice
from offbeat.sampling.evaluation import evaluate_during_training
from offbeat.sampling.sampler import Sampler
from offbeat.sampling.stepping import CheckedStep, StepperSpec, StepRequest
from offbeat.seeds import Stream, env_seed, generator
from offbeat.training.final_evaluation import with_final_evaluation
from offbeat.training.placement import make_sampler
from offbeat.training.progress import progress_display
from offbeat.training.trainer import EvalResult, RunContext, Schedule

_PRETRAINING_UPDATES_AVERAGED = 100
# Over states, disagreement is about 1 / visits, so every state is drawn about as often. Over the latent it varies less.
NOVELTY_EXPONENTS = {"states": 1, "latent": 4}
_EXPLORER_METRICS = {
    "mean_return": "explorer_return",
    "mean_length": "explorer_length",
    "success_rate": "explorer_success_rate",
}


class DreamerTrainer:
    """Trains DreamerV3 for the runner. A `reward_function` replaces the environment's rewards."""

    def __init__(
        self,
        config: DreamerConfig,
        source: EnvSource,
        spec: AgentSpec,
        start: checkpointing.Start,
        reward_function: RewardFunction | None,
        context: RunContext,
        checkpoint: Checkpoint | None,
    ) -> None:
        header = checkpoint.header if checkpoint else {}
        self._config, self._source, self._context = config, source, context
        self.schedule = Schedule(
            total_steps=config.steps,
            log_every=config.log_every,
            eval_every=config.eval_every,
            eval_at_end=config.eval_every > 0,
        )
        self.steps: int = header.get("steps", 0)
        self._sampler: Sampler[StepRequest, CheckedStep] | None = None
        self._env_resources = context.resources.enter_context(contextlib.ExitStack())
        host.keep_freed_memory()

        if reward_function is not None:
            guard = context.resources.enter_context(guard_calls(f"The function {config.relabel}", config.timeout))
            reward_function = guard(reward_function)
        self._reward_function = reward_function
        if checkpoint is not None:
            self._learner, self._replay = checkpointing.restore(config, spec, checkpoint, context.folder.path)
        else:
            self._learner, self._replay = checkpointing.create(config, spec, start, reward_function)
        world, actor = self._learner.networks.world, self._learner.networks.task.actor
        self._policy = DreamerPolicy(
            Agent(spec, world.encoder, world.rssm, actor), context.metadata, masks=config.masks
        )
        self._state_bonus = None
        if self._learner.networks.bonus_head is not None:
            self._state_bonus = StateBonus(spec, self._replay, generator(config.seed, Stream.ENSEMBLE))

        self._updates_due: float = header.get("owed", 0.0)
        """The updates that the train ratio still asks for, given the steps so far."""
        self._episodes = EpisodeStats(header.get("episodes"))
        """Those of the task policy, or of a pure explorer."""
        self._explorer_episodes = EpisodeStats(header.get("explorer_episodes"))
        """Those of an explorer that takes turns with the task policy."""
        self._mean_return: float | None = header.get("mean_return")
        self._update_metrics: dict[str, list[float]] = defaultdict(list)

    @property
    def is_finished(self) -> bool:
        return self.steps >= self._config.steps and not self._is_pretraining

    def train(self) -> Generator[None]:
        if self._is_pretraining:
            yield from self._pretrain()
        if self.steps < self._config.steps:
            yield from self._collect_and_update()
        self._make_due_updates()  # a run that was stopped after its last step may have some left

    def _pretrain(self) -> Generator[None]:
        """The `--updates` on an earlier run's steps or on logs, before any new step."""
        config, context, learner = self._config, self._context, self._learner
        display = progress_display(f"{context.folder.path} (updates)", learner.updates, config.updates)
        with display if context.show_progress else contextlib.nullcontext(lambda row: None) as show_progress:
            while self._is_pretraining:
                for values in self._update_metrics.values():
                    del values[:-_PRETRAINING_UPDATES_AVERAGED]
                self._update()
                show_progress({"steps": learner.updates})
                if self._is_pretraining:
                    yield
        yield  # the last update's, once the progress display has closed

    def _collect_and_update(self) -> Generator[None]:
        config, context, replay = self._config, self._context, self._replay
        steps_per_batch = config.batch_size * config.batch_length
        zero_rewards = ZeroRewardNotice(self._source.name, config.steps)
        expects_rewards = config.explore == "none" and self._reward_function is None and replay.max_abs_reward == 0

        with context.interrupts.allowed():
            collector = self._make_collector()
        while self.steps < config.steps:
            share = {"none": 0.0, "bonus": explorer_share(self.steps / config.steps), "pure": 1.0}[config.explore]
            with context.timed("collect"):
                collector.send_actions(self.steps, share)
            # Workers step meanwhile. The order is the same without them, so that their number changes no result.
            self._make_due_updates()
            with context.timed("collect"):
                collected = collector.receive(context.interrupts.allowed())

            self.steps += collected.transitions
            self._episodes.add(collected.explorer_episodes if config.explore == "pure" else collected.episodes)
            if config.explore == "bonus":
                self._explorer_episodes.add(collected.explorer_episodes)
            if replay.has_masks:
                self._learner.enable_masks()
            if expects_rewards:
                zero_rewards.update(collected.rewards, self.steps)
            if len(replay) >= config.learning_starts and replay.can_sample:
                self._updates_due += collected.decisions * config.train_ratio / steps_per_batch
            if self.steps >= config.steps:
                self._make_due_updates()
            yield

    def _make_due_updates(self) -> None:
        while self._updates_due >= 1:
            self._update()
            self._updates_due -= 1
            self._context.interrupts.raise_pending()

    def _update(self) -> None:
        """One update of the world model, the actor and the critic, on one batch of sequences."""
        config, context, learner = self._config, self._context, self._learner
        with context.timed("update"):
            rng = generator(config.seed, Stream.MINIBATCHES, learner.updates)
            frontier = Frontier(
                config.frontier_sequences, NOVELTY_EXPONENTS[config.ensemble], config.explore == "bonus"
            )
            indices, sequences = self._replay.sample(config.batch_size, rng, frontier)
            labels = {}
            if self._state_bonus is not None:
                sequences["disagreement"], labels["novelty"] = self._state_bonus.label(sequences)
            learner.compile(sequences, context.interrupts.allowed)

        share_left = max(0.0, 1 - self.steps / max(1, config.steps))
        learning_rate_factor = min(1.0, 2 * share_left) if config.anneal else 1.0
        with context.updating():
            self._fit_scaling_if_due()
            metrics, replay_updates = learner.update(sequences, learning_rate_factor, self._replay.max_abs_reward)
            self._replay.write_back(indices, replay_updates | labels)
        metrics["learning_rate"] = learning_rate_factor * config.learning_rate
        for name, value in metrics.items():
            self._update_metrics[name].append(value)

    def metrics(self) -> Metrics | None:
        """Means over the updates since the last call. All of pretraining makes one row, at step 0."""
        if self._is_pretraining:
            return None
        episode_metrics = self._episodes.metrics()
        if self._config.explore == "pure":
            episode_metrics = {_EXPLORER_METRICS.get(name, name): value for name, value in episode_metrics.items()}
        else:
            self._mean_return = self._episodes.mean_return
            explorer_metrics = self._explorer_episodes.metrics()
            episode_metrics["episodes"] += explorer_metrics.pop("episodes")
            episode_metrics |= {_EXPLORER_METRICS[name]: value for name, value in explorer_metrics.items()}
        update_metrics = {name: float(np.mean(values)) for name, values in self._update_metrics.items()}
        self._update_metrics.clear()
        return {"updates": self._learner.updates, **episode_metrics, **update_metrics}

    def evaluate(self) -> EvalResult:
        config = self._config
        evaluation = evaluate_during_training(self._policy, self._source, config.eval_episodes, config.seed)
        metrics = evaluation.metrics()
        if config.explore == "pure" or self._episodes.mean_return is None:  # the task policy has no other return
            metrics["mean_return"] = self._mean_return = evaluation.mean_return
        # The environment's reward is no way to choose the best policy for a relabelled task.
        return EvalResult(metrics, None if config.relabel else self._policy)

    def checkpoint(self) -> Checkpoint:
        tensors = checkpointing.to_tensors(self._learner, self._replay)
        header = {
            "episodes": self._episodes.state(),
            "explorer_episodes": self._explorer_episodes.state(),
            "owed": self._updates_due,
            "mean_return": self._mean_return,
            "updates": self._learner.updates,
        }
        return Checkpoint(tensors, header)

    def save_policy(self) -> None:
        folder = self._context.folder
        self._policy.save(folder.policy, {"steps": self.steps})
        if self._replay.steps_added[0]:
            storage.save_tensors(folder.open_loop, *open_loop_prediction(self._learner, self._replay))

    def finish(self) -> Result:
        details = {"updates": self._learner.updates}
        result = Result(self._context.folder.path, self.steps, self._mean_return, details=details)
        if self._config.relabel:  # the environment's reward is not the task's
            return result
        self._env_resources.close()  # a simulator may allow only so many copies at once
        return with_final_evaluation(result, self._policy, self._source, self._context, self._config, self._episodes)

    def policy(self) -> DreamerPolicy:
        """The one that trains, and so changes with each update."""
        return self._policy

    def call_envs(self, call: EnvCall) -> list[Any]:
        if self._sampler is None:
            raise InputError("The run has not made its environments yet: it is learning from earlier steps.")
        return self._sampler.apply(call)

    @property
    def _is_pretraining(self) -> bool:
        return self._learner.updates < self._config.updates

    def _make_collector(self) -> Collector:
        config, preprocessor = self._config, self._learner.spec.preprocessor
        seed = env_seed(config.seed, Stream.TRAINING_ENVS, self.steps)
        spec = StepperSpec(self._source, seed, range(config.envs), preprocessor.to_stored, self._policy.obeys_masks)
        self._sampler = self._env_resources.enter_context(contextlib.closing(make_sampler(spec, config, config.device)))
        return Collector(
            self._sampler,
            self._learner.make_collecting_agent(),
            self._replay,
            generator(config.seed, Stream.ACTIONS, self.steps),
            noise_hold=config.noise_hold,
            state_bonus=self._state_bonus,
            reward_function=self._reward_function,
        )

    def _fit_scaling_if_due(self) -> None:
        """Fit the units of observations and rewards at updates 0, 1, 2, 4 and so on, during the run's first half."""
        config, learner = self._config, self._learner
        has_doubled = learner.updates.bit_count() == 1
        if learner.updates == 0 or (has_doubled and 2 * self.steps < config.steps):
            if config.normalise_obs:
                learner.fit_obs_scaling(*self._replay.vector_range())
            if config.scale_rewards:
                learner.reward_unit = refit_reward_unit(learner.reward_unit, self._replay.max_abs_reward)
