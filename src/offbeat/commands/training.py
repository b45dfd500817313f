"""The commands that start or resume a run. Each gathers its arguments for a method in `offbeat.registry`."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from offbeat.commands.arguments import cloning_kind, merge_config_file, training_kind
from offbeat.envs.sources import EnvLike
from offbeat.errors import InputError
from offbeat.runs.folder import RunFolder, find_runs, not_resumable
from offbeat.runs.result import Result
from offbeat.sweeping.trials import SweepFolder
from offbeat.training.callback import Callback
from offbeat.training.launch import LaunchOptions, resume_runs, start_runs

if TYPE_CHECKING:
    from offbeat.sweeping.results import SweepResult

Command = TypeVar("Command", bound=Callable[..., Result])

_SHARED_ARGUMENTS = """\
    out: the run's folder, which must be new or empty. By default, a new one under `runs/`.
    config: a TOML file of settings, or a run's `config.json`. Keywords override it.
    trust: let `config` name code to run, even if it belongs to a run that this user did not make.
    seeds: make one run for each of these seeds, in `out/seed-N`, and a report that pools them.
    metadata: JSON values to keep in the policy file.
    callback: gets each row of metrics, and the live run if it takes two arguments. Returning False saves and stops.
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
    return start_runs(training_kind(arguments), arguments, options)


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
    return start_runs(cloning_kind(arguments), arguments, options)


@_with_shared_arguments_documented
def offline(
    *data: Any,
    env: EnvLike | None = None,
    out: str | os.PathLike | None = None,
    config: str | os.PathLike | None = None,
    seeds: Sequence[int] | str | None = None,
    metadata: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Learn a policy from logs with rewards by offline RL, and return where the run is and its estimated gain.

    Args:
        data: files, folders of them, datasets, or mappings of arrays.
        env: gives the spaces, and a mean return at the end. Without it the spaces are inferred from the data.
    """
    options = LaunchOptions(out, seeds, metadata, callback, progress)
    return start_runs("offline", *_gather_arguments(config, settings, options, data=data, env=env))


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
        relabel: with `init` or `demos`, the reward of a new task: a function, or `path/file.py:name`, from batches of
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
    tools: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] | None = None,
    env: EnvLike | None = None,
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
        prompts: a table whose `prompt` column is text or chat messages, a Hub dataset's name, a `datasets` object, or
            a list of such rows or of texts.
        reward: a reward function in TRL's form, `path/file.py:name`, or a list of either.
        eval_prompts: held-out prompts, in the same forms as `prompts`. By default, a share of those.
        tools: functions that the model may call, in the same forms as `reward`.
        env: a text environment: an id, `path/file.py:name`, a class or a factory.
    """
    options = LaunchOptions(out, seeds, metadata, callback, progress)
    inputs = {
        "model": model,
        "prompts": prompts,
        "reward": reward,
        "eval_prompts": eval_prompts,
        "tools": tools,
        "env": env,
    }
    return start_runs("tune", *_gather_arguments(config, settings, options, **inputs))


def resume(
    run: str | os.PathLike,
    *,
    steps: int | None = None,
    env: EnvLike | None = None,
    encoder: Any = None,
    reward: Any = None,
    tools: Any = None,
    server: str | None = None,
    relabel: Any = None,
    stop_on_bug: bool | None = None,
    workers: int | None = None,
    ray: str | None = None,
    device: str | None = None,
    timeout: float | None = None,
    trust: bool = False,
    callback: Callback | None = None,
    progress: bool = True,
) -> "Result | SweepResult":
    """Restore a run's learner, counters and generators, start fresh episodes, and train to its total.

    Args:
        run: a run's folder, a folder of runs such as `seeds` makes, or a sweep's folder.
        steps: a new total of steps, which the learning rate then anneals against.
        env: the environment, if the run began from a factory or a ready one, or can no longer find its file.
        encoder: the custom encoder that the run was started with, if any.
        reward: a GRPO run's reward functions, if they were Python objects or their file has moved.
        tools: a GRPO run's tools, likewise.
        server: a new address for a GRPO run's inference server, or "none" to sample locally.
        relabel: a Dreamer run's relabelling function, if it was a Python object or its file has moved.
        stop_on_bug: whether a bug in a GRPO run's log-probabilities stops it.
        workers: a new number of worker processes, for a run of `train` or `dream`.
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
    arguments = {
        "steps": steps,
        "env": env,
        "encoder": encoder,
        "reward": reward,
        "tools": tools,
        "server": server,
        "relabel": relabel,
        "stop_on_bug": stop_on_bug,
        "workers": workers,
        "ray": ray,
        "device": device,
        "timeout": timeout,
    }
    changes = {name: value for name, value in arguments.items() if value is not None}
    if SweepFolder(path).config.is_file():
        from offbeat.commands.sweeping import resume_sweep

        return resume_sweep(SweepFolder(path), changes | ({"callback": callback} if callback else {}), trust, progress)
    folders = find_runs(path)
    for folder in folders:
        folder.check_trust(
            {"env", "reward", "tools", "relabel", "ray", "server", "model", "teacher"} - changes.keys(), trust
        )
    return resume_runs(path if path.is_dir() else path.parent, folders, changes, callback, progress)


def _gather_arguments(
    config_file: str | os.PathLike | None, settings: Mapping[str, Any], options: LaunchOptions, /, **inputs: Any
) -> tuple[dict[str, Any], LaunchOptions]:
    """Layer the `settings`, and the `inputs` that are not None, over the file's. The file may also give the seeds."""
    if options.seeds is not None and "seed" in settings:
        raise InputError("Both seed and seeds are given. Keep one.")
    keywords = {**settings, **{name: value for name, value in inputs.items() if value is not None}}
    arguments, automatic = merge_config_file(config_file, keywords)
    seeds = arguments.pop("seeds", None)
    if options.seeds is None and "seed" not in keywords:
        options = replace(options, seeds=seeds)
    return arguments, replace(options, automatic=automatic)
