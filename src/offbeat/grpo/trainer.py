"""GRPO's training loop: sample a group of completions for each prompt, reward them, and update."""

import itertools
import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from offbeat import storage
from offbeat.auditing.monitor import MismatchMonitor
from offbeat.errors import InputError, notify
from offbeat.grpo.config import GRPOConfig
from offbeat.grpo.learner import Batch, Learner
from offbeat.grpo.reward_log import write_tables
from offbeat.grpo.rewards import Reward
from offbeat.grpo.scoring import Rewarded, evaluation, rewarded, trainer_state
from offbeat.grpo.splitting import fingerprint
from offbeat.language.checks import fault_of, reader_fault
from offbeat.language.generation import complete
from offbeat.language.linear import calibrated
from offbeat.language.local_engine import LocalEngine
from offbeat.language.models import LanguageModel
from offbeat.language.policy import TextPolicy
from offbeat.language.prompts import Prompt
from offbeat.language.sampler import Completion, sample
from offbeat.language.sampling_params import SamplingParams
from offbeat.runs.folder import Checkpoint
from offbeat.runs.metrics import Metrics
from offbeat.runs.result import Result
from offbeat.seeds import Stream, generator
from offbeat.storage import Tensors
from offbeat.training.trainer import EvalResult, RunContext, Schedule

CALIBRATION_PROMPTS, CALIBRATION_TOKENS = 8, 16
BATCHES_BEFORE_NOTICE = 3


@dataclass(frozen=True)
class Task:
    model: LanguageModel
    prompts: Sequence[Prompt]
    held_out: Sequence[Prompt]
    rewards: Sequence[Reward]


class GRPOTrainer:
    """Without a checkpoint, it begins from the weights that the task's model has."""

    def __init__(self, config: GRPOConfig, task: Task, context: RunContext, checkpoint: Checkpoint | None) -> None:
        tensors, header = checkpoint or (None, {})
        self._config, self._task, self._context = config, task, context
        eval_every = config.eval_every if task.held_out else 0
        self.schedule = Schedule(
            total_steps=config.steps, eval_every=eval_every, eval_at_start=eval_every > 0, eval_at_end=eval_every > 0
        )
        self.steps: int = header.get("steps", 0)

        self._calibration = storage.without_prefix("calibration.", tensors) if tensors else _calibration(config, task)
        input_sizes = [torch.tensor(self._calibration[str(index)]) for index in range(len(self._calibration))]
        self._engine = _checked_engine(config, task.model, input_sizes)
        self._learner = Learner(config, task.model, tensors)
        self._policy = TextPolicy(task.model, config.max_new_tokens, context.metadata)
        self._monitor = MismatchMonitor(context.folder.logprobs, header.get("watchdog"), self.steps)

        self._metrics: Metrics = {}
        self._latest_rewards: Metrics = header.get("latest", {"mean_return": None})
        self._first_batches: list[Metrics] = []
        self._unsaved_tables: dict[str, list[Metrics]] = {}
        """What the reward functions gave `log_extra`, by the name of its file."""

    @property
    def is_finished(self) -> bool:
        return self.steps >= self._config.steps

    def train(self) -> Generator[None]:
        config, context = self._config, self._context
        while not self.is_finished:
            batch_index = math.ceil(self.steps / config.updates_per_batch)
            with context.collecting():
                prompts, completions = self._sample_groups(batch_index)
                scored = self._reward(prompts, completions)
                batch_metrics = _batch_metrics(scored, completions)

            updates = min(config.updates_per_batch, config.steps - self.steps)
            with context.updating():
                batch = Batch([prompt.ids for prompt in prompts], completions, scored.rewards)
                update_metrics, logp_train = self._learner.update(batch, updates)
                self.steps += updates
                logp_sampler = [completion.logp_sampler for completion in completions]
                self._metrics = batch_metrics | update_metrics | self._monitor.add(logp_train, logp_sampler, self.steps)
                self._unsaved_tables[f"step-{self.steps:06}"] = scored.table
                if "mean_return" in batch_metrics:
                    self._latest_rewards["mean_return"] = batch_metrics["mean_return"]

            self._check_first_batches(batch_index)
            self._monitor.report_bug(stops=config.stop_on_bug)
            yield

    def metrics(self) -> Metrics:
        return self._metrics

    def evaluate(self) -> EvalResult:
        """The mean reward of greedy completions of the held-out prompts."""
        model, prompts = self._task.model, self._task.held_out
        ids = [prompt.ids for prompt in prompts]
        completions = complete(model, ids, self._config.max_new_tokens, self._learner.sampling, None)
        scored = self._reward(prompts, completions)
        metrics = evaluation(scored.rewards, completions, prompts).metrics()
        self._latest_rewards |= metrics
        self._unsaved_tables[f"eval-step-{self.steps:06}"] = scored.table
        return EvalResult(metrics | {f"eval_{name}": value for name, value in scored.logged.items()}, self._policy)

    def checkpoint(self) -> Checkpoint:
        if self.steps:  # a run that fails before its first step leaves nothing
            write_tables(self._context.folder.path, self._unsaved_tables)
            self._unsaved_tables.clear()
        header = {
            "prompts": fingerprint(self._task.prompts),
            "latest": self._latest_rewards,
            "watchdog": self._monitor.flush(),
        }
        return Checkpoint(self._learner.state() | storage.with_prefix("calibration.", self._calibration), header)

    def save_policy(self) -> None:
        self._policy.save(self._context.folder.policy, {"steps": self.steps})
        self._task.model.export(self._context.folder.model)

    def finish(self) -> Result:
        folder = self._context.folder
        details = {"eval_return": self._latest_rewards.get("eval_return"), "model": str(folder.model)}
        return Result(folder.path, self.steps, self._latest_rewards["mean_return"], details=details)

    def _sample_groups(self, batch_index: int) -> tuple[list[Prompt], list[Completion]]:
        """A batch's completions, each with its prompt. They follow from the seed and the weights alone."""
        config, task = self._config, self._task
        prompts = _prompts_of_batch(config, task.prompts, batch_index)
        ids, rng = [prompt.ids for prompt in prompts], generator(config.seed, Stream.ACTIONS, batch_index)
        self._engine.take_weights()
        with self._engine.running() as decoder:
            completions = sample(
                decoder, ids, config.group_size, config.max_new_tokens, task.model.stop_ids, self._learner.sampling, rng
            )
        return [prompt for prompt in prompts for _ in range(config.group_size)], completions

    def _reward(self, prompts: Sequence[Prompt], completions: Sequence[Completion]) -> Rewarded:
        state = trainer_state(self._config, self.steps, len(self._task.prompts))
        return rewarded(self._task.model, self._task.rewards, prompts, completions, state)

    def _check_first_batches(self, batch_index: int) -> None:
        if batch_index < BATCHES_BEFORE_NOTICE:
            self._first_batches.append(self._metrics)
            if batch_index + 1 == BATCHES_BEFORE_NOTICE or self.is_finished:
                _notice_if_nothing_is_learned(self._first_batches)


def _batch_metrics(scored: Rewarded, completions: Sequence[Completion]) -> Metrics:
    metrics = scored.means | scored.logged
    if np.isnan(scored.rewards).all():
        notify("Every reward of a batch was None, so it taught nothing. Check that the reward function returns a list.")
    else:
        metrics["mean_return"] = float(np.nanmean(scored.rewards))
    metrics["mean_length"] = float(np.mean([len(completion.ids) for completion in completions]))
    metrics["cut_off_share"] = float(np.mean([completion.is_cut_off for completion in completions]))
    return metrics


def _checked_engine(config: GRPOConfig, model: LanguageModel, input_sizes: Sequence[torch.Tensor]) -> LocalEngine:
    fault: str | None
    try:
        engine = LocalEngine(model.network, config.sampler, config.sampler_bits, input_sizes)
    except RuntimeError as error:  # as when a model mixes float32 buffers into bfloat16 layers
        fault = fault_of(error)
    else:
        with engine.running() as reader:
            fault = reader_fault(model, reader, is_exact=config.sampler == "fp32")
    if fault:
        raise InputError(
            f"The {config.sampler} sampler cannot run {model.recipe.name}, a {type(model.network).__name__}: {fault}. "
            "Use another --sampler."
        )
    return engine


def _notice_if_nothing_is_learned(rows: Sequence[Metrics]) -> None:
    """`rows` are the run's first. A batch whose every reward is None has a notice of its own."""
    if not all("mean_return" in row for row in rows):
        return
    if all(row["equal_reward_share"] == 1 for row in rows):
        if any(row["mean_return"] for row in rows):
            told = "The completions of each prompt have all had the same reward"
        else:
            told = "Every reward has been 0"
        notify(
            f"{told} so far, so nothing can be learned yet. Check the reward function; or try partial credit, a larger "
            "--group-size, --max-new-tokens or --temperature, or a clone as --init."
        )
    elif all(row["cut_off_share"] == 1 and not row["gradient_norm"] for row in rows):
        notify(
            "Every completion so far was cut off, so --mask-cut-off leaves nothing to learn. Raise --max-new-tokens."
        )


def _prompts_of_batch(config: GRPOConfig, prompts: Sequence[Prompt], number: int) -> list[Prompt]:
    """Each pass over the prompts has an order of its own."""
    first_pass, skipped = divmod(number * config.batch_prompts, len(prompts))
    orders = (
        generator(config.seed, Stream.MINIBATCHES, n).permutation(len(prompts)) for n in itertools.count(first_pass)
    )
    indices = itertools.islice(itertools.chain.from_iterable(orders), skipped, skipped + config.batch_prompts)
    return [prompts[index] for index in indices]


def _calibration(config: GRPOConfig, task: Task) -> Tensors:
    """On texts like those that the sampler will meet: some prompts, and how the starting model goes on."""
    if config.sampler != "int8":
        return {}
    prompts = [own.ids for own in task.prompts[:: max(1, len(task.prompts) // CALIBRATION_PROMPTS)]]
    length, rng = min(CALIBRATION_TOKENS, config.max_new_tokens), generator(config.seed, Stream.DEMONSTRATIONS)
    done = complete(task.model, prompts[:CALIBRATION_PROMPTS], length, SamplingParams(config.temperature), rng)
    texts = [[*prompt, *own.ids] for prompt, own in zip(prompts, done, strict=False)]
    return {str(index): own.numpy() for index, own in enumerate(calibrated(task.model.network, texts))}
