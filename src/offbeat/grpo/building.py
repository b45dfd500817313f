"""From a request to a GRPO run that is ready to train: its model, its prompts and its reward functions."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from offbeat import storage
from offbeat.errors import InputError, notify
from offbeat.grpo.config import GRPOConfig
from offbeat.grpo.rewards import RewardLike, listed_rewards, name_of, rewards_of
from offbeat.grpo.splitting import fingerprint, split
from offbeat.grpo.trainer import GRPOTrainer, Task
from offbeat.language.checks import check_sampling
from offbeat.language.models import LanguageModel
from offbeat.language.policy import DecisionPolicy
from offbeat.language.prompts import Prompt, read_prompts, tokenised
from offbeat.language.starting import WHOLE_TURNS, open_starting_model
from offbeat.runs.folder import Checkpoint, RunFolder
from offbeat.settings import resolve_config
from offbeat.training.method import BuildRequest, Setup
from offbeat.training.trainer import RunContext, Trainer

HELD_OUT = "held_out.jsonl"
LORA_LEARNING_RATE, FULL_LEARNING_RATE = 1e-4, 3e-6

Tables = Mapping[str, list[Prompt]]
"""`prompts`, and `eval_prompts` if there are any."""


def build(request: BuildRequest) -> Setup:
    given, inputs = request.settings, request.inputs
    tables = _read_tables(request)
    paths = {name: str(Path(inputs[name]).expanduser().resolve()) for name in tables if _is_path(inputs.get(name))}
    functions = listed_rewards(inputs.get("reward"))
    rewards_of(functions, given.get("reward_weights", ()), tables["prompts"][0])  # to refuse them before a download

    start = open_starting_model(request)
    if isinstance(start.policy, DecisionPolicy):
        raise InputError(
            f"{given['init']} picks actions with a head. To tune from a clone, clone prompts and completions."
        )
    check_sampling(start.model)

    automatic = {
        "learning_rate": FULL_LEARNING_RATE if start.model.recipe.lora_rank is None else LORA_LEARNING_RATE,
        "eval_every": max(1, given.get("steps", GRPOConfig.steps) // 5),
    }
    named_inputs = paths | {"reward": tuple(map(name_of, functions))}
    config = resolve_config(GRPOConfig, automatic, given, start.settings, named_inputs)
    task = _make_task(config, start.model, tables, functions)
    if request.resumed is not None:
        _check_prompts_are_unchanged(request.resumed, task, config)
    elif config.eval_every and config.eval_episodes and config.validation and not task.held_out:
        notify("There are too few prompts to hold any out, so there is no evaluation. --eval-prompts gives some.")

    def make_trainer(context: RunContext, checkpoint: Checkpoint | None) -> Trainer:
        copies: dict[str, Sequence[Prompt]] = {f"{name}.jsonl": tables[name] for name in tables.keys() - paths.keys()}
        copies[HELD_OUT] = task.held_out  # drawn again from an edited file, they could be prompts that were trained on
        for name, prompts in copies.items():
            _write_once(prompts, context.folder.inputs / name)
        return GRPOTrainer(config, task, context, checkpoint)

    record = {
        "env_name": Path(start.model.recipe.name).name,
        "has_env": False,
        WHOLE_TURNS: True,
        "train_prompts": len(task.prompts),
    }
    return Setup(config, make_trainer, None, record)


def _read_tables(request: BuildRequest) -> Tables:
    """A resumed run that was given its prompts in Python reads the copy that it kept."""
    tables = {}
    for name in ("prompts", "eval_prompts"):
        if name in request.inputs:
            tables[name] = read_prompts(request.inputs[name], name)
        elif request.resumed is not None:
            copy = request.resumed.inputs / f"{name}.jsonl"
            if name == "prompts" or copy.exists():
                tables[name] = read_prompts(copy)
    return tables


def _make_task(config: GRPOConfig, model: LanguageModel, tables: Tables, functions: Sequence[RewardLike]) -> Task:
    if config.sampler == "int8" and model.device.type != "cpu":
        raise InputError(f"The int8 sampler runs on the CPU, but the device is {config.device}. Use --sampler bf16.")
    for prompts in tables.values():  # each table must have the columns that the functions take
        rewards = rewards_of(functions, config.reward_weights, prompts[0], config.timeout)
    with_ids = {
        name: tokenised(model, prompts, config.max_new_tokens, config.max_prompt_tokens)
        for name, prompts in tables.items()
    }
    train, held_out = split(with_ids["prompts"], with_ids.get("eval_prompts"), config)
    return Task(model, train, held_out, rewards)


def _check_prompts_are_unchanged(folder: RunFolder, task: Task, config: GRPOConfig) -> None:
    checkpoint = folder.read_checkpoint()
    if checkpoint and checkpoint.header["prompts"] != fingerprint(task.prompts):
        raise InputError(
            f"The prompts have changed since {folder.path} began. Restore them, or go on with the new ones as a "
            f"second stage: offbeat tune {config.model} --init {folder.path}"
        )


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _write_once(prompts: Sequence[Prompt], path: Path) -> None:
    if path.exists():
        return
    with storage.writing(path):
        path.parent.mkdir(exist_ok=True)
    lines = (json.dumps({"prompt": prompt.text, **prompt.columns}, default=str) + "\n" for prompt in prompts)
    storage.write_atomically(path, "".join(lines).encode())
