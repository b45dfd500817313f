"""Starting and continuing Dreamer runs."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from offbeat import settings as setting_tools
from offbeat import storage
from offbeat.dreamer import defaults
from offbeat.dreamer.config import DreamConfig
from offbeat.dreamer.loop import Task, run_dreamer
from offbeat.dreamer.relabelling import rewarder_of
from offbeat.dreamer.spec import AgentSpec
from offbeat.envs.masks import MASK_PLACES
from offbeat.envs.sources import EnvLike, EnvSource, probe_env
from offbeat.envs.user_files import absolute_reference, is_file_reference, load_callable
from offbeat.errors import InputError, notify
from offbeat.policies.actions import LARGEST_REAL_BOUND
from offbeat.runs.folder import RunFolder, find_runs
from offbeat.runs.journal import Callback, Watch
from offbeat.runs.result import Result
from offbeat.runs.starting import (
    Launch,
    asked_settings,
    check_runnable,
    new_record,
    source_for,
    training_command,
    with_env_settings_of,
)
from offbeat.runs.supervision import start_runs

KIND = "dream"
_SET_BY_THE_WORLD = ("size", "categoricals", "classes", "image_size", "action_repeat", "normalise_obs")


@training_command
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
        relabel: with `init`, a new task: a function, or `path/file.py:name`, from batches of
            `(obs, action, next_obs)` to rewards.
    """
    function = relabel if callable(relabel) else None
    settings |= {} if relabel is None else {"relabel": _name_of(relabel)}
    values, launch = asked_settings(config, settings, Launch(out, seeds, metadata, Watch(callback, progress)))
    setting_tools.refuse_internal(DreamConfig, values)
    asked = setting_tools.build(DreamConfig, _with_the_world(values, env))
    if asked.init is None and (asked.relabel or asked.updates):
        raise InputError("relabel and updates work on an earlier run's replay. Name that run with --init.")
    asked = replace(asked, relabel=asked.relabel and absolute_reference(asked.relabel))
    source = source_for(env, asked)
    resolved, spec = _prepare(asked, source)
    _check_action_bounds(spec, source.name, is_new_world=asked.init is None)
    task = _task(resolved, source, spec, function, is_begun=False)
    record = new_record(KIND, source, asked, resolved, metadata) | {"policy": spec.to_json()}

    def run(folder: RunFolder, seed: int) -> Result:
        return run_dreamer(folder, replace(resolved, seed=seed), task, launch.watch)

    return start_runs(launch, record, run)


def continue_run(folder: RunFolder, env: EnvLike | None, changes: Mapping[str, Any], watch: Watch) -> Result:
    """Go on from the checkpoint, with `changes` to the settings."""
    saved, relabel = _saved_settings(folder), changes.get("relabel")
    if relabel is not None and saved["relabel"] is None:
        raise InputError(f"{folder.path} has the environment's rewards. For others, start a run with --init.")
    asked = setting_tools.build(DreamConfig, {**saved, **changes, "relabel": _name_of(relabel or saved["relabel"])})
    source = folder.env_source(env, asked.timeout)
    config, spec = _prepare(asked, source)
    _saved_spec(folder).check_fits(spec.obs, spec.action, source.name)
    _check_action_bounds(spec, source.name, is_new_world=False)
    folder.check_new_total(config.steps)
    is_begun = folder.checkpoint.exists() or folder.previous_checkpoint.exists()
    task = _task(config, source, spec, relabel if callable(relabel) else None, is_begun=is_begun)
    folder.write_settings(config, source)
    return run_dreamer(folder, config, task, watch)


def _name_of(relabel: Any) -> Any:
    if callable(relabel):
        return getattr(relabel, "__name__", type(relabel).__name__)
    return absolute_reference(relabel) if isinstance(relabel, str) else relabel


def _saved_settings(folder: RunFolder) -> dict[str, Any]:
    """A run of format 1 lacks these two, and its networks were trained on the numbers as they come."""
    return {"normalise_obs": False, "scale_rewards": False} | folder.read_config()["settings"]


def _saved_spec(folder: RunFolder) -> AgentSpec:
    with storage.reporting_damage(folder.config):
        return AgentSpec.from_json(folder.read_config()["policy"])


def _with_the_world(values: dict[str, Any], env: EnvLike) -> dict[str, Any]:
    """The settings, with those that the run in `init` has already fixed, and its environment's unless given again."""
    name = setting_tools.convert("init", values.get("init"), str | None)
    if name is None:
        return values
    folder, *others = find_runs(name)
    record = folder.read_config()
    if others or record["kind"] != KIND:
        raise InputError(f"{name} is not a single run of `offbeat dream`, which --init needs for its world model.")
    saved, given = _saved_settings(folder), setting_tools.build(DreamConfig, values)
    fixed = {key: saved[key] for key in _SET_BY_THE_WORLD}
    for key in fixed.keys() & values.keys():
        if getattr(given, key) not in (None, fixed[key]):
            raise InputError(f"{key} is {values[key]}, but {name} has {fixed[key]}. With --init, leave {key} out.")
    if values.get("relabel") is None and record["settings"]["relabel"] and (given.steps or not given.updates):
        raise InputError(
            f"The replay of {name} has the rewards of {record['settings']['relabel']}, and new steps would have the "
            f"environment's. Give --relabel too, or go on with `offbeat resume {name} --steps N`."
        )
    return {**with_env_settings_of(folder.path, values, env), **fixed, "init": str(folder.path.resolve())}


def _prepare(config: DreamConfig, source: EnvSource) -> tuple[DreamConfig, AgentSpec]:
    """Look at one copy of the environment, and settle everything that can be wrong before a run is made."""
    check_runnable(config)
    seeks_masks = config.masks is not False
    obs, action, fixed_envs, has_masks = probe_env(
        source, is_evaluated=bool(config.eval_every), seeks_masks=seeks_masks
    )
    if config.masks and not has_masks:
        raise InputError(
            f"masks is on, but {source.name} gives no action mask in {MASK_PLACES} at the start. For a new run, leave "
            "--masks out: a mask that comes later is obeyed without it."
        )
    if has_masks:
        config = replace(config, masks=True)
    resolved = defaults.resolve(config, obs, fixed_envs, can_evaluate=not source.is_ready)
    spec = defaults.spec_of(resolved, obs, action)
    defaults.replay_capacity(resolved, spec)
    return resolved, spec


def _check_action_bounds(spec: AgentSpec, env_name: str, *, is_new_world: bool) -> None:
    """A world model that was trained without bounds goes on as it was: bounds would change what it has learned."""
    if (leaf := spec.unbounded_action()) is None:
        return
    fault = (
        f"In {env_name}, {leaf.name} is {leaf.space}, but Dreamer needs both bounds, within ±{LARGEST_REAL_BOUND:g}."
    )
    if is_new_world:
        raise InputError(
            f"{fault} It could reach only a small part of that range. Give the action_space the bounds that the task "
            "needs, in the simulator or with `gymnasium.wrappers.TransformAction(env, lambda action: action, "
            "Box(low, high, shape))`."
        )
    notify(
        f"{fault} Where one is missing, this run's actions stay as near as they can to -1 to 1. A new run needs both."
    )


def _task(config: DreamConfig, source: EnvSource, spec: AgentSpec, function: Any, *, is_begun: bool) -> Task:
    task = Task(source, spec)
    if config.init is not None and not is_begun:
        folder = RunFolder(Path(config.init))
        earlier, checkpoint = _saved_spec(folder), folder.read_checkpoint()
        earlier.check_fits(spec.obs, spec.action, source.name)
        if checkpoint is None:
            raise InputError(f"{folder.path} has saved nothing yet. Continue it with `offbeat resume {folder.path}`.")
        task = replace(task, start=checkpoint[0])
    if config.relabel is None or (is_begun and not config.steps):
        return task
    if function is None and not is_file_reference(config.relabel):
        raise InputError(
            f"relabel (--relabel) is {config.relabel!r}, but must be path/file.py:name. A run that was given the "
            "function itself cannot keep it: give it again, with relabel=."
        )
    return replace(
        task, rewarder=rewarder_of(function or load_callable(config.relabel), Path(config.relabel).name, spec)
    )
