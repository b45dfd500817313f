"""GRPO's training loop: sample a group of completions for each prompt, compute their rewards, and update."""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from offbeat import storage
from offbeat.errors import notify
from offbeat.grpo.completion_log import CompletionLog
from offbeat.grpo.config import GRPOConfig
from offbeat.grpo.episodes import Task
from offbeat.grpo.evaluation import mean_teacher_kl, plain_sampler, play_held_out, summarise_rewards
from offbeat.grpo.learner import Batch, Learner, Update
from offbeat.grpo.live_audit import LiveAudit, Weights
from offbeat.grpo.local_sampler import LocalSampler, calibrate_int8
from offbeat.grpo.reward_log import write_completion_tables
from offbeat.grpo.rewards import compute_rewards, make_trainer_state
from offbeat.grpo.rollouts import Rollout, collect, rollout_metrics
from offbeat.grpo.server_sampler import ServerSampler
from offbeat.grpo.turns import Player
from offbeat.language.policy import TextPolicy
from offbeat.runs.folder import Checkpoint
from offbeat.runs.metrics import Metrics
from offbeat.runs.result import Result
from offbeat.seeds import Stream, env_seed
from offbeat.training.trainer import EvalResult, RunContext, Schedule

BATCHES_BEFORE_NOTICE = 3


class _Queued(NamedTuple):
    """A rollout that waits to be trained on."""

    rollout: Rollout
    version: int
    """The step whose weights sampled it."""
    weights: Weights
    """A copy of those, if the audit needs one."""


class GRPOTrainer:
    """The `Trainer` of `offbeat tune`. Without a checkpoint, it begins from the weights that the task's model has."""

    def __init__(self, config: GRPOConfig, task: Task, context: RunContext, checkpoint: Checkpoint | None) -> None:
        tensors, header = checkpoint or (None, {})
        self._config, self._task, self._context = config, task, context
        eval_every = config.eval_every if task.eval_prompts else 0
        self.schedule = Schedule(
            total_steps=config.steps, eval_every=eval_every, eval_at_start=eval_every > 0, eval_at_end=eval_every > 0
        )
        self.steps: int = header.get("steps", 0)

        self._calibration = storage.without_prefix("calibration.", tensors or {})
        self._calibration = self._calibration or calibrate_int8(config, task.model, task.train_prompts)
        self._learner = Learner(config, task.model, tensors, context.ranks, task.teacher)
        context.shards = self._learner if self._learner.is_sharded else None
        self._audit = LiveAudit(config, self._learner, context, header)
        self._player = context.resources.enter_context(contextlib.closing(Player(task, config)))
        self._sampler = (
            self._connect() if config.server else LocalSampler(config, self._learner.model, self._calibration)
        )
        self._policy = TextPolicy(task.model, config.max_new_tokens, context.metadata, has_turns=task.has_turns)
        self._completion_log = CompletionLog(context.folder.completions, self.steps, config.updates_per_batch)

        self._metrics: Metrics = {}
        self._latest: Metrics = header.get("latest", {"mean_return": None})
        self._first_batches_metrics: list[Metrics] = []
        self._unsaved_tables: dict[str, list[Metrics]] = {}
        """What the reward functions gave `log_extra`, by the name of its file."""

    @property
    def is_finished(self) -> bool:
        return self.steps >= self._config.steps

    def train(self) -> Generator[None]:
        """Under lag, each batch is sampled that many batches before its update, or at the start if that is later."""
        config, queue = self._config, deque[_Queued]()
        while not self.is_finished:
            batch_index = math.ceil(self.steps / config.updates_per_batch)
            batches_left = math.ceil((config.steps - self.steps) / config.updates_per_batch)
            due = range(batch_index + len(queue), batch_index + min(1 + config.lag, batches_left))
            if due:
                with self._context.collecting():
                    self._sampler.sync_weights(self.steps)
            weights = self._learner.copy_weights() if due and (config.lag or config.server) else {}
            collect_into_queue = partial(self._collect, queue, weights)

            # The local sampler shares the trainer's weights and processor, so only a server works meanwhile.
            waited_for = len(due) if not config.server else int(not queue)
            collect_into_queue(due[:waited_for])
            self._update(
                queue.popleft(), meanwhile=partial(collect_into_queue, due[waited_for:]) if due[waited_for:] else None
            )

            self._check_first_batches(batch_index)
            self._audit.report_bug()
            yield

    def metrics(self) -> Metrics:
        return self._metrics

    def evaluate(self) -> EvalResult:
        """Play the held-out prompts with the trainer's own weights, whatever the sampler makes of them."""
        config, task, learner = self._config, self._task, self._learner
        sampler = plain_sampler(config, learner.model)
        if isinstance(self._sampler, LocalSampler) and config.sampler == config.precision:
            sampler = self._sampler
            sampler.sync_weights(self.steps)
        first_env_seed = env_seed(config.seed, Stream.SELECTION_ENVS)
        episodes = play_held_out(config, self._player, sampler, task.eval_prompts, config.seed, first_env_seed)

        metrics: Metrics = {}
        if learner.teacher:
            metrics["eval_teacher_kl"] = mean_teacher_kl(config, learner.model, learner.teacher, episodes)
        rewards = compute_rewards(
            task.reward_functions, episodes, make_trainer_state(config, self.steps, len(task.train_prompts))
        )
        if task.has_rewards:
            metrics |= summarise_rewards(config, rewards.totals, episodes).metrics()
        self._latest |= metrics
        self._unsaved_tables[f"eval-step-{self.steps:06}"] = rewards.table
        logged_metrics = {f"eval_{name}": value for name, value in rewards.logged_metrics.items()}
        return EvalResult(logged_metrics | metrics, self._policy if task.has_rewards else None)

    def checkpoint(self) -> Checkpoint:
        if self.steps:  # a run that fails before its first step leaves nothing
            write_completion_tables(self._context.folder.path, self._unsaved_tables)
            self._unsaved_tables.clear()
            self._completion_log.flush()
        header = {"prompts": self._task.fingerprint(), "latest": self._latest, "watchdog": self._audit.flush()}
        return Checkpoint(self._learner.state() | storage.with_prefix("calibration.", self._calibration), header)

    def save_policy(self) -> None:
        self._policy.save(self._context.folder.policy, {"steps": self.steps})
        self._task.model.export(self._context.folder.model)

    def finish(self) -> Result:
        folder, latest = self._context.folder, self._latest
        details = {"eval_return": latest.get("eval_return"), "model": str(folder.model)}
        details |= {name: latest[name] for name in latest if "teacher_kl" in name or name.startswith("eval_pass@")}
        return Result(folder.path, self.steps, latest["mean_return"], details=details)

    def _connect(self) -> ServerSampler:
        context = self._context
        sampler = ServerSampler(self._config, self._task.model, context.folder.adapters, context.ranks)
        context.resources.callback(sampler.close)
        sampler.sync_weights(self.steps)
        self._audit.check_server(sampler, sampler.url, self._task.train_prompts[0].token_ids)
        return sampler

    def _collect(self, queue: deque[_Queued], weights: Weights, batch_indices: range) -> None:
        for index in batch_indices:
            with self._context.collecting():
                rollout = collect(
                    self._config, self._task, self._player, self._sampler, self._context.ranks, index, self.steps
                )
            queue.append(_Queued(rollout, self.steps, weights))

    def _update(self, queued: _Queued, meanwhile: Callable[[], None] | None) -> None:
        """Train on a rollout. `meanwhile` keeps the main thread, in which alone the user's code can be timed out."""
        episodes = queued.rollout.episodes
        batch = Batch([x.prompt.token_ids for x in episodes], [x.completion for x in episodes], queued.rollout.rewards)
        updates = min(self._config.updates_per_batch, self._config.steps - self.steps)
        get_update: Callable[[], Update] = partial(self._learner.update, batch, updates)

        with ThreadPoolExecutor(1, "offbeat-update") as pool:
            try:
                if meanwhile is not None:
                    get_update = pool.submit(get_update).result
                    meanwhile()
            finally:  # so that the update is saved even if the sampling fails
                with self._context.updating():
                    self._record(queued, get_update(), updates)

    def _record(self, queued: _Queued, update: Update, updates: int) -> None:
        config, ranks, rollout = self._config, self._context.ranks, queued.rollout
        self._metrics = rollout_metrics(config, self._task, rollout, ranks) | update.metrics
        if config.lag:
            self._metrics["lag"] = self.steps - queued.version
        self.steps += updates
        self._metrics |= self._audit.add(
            rollout.episodes, update.logp_train, self.steps, queued.version, queued.weights
        )
        self._latest |= {name: self._metrics[name] for name in ("mean_return", "teacher_kl") if name in self._metrics}

        table, size = list(itertools.chain(*ranks.gather(rollout.table))), config.group_size
        if ranks.is_first:
            self._unsaved_tables[f"step-{self.steps:06}"] = table
            groups = [rollout.episodes[start : start + size] for start in range(0, len(rollout.episodes), size)]
            self._completion_log.add(
                self.steps, groups, rollout.rewards.reshape(-1, size), update.advantages.reshape(-1, size)
            )

        # The first rank is about to evaluate, and may keep the policy as the best, or to save for the last time.
        every = self.schedule.eval_every
        if self._learner.is_sharded and (self.is_finished or (every and self.steps % every < updates)):
            self._learner.gather()

    def _check_first_batches(self, batch_index: int) -> None:
        if batch_index < BATCHES_BEFORE_NOTICE and not self._task.teacher:
            self._first_batches_metrics.append(self._metrics)
            if batch_index + 1 == BATCHES_BEFORE_NOTICE or self.is_finished:
                _notify_if_there_is_no_gradient(self._first_batches_metrics)


def _notify_if_there_is_no_gradient(batches: Sequence[Metrics]) -> None:
    """Say why the run's first batches gave no policy gradient, if they gave none."""
    if not all("mean_return" in batch for batch in batches):
        return  # `rollout_metrics` has reported it

    if all(batch.get("tool_calls") == 0 for batch in batches):
        notify(
            "The model has called no tool so far, so it cannot learn to. Raise --max-new-tokens if its replies are cut "
            "off, show it a call in the prompts, or give a clone as --init."
        )
    elif all(batch.get("tool_error_share") == 1 for batch in batches):
        notify("Every call of a tool has failed so far. The run's completions.jsonl has the error messages.")

    if all(batch["equal_reward_share"] == 1 for batch in batches):
        if any(batch["mean_return"] for batch in batches):
            symptom = "The completions of each prompt have all had the same reward"
        else:
            symptom = "Every reward has been 0"
        notify(
            f"{symptom} so far, so nothing can be learned yet. Check the reward function; or try partial credit, a "
            "larger --group-size, --max-new-tokens or --temperature, or a clone as --init."
        )
    elif all(batch["cut_off_share"] == 1 and not batch["gradient_norm"] for batch in batches):
        notify(
            "Every completion so far was truncated, so --mask-cut-off leaves nothing to learn. Raise --max-new-tokens."
        )
