"""Where a run's work is done, whatever the algorithm: the environments' workers, and the engine for the gradients."""

import math
from collections.abc import Mapping
from typing import Any

from offbeat.envs.sources import EnvSource
from offbeat.errors import InputError, import_extra
from offbeat.host import usable_cores
from offbeat.policies.spec import PolicySpec
from offbeat.runs.config import RunConfig
from offbeat.sampling.config import WorkerConfig
from offbeat.sampling.sampler import EnvRange, Reply, Request, Sampler
from offbeat.sampling.workers import WorkerSampler, why_not_in_workers
from offbeat.training.method import BuildRequest

Given = Mapping[str, Any]
"""The settings that the user gave, checked."""

USUAL_STEPS = 100_000
# Beyond this, a network's matrix products are large enough for torch to share among many cores.
MAX_FUSED_ACTOR_PARAMETERS = 500_000


def implied_settings(request: BuildRequest) -> dict[str, Any]:
    """The settings that follow from a callback, and those that must give way to what `resume` was asked to change."""
    implied: dict[str, Any] = {}
    if request.prefers_one_process and not any(request.settings.get(name) for name in ("workers", "ray", "lag")):
        implied["workers"] = 0
    if "ray" in request.changed and "workers" not in request.changed:
        implied["workers"] = None
    if "steps" in request.changed and "stop_at_return" in request.settings:
        implied["stop_at_return"] = None  # or a run that had reached it would never go on
    if "device" in request.changed and request.settings["device"] != "cpu":
        implied["engine"] = "torch"
    return implied


def choose_engine(given: Given, spec: PolicySpec) -> str:
    """The fused engine wherever it can run, unless the user has chosen."""
    engine, device = given.get("engine", "auto"), given.get("device", RunConfig.device)
    if engine == "fused" and device != "cpu":
        raise InputError(f"The fused engine runs on the CPU, but device is {device!r}. Use --engine torch.")
    if engine == "fused" and spec.has_trunk:
        raise InputError("The fused engine has no images, memory or encoder. Use --engine torch, or leave it out.")
    if engine != "auto" or given.get("on_device"):
        return "torch" if engine == "auto" else engine
    parameters = sum(math.prod(shape) for shape in spec.shapes("actor").values())
    return "fused" if device == "cpu" and not spec.has_trunk and parameters <= MAX_FUSED_ACTOR_PARAMETERS else "torch"


def default_steps(given: Given, fixed_envs: int | None, steps_per_copy: int) -> int:
    """Thousands of copies would use up the usual budget before any had finished an episode."""
    return max(USUAL_STEPS, steps_per_copy * (fixed_envs or given.get("envs") or 0))


def whole_copies(envs: int, agents: int) -> int:
    """Round up a number of environments, of which a copy makes one for each of its possible `agents`."""
    return agents * math.ceil(envs / agents)


def check_env_count(given: Given, fixed_envs: int | None, env_name: str) -> None:
    """Refuse an `envs` other than `fixed_envs`, the size of a vector or ready environment."""
    if fixed_envs is not None and given.get("envs", fixed_envs) != fixed_envs:
        raise InputError(f"envs is {given['envs']}, but {env_name} comes as {fixed_envs}. Leave envs out.")


def choose_workers(
    given: Given, source: EnvSource, encoder: Any, copies: int, *, can_split: bool, is_long_enough: bool
) -> int | None:
    """None leaves it to the size of a Ray cluster. `is_long_enough` says that the run earns back starting workers."""
    workers, uses_ray = given.get("workers"), given.get("ray") is not None
    if workers == 0 and not uses_ray:
        return 0
    obstacle = why_not_in_workers(source, encoder)
    if obstacle is None and not can_split:
        obstacle = "a vector environment cannot be split"
    if uses_ray and (obstacle or workers == 0):
        raise InputError(f"ray runs the environments in workers, but {obstacle or 'workers is 0'}. Use --ray none.")

    if workers is not None:
        if obstacle:
            raise InputError(f"workers is {workers}, but {obstacle}. Use --workers 0.")
        if workers > copies:
            raise InputError(f"workers is {workers}, but envs makes only {copies} copies. Each worker needs one.")
        return workers
    if uses_ray:
        return None

    one_a_core = min(usable_cores(), copies)
    workers_pay = is_long_enough and one_a_core > 1 and not source.is_envpool  # envpool has threads of its own
    return one_a_core if not obstacle and (workers_pay or given.get("lag")) else 0


def check_cluster(config: WorkerConfig) -> None:
    """Raise InputError now, rather than after the run's folder is made, if the Ray cluster cannot be reached."""
    if config.ray is not None:
        import_extra("offbeat.sampling.cluster", "ray").check_reachable(config.ray)


def make_sampler(spec: EnvRange[Request, Reply], config: WorkerConfig, device: str) -> Sampler[Request, Reply]:
    """Start the environments on Ray, in workers, or in this process, where a trunk runs on `device`."""
    if config.ray is not None:
        return import_extra("offbeat.sampling.cluster", "ray").RaySampler(spec, config.ray, config.workers)
    return WorkerSampler(spec, config.workers) if config.workers else spec.start(device)
