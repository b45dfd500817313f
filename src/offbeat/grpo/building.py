"""From a request to a GRPO run that is ready to train: its model, prompts, rewards, tools and teacher."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from offbeat import storage
from offbeat.envs.sources import EnvSource
from offbeat.errors import InputError, notify
from offbeat.grpo import prompt_tables
from offbeat.grpo.config import GRPOConfig
from offbeat.grpo.defaults import automatic_settings, check_combination, choose_precision
from offbeat.grpo.episodes import Task
from offbeat.grpo.functions import FunctionSource, parse_sources, source_name
from offbeat.grpo.prompt_tables import HELD_OUT_FILE, PromptTables
from offbeat.grpo.rewards import load_reward_functions
from offbeat.grpo.tools import Tools, load_tools, tool_schemas
from offbeat.grpo.trainer import GRPOTrainer
from offbeat.language.checks import check_batched_sampling
from offbeat.language.connection import Connection
from offbeat.language.models import LanguageModel, ModelSpec, load_model, resolve_model_name
from offbeat.language.policy import KIND, DecisionPolicy, TextPolicy, load_policy
from offbeat.language.starting import WHOLE_TURNS_KEY, StartingModel, load_starting_model
from offbeat.language.tool_calls import prepare_for_turns
from offbeat.runs.folder import Checkpoint, RunFolder
from offbeat.settings import resolve_config
from offbeat.training.method import BuildRequest, Setup
from offbeat.training.trainer import RunContext, Trainer

_SECONDS_TO_FIND_SERVER = 30


def build(request: BuildRequest) -> Setup:
    """Load and check all that a run needs, before its folder is written to."""
    given, inputs = request.settings, request.inputs
    tables = request.read_once("prompts", lambda: prompt_tables.read_tables(request))
    files = {
        name: str(Path(inputs[name]).expanduser().resolve())
        for name in tables
        if prompt_tables.is_file(inputs.get(name))
    }
    sources = {name: parse_sources(name, inputs.get(name)) for name in ("reward", "tools")}
    named_inputs = {name: inputs[name] for name in tables if isinstance(inputs.get(name), str)} | files
    named_inputs |= {name: tuple(map(source_name, functions)) for name, functions in sources.items()}
    if given.get("teacher"):
        named_inputs["teacher"] = _locate_teacher(given["teacher"])
    env, tools = _env_source(request), load_tools(sources["tools"])

    def resolve(model_settings: dict) -> GRPOConfig:
        chosen = {**given, **model_settings, **named_inputs}
        config = resolve_config(GRPOConfig, automatic_settings(chosen), chosen)
        check_combination(config, has_env=env is not None, rank_count=request.ranks.count)
        return config

    _check_before_downloading(resolve({}), tables, sources["reward"], has_env=env is not None)
    length_limit = _server_length_limit(given.get("server"))
    start = load_starting_model(request, choose_precision(given), shards=request.ranks.count > 1)
    if isinstance(start.policy, DecisionPolicy):
        raise InputError(
            f"{given['init']} picks actions with a head. To tune from a clone, clone prompts and completions."
        )
    if isinstance(start.policy, TextPolicy) and start.policy.has_turns and not given.get("chat_template_kwargs"):
        start = _without_tools(start)
    config = resolve(dict(start.settings))
    check_batched_sampling(start.model)
    model = prepare_for_turns(start.model, tool_schemas(tools)) if tools or env else start.model

    task = _make_task(config, replace(model, length_limit=length_limit), tables, sources["reward"], tools, env)
    if request.resumed is not None:
        _check_prompts_are_unchanged(request.resumed, task, config)
    elif config.eval_every and config.eval_episodes and config.validation and not task.eval_prompts:
        notify("There are too few prompts to hold any out, so there is no evaluation. --eval-prompts gives some.")

    def make_trainer(context: RunContext, checkpoint: Checkpoint | None) -> Trainer:
        if context.ranks.is_first and tables:
            for name in tables.keys() - files.keys():
                prompt_tables.write_once(tables[name], context.folder.inputs / f"{name}.jsonl")
            # Split again from an edited file, the held-out prompts could be ones that were trained on.
            prompt_tables.write_once(task.eval_prompts, context.folder.inputs / HELD_OUT_FILE)
        return GRPOTrainer(config, task, context, checkpoint)

    record = {WHOLE_TURNS_KEY: True, "train_prompts": len(task.train_prompts)}
    without_env = {} if env else {"env_name": Path(model.spec.name).name, "has_env": False}
    return Setup(config, make_trainer, env, record | without_env)


def _without_tools(start: StartingModel) -> StartingModel:
    """An `--init` policy keeps the schemas of the tools that it had, which this run would show but not run."""
    kwargs = {name: value for name, value in start.model.spec.chat_template_kwargs.items() if name != "tools"}
    model = replace(start.model, spec=replace(start.model.spec, chat_template_kwargs=kwargs))
    return replace(start, model=model, settings={**start.settings, "chat_template_kwargs": kwargs})


def _env_source(request: BuildRequest) -> EnvSource | None:
    had_env = request.resumed is not None and request.resumed.has_env
    return request.env_source() if "env" in request.inputs or had_env else None


def _check_before_downloading(
    config: GRPOConfig, tables: PromptTables, reward_sources: Sequence[FunctionSource], *, has_env: bool
) -> None:
    if "prompts" not in tables and (tables or not has_env):
        raise InputError("There are no prompts to train on. Give --prompts FILE.")
    example = tables["prompts"][0] if tables else prompt_tables.prompts_of_env(1)[0]
    load_reward_functions(reward_sources, config.reward_weights, example)


def _server_length_limit(url: str | None) -> int | None:
    """The most tokens that the server takes in a sequence. Raises InputError if it does not answer."""
    lengths = Connection(url, _SECONDS_TO_FIND_SERVER, concurrency=1).models().values() if url else ()
    return min(filter(None, lengths), default=None)


def _make_task(
    config: GRPOConfig,
    model: LanguageModel,
    tables: PromptTables,
    reward_sources: Sequence[FunctionSource],
    tools: Tools,
    env: EnvSource | None,
) -> Task:
    teacher = _load_teacher(config.teacher, config, model) if config.teacher else None
    if teacher and (teacher.max_length or math.inf) < (model.max_length or math.inf):
        model = replace(model, length_limit=teacher.max_length)
    if not tables:
        tables = {
            "prompts": prompt_tables.prompts_of_env(1),
            "eval_prompts": prompt_tables.prompts_of_env(config.eval_episodes),
        }
    for prompts in filter(None, tables.values()):  # each table must have the columns that the functions take
        reward_functions = load_reward_functions(reward_sources, config.reward_weights, prompts[0], config.timeout)

    tokenised = {
        name: prompt_tables.tokenise(model, prompts, config, has_turns=bool(tools or env))
        for name, prompts in tables.items()
    }
    train_prompts, eval_prompts = prompt_tables.split_prompts(
        tokenised["prompts"], tokenised.get("eval_prompts"), config, has_env=env is not None
    )
    return Task(model, train_prompts, eval_prompts, reward_functions, tools, env, teacher)


def _locate_teacher(name: str) -> str:
    """A policy file, for a run or its `model` folder. Otherwise a model's folder, or its name on the Hub."""
    path = Path(name).expanduser()
    is_exported = path.is_dir() and path == RunFolder(path.parent).model
    files = (path, RunFolder(path).policy, *([RunFolder(path.parent).policy] if is_exported else []))
    return next((str(file.resolve()) for file in files if file.is_file()), None) or resolve_model_name(name)


def _load_teacher(name: str, config: GRPOConfig, student: LanguageModel) -> LanguageModel:
    if not Path(name).is_file():
        spec = ModelSpec(name, precision=config.precision)
        teacher = load_model(spec, config.device, trust_remote_code=config.trust_remote_code)
    else:
        tensors, header = storage.load_tensors(Path(name))
        if header.get("kind") != KIND or "decisions" in header:
            raise InputError(f"{name} is no policy that completes text, so it cannot be a --teacher.")
        with storage.reporting_damage(Path(name)):
            teacher = load_policy(Path(name), tensors, header, None, config.device).model
    teacher.network.requires_grad_(False)

    # Models of one family may add special tokens of their own after the shared ones.
    teacher_ids, student_ids = teacher.tokenizer.get_vocab(), student.tokenizer.get_vocab()
    if different := [token for token, index in student_ids.items() if teacher_ids.get(token) != index]:
        raise InputError(
            f"The teacher scores the student's own tokens, but its tokenizer lacks or renumbers {len(different):,} of "
            f"them, such as {min(different)!r}. Use a teacher of the same family as {student.spec.name}."
        )
    return teacher


def _check_prompts_are_unchanged(folder: RunFolder, task: Task, config: GRPOConfig) -> None:
    checkpoint = folder.read_checkpoint()
    if checkpoint and checkpoint.header["prompts"] != task.fingerprint():
        raise InputError(
            f"The prompts{' or the descriptions of the tools' if task.tools else ''} have changed since {folder.path} "
            f"began. Restore them, or go on with the new ones as a second stage: offbeat tune {config.model} --init "
            f"{folder.path}"
        )
