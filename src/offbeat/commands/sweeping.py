"""`sweep`: search the settings of `train`."""

import contextlib
import json
import os
import uuid
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offbeat import registry, storage
from offbeat.commands.arguments import merge_config_file, training_kind
from offbeat.envs.sources import EnvLike
from offbeat.envs.user_code import absolute_reference, pickle_for_worker
from offbeat.errors import InputError, import_extra
from offbeat.host import usable_cores
from offbeat.policies.spec import PolicySpec
from offbeat.ranks import join_ranks
from offbeat.runs.creation import claim_folder
from offbeat.runs.folder import encode_record
from offbeat.runs.inheritance import inherit_env_settings
from offbeat.settings import parse_config
from offbeat.sweeping.config import SweepConfig
from offbeat.sweeping.jobs import LocalJobs
from offbeat.sweeping.space import read_space, space_to_json
from offbeat.sweeping.trials import SweepFolder
from offbeat.training.launch import make_request

if TYPE_CHECKING:
    from offbeat.sweeping.results import SweepResult
    from offbeat.sweeping.search import Jobs, Sweep

_OWN_SETTINGS = [field.name for field in fields(SweepConfig)]
# A sweep may go on with other values of these.
_CHANGEABLE = ("trials", "parallel", "ray")


def sweep(
    env: EnvLike,
    *,
    space: str | os.PathLike | Mapping[str, Any] | None = None,
    encoder: Any = None,
    out: str | os.PathLike | None = None,
    config: str | os.PathLike | None = None,
    progress: bool = True,
    **settings: Any,
) -> "SweepResult":
    """Train with many sets of settings, run the best again on fresh seeds, and return the winner.

    Args:
        env: a Gymnasium id, `module:Id`, `envpool:Id`, `path/file.py:name` or a factory.
        space: a TOML file or a mapping, from the names of settings to ranges or choices. By default, the algorithm's.
        encoder: a `torch.nn.Module` from observations to features, a factory for one, or `path/file.py:name`.
        out: the sweep's folder: new, empty, or that of the same sweep, which then goes on.
        config: a TOML file of settings for every trial, or a run's `config.json`. Keywords override it.
        progress: whether to show progress on stderr.
        settings: any flag of `offbeat sweep --help` or of `offbeat train --help`, with underscores for dashes.
    """
    import_extra("optuna", "sweep")
    from offbeat.sweeping.results import write_results
    from offbeat.sweeping.search import Sweep, search

    if join_ranks().count > 1:
        raise InputError("A sweep starts its own processes. Run it without torchrun, and use --parallel or --ray.")
    own = parse_config(SweepConfig, {name: settings.pop(name) for name in _OWN_SETTINGS if name in settings})
    inputs = {"env": env} | ({} if encoder is None else {"encoder": encoder})
    arguments, automatic = merge_config_file(config, settings | inputs)
    not_from_a_file = {*automatic, "seeds", "ray"} - settings.keys()
    arguments = {name: value for name, value in arguments.items() if name not in not_from_a_file}
    if isinstance(arguments.get("init"), str | os.PathLike):
        arguments = inherit_env_settings(arguments["init"], arguments, env)
    method = registry.get_method(kind := training_kind(arguments))
    request = make_request(method, arguments, show_progress=False)
    setup = method.build(request)  # so that bad input is refused once, and now
    source, resolved = setup.source, json.loads(encode_record(asdict(setup.config)))
    assert source is not None and method.search_space is not None
    if source.is_instance:
        raise InputError("A sweep makes its environment anew in each trial. Pass an id or a factory, not an instance.")
    inputs = {name: absolute_reference(value) if isinstance(value, str) else value for name, value in inputs.items()}
    _check_sendable(inputs | {"env": source.target})

    given = {name: resolved[name] for name in (*request.settings, "algo", "steps")}
    if space is None:
        built_in = method.search_space(PolicySpec.from_json(setup.record["policy"]))
        left_out = {*given, *(("hidden", "log_std") if given.get("init") else ())}
        search_space = {name: values for name, values in built_in.items() if name not in left_out}
    else:
        search_space = read_space(space, method.config)
    if both := search_space.keys() & given.keys():
        raise InputError(f"{min(both)} is both given and in the search space. Keep one.")
    if not search_space:
        raise InputError("Every setting of the usual search space is given, so none is left to vary. Give --space.")

    record: dict[str, Any] = {"kind": "sweep", "env": source.env_string, "env_name": source.name, "metadata": {}}
    record |= {"settings": given | asdict(own), "space": space_to_json(search_space)}
    folder = _open_folder(out, json.loads(encode_record(record)))
    plan = Sweep(
        folder=folder,
        config=own,
        kind=kind,
        source=source,
        inputs=inputs | {"env": source.target},
        fixed={"seed": setup.config.seed, **given},
        space=search_space,
        defaults={name: resolved[name] for name in search_space},
        show_progress=progress,
    )
    with folder.locked():
        try:
            with contextlib.closing(jobs := _make_jobs(plan)):
                if jobs.slots > 1:  # the trials already use the cores
                    plan = replace(plan, fixed={"workers": 0, **plan.fixed})
                trials = search(plan, jobs)
        except (KeyboardInterrupt, SystemExit) as error:
            error.add_note(f"The trials so far are kept. Continue with `offbeat resume {folder.path}`.")
            raise
        return write_results(plan, trials, given)


def resume_sweep(folder: SweepFolder, changes: Mapping[str, Any], trust: bool, progress: bool) -> "SweepResult":
    if refused := changes.keys() - {"env", "encoder", "ray"}:
        raise InputError(f"{folder.path} is a sweep, which takes no new {min(refused)}. Leave it out.")
    folder.check_trust({"env", "ray"} - changes.keys(), trust)
    record = folder.read_config()
    arguments = record["settings"] | {"env": changes.get("env") or folder.env(), **changes}
    return sweep(space=record.get("space"), out=folder.path, progress=progress, **arguments)


def _check_sendable(inputs: Mapping[str, Any]) -> None:
    for name, value in inputs.items():
        try:
            pickle_for_worker(value)
        except Exception as error:
            raise InputError(f"Trials run in other processes, but {name} cannot be sent to one ({error}).") from error


def _open_folder(out: str | os.PathLike | None, record: dict[str, Any]) -> SweepFolder:
    """A new sweep's folder, or that of an earlier one with the same definition."""
    if out is None or not (folder := SweepFolder(Path(out).expanduser())).config.is_file():
        with claim_folder(out, f"sweep-{record['env_name']}") as path:
            folder = SweepFolder(path)
            folder.write_config({"format": storage.FORMAT_VERSION, "id": uuid.uuid4().hex, **record})
        return folder

    earlier = folder.read_config()
    before, now = ({"env": r["env_name"], "space": r.get("space"), **r["settings"]} for r in (earlier, record))
    if different := [name for name in before | now if name not in _CHANGEABLE and before.get(name) != now.get(name)]:
        raise InputError(
            f"{folder.path} holds a sweep with another {different[0]}. Choose another --out, or continue that one with "
            f"`offbeat resume {folder.path}`."
        )
    with folder.locked():
        folder.write_config(earlier | record)
    return folder


def _make_jobs(plan: "Sweep") -> "Jobs":
    config = plan.config
    if config.ray is None:
        return LocalJobs(config.parallel or usable_cores())
    cluster_jobs = import_extra("offbeat.sweeping.cluster_jobs", "ray")
    return cluster_jobs.ClusterJobs(config.ray, plan.source, plan.inputs.get("encoder"), config.parallel)
