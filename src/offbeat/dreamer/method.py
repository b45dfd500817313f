"""DreamerV3's entry in the registry: from a request to a run that is ready to train."""

from collections.abc import Mapping
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from offbeat import settings, storage
from offbeat.data.demos.config import LogConfig
from offbeat.dreamer import defaults
from offbeat.dreamer.config import DreamerConfig
from offbeat.dreamer.replay import RewardFunction, wrap_reward_function
from offbeat.dreamer.report import REPORT
from offbeat.dreamer.spec import AgentSpec
from offbeat.envs.masks import MASK_PLACES
from offbeat.envs.probe import probe_env
from offbeat.envs.sources import EnvSource
from offbeat.envs.user_code import absolute_reference, is_file_reference, load_callable
from offbeat.errors import InputError, notify
from offbeat.policies.actions import MAX_FINITE_BOUND
from offbeat.runs.folder import Checkpoint, RunFolder, find_runs
from offbeat.storage import Tensors
from offbeat.training.demos import absolute_demo_paths
from offbeat.training.method import BuildRequest, Method, Setup
from offbeat.training.placement import check_cluster, choose_workers, implied_settings
from offbeat.training.progress import show_lines
from offbeat.training.trainer import RunContext, Trainer

_FIXED_BY_WORLD_MODEL = ("size", "categoricals", "classes", "image_size", "action_repeat", "normalise_obs")


def build(request: BuildRequest) -> Setup:
    """Check a new or resumed run against its environment, and resolve its settings."""
    relabel, folder = request.inputs.get("relabel"), request.resumed
    given = {**request.settings, **implied_settings(request), "relabel": _function_name(relabel)}
    given["demos"] = absolute_demo_paths(given)
    settings.refuse_idle_settings(given, DreamerConfig, {"demos": [field.name for field in fields(LogConfig)]})
    if folder is None:
        given |= request.read_once("settings of init", lambda: _fixed_by_init(given))
    elif relabel is not None and folder.read_config()["settings"]["relabel"] is None:
        raise InputError(f"{folder.path} has the environment's rewards. For others, start a run with --init.")

    source = request.env_source()
    probe = probe_env(
        source, needs_eval_env=bool(given.get("eval_every")), look_for_masks=given.get("masks") is not False
    )
    if probe.agents > 1:
        raise InputError(
            f"{source.name} has several agents, which a world model does not allow for. Use `offbeat train`."
        )
    if given.get("masks") and not probe.has_masks:
        raise InputError(
            f"masks is on, but {source.name} gives no action mask in {MASK_PLACES} at the start. For a new run, leave "
            "--masks out: a mask that comes later is obeyed without it."
        )
    if probe.has_masks:
        given["masks"] = True

    config = defaults.resolve(given, probe.obs, probe.fixed_envs, can_evaluate=not source.is_instance)
    is_long = config.steps >= defaults.MIN_STEPS_FOR_WORKERS and not source.is_part_of_gymnasium
    workers = choose_workers(given, source, None, config.envs, can_split=not probe.fixed_envs, is_long_enough=is_long)
    config = replace(config, workers=workers)
    check_cluster(config)
    spec = defaults.agent_spec(config, probe.obs, probe.action)
    defaults.replay_capacity(config, spec)  # refuses a buffer that cannot fit in memory
    if folder is not None:
        _saved_spec(folder).check_fits(spec.obs, spec.action, source.name)
    _check_action_bounds(spec, source.name, is_new_world_model=folder is None and config.init is None)

    start = None
    if config.init is not None and not request.has_checkpoint:
        start = request.read_once("init", partial(_read_start, config.init, spec, source.name))
        if config.relabel and "replay.lacks_final_obs" in start:
            raise InputError(
                f"relabel needs the observation after each transition, but the logs that {config.init} began from lack "
                "it where an episode terminates. Add next_obs columns to them, and start from those with --demos."
            )
    demos = None
    if config.demos and not request.has_checkpoint:
        demos = request.read_once("demos", partial(_read_demos, config, spec, source, request.show_progress))
    has_nothing_to_relabel = request.has_checkpoint and config.steps == 0
    reward_function = None if has_nothing_to_relabel else _load_reward_function(relabel, config, spec)

    def make_trainer(context: RunContext, checkpoint: Checkpoint | None) -> Trainer:
        from offbeat.dreamer.checkpointing import Start
        from offbeat.dreamer.trainer import DreamerTrainer  # only now, so that reports do not wait for torch

        return DreamerTrainer(config, source, spec, Start(start, demos), reward_function, context, checkpoint)

    return Setup(config, make_trainer, source, {"policy": spec.to_json()})


def _function_name(relabel: Any) -> str | None:
    """The name of the relabelling function in config.json: `path/file.py:name` if it was given that way."""
    if callable(relabel):
        return getattr(relabel, "__name__", type(relabel).__name__)
    reference = settings.convert("relabel", relabel, str | None)
    return reference and absolute_reference(reference)


def _fixed_by_init(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the world model of the run in `init` has already fixed."""
    name = given.get("init")
    if name is None:
        if (given["relabel"] or given.get("updates")) and not given["demos"]:
            raise InputError("relabel and updates work on earlier steps. Name a run with --init, or logs with --demos.")
        return {}
    folder, *others = find_runs(name)
    record = folder.read_config()
    if others or record["kind"] != "dream":
        raise InputError(f"{name} is not a single run of `offbeat dream`, which --init needs for its world model.")

    earlier = record["settings"]
    fixed = settings.parse_settings(DreamerConfig, {key: earlier[key] for key in _FIXED_BY_WORLD_MODEL})
    for key, value in fixed.items():
        if given.get(key, value) != value:
            raise InputError(f"{key} is {given[key]}, but {name} has {value}. With --init, leave {key} out.")

    collects_new_steps = given.get("steps") or not given.get("updates")
    if earlier["relabel"] and given["relabel"] is None and collects_new_steps:
        raise InputError(
            f"The replay buffer of {name} has the rewards of {earlier['relabel']}, and new steps would have the "
            f"environment's. Give --relabel too, or go on with `offbeat resume {name} --steps N`."
        )
    return fixed | {"init": str(folder.path.resolve())}


def _saved_spec(folder: RunFolder) -> AgentSpec:
    with storage.reporting_damage(folder.config):
        return AgentSpec.from_json(folder.read_config()["policy"])


def _check_action_bounds(spec: AgentSpec, env_name: str, *, is_new_world_model: bool) -> None:
    """Refuse unbounded actions. A stored world model only gets a notice, since bounds would change what it learned."""
    if (leaf := spec.unbounded_action()) is None:
        return
    problem = (
        f"In {env_name}, {leaf.name} is {leaf.space}, but Dreamer needs both bounds, within ±{MAX_FINITE_BOUND:g}."
    )
    if is_new_world_model:
        raise InputError(
            f"{problem} It could reach only a small part of that range. Give the action_space the bounds that the task "
            "needs, in the simulator or with `gymnasium.wrappers.TransformAction(env, lambda action: action, "
            "Box(low, high, shape))`."
        )
    notify(
        f"{problem} Where one is missing, this run's actions stay as near as they can to -1 to 1. A new run needs both."
    )


def _read_start(init: str, spec: AgentSpec, env_name: str) -> Tensors:
    """The checkpoint of the run that `init` names."""
    folder = RunFolder(Path(init))
    _saved_spec(folder).check_fits(spec.obs, spec.action, env_name)
    checkpoint = folder.read_checkpoint()
    if checkpoint is None:
        raise InputError(f"{folder.path} has saved nothing yet. Continue it with `offbeat resume {folder.path}`.")
    return checkpoint.tensors


def _read_demos(config: DreamerConfig, spec: AgentSpec, source: EnvSource, show_summary: bool) -> Tensors:
    from offbeat.dreamer.demos import read_steps  # only now, so that other runs start sooner

    steps, summary = read_steps(config, spec, source)
    count, limit = int(steps["lengths"].sum()), defaults.replay_limit(config)
    if count > limit:
        raise InputError(
            f"The demonstrations make {count:,} steps, but the replay buffer holds {limit:,}. Raise --replay-size."
        )
    if show_summary:
        show_lines(summary)
    return steps


def _load_reward_function(relabel: Any, config: DreamerConfig, spec: AgentSpec) -> RewardFunction | None:
    if config.relabel is None:
        return None
    if not (callable(relabel) or is_file_reference(config.relabel)):
        raise InputError(
            f"relabel (--relabel) is {config.relabel!r}, but must be path/file.py:name. A run that was given the "
            "function itself cannot keep it: give it again, with relabel=."
        )
    function = relabel if callable(relabel) else load_callable(config.relabel)
    return wrap_reward_function(function, Path(config.relabel).name, spec)


METHOD = Method(
    config=DreamerConfig,
    inputs=("env", "relabel"),
    resume_options=("env", "relabel", "workers", "ray"),
    build=build,
    memory_settings="--batch-size, --batch-length or --size",
    report=REPORT,
)
