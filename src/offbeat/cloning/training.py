"""Starting and continuing cloning runs."""

import math
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from offbeat import settings as setting_tools
from offbeat.cloning.config import CloneConfig
from offbeat.data.demos.formats import locate
from offbeat.data.demos.reading import Demos, read_demonstrations
from offbeat.envs.sources import EnvLike, EnvSource, probe, source_of
from offbeat.errors import InputError
from offbeat.pages.plain import printable
from offbeat.policies.policy import Policy
from offbeat.policies.spec import PolicySpec
from offbeat.runs.folder import RunFolder
from offbeat.runs.journal import Callback, Watch
from offbeat.runs.result import Result
from offbeat.runs.starting import asked_settings, check_runnable, new_record, starting_policy
from offbeat.runs.supervision import start_runs

KIND = "clone"


def clone(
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
    """Learn a policy from demonstrations, and return where the run is and how it did.

    Args:
        data: files, folders of them, Minari datasets, or mappings of arrays.
        env: gives the spaces, and a score at the end. Without it the spaces are inferred from the data.
        out: the run's folder, which must be new or empty. By default, a new one under `runs/`.
        config: a TOML file of settings, or a run's `config.json`. Keywords override it.
        seeds: makes one run for each seed, in `out/seed-N`, and a report that pools them.
        metadata: JSON values to keep in the policy file.
        callback: gets each round's row of metrics. Returning False saves and stops.
        progress: whether to show progress, and what was understood of the data, on stderr.
        settings: any flag of `offbeat clone --help`, with underscores for dashes.
    """
    values, seeds = asked_settings(config, seeds, settings)
    start, values = starting_policy(values)
    asked = setting_tools.build(CloneConfig, values)
    check_runnable(asked)
    found = locate(data)
    source = None if env is None else source_of(env, asked.env_kwargs, asked.max_episode_steps)
    if source is None and (asked.env_kwargs or asked.max_episode_steps):
        raise InputError("env_kwargs and max_episode_steps are for an environment, but none is given. Add --env.")
    demos, spec, start = _read(found, asked, source, start, progress)
    resolved = _resolve(asked, demos)
    paths = [str(path.resolve()) for path in found] if all(isinstance(path, Path) for path in found) else None
    record = new_record(KIND, source, asked, resolved, metadata) | {"data": paths, "policy": spec.to_json()}
    if source is None:
        first = Path(paths[0] if paths else "arrays")
        record |= {"env_name": first.parent.name if first.is_dir() else first.name, "has_env": False}

    def run(folder: RunFolder, seed: int) -> Result:
        from offbeat.cloning.loop import run_cloning  # only now, so that bad input does not wait for torch

        own = replace(resolved, seed=seed)
        # The seed also picks the rows to validate on.
        rows = demos if seed == resolved.seed else _read(found, own, source, start, progress=False)[0]
        return run_cloning(folder, own, rows, spec, start, source, Watch(callback, progress))

    return start_runs(out, record, seeds, run)


def continue_run(folder: RunFolder, env: EnvLike | None, changes: Mapping[str, Any], watch: Watch) -> Result:
    """Read the same data again, and go on from the checkpoint with `changes` to the settings."""
    from offbeat.cloning.loop import run_cloning

    record, checkpoint = folder.read_config(), folder.read_checkpoint()
    if "workers" in changes:
        raise InputError(f"{folder.path} is a cloning run, which has no workers. Leave --workers out.")
    config = setting_tools.build(CloneConfig, {**record["settings"], **changes})
    folder.check_new_total(config.steps)
    check_runnable(config)
    start = None if checkpoint else starting_policy(record["settings"])[0]
    spec = PolicySpec.from_json(record["policy"])
    demos = read_demonstrations(folder.data_paths(), config, (spec.obs, spec.action), spec)
    if checkpoint and checkpoint[1]["data"] != demos.fingerprint():
        raise InputError(
            f"The data has changed since {folder.path} began. Restore it, or go on with the new data as a second "
            f"stage: offbeat clone DATA --init {folder.path}"
        )
    source = None if env is None and record["env"] is None else folder.env_source(env)
    folder.write_config(record | {"settings": asdict(config)})
    start = start and start.fitted_to(spec.obs, spec.action, "the data")
    return run_cloning(folder, config, demos, spec, start, source, watch)


def _read(
    data: list[Any], config: CloneConfig, source: EnvSource | None, start: Policy | None, progress: bool
) -> tuple[Demos, PolicySpec, Policy | None]:
    layouts = None
    if source is not None:
        layouts = probe(source)[:2]
        start = start and start.fitted_to(*layouts, source.name)
    demos = read_demonstrations(data, config, layouts, start.spec if start else None)
    if progress:
        print(*map(printable, demos.account), sep="\n", file=sys.stderr, flush=True)
    is_inferred = source is None and (start is None or start.spec.is_inferred)
    spec = PolicySpec(demos.obs_layout, demos.action_layout, config.hidden, config.activation)
    spec = replace(spec, obs_columns=demos.obs_columns, action_columns=demos.action_columns, is_inferred=is_inferred)
    return demos, spec, start and start.fitted_to(spec.obs, spec.action, "the data")


def _resolve(config: CloneConfig, demos: Demos) -> CloneConfig:
    """Settle everything that can be wrong before a run is made."""
    if config.microbatch and config.microbatch > config.effective_batch:
        raise InputError(
            f"microbatch is {config.microbatch}, but must be at most effective_batch, {config.effective_batch}."
        )
    epoch = math.ceil(demos.counts["train_rows"] / config.effective_batch)
    return replace(
        config,
        steps=config.steps or max(20_000, 5 * epoch),
        validate_every=config.validate_every or max(100, epoch // 4),
    )
