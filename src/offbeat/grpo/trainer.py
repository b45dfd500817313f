"""GRPO's training loop: sample a group of completions for each prompt, compute their rewards, and update."""

import hashlib
import itertools
import json
import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch

from offbeat import storage
from offbeat.auditing.monitor import MismatchMonitor
from offbeat.errors import InputError, notify
from offbeat.grpo.config import GRPOConfig
from offbeat.grpo.evaluation import summarise_rewards
from offbeat.grpo.learner import Batch, Learner
from offbeat.grpo.reward_log import write_completion_tables
from offbeat.grpo.rewards import BatchRewards, RewardFunction, compute_rewards, make_trainer_state
from offbeat.language.checks import decoder_failure, describe_failure
from offbeat.language.generation import Completion, SamplingParams, generate, sample
from offbeat.language.linear import calibrate
from offbeat.language.local_engine import LocalEngine
from offbeat.language.models import LanguageModel
from offbeat.language.policy import TextPolicy
from offbeat.language.prompts import Prompt
from offbeat.ranks import Ranks
from offbeat.runs.folder import Checkpoint
from offbeat.runs.metrics import Metrics
from offbeat.runs.result import Result
from offbeat.seeds import Stream, generator
from offbeat.storage import Tensors
from offbeat.training.trainer import EvalResult, RunContext, Schedule

CALIBRATION_PROMPTS = 8
CALIBRATION_TOKENS = 16
BATCHES_BEFORE_NOTICE = 3


@dataclass(frozen=True)
class Task:
    """What a run trains, on which tokenised prompts, and for which rewards."""

    model: LanguageModel
    train_prompts: Sequence[Prompt]
    eval_prompts: Sequence[Prompt]
    reward_functions: Sequence[RewardFunction]

    def fingerprint(self) -> str:
        """A hash of the training prompts, by which a resumed run notices that they have changed."""
        return hashlib.sha256(json.dumps([prompt.token_ids for prompt in self.train_prompts]).encode()).hexdigest()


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

        self._calibration = storage.without_prefix("calibration.", tensors) if tensors else _calibrate(config, task)
        self._engine = _make_engine(config, task.model, self._calibration)
        self._learner = Learner(config, task.model, tensors, context.ranks)
        self._policy = TextPolicy(task.model, config.max_new_tokens, context.metadata)
        self._monitor = None
        if context.ranks.is_first:  # it watches that rank's completions
            self._monitor = MismatchMonitor(context.folder.logprobs, header.get("watchdog"), self.steps)

        self._metrics: Metrics = {}
        self._latest_rewards: Metrics = header.get("latest", {"mean_return": None})
        self._first_batches_metrics: list[Metrics] = []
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
                rewards = self._compute_rewards(prompts, completions)
                rollout_metrics = _rollout_metrics(rewards, completions, context.ranks)

            updates = min(config.updates_per_batch, config.steps - self.steps)
            with context.updating():
                batch = Batch([prompt.token_ids for prompt in prompts], completions, rewards.totals)
                update_metrics, logp_train = self._learner.update(batch, updates)
                self.steps += updates

                self._metrics = rollout_metrics | update_metrics
                table = list(itertools.chain(*context.ranks.gather(rewards.table)))
                if self._monitor is not None:
                    logp_sampler = [completion.logp_sampler for completion in completions]
                    self._metrics |= self._monitor.add(logp_train, logp_sampler, self.steps)
                    self._unsaved_tables[f"step-{self.steps:06}"] = table
                if "mean_return" in rollout_metrics:
                    self._latest_rewards["mean_return"] = rollout_metrics["mean_return"]

            self._check_first_batches(batch_index)
            if self._monitor is not None:
                self._monitor.report_bug(stop=config.stop_on_bug)
            yield

    def metrics(self) -> Metrics:
        return self._metrics

    def evaluate(self) -> EvalResult:
        """The mean reward of greedy completions of the held-out prompts."""
        model, prompts = self._task.model, self._task.eval_prompts
        prompt_ids = [prompt.token_ids for prompt in prompts]
        completions = generate(model, prompt_ids, self._config.max_new_tokens, self._learner.sampling, rng=None)
        rewards = self._compute_rewards(prompts, completions)

        metrics = summarise_rewards(rewards.totals, prompts, completions).metrics()
        self._latest_rewards |= metrics
        self._unsaved_tables[f"eval-step-{self.steps:06}"] = rewards.table
        logged_metrics = {f"eval_{name}": value for name, value in rewards.logged_metrics.items()}
        return EvalResult(metrics | logged_metrics, self._policy)

    def checkpoint(self) -> Checkpoint:
        assert self._monitor is not None  # only the first rank saves
        if self.steps:  # a run that fails before its first step leaves nothing
            write_completion_tables(self._context.folder.path, self._unsaved_tables)
            self._unsaved_tables.clear()
        header = {
            "prompts": self._task.fingerprint(),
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
        """This rank's completions of a batch, each with its prompt. They follow from the seed and the weights alone."""
        config, task, group_size = self._config, self._task, self._config.group_size
        share = self._context.ranks.share(config.batch_prompts)
        prompts = _select_prompts(config, task.train_prompts, batch_index)[share.start : share.stop]
        rng = generator(config.seed, Stream.ACTIONS, batch_index)
        uniforms = rng.random((config.max_new_tokens, config.batch_prompts * group_size))

        self._engine.sync_weights()
        with self._engine.inference() as decoder:
            completions = sample(
                decoder,
                [prompt.token_ids for prompt in prompts],
                group_size=config.group_size,
                max_new_tokens=config.max_new_tokens,
                stop_token_ids=task.model.stop_token_ids,
                sampling=self._learner.sampling,
                rng=uniforms[:, share.start * group_size : share.stop * group_size],
            )
        return [prompt for prompt in prompts for _ in range(config.group_size)], completions

    def _compute_rewards(self, prompts: Sequence[Prompt], completions: Sequence[Completion]) -> BatchRewards:
        task = self._task
        trainer_state = make_trainer_state(self._config, self.steps, len(task.train_prompts))
        return compute_rewards(task.model, task.reward_functions, prompts, completions, trainer_state)

    def _check_first_batches(self, batch_index: int) -> None:
        if batch_index < BATCHES_BEFORE_NOTICE:
            self._first_batches_metrics.append(self._metrics)
            if batch_index + 1 == BATCHES_BEFORE_NOTICE or self.is_finished:
                _notify_if_there_is_no_gradient(self._first_batches_metrics)


def _select_prompts(config: GRPOConfig, prompts: Sequence[Prompt], batch_index: int) -> list[Prompt]:
    """The prompts of one batch. Each epoch is shuffled afresh, and a batch may span several."""
    first_epoch, offset = divmod(batch_index * config.batch_prompts, len(prompts))
    permutations = (
        generator(config.seed, Stream.MINIBATCHES, epoch).permutation(len(prompts))
        for epoch in itertools.count(first_epoch)
    )
    indices = itertools.islice(itertools.chain.from_iterable(permutations), offset, offset + config.batch_prompts)
    return [prompts[index] for index in indices]


def _rollout_metrics(rewards: BatchRewards, completions: Sequence[Completion], ranks: Ranks) -> Metrics:
    """Over every rank's completions. What the reward functions report is a mean of the ranks' values."""
    rows = [
        (total, len(completion.token_ids), bool(completion.is_truncated))
        for total, completion in zip(rewards.totals.tolist(), completions, strict=True)
    ]
    reports, all_rows = zip(*ranks.gather((rewards.function_means | rewards.logged_metrics, rows)), strict=True)
    names = dict.fromkeys(itertools.chain(*reports))
    metrics = {name: fmean(report[name] for report in reports if name in report) for name in names}

    totals, lengths, is_truncated = np.concatenate(all_rows).T
    if np.isnan(totals).all():
        notify("Every reward of a batch was None, so it taught nothing. Check that the reward function returns a list.")
    else:
        metrics["mean_return"] = float(np.nanmean(totals))
    return metrics | {"mean_length": float(lengths.mean()), "cut_off_share": float(is_truncated.mean())}


def _notify_if_there_is_no_gradient(batches: Sequence[Metrics]) -> None:
    """Say why the run's first batches gave no policy gradient, if they gave none."""
    if not all("mean_return" in batch for batch in batches):
        return  # `_rollout_metrics` has reported it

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


def _calibrate(config: GRPOConfig, task: Task) -> Tensors:
    """The int8 sampler's activation statistics by layer index, from a few prompts and their sampled completions."""
    if config.sampler != "int8":
        return {}
    stride = max(1, len(task.train_prompts) // CALIBRATION_PROMPTS)
    prompts = [prompt.token_ids for prompt in task.train_prompts[::stride]][:CALIBRATION_PROMPTS]
    completions = generate(
        task.model,
        prompts,
        max_new_tokens=min(CALIBRATION_TOKENS, config.max_new_tokens),
        sampling=SamplingParams(config.temperature),
        rng=generator(config.seed, Stream.DEMONSTRATIONS),
    )
    sequences = [[*prompt, *completion.token_ids] for prompt, completion in zip(prompts, completions, strict=True)]
    return {str(index): input_max.numpy() for index, input_max in enumerate(calibrate(task.model.network, sequences))}


def _make_engine(config: GRPOConfig, model: LanguageModel, calibration: Tensors) -> LocalEngine:
    """The rollout engine, once it has passed a test batch."""
    input_maxima = [torch.tensor(calibration[str(index)]) for index in range(len(calibration))]
    failure: str | None
    try:
        engine = LocalEngine(model.network, config.sampler, config.sampler_bits, input_maxima)
    except RuntimeError as error:  # as when a model mixes float32 buffers into bfloat16 layers
        failure = describe_failure(error)
    else:
        with engine.inference() as decoder:
            failure = decoder_failure(model, decoder, must_match=config.sampler == "fp32")

    if failure:
        raise InputError(
            f"The {config.sampler} sampler cannot run {model.spec.name}, a {type(model.network).__name__}: {failure}. "
            "Use another --sampler."
        )
    return engine
