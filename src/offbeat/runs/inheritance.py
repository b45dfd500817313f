"""Settings that come from elsewhere than the command: from `--config`, or from the run that a command builds on."""

import contextlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from gymnasium.vector import VectorEnv

from offbeat import settings
from offbeat.envs.sources import EnvLike, inherited_kwargs
from offbeat.errors import InputError
from offbeat.runs import references
from offbeat.runs.folder import RunFolder, find_runs, read_stored_config

_ENV_SETTINGS = ("env_kwargs", "max_episode_steps")
# Giving these anew leaves a run's automatic choices as they were.
_NOT_OVERRIDES = ("seed", "env", "data")


def read_config_file(path: Path, overrides: Mapping[str, Any], trust: bool) -> tuple[dict[str, Any], Collection[str]]:
    """The settings in a TOML file, a JSON object, a run or its config.json, and the names of the automatic ones.

    A run's automatic choices followed from its other settings. If `overrides` changes any of those, the choices are
    left out, to be made again.
    """
    if path.is_dir():
        path = RunFolder(path).config
    else:
        values = settings.read_settings_file(path)
        # Inside a run, plain settings would be a way round the check of trust.
        is_in_a_run = path.name == "config.json" and any(path.parent.glob("*.safetensors"))
        if not (settings.is_run_record(values) or is_in_a_run):
            return values, ()

    stored = read_stored_config(path)
    code_settings = {"relabel", "reward", "tools", "ray", "server"} - overrides.keys()
    if "trust_remote_code" not in overrides:
        code_settings |= {"model", "teacher"}
    references.check_trust(stored, path.parent, code_settings, trust)

    record = references.with_absolute_paths(stored, path.parent)
    values = dict(record["settings"])
    for name in _ENV_SETTINGS:
        if name in values and values[name] is None:
            values[name] = "none"  # so that it is not inherited from `init` this time either
    automatic = record["automatic"] if isinstance(record.get("automatic"), list) else []
    changed = overrides.keys() - _NOT_OVERRIDES
    if overrides.get("model") == values.get("model"):  # `tune` always names its model
        changed.discard("model")
    network = (record.get("policy") or {}).get("network")
    if isinstance(network, dict) and network.get("encoder_width"):  # and a run's encoder must always be given again
        changed.discard("encoder")
    if changed:
        return {name: value for name, value in values.items() if name not in automatic}, ()
    return values, [name for name in values if name in automatic]


def inherit_env_settings(run: str | os.PathLike, values: Mapping[str, Any], env: EnvLike | None) -> dict[str, Any]:
    """`values`, with the env_kwargs and max_episode_steps of an earlier run, or its policy, unless given again."""
    folder = _folder_holding(Path(run).expanduser())
    if env is None or folder is None:
        return dict(values)
    if (record := folder.read_config()).get("has_env") is False:  # its max_episode_steps describes logs
        return dict(values)
    earlier, inherited = record["settings"], dict[str, Any]()
    if earlier_kwargs := _as_kwargs(earlier.get("env_kwargs")):
        given_kwargs = {} if values.get("env_kwargs") == "none" else _as_kwargs(values.get("env_kwargs"))
        inherited["env_kwargs"] = inherited_kwargs(env, earlier_kwargs, given_kwargs, folder.path)
    if values.get("max_episode_steps") is None and not isinstance(env, VectorEnv) and earlier.get("max_episode_steps"):
        inherited["max_episode_steps"] = earlier["max_episode_steps"]
    return {**values, **inherited}


def _folder_holding(path: Path) -> RunFolder | None:
    """The run that `path` is, is a file of, or holds as its only one."""
    if path.is_file():
        return RunFolder(path.parent) if RunFolder(path.parent).config.is_file() else None
    with contextlib.suppress(InputError):
        folder, *others = find_runs(path)
        return None if others else folder
    return None


def _as_kwargs(value: Any) -> dict[str, Any] | None:
    return settings.convert("env_kwargs", value, dict[str, Any] | None)
