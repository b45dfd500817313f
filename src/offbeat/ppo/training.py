"""Starting and continuing PPO runs."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from offbeat import settings as setting_tools
from offbeat.envs.sources import EnvLike, EnvSource, open_envs, source_of
from offbeat.envs.stepping import SingleEnvs
from offbeat.errors import InputError, notify
from offbeat.policies.heads import largest_entropy
from offbeat.policies.spec import PolicySpec
from offbeat.ppo import defaults
from offbeat.ppo.config import PPOConfig
from offbeat.ppo.loop import run_ppo
from offbeat.runs.folder import RunFolder, create_runs, discard_if_unbegun
from offbeat.runs.journal import Callback, Watch
from offbeat.runs.result import Result
from offbeat.runs.supervision import see_through
from offbeat.seeds import seeded_globals

KIND = "ppo"


def train(
    env: EnvLike,
    *,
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
        out: the run's folder, which must be new or empty. By default, a new one under `runs/`.
        config: a TOML file of settings, or a run's `config.json`. Keywords override it.
        seeds: makes one run for each seed, in `out/seed-N`, and a report that pools them.
        metadata: JSON values to keep in the policy file.
        callback: gets each update's row of metrics. Returning False saves and stops.
        progress: whether to show progress on stderr.
        settings: any flag of `offbeat train --help`, with underscores for dashes.
    """
    if seeds is not None and "seed" in settings:
        raise InputError("Both seed and seeds are given. Keep one.")
    values = {} if config is None else setting_tools.read_file(config, overridden=settings.keys())
    seeds_in_file = values.pop("seeds", None)
    seeds = seeds_in_file if seeds is None and "seed" not in settings else seeds
    asked = setting_tools.build(PPOConfig, values | settings)
    source = source_of(env, asked.env_kwargs, asked.max_episode_steps)
    spec, resolved = _prepare(asked, source)
    record = {
        "kind": KIND,
        "env": source.text,
        "env_name": source.name,
        "settings": asdict(resolved),
        "automatic": [name for name, value in asdict(asked).items() if value != getattr(resolved, name)],
        "metadata": setting_tools.convert("metadata", metadata or {}, dict[str, Any]),
        "policy": spec.to_json(),
        "largest_entropy": None if spec.action.n_continuous else largest_entropy(spec.action),
    }
    top, folders = create_runs(out, record, seeds)
    watch = Watch(callback, progress)

    def run(folder: RunFolder) -> Result:
        return run_ppo(folder, replace(resolved, seed=folder.read_config()["settings"]["seed"]), source, spec, watch)

    try:
        return see_through(top, folders, run)
    except Exception:
        discard_if_unbegun(top, folders)
        raise


def continue_run(folder: RunFolder, env: EnvLike | None, changes: Mapping[str, Any], watch: Watch) -> Result:
    """Go on from the checkpoint, with `changes` to the settings."""
    record = folder.read_config()
    values = {**record["settings"], **changes}
    if "steps" in changes:
        values["stop_at_return"] = None  # or a run that had reached it would never go on
    if changes.get("device", "cpu") != "cpu":
        values["engine"] = "torch"
    asked = setting_tools.build(PPOConfig, values)
    source = folder.env_source(env)
    spec, config = _prepare(asked, source)
    PolicySpec.from_json(record["policy"]).check_fits(spec.obs, spec.action, source.name)
    done = folder.steps_done()
    if config.steps < min(done, record["settings"]["steps"]):
        raise InputError(f"steps is {config.steps}, but {folder.path} has done {done}. Give the new total.")
    if source.text is not None:
        if source.name != record["env_name"]:
            notify(f"{folder.path} began on {record['env_name']}, and goes on with {source.name}.")
        record |= {"env": source.text, "env_name": source.name}
    folder.write_config(record | {"settings": asdict(config)})
    return run_ppo(folder, config, source, spec, watch)


def _prepare(config: PPOConfig, source: EnvSource) -> tuple[PolicySpec, PPOConfig]:
    """Look at one copy of the environment, and settle everything that can be wrong before a run is made."""
    with seeded_globals(0), contextlib.closing(open_envs(source, 1, 0)) as probe:
        spec = PolicySpec(probe.obs_layout, probe.action_layout, config.hidden, config.activation)
        can_be_copied = source.is_envpool or (isinstance(probe, SingleEnvs) and not source.is_ready)
    if spec.obs.skipped:
        notify(f"Skipping the text in {', '.join(spec.obs.skipped)}: the policy reads only numbers.")
    if config.eval_every and source.is_ready:
        raise InputError("eval_every needs an environment of its own. Pass an id or a factory, not a ready one.")
    resolved = defaults.resolve(config, source, spec, None if can_be_copied else probe.count)
    if resolved.device != "cpu":
        from offbeat.policies.modules import usable_device

        usable_device(resolved.device)
    if resolved.tensorboard:
        from offbeat.runs.board import require_tensorboard

        require_tensorboard()
    return spec, resolved
