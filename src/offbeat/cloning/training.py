"""Starting and continuing cloning runs."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from offbeat import settings as setting_tools
from offbeat.cloning.config import CloneConfig, EpochConfig, Usual, with_defaults
from offbeat.data.demos.formats import locate_data
from offbeat.data.demos.reading import READING_RULES, OfflineDataset, read_demonstrations, was_read_as_format_1
from offbeat.envs.sources import EnvLike, EnvSource, probe_env
from offbeat.errors import InputError
from offbeat.pages.terminal import escape_controls
from offbeat.policies.building import new_spec, resolved_by, with_custom_encoder, with_masks
from offbeat.policies.policy import Policy
from offbeat.policies.spec import PolicySpec
from offbeat.runs.folder import RunFolder
from offbeat.runs.journal import Watch
from offbeat.runs.result import Result
from offbeat.runs.starting import Launch, check_runnable, new_record, saved_spec, source_for, starting_policy
from offbeat.runs.supervision import start_runs

KIND = "clone"
USUAL = Usual(effective_batch=256, learning_rate=3e-3, epochs=5, least_steps=20_000, least_round=100)
WITH_A_TRUNK, WITH_IMAGES = replace(USUAL, learning_rate=1e-3), replace(USUAL, learning_rate=5e-4, effective_batch=64)
SEQUENCE_LENGTH = 32


def start_run(data: Any, env: EnvLike | None, values: dict[str, Any], launch: Launch) -> Result:
    encoder = values.pop("encoder", None)
    start, values = starting_policy(values, encoder)
    asked = setting_tools.build(CloneConfig, values)
    check_runnable(asked)
    found = locate_data(data)
    source = env_of(env, asked)
    demos, spec, start = _read(found, asked, source, start, launch.watch.progress)
    spec = spec if start else with_custom_encoder(spec, encoder, asked.seed)
    usual = WITH_IMAGES if spec.preprocessor.image_fields else WITH_A_TRUNK if spec.has_trunk else USUAL
    resolved = with_defaults(resolved_by(asked, spec, SEQUENCE_LENGTH), usual, demos.counts["train_rows"])
    record = new_record(KIND, source, asked, resolved, launch.metadata) | data_record(found, source)
    record["policy"] = spec.to_json()

    def run(folder: RunFolder, seed: int) -> Result:
        from offbeat.cloning.control import run_cloning  # only now, so that bad input does not wait for torch

        own = replace(resolved, seed=seed)
        # The seed also picks the rows to validate on.
        rows = demos if seed == resolved.seed else _read(found, own, source, start, progress=False)[0]
        own_spec = spec if start or seed == resolved.seed else with_custom_encoder(spec, encoder, seed)
        return run_cloning(folder, own, rows, own_spec, start, source, launch.watch)

    return start_runs(launch, record, run)


def continue_run(folder: RunFolder, env: EnvLike | None, changes: Mapping[str, Any], watch: Watch) -> Result:
    """Read the same data again, and go on from the checkpoint with `changes` to the settings."""
    from offbeat.cloning.control import run_cloning

    record, checkpoint = folder.read_config(), folder.read_checkpoint()
    values = {**record["settings"], **changes}
    encoder = values.pop("encoder", None)
    config = setting_tools.build(CloneConfig, values)
    folder.check_new_total(config.steps)
    check_runnable(config)
    start = None if checkpoint else starting_policy(values, encoder)[0]
    spec = saved_spec(folder, encoder)
    demos = read_demonstrations(
        folder.data_paths(),
        config,
        (spec.obs, spec.action),
        spec,
        reads_masks=spec.uses_masks,
        are_layouts_inferred=spec.is_inferred,
        is_format_1=was_read_as_format_1(record),
    )
    source = None if env is None and record["env"] is None else folder.env_source(env, config.timeout)
    start = start and start.adapted_to(spec.obs, spec.action, "the data")
    return run_cloning(folder, config, demos, spec, start, source, watch)


def env_of(env: EnvLike | None, config: EpochConfig) -> EnvSource | None:
    if env is None and (config.env_kwargs or config.max_episode_steps):
        raise InputError("env_kwargs and max_episode_steps are for an environment, but none is given. Add --env.")
    return None if env is None else source_for(env, config)


def data_record(found: list[Any], source: EnvSource | None) -> dict[str, Any]:
    """Where the data is, and by which rules it is read. It also names a run that has no environment."""
    paths = [str(path.resolve()) for path in found] if all(isinstance(path, Path) for path in found) else None
    first = Path(paths[0] if paths else "arrays")
    named = {"env_name": first.parent.name if first.is_dir() else first.name, "has_env": False}
    return {"data": paths, "reading_rules": READING_RULES, **(named if source is None else {})}


def show_account(lines: Sequence[str]) -> None:
    """On stderr, whose reader may have gone."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            print(*map(escape_controls, lines), sep="\n", file=sys.stderr, flush=True)


def _read(
    data: list[Any], config: CloneConfig, source: EnvSource | None, start: Policy | None, progress: bool
) -> tuple[OfflineDataset, PolicySpec, Policy | None]:
    layouts, may_mask = None, config.masks is not False
    if source is not None:
        found = probe_env(source, seeks_masks=may_mask)
        layouts, may_mask = (found.obs, found.action), found.has_masks
        start = start and start.adapted_to(*layouts, source.name)
    demos = read_demonstrations(data, config, layouts, start.spec if start else None, reads_masks=may_mask)
    if progress:
        show_account(demos.summary)
    is_inferred = source is None and (start is None or start.spec.is_inferred)
    if start is None:
        spec = new_spec(config, demos.obs_layout, demos.action_layout, is_atari=source is not None and source.is_atari)
    else:
        spec = start.spec.in_spaces(demos.obs_layout, demos.action_layout)
    has_masks = may_mask and (source is not None or demos.masks is not None)
    spec = with_masks(spec, config, has_masks, source.name if source else "the data")
    spec = replace(spec, obs_columns=demos.obs_columns, action_columns=demos.action_columns, is_inferred=is_inferred)
    return demos, spec, start and start.adapted_to(spec.obs, spec.action, "the data")
