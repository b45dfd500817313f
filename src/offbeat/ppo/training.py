"""Starting and continuing PPO runs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from offbeat import settings as setting_tools
from offbeat.data.demos.config import DemoConfig
from offbeat.data.demos.reading import OfflineDataset, read_demonstrations
from offbeat.envs.sources import EnvLike, EnvProbe, EnvSource, probe_env
from offbeat.errors import InputError, import_extra, notify
from offbeat.policies.actions import check_explorable
from offbeat.policies.building import new_spec, with_custom_encoder, with_masks
from offbeat.policies.heads import largest_entropy
from offbeat.policies.spec import PolicySpec
from offbeat.ppo import defaults
from offbeat.ppo.config import PPOConfig
from offbeat.ppo.loop import run_ppo
from offbeat.runs.folder import RunFolder
from offbeat.runs.journal import Callback, Watch
from offbeat.runs.result import Result
from offbeat.runs.starting import (
    Launch,
    asked_settings,
    check_runnable,
    new_record,
    saved_spec,
    source_for,
    starting_policy,
    training_command,
    with_env_settings_of,
)
from offbeat.runs.supervision import start_runs

KIND = "ppo"
_NEED_INIT = ("warmup_steps", "min_noise", "kl_coef", "hold_steps", "averaged_updates", "demos", "demo_coef")


@training_command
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
        encoder: your own `torch.nn.Module` from observations to features, whatever makes one, or `file.py:name`.
    """
    values, launch = asked_settings(config, settings, Launch(out, seeds, metadata, Watch(callback, progress)))
    start, values = starting_policy(values, encoder)
    if start is not None:
        values = with_env_settings_of(values["init"], values, env)
    if start is not None and start.spec.action.n_continuous:
        values = defaults.FROM_A_POLICY | values
    asked = setting_tools.build(PPOConfig, values)
    if start is None and (unused := [name for name in _NEED_INIT if getattr(asked, name) != getattr(PPOConfig, name)]):
        raise InputError(f"{unused[0]} applies only to a run that starts from a policy. Add --init, or leave it out.")
    asked = replace(
        asked, demos=tuple(str(Path(name).resolve()) if Path(name).exists() else name for name in asked.demos)
    )
    source = source_for(env, asked)
    found = _probe(asked, source)
    check_explorable(found.action)
    if start is None:
        spec = with_custom_encoder(
            new_spec(asked, found.obs, found.action, is_atari=source.is_atari), encoder, asked.seed
        )
    else:
        start = start.adapted_to(found.obs, found.action, source.name)
        spec = replace(start.spec, is_inferred=False)
    spec = with_masks(spec, asked, found.has_masks, source.name)
    resolved, demos = _resolved(asked, source, spec, found), _demonstrations(asked, spec)
    if (resolved.warmup_steps or 0) >= resolved.steps:
        notify(f"All {resolved.steps:,} steps go to the warm-up, so the actor will not change in this run.")
    record = new_record(KIND, source, asked, resolved, metadata) | {
        "policy": spec.to_json(),
        "largest_entropy": None if spec.action.n_continuous else largest_entropy(spec.action),
    }

    def run(folder: RunFolder, seed: int) -> Result:
        own = spec if start or seed == asked.seed else with_custom_encoder(spec, encoder, seed)
        return run_ppo(folder, replace(resolved, seed=seed), source, own, launch.watch, start, demos)

    return start_runs(launch, record, run)


def continue_run(folder: RunFolder, env: EnvLike | None, changes: Mapping[str, Any], watch: Watch) -> Result:
    """Go on from the checkpoint, with `changes` to the settings."""
    values = {**folder.read_config()["settings"], **changes}
    encoder = values.pop("encoder", None)
    if "ray" in changes and "workers" not in changes:
        values["workers"] = None
    if "steps" in changes:
        values["stop_at_return"] = None  # or a run that had reached it would never go on
    if changes.get("device", "cpu") != "cpu":
        values["engine"] = "torch"
    asked = setting_tools.build(PPOConfig, values)
    source = folder.env_source(env, asked.timeout)
    found, spec = _probe(asked, source), saved_spec(folder, encoder)
    spec.check_fits(found.obs, found.action, source.name)
    config = _resolved(asked, source, spec, found)
    folder.check_new_total(config.steps)
    start = None if folder.read_checkpoint() else starting_policy(values, encoder)[0]
    start = start and start.adapted_to(found.obs, found.action, source.name)
    demos = None if start is None else _demonstrations(config, spec)
    folder.write_settings(config, source)
    return run_ppo(folder, config, source, spec, watch, start, demos)


def _probe(config: PPOConfig, source: EnvSource) -> EnvProbe:
    return probe_env(source, is_evaluated=bool(config.eval_every), seeks_masks=config.masks is not False)


def _resolved(asked: PPOConfig, source: EnvSource, spec: PolicySpec, found: EnvProbe) -> PPOConfig:
    config = defaults.resolve(asked, source, spec, found.fixed_envs)
    check_runnable(config)
    if config.ray is not None:
        import_extra("offbeat.sampling.connecting", "ray").check_reachable(config.ray)
    return config


def _demonstrations(config: PPOConfig, spec: PolicySpec) -> OfflineDataset | None:
    if not config.demos:
        return None
    data, reading = [], DemoConfig(validation=0)
    for name in config.demos:
        if (folder := RunFolder(Path(name))).config.is_file():  # a cloning run: its rows, with its weights
            data += folder.data_paths()
            saved = folder.read_config()["settings"]
            names = saved.keys() & {field.name for field in fields(DemoConfig)}
            reading = setting_tools.build(DemoConfig, {name: saved[name] for name in names})
        else:
            data.append(name)
    return read_demonstrations(data, reading, (spec.obs, spec.action), spec, reads_masks=spec.uses_masks)
