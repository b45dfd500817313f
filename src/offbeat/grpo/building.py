"""From a request to a GRPO run that is ready to train: its model, its prompts and its reward functions."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from offbeat import storage
from offbeat.data.demos.dataset import TRAIN, VALIDATION
from offbeat.data.demos.episodes import SPLITS
from offbeat.errors import InputError, notify
from offbeat.grpo.config import GRPOConfig
from offbeat.grpo.evaluation import HELD_OUT_FILE
from offbeat.grpo.rewards import RewardSource, load_reward_functions, parse_reward_sources, source_name
from offbeat.grpo.trainer import GRPOTrainer, Task
from offbeat.language.checks import check_batched_sampling
from offbeat.language.models import LanguageModel
from offbeat.language.policy import DecisionPolicy
from offbeat.language.prompts import Prompt, read_prompts, tokenise_prompts
from offbeat.language.starting import WHOLE_TURNS_KEY, load_starting_model
from offbeat.runs.folder import Checkpoint, RunFolder
from offbeat.seeds import Stream, generator
from offbeat.settings import resolve_config
from offbeat.training.method import BuildRequest, Setup
from offbeat.training.trainer import RunContext, Trainer

LORA_LEARNING_RATE = 1e-4
FULL_LEARNING_RATE = 3e-6

PromptTables = Mapping[str, list[Prompt]]
"""`prompts`, and `eval_prompts` if there are any."""


def build(request: BuildRequest) -> Setup:
    """Load and check all that a run needs, before its folder is written to."""
    given, inputs = request.settings, request.inputs
    tables = request.read_once("prompts", lambda: _read_tables(request))
    paths = {name: str(Path(inputs[name]).expanduser().resolve()) for name in tables if _is_path(inputs.get(name))}
    reward_sources = parse_reward_sources(inputs.get("reward"))
    # A bad reward function is refused before the model is downloaded.
    load_reward_functions(reward_sources, given.get("reward_weights", ()), tables["prompts"][0])

    start = load_starting_model(request)
    if isinstance(start.policy, DecisionPolicy):
        raise InputError(
            f"{given['init']} picks actions with a head. To tune from a clone, clone prompts and completions."
        )
    check_batched_sampling(start.model)

    automatic = {
        "learning_rate": FULL_LEARNING_RATE if start.model.spec.lora_rank is None else LORA_LEARNING_RATE,
        "eval_every": max(1, given.get("steps", GRPOConfig.steps) // 5),
    }
    named_inputs = paths | {"reward": tuple(map(source_name, reward_sources))}
    config = resolve_config(GRPOConfig, automatic, given, start.settings, named_inputs)

    if config.batch_prompts < request.ranks.count:
        raise InputError(
            f"batch_prompts (--batch-prompts) is {config.batch_prompts}, which leaves some of the "
            f"{request.ranks.count} ranks without a prompt. Raise it."
        )

    task = _make_task(config, start.model, tables, reward_sources)
    if request.resumed is not None:
        _check_prompts_are_unchanged(request.resumed, task, config)
    elif config.eval_every and config.eval_episodes and config.validation and not task.eval_prompts:
        notify("There are too few prompts to hold any out, so there is no evaluation. --eval-prompts gives some.")

    def make_trainer(context: RunContext, checkpoint: Checkpoint | None) -> Trainer:
        if context.ranks.is_first:
            for name in tables.keys() - paths.keys():
                _write_once(tables[name], context.folder.inputs / f"{name}.jsonl")
            # Split again from an edited file, the held-out prompts could be ones that were trained on.
            _write_once(task.eval_prompts, context.folder.inputs / HELD_OUT_FILE)
        return GRPOTrainer(config, task, context, checkpoint)

    record = {
        "env_name": Path(start.model.spec.name).name,
        "has_env": False,
        WHOLE_TURNS_KEY: True,
        "train_prompts": len(task.train_prompts),
    }
    return Setup(config, make_trainer, None, record)


def _read_tables(request: BuildRequest) -> PromptTables:
    """Read the prompts. A resumed run that was given them in Python reads the copy that it kept."""
    tables = {}
    for name in ("prompts", "eval_prompts"):
        if name in request.inputs:
            tables[name] = read_prompts(request.inputs[name], name)
        elif request.resumed is not None:
            copy = request.resumed.inputs / f"{name}.jsonl"
            if name == "prompts" or copy.exists():
                tables[name] = read_prompts(copy)
    return tables


def _make_task(
    config: GRPOConfig, model: LanguageModel, tables: PromptTables, reward_sources: Sequence[RewardSource]
) -> Task:
    if config.sampler == "int8" and model.device.type != "cpu":
        raise InputError(f"The int8 sampler runs on the CPU, but the device is {config.device}. Use --sampler bf16.")
    for prompts in tables.values():  # each table must have the columns that the functions take
        reward_functions = load_reward_functions(reward_sources, config.reward_weights, prompts[0], config.timeout)

    tokenised = {
        name: tokenise_prompts(model, prompts, config.max_new_tokens, config.max_prompt_tokens)
        for name, prompts in tables.items()
    }
    train_prompts, eval_prompts = _split_prompts(tokenised["prompts"], tokenised.get("eval_prompts"), config)
    return Task(model, train_prompts, eval_prompts, reward_functions)


def _split_prompts(
    prompts: list[Prompt], eval_prompts: list[Prompt] | None, config: GRPOConfig
) -> tuple[list[Prompt], list[Prompt]]:
    """The prompts to train on, and those to evaluate on.

    The latter are `eval_prompts`, or else the table's validation split, or else a random share of the distinct prompts.
    """
    train = [prompt for prompt in prompts if _parse_split(prompt) == TRAIN]
    if not train:
        raise InputError(f"{prompts[0].location}: no prompt has the split 'train'.")
    held_out = eval_prompts or [prompt for prompt in prompts if _parse_split(prompt) == VALIDATION]
    if held_out or not config.eval_episodes:
        return train, held_out[: config.eval_episodes]

    # Duplicates of a prompt stay on one side.
    distinct = list(dict.fromkeys(prompt.token_ids for prompt in train))
    count = min(config.eval_episodes, int(config.validation * len(distinct)))
    permutation = generator(config.seed, Stream.SPLIT).permutation(len(distinct))
    held_out_ids = {distinct[index] for index in permutation[:count]}
    held_out_by_ids = {prompt.token_ids: prompt for prompt in train if prompt.token_ids in held_out_ids}
    return [prompt for prompt in train if prompt.token_ids not in held_out_ids], list(held_out_by_ids.values())


def _parse_split(prompt: Prompt) -> int:
    """The split that the prompt's `split` column names. Without one, it is for training."""
    label = next((cell for name, cell in prompt.columns.items() if name.strip().lower() == "split"), None)
    split = SPLITS.get(str(label or "train").strip().lower())
    if split is None:
        raise InputError(f"{prompt.location}: column 'split' holds {label!r}, not train, validation or test.")
    return split


def _check_prompts_are_unchanged(folder: RunFolder, task: Task, config: GRPOConfig) -> None:
    checkpoint = folder.read_checkpoint()
    if checkpoint and checkpoint.header["prompts"] != task.fingerprint():
        raise InputError(
            f"The prompts have changed since {folder.path} began. Restore them, or go on with the new ones as a "
            f"second stage: offbeat tune {config.model} --init {folder.path}"
        )


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _write_once(prompts: Sequence[Prompt], path: Path) -> None:
    """Write the prompts as JSON Lines, unless the file is there from before a resume."""
    if path.exists():
        return
    with storage.writing(path):
        path.parent.mkdir(exist_ok=True)
    lines = (json.dumps({"prompt": prompt.text, **prompt.columns}, default=str) + "\n" for prompt in prompts)
    storage.write_atomically(path, "".join(lines).encode())
