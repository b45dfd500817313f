"""The commands that start a run. Each gathers its arguments, and hands them to a method in `offbeat.registry`."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from offbeat import registry, storage
from offbeat.envs.sources import EnvLike
from offbeat.errors import InputError
from offbeat.runs.folder import policy_path
from offbeat.runs.inheritance import read_config_file
from offbeat.runs.result import Result
from offbeat.training.launch import LaunchOptions, start_runs
from offbeat.training.runner import Callback

Command = TypeVar("Command", bound=Callable[..., Result])

_SHARED_ARGUMENTS = """\
    out: the run's folder, which must be new or empty. By default, a new one under `runs/`.
    config: a TOML file of settings, or a run's `config.json`. Keywords override it.
    trust: let `config` name code to run, even if it belongs to a run that this user did not make.
    seeds: make one run for each of these seeds, in `out/seed-N`, and a report that pools them.
    metadata: JSON values to keep in the policy file.
    callback: gets each row of metrics. Returning False saves and stops.
    progress: whether to show progress on stderr.
    settings: any flag of `offbeat {} --help`, with underscores for dashes."""


def _with_shared_arguments_documented(function: Command) -> Command:
    function.__doc__ = f"{inspect.getdoc(function)}\n{_SHARED_ARGUMENTS.format(function.__name__)}"
    return function


@_with_shared_arguments_documented
def train(
    env: EnvLike,
    *,
    encoder: Any = None,
    out: str | os.PathLike | None = None,
    config: str | os.PathLike | None = None,
    seeds: Sequence[int] | str | None = None,
    metadata: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Train a policy with PPO, and return where the run is and how it did.

    Args:
        env: a Gymnasium id, `module:Id`, `envpool:Id`, `path/file.py:name`, a factory or a ready environment.
        encoder: a `torch.nn.Module` from observations to features, a factory for one, or `path/file.py:name`.
    """
    options = LaunchOptions(out, seeds, metadata, callback, progress)
    return start_runs("ppo", *gather_arguments(config, settings, options, env=env, encoder=encoder))


@_with_shared_arguments_documented
def clone(
    *data: Any,
    env: EnvLike | None = None,
    encoder: Any = None,
    model: str | os.PathLike | None = None,
    out: str | os.PathLike | None = None,
    config: str | os.PathLike | None = None,
    seeds: Sequence[int] | str | None = None,
    metadata: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Learn a policy from demonstrations by behaviour cloning, and return where the run is and how it did.

    Args:
        data: files, folders of them, Minari datasets, or mappings of arrays.
        env: gives the spaces, and a mean return at the end. Without it the spaces are inferred from the data.
        encoder: a `torch.nn.Module` from observations to features, a factory for one, or `path/file.py:name`.
        model: a causal language model for supervised fine-tuning, instead of an MLP: its name on the Hub, or a folder.
    """
    options = LaunchOptions(out, seeds, metadata, callback, progress)
    arguments, options = gather_arguments(config, settings, options, data=data, env=env, encoder=encoder, model=model)
    return start_runs(_cloning_kind(arguments), arguments, options)


@_with_shared_arguments_documented
def dream(
    env: EnvLike,
    *,
    relabel: str | Callable[[Any, Any, Any], Any] | None = None,
    out: str | os.PathLike | None = None,
    config: str | os.PathLike | None = None,
    seeds: Sequence[int] | str | None = None,
    metadata: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Train a DreamerV3 agent, and return where the run is and how it did.

    Args:
        env: a Gymnasium id, `module:Id`, `envpool:Id`, `path/file.py:name`, a factory or a ready environment.
        relabel: with `init`, the reward of a new task: a function, or `path/file.py:name`, from batches of
            `(obs, action, next_obs)` to rewards.
    """
    options = LaunchOptions(out, seeds, metadata, callback, progress)
    return start_runs("dream", *gather_arguments(config, settings, options, env=env, relabel=relabel))


@_with_shared_arguments_documented
def tune(
    model: str | os.PathLike,
    *,
    prompts: str | os.PathLike | Sequence[Any] | None = None,
    reward: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None = None,
    eval_prompts: str | os.PathLike | Sequence[Any] | None = None,
    out: str | os.PathLike | None = None,
    config: str | os.PathLike | None = None,
    seeds: Sequence[int] | str | None = None,
    metadata: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Train a causal language model with GRPO, and return where the run is and how it did.

    Args:
        model: the model's name on the Hugging Face Hub, or its folder.
        prompts: a table whose `prompt` column is text or chat messages, or a list of such rows or of texts.
        reward: a reward function in TRL's form, `path/file.py:name`, or a list of either.
        eval_prompts: held-out prompts, in the same forms as `prompts`. By default, a share of those.
    """
    options = LaunchOptions(out, seeds, metadata, callback, progress)
    inputs = {"model": model, "prompts": prompts, "reward": reward, "eval_prompts": eval_prompts}
    return start_runs("tune", *gather_arguments(config, settings, options, **inputs))


def gather_arguments(
    config_file: str | os.PathLike | None, settings: Mapping[str, Any], options: LaunchOptions, /, **inputs: Any
) -> tuple[dict[str, Any], LaunchOptions]:
    """Layer the `settings`, and the `inputs` that are not None, over the file's. The file may also give the seeds."""
    if options.seeds is not None and "seed" in settings:
        raise InputError("Both seed and seeds are given. Keep one.")
    keywords = {**settings, **{name: value for name, value in inputs.items() if value is not None}}
    trust = keywords.pop("trust", False)
    if config_file is None:
        return keywords, options
    from_file, automatic = read_config_file(Path(config_file).expanduser(), keywords, trust)
    seeds = from_file.pop("seeds", None)
    if options.seeds is None and "seed" not in keywords:
        options = replace(options, seeds=seeds)
    return from_file | keywords, replace(options, automatic=automatic)


def _cloning_kind(arguments: Mapping[str, Any]) -> str:
    """Whether `clone` trains an MLP or a language model. A setting that only the other has is refused."""
    init = arguments.get("init")
    uses_model = arguments.get("model") is not None or (
        isinstance(init, str | os.PathLike) and storage.kind_of(policy_path(init)) == registry.LANGUAGE_POLICY
    )
    kind, other_kind = ("clone_language", "clone") if uses_model else ("clone", "clone_language")
    if misplaced := arguments.keys() & (_keywords_of(other_kind) - _keywords_of(kind)):
        other_form = "without --model" if uses_model else "with --model"
        raise InputError(f"{min(misplaced)} is a setting for cloning {other_form}. Leave it out.")
    return kind


def _keywords_of(kind: str) -> set[str]:
    method = registry.get_method(kind)
    return {*method.inputs, *(field.name for field in fields(method.config))}
