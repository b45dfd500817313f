"""The tuning loop: sample groups, reward them, learn, measure the mismatch, and hand the sampler its new weights."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from offbeat import storage
from offbeat.auditing.monitor import MismatchMonitor
from offbeat.errors import InputError, notify
from offbeat.language.checks import fault_of, reader_fault
from offbeat.language.config import TuneConfig
from offbeat.language.learner import Batch, Learner
from offbeat.language.linear import calibrated
from offbeat.language.local_engine import LocalEngine
from offbeat.language.models import LanguageModel
from offbeat.language.playing import Rewarded, complete, evaluation, rewarded, trainer_state
from offbeat.language.policy import TextPolicy
from offbeat.language.prompts import Prompt, fingerprint
from offbeat.language.reward_log import write_tables
from offbeat.language.rewards import Reward
from offbeat.language.sampler import sample
from offbeat.language.sampling_params import SamplingParams
from offbeat.runs.folder import RunFolder
from offbeat.runs.journal import Journal, Row, Watch
from offbeat.runs.result import Result
from offbeat.sampling.selection import keep_if_best
from offbeat.seeds import Stream, generator
from offbeat.storage import Tensors

CALIBRATION_PROMPTS, CALIBRATION_TOKENS = 8, 16
BATCHES_BEFORE_NOTICE = 3


@dataclass(frozen=True)
class Task:
    model: LanguageModel
    prompts: Sequence[Prompt]
    held_out: Sequence[Prompt]
    rewards: Sequence[Reward]


def run_tuning(folder: RunFolder, config: TuneConfig, task: Task, watch: Watch) -> Result:
    """Train from the folder's checkpoint, or from the model's weights as they are if it has none."""
    eval_every = config.eval_every if task.held_out else 0
    model, (tensors, saved) = task.model, folder.read_checkpoint() or (None, {})
    calibration = storage.without_prefix("calibration.", tensors) if tensors else _calibration(config, task)
    sizes = [torch.tensor(calibration[str(index)]) for index in range(len(calibration))]
    engine = _checked_twin(config, model, sizes)
    learner = Learner(config, model, tensors)
    policy = TextPolicy(model, config.max_new_tokens, folder.read_config()["metadata"])
    monitor = MismatchMonitor(folder.logprobs, saved.get("watchdog"), saved.get("steps", 0))
    latest: Row = saved.get("latest", {"mean_return": None})
    tables: dict[str, list[Row]] = {}  # from log_extra, since the last checkpoint
    first_rows: list[Row] = []

    with Journal(folder, config, config.steps, saved, watch) as journal:

        def save() -> None:
            if journal.steps:  # a run that fails before its first step leaves nothing
                write_tables(folder.path, tables)
                tables.clear()
            header = {"prompts": fingerprint(task.prompts), "latest": latest, "watchdog": monitor.flush()}
            journal.checkpoint(learner.state() | storage.with_prefix("calibration.", calibration), header)
            policy.save(folder.policy, {"steps": journal.steps})
            model.export(folder.model)

        def evaluate(steps: int) -> Row:
            with journal.waiting("eval_seconds"):
                done = complete(
                    model, [own.ids for own in task.held_out], config.max_new_tokens, learner.sampling, None
                )
                state = trainer_state(config, steps, len(task.prompts))
                judged = rewarded(model, task.rewards, task.held_out, done, state)
                scores = keep_if_best(policy, folder, evaluation(judged.rewards, done, task.held_out), steps)
            latest.update(scores, evaluated_at=steps)
            tables[f"eval-step-{steps:06}"] = judged.table
            return scores | {f"eval_{name}": value for name, value in judged.logged.items()}

        def end_row(row: Row) -> None:
            is_at_an_end = not 0 < row["steps"] < config.steps
            evaluates = eval_every and (is_at_an_end or journal.passes_multiple(eval_every, row))
            latest["mean_return"] = row.get("mean_return", latest["mean_return"])
            with journal.ending(row):
                row |= evaluate(row["steps"]) if evaluates else {}

        with journal.saving(save):
            if eval_every and not saved:
                end_row({"steps": 0})
            elif eval_every and latest.get("evaluated_at") != journal.steps >= config.steps:
                evaluate(journal.steps)  # the run was stopped in its last one
            while journal.steps < config.steps:
                number = -(-journal.steps // config.updates_per_batch)
                with journal.waiting("collect_seconds"):
                    batch, seen, judged = _collect(config, task, engine, learner, number, journal.steps)
                row = journal.begin_row(steps=min(config.updates_per_batch, config.steps - journal.steps))
                with journal.timing("update_seconds"):
                    learned, logp_train = learner.update(batch, row["steps"] - journal.steps)
                row |= seen | learned
                tables[f"step-{row['steps']:06}"] = judged.table
                row |= monitor.add(logp_train, [own.logp_sampler for own in batch.completions], row["steps"])
                end_row(row)
                if number < BATCHES_BEFORE_NOTICE:
                    first_rows.append(row)
                    if number + 1 == BATCHES_BEFORE_NOTICE or journal.steps == config.steps:
                        _notice_if_nothing_is_learned(first_rows)
                monitor.report_bug(stops=config.stop_on_bug)
                if not journal.goes_on(row):
                    break
    details = {"eval_return": latest.get("eval_return"), "model": str(folder.model)}
    return Result(folder.path, journal.steps, latest["mean_return"], details=details)


def _checked_twin(config: TuneConfig, model: LanguageModel, input_sizes: Sequence[torch.Tensor]) -> LocalEngine:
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


def _collect(
    config: TuneConfig, task: Task, engine: LocalEngine, learner: Learner, number: int, steps: int
) -> tuple[Batch, Row, Rewarded]:
    """Batch `number`, which follows from the seed and the weights alone, and what there is to log about it."""
    chosen = _prompts_of_batch(config, task.prompts, number)
    engine.take_weights()
    with engine.running() as reader:
        ids, rng = [own.ids for own in chosen], generator(config.seed, Stream.ACTIONS, number)
        done = sample(reader, ids, config.group_size, config.max_new_tokens, task.model.stop_ids, learner.sampling, rng)
    owners = [prompt for prompt in chosen for _ in range(config.group_size)]
    judged = rewarded(task.model, task.rewards, owners, done, trainer_state(config, steps, len(task.prompts)))
    rewards, seen = judged.rewards, judged.means | judged.logged
    if np.isnan(rewards).all():
        notify("Every reward of a batch was None, so it taught nothing. Check that the reward function returns a list.")
    else:
        seen["mean_return"] = float(np.nanmean(rewards))
    seen["mean_length"] = float(np.mean([len(own.ids) for own in done]))
    seen["cut_off_share"] = float(np.mean([own.is_cut_off for own in done]))
    return Batch([own.ids for own in owners], done, rewards), seen, judged


def _notice_if_nothing_is_learned(rows: Sequence[Row]) -> None:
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


def _prompts_of_batch(config: TuneConfig, prompts: Sequence[Prompt], number: int) -> list[Prompt]:
    """Each pass over the prompts has an order of its own."""
    first_pass, skipped = divmod(number * config.batch_prompts, len(prompts))
    orders = (
        generator(config.seed, Stream.MINIBATCHES, n).permutation(len(prompts)) for n in itertools.count(first_pass)
    )
    indices = itertools.islice(itertools.chain.from_iterable(orders), skipped, skipped + config.batch_prompts)
    return [prompts[index] for index in indices]


def _calibration(config: TuneConfig, task: Task) -> Tensors:
    """On texts like those that the sampler will meet: some prompts, and how the starting model goes on."""
    if config.sampler != "int8":
        return {}
    prompts = [own.ids for own in task.prompts[:: max(1, len(task.prompts) // CALIBRATION_PROMPTS)]]
    length, rng = min(CALIBRATION_TOKENS, config.max_new_tokens), generator(config.seed, Stream.DEMONSTRATIONS)
    done = complete(task.model, prompts[:CALIBRATION_PROMPTS], length, SamplingParams(config.temperature), rng)
    texts = [[*prompt, *own.ids] for prompt, own in zip(prompts, done, strict=False)]
    return {str(index): own.numpy() for index, own in enumerate(calibrated(task.model.network, texts))}
