"""Starting and resuming runs of any method: build it, lock the run's folder, train, and write the report."""

import contextlib
import importlib.util
import os
import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from offbeat import registry, settings
from offbeat.envs.sources import env_digest, make_env_source
from offbeat.errors import InputError, RewardError, RunError, explain_out_of_memory, import_extra, missing_extra, notify
from offbeat.intervals import interval95
from offbeat.ranks import Ranks, join_ranks
from offbeat.reporting.page import write_report
from offbeat.runs.config import RunConfig
from offbeat.runs.creation import create_runs, discard_if_unbegun
from offbeat.runs.folder import RunFolder
from offbeat.runs.inheritance import inherit_env_settings
from offbeat.runs.result import Result
from offbeat.training.callback import Callback, takes_run
from offbeat.training.followers import check_same_settings, follow, share_result
from offbeat.training.method import BuildRequest, Method, Setup
from offbeat.training.runner import run

_ALWAYS_CHANGEABLE = ("steps", "device", "timeout")
_OUT_OF_MEMORY = (
    "The run ran out of memory. Lower {}, or use a smaller network. If it ran well at first, the simulator may leak "
    "memory, or another program may have taken it."
)


@dataclass(frozen=True)
class LaunchOptions:
    """The arguments of a training command that are the same for every method, and do not affect what it learns."""

    out: str | os.PathLike | None
    seeds: Sequence[int] | str | None
    metadata: Mapping[str, Any] | None
    callback: Callback | None
    progress: bool
    automatic: Collection[str] = ()
    """The settings that were copied from an earlier run, where a rule had chosen them."""


def start_runs(kind: str, arguments: Mapping[str, Any], options: LaunchOptions) -> Result:
    """Create and train a run, or one for each seed. `arguments` holds the method's settings and inputs."""
    method = registry.get_method(kind)
    if isinstance(arguments.get("init"), str | os.PathLike):
        arguments = inherit_env_settings(arguments["init"], arguments, arguments.get("env"))
    request = make_request(method, arguments, options.progress)
    request = replace(request, prefers_one_process=_may_change_env_directly(options.callback, arguments.get("env")))
    first_setup = _build(method, request)
    if request.prefers_one_process and getattr(first_setup.config, "workers", 0) != 0:
        notify(
            "Workers have their own copies of the environment's code, which the callback cannot change. To reach them, "
            "take a second argument, `run`, and call run.set_attr or run.call."
        )
    record = _make_record(kind, method, request, first_setup, options)
    ranks = request.ranks
    top, folders = create_runs(options.out, record, options.seeds) if ranks.is_first else (Path(), [])
    top, *paths = map(Path, ranks.gather([top, *(folder.path for folder in folders)])[0])
    folders = list(map(RunFolder, paths))
    seeds = ranks.gather([folder.read_config()["settings"]["seed"] for folder in folders if ranks.is_first])[0]

    # Popped from a dict, so that a model that was loaded for one seed is freed before the next seed's is.
    setups = {first_setup.config.seed: first_setup}
    del first_setup

    def train_seed(folder: RunFolder) -> Result:
        seed = seeds[folders.index(folder)]
        setup = setups.pop(seed, None)
        setups.clear()
        if setup is None:
            resolved = settings.parse_settings(method.config, record["settings"] | {"seed": seed})
            setup = _build(method, replace(request, settings=resolved, show_progress=False))
        return _train(method, setup, folder, record["metadata"], options.callback, options.progress, ranks)

    try:
        return _train_each(top, folders, train_seed, ranks)
    except Exception:
        if ranks.is_first:
            discard_if_unbegun(top, folders, is_unnamed=options.out is None)
        raise


def resume_runs(
    top: Path, folders: Sequence[RunFolder], changes: Mapping[str, Any], callback: Callback | None, progress: bool
) -> Result:
    """Continue each run from its checkpoint, with `changes` to its settings and inputs."""

    def resume_one(folder: RunFolder) -> Result:
        record = folder.read_config()
        method = registry.get_method(registry.check_kind(record["kind"], registry.METHODS, folder.config))
        if refused := changes.keys() - {*_ALWAYS_CHANGEABLE, *method.resume_options}:
            raise InputError(f"{folder.path} is a {record['kind']} run, which takes no {min(refused)}. Leave it out.")
        request = make_request(method, {**record["settings"], **changes}, progress)
        folder.check_new_total(request.settings.get("steps"))
        setup = _build(method, replace(request, resumed=folder, changed=changes.keys()))
        if request.ranks.is_first:
            folder.write_settings(setup.config, setup.source)
        return _train(method, setup, folder, record["metadata"], callback, progress, request.ranks)

    return _train_each(top, folders, resume_one, join_ranks())


def _build(method: Method, request: BuildRequest) -> Setup:
    with explain_out_of_memory(RunError, _OUT_OF_MEMORY.format(method.memory_settings)):
        setup = method.build(request)
    check_same_settings(setup.config, request.ranks)
    return setup


def _train(
    method: Method,
    setup: Setup,
    folder: RunFolder,
    metadata: Mapping[str, Any],
    callback: Callback | None,
    progress: bool,
    ranks: Ranks,
) -> Result:
    with explain_out_of_memory(RunError, _OUT_OF_MEMORY.format(method.memory_settings)):
        if not ranks.is_first:
            return follow(setup.make_trainer, folder, metadata, callback, ranks)
        return run(setup.make_trainer, folder, setup.config, callback, progress, ranks)


def _may_change_env_directly(callback: Callback | None, env: Any) -> bool:
    """Whether a callback that takes no `LiveRun` could reach the environment through a variable that both share."""
    if callback is None or takes_run(callback) or env is None:
        return False
    source = make_env_source(env)
    return source.file is None and not (source.is_part_of_gymnasium or source.is_envpool or source.is_atari)


def make_request(method: Method, arguments: Mapping[str, Any], show_progress: bool) -> BuildRequest:
    inputs = {name: value for name, value in arguments.items() if name in method.inputs and value is not None}
    unchecked = {name: value for name, value in arguments.items() if name not in method.inputs}
    given = settings.parse_settings(method.config, unchecked)
    ranks = join_ranks()
    if ranks.count > 1 and not method.is_data_parallel:
        raise InputError("Only PPO, clone and tune share a run among the ranks of torchrun. Start this one without it.")
    _check_machine(settings.resolve_config(RunConfig, given))
    return BuildRequest(given, inputs, show_progress and ranks.is_first, ranks=ranks)


def _check_machine(config: RunConfig) -> None:
    """Raise now for a device or an extra that this machine lacks."""
    if config.device != "cpu":
        from offbeat.policies.torch_utils import usable_device

        usable_device(config.device)
    if config.tensorboard:
        import_extra("tensorboard", "tensorboard")
    for name in config.logger:
        if importlib.util.find_spec(name) is None:
            raise missing_extra(name, name)


def _make_record(kind: str, method: Method, request: BuildRequest, setup: Setup, options: LaunchOptions) -> dict:
    """The content of a new run's config.json."""
    source = setup.source
    automatic = {*settings.automatic_choices(setup.config, request.settings), *options.automatic} - {*method.inputs}
    resolved = asdict(setup.config)
    return {
        "kind": kind,
        "env": source and source.env_string,
        "env_name": source and source.name,
        "env_identity": source and env_digest(source),
        "settings": resolved,
        "automatic": [name for name in resolved if name in automatic],
        "metadata": settings.convert("metadata", options.metadata or {}, dict[str, Any]),
        **setup.record,
    }


def _train_each(top: Path, folders: Sequence[RunFolder], train: Callable[[RunFolder], Result], ranks: Ranks) -> Result:
    """Call `train` on each folder in turn, under its lock. `top` is the only folder, or holds them all."""
    results = []
    for folder in folders:
        if not ranks.is_first:
            results.append(train(folder))
            continue
        with folder.locked(), _reporting_afterwards(folder, top, folders):
            result = train(folder)
        results.append(share_result(result, ranks))
    if folders[0].path == top:
        return results[0]
    returns = [result.mean_return for result in results if result.mean_return is not None]
    mean_return = statistics.fmean(returns) if returns else None
    ci95 = interval95(returns) if returns else None
    return Result(top, min(result.steps for result in results), mean_return, tuple(results), ci95=ci95)


@contextlib.contextmanager
def _reporting_afterwards(folder: RunFolder, top: Path, folders: Sequence[RunFolder]) -> Iterator[None]:
    """Write the reports however training ends, unless it was refused."""

    def write_reports() -> None:
        write_report([folder], folder.report)
        if folder.path != top:
            write_report(folders, RunFolder(top).report)

    try:
        yield
    except BaseException as error:
        if isinstance(error, InputError) and not isinstance(error, RewardError):
            raise
        with contextlib.suppress(InputError, RunError):  # the first error is the one to show
            if isinstance(error, KeyboardInterrupt | SystemExit) or folder.has_begun():
                error.add_note(f"The last good checkpoint is kept. Continue with `offbeat resume {top}`.")
            write_reports()
        raise
    write_reports()
