"""Starting and continuing tuning runs: from settings to a model, its prompts and its rewards."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from offbeat import settings, storage
from offbeat.envs.user_files import absolute_reference
from offbeat.errors import InputError, notify
from offbeat.language.checks import check_sampling
from offbeat.language.config import TuneConfig
from offbeat.language.loop import Task, run_tuning
from offbeat.language.models import LanguageModel
from offbeat.language.policy import DecisionPolicy
from offbeat.language.prompts import Prompt, fingerprint, read_prompts, split, tokenised
from offbeat.language.rewards import RewardLike, name_of, rewards_of
from offbeat.language.starting import WHOLE_TURNS, as_chosen, pinned, starting_model
from offbeat.runs.folder import RunFolder
from offbeat.runs.journal import Watch
from offbeat.runs.result import Result
from offbeat.runs.starting import Launch, check_runnable, new_record
from offbeat.runs.supervision import start_runs

KIND = "tune"
HELD_OUT = "held_out.jsonl"
LORA_RATE, FULL_RATE = 1e-4, 3e-6

Tables = Mapping[str, list[Prompt]]
"""`prompts`, and `eval_prompts` if there are any."""


def start_run(asked: TuneConfig, given: Mapping[str, Any], launch: Launch, reward: Any, **sources: Any) -> Result:
    tables = {name: read_prompts(own, name) for name, own in sources.items() if own is not None}
    paths: Any = {name: str(Path(own).expanduser().resolve()) for name, own in sources.items() if _is_path(own)}
    functions = listed_rewards(reward)
    asked = replace(asked, reward=tuple(map(name_of, functions)), **paths)
    rewards_of(functions, asked.reward_weights, tables["prompts"][0])  # to refuse them before a model is fetched
    tasks = [_task_of(asked, _model(asked), tables, functions)]
    config = pinned(asked, tasks[0].model, given)
    rate = FULL_RATE if config.full_weights else LORA_RATE
    config = replace(config, learning_rate=rate if asked.learning_rate is None else asked.learning_rate)
    config = replace(config, eval_every=max(1, asked.steps // 5) if asked.eval_every is None else asked.eval_every)
    if config.eval_every and config.eval_episodes and not tasks[0].held_out and config.validation:
        notify("There are too few prompts to hold any out, so there is no evaluation. --eval-prompts gives some.")
    record = new_record(KIND, None, as_chosen(asked, config), config, launch.metadata)
    record |= {"env_name": Path(tasks[0].model.recipe.name).name, "has_env": False}
    record |= {WHOLE_TURNS: True, "train_prompts": len(tasks[0].prompts)}

    def run(folder: RunFolder, seed: int) -> Result:
        own = replace(config, seed=seed)
        if seed != config.seed:
            tasks.clear()
        task = tasks.pop() if tasks else _task_of(own, _model(own), tables, functions)
        for name in tables.keys() - paths.keys():
            _keep(tables[name], folder.inputs / f"{name}.jsonl")
        _keep(task.held_out, folder.inputs / HELD_OUT)  # drawn again from an edited file, they would be trained ones
        return run_tuning(folder, own, task, launch.watch)

    return start_runs(launch, record, run)


def continue_run(folder: RunFolder, env: Any, changes: Mapping[str, Any], watch: Watch) -> Result:
    """Read the same prompts again, and go on from the checkpoint with `changes` to the settings."""
    record, checkpoint = folder.read_config(), folder.read_checkpoint()
    functions = listed_rewards(changes.get("reward", record["settings"]["reward"]))
    config = settings.build(TuneConfig, {**record["settings"], **changes, "reward": list(map(name_of, functions))})
    folder.check_new_total(config.steps)
    check_runnable(config)
    model = _model(replace(config, init=None) if checkpoint else config, bool(record.get(WHOLE_TURNS)))
    task = _task_of(config, model, _tables_of(folder), functions)
    if checkpoint and checkpoint[1]["prompts"] != fingerprint(task.prompts):
        raise InputError(
            f"The prompts have changed since {folder.path} began. Restore them, or go on with the new ones as a "
            f"second stage: offbeat tune {config.model} --init {folder.path}"
        )
    del checkpoint
    if not (folder.inputs / HELD_OUT).exists():  # it was stopped before it began
        _keep(task.held_out, folder.inputs / HELD_OUT)
    folder.write_settings(config)
    return run_tuning(folder, config, task, watch)


def _tables_of(folder: RunFolder) -> Tables:
    saved, tables = folder.read_config()["settings"], {}
    for name in ("prompts", "eval_prompts"):
        copy = folder.inputs / f"{name}.jsonl"
        if saved[name] or copy.exists() or name == "prompts":
            tables[name] = read_prompts(saved[name] or copy)
    return tables


def _task_of(config: TuneConfig, model: LanguageModel, tables: Tables, functions: Sequence[RewardLike]) -> Task:
    if config.sampler == "int8" and model.device.type != "cpu":
        raise InputError(f"The int8 sampler runs on the CPU, but the device is {config.device}. Use --sampler bf16.")
    for prompts in tables.values():  # each table must have the columns that the functions take
        rewards = rewards_of(functions, config.reward_weights, prompts[0], config.timeout)
    read = {
        name: tokenised(model, own, config.max_new_tokens, config.max_prompt_tokens) for name, own in tables.items()
    }
    return Task(model, *split(read["prompts"], read.get("eval_prompts"), config), rewards)


def _model(config: TuneConfig, renders_whole_turns: bool = True) -> LanguageModel:
    model, policy = starting_model(config, renders_whole_turns)
    if isinstance(policy, DecisionPolicy):
        raise InputError(
            f"{config.init} picks actions with a head. To tune from a clone, clone prompts and completions."
        )
    check_sampling(model)
    return model


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def listed_rewards(reward: Any) -> list[RewardLike]:
    given = [] if reward is None else list(reward) if isinstance(reward, list | tuple) else [reward]
    split_up = ([own] if callable(own) else settings.convert("reward", own, tuple[str, ...]) for own in given)
    return [own if callable(own) else absolute_reference(own) for part in split_up for own in part]


def _keep(prompts: Sequence[Prompt], path: Path) -> None:
    with storage.writing(path):
        path.parent.mkdir(exist_ok=True)
    lines = (json.dumps({"prompt": own.text, **own.columns}, default=str) + "\n" for own in prompts)
    storage.write_atomically(path, "".join(lines).encode())
