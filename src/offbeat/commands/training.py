"""The commands that start or resume a run. Each gathers its arguments for a method in `offbeat.registry`."""

import inspect
import os
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from offbeat import registry, storage
from offbeat.envs.sources import EnvLike
from offbeat.errors import InputError
from offbeat.runs.folder import RunFolder, find_runs, not_resumable, policy_path
from offbeat.runs.inheritance import read_config_file
from offbeat.runs.result import Result
from offbeat.settings import convert
from offbeat.training.launch import LaunchOptions, resume_runs, start_runs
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
    """Train a policy with PPO, or with `algo="sac"` or `"dqn"`, and return where the run is and how it did.

    Args:
        env: a Gymnasium id, `module:Id`, `envpool:Id`, `path/file.py:name`, a factory or a ready environment.
        encoder: a `torch.nn.Module` from observations to features, a factory for one, or `path/file.py:name`.
    """
    options = LaunchOptions(out, seeds, metadata, callback, progress)
    arguments, options = _gather_arguments(config, settings, options, env=env, encoder=encoder)
    return start_runs(_training_kind(arguments), arguments, options)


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
    arguments, options = _gather_arguments(config, settings, options, data=data, env=env, encoder=encoder, model=model)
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
    return start_runs("dream", *_gather_arguments(config, settings, options, env=env, relabel=relabel))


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
    return start_runs("tune", *_gather_arguments(config, settings, options, **inputs))


def resume(
    run: str | os.PathLike,
    *,
    steps: int | None = None,
    env: EnvLike | None = None,
    encoder: Any = None,
    reward: Any = None,
    relabel: Any = None,
    stop_on_bug: bool | None = None,
    workers: int | None = None,
    ray: str | None = None,
    device: str | None = None,
    timeout: float | None = None,
    trust: bool = False,
    callback: Callback | None = None,
    progress: bool = True,
) -> Result:
    """Restore a run's learner, counters and generators, start fresh episodes, and train to its total.

    Args:
        run: a run's folder, or a folder of runs such as `seeds` makes.
        steps: a new total of steps, which the learning rate then anneals against.
        env: the environment, if the run began from a factory or a ready one, or can no longer find its file.
        encoder: the custom encoder that the run was started with, if any.
        reward: a GRPO run's reward functions, if they were Python objects or their file has moved.
        relabel: a Dreamer run's relabelling function, if it was a Python object or its file has moved.
        stop_on_bug: whether a bug in a GRPO run's log-probabilities stops it.
        workers: a new number of worker processes, for a run of `train`.
        ray: a new Ray cluster's address, or "none" to go on without one.
        device: a new torch device to train on.
        timeout: seconds to wait for a call of the simulator or a reward function; 0 is for ever.
        trust: import the code that the run names, even if this user did not make the run. It is remembered.
        callback: gets each row of metrics. Returning False saves and stops.
        progress: whether to show progress on stderr.
    """
    path = Path(run).expanduser()
    if path.is_file() and path == RunFolder(path.parent).policy:
        raise not_resumable(path)
    folders = find_runs(path)
    arguments = {
        "steps": steps,
        "env": env,
        "encoder": encoder,
        "reward": reward,
        "relabel": relabel,
        "stop_on_bug": stop_on_bug,
        "workers": workers,
        "ray": ray,
        "device": device,
        "timeout": timeout,
    }
    changes = {name: value for name, value in arguments.items() if value is not None}
    for folder in folders:
        folder.check_trust({"env", "reward", "relabel", "ray", "model"} - changes.keys(), trust)
    return resume_runs(path if path.is_dir() else path.parent, folders, changes, callback, progress)


def _gather_arguments(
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


def _training_kind(arguments: Mapping[str, Any]) -> str:
    """The algorithm that `train` is to use. A setting that only others have is refused."""
    algo = convert("algo", arguments.get("algo", "ppo"), registry.Algo)
    for name in sorted(arguments.keys() - _accepted_keywords(algo)):
        if owners := [other for other in typing.get_args(registry.Algo) if name in _accepted_keywords(other)]:
            raise InputError(
                f"{name} (--{name.replace('_', '-')}) is a setting of --algo {' or '.join(owners)}, but the algorithm "
                f"is {algo}. Leave it out, or change --algo."
            )
    return algo


def _cloning_kind(arguments: Mapping[str, Any]) -> str:
    """Whether `clone` trains an MLP or a language model. A setting that only the other has is refused."""
    init = arguments.get("init")
    uses_model = arguments.get("model") is not None or (
        isinstance(init, str | os.PathLike) and storage.read_kind(policy_path(init)) == registry.LANGUAGE_POLICY
    )
    kind, other_kind = ("clone_language", "clone") if uses_model else ("clone", "clone_language")
    if misplaced := arguments.keys() & (_accepted_keywords(other_kind) - _accepted_keywords(kind)):
        other_form = "without --model" if uses_model else "with --model"
        raise InputError(f"{min(misplaced)} is a setting for cloning {other_form}. Leave it out.")
    return kind


def _accepted_keywords(kind: str) -> set[str]:
    method = registry.get_method(kind)
    return {*method.inputs, *(field.name for field in fields(method.config))}
