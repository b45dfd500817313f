"""What every training command does before its run exists: gather the settings, and open a policy to start from."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from gymnasium.vector import VectorEnv

from offbeat import settings, storage
from offbeat.envs.sources import EnvLike, EnvSource, env_digest, inherited_kwargs, make_env_source
from offbeat.errors import InputError
from offbeat.policies import policy as policy_files
from offbeat.policies.building import network_settings
from offbeat.policies.config import NetworkConfig
from offbeat.policies.spec import PolicySpec
from offbeat.runs import references
from offbeat.runs.config import ControlConfig, RunConfig
from offbeat.runs.folder import RunFolder, policy_path, read_stored_config
from offbeat.runs.journal import Watch

Seeds = Sequence[int] | str | None


Command = TypeVar("Command", bound=Callable[..., Any])

_SHARED_ARGUMENTS = """\
    out: the run's folder, which must be new or empty. By default, a new one under `runs/`.
    config: a TOML file of settings, or a run's `config.json`. Keywords override it.
    trust: let `config` name code to run, though it is of a run that this user did not make.
    seeds: makes one run for each seed, in `out/seed-N`, and a report that pools them.
    metadata: JSON values to keep in the policy file.
    callback: gets each row of metrics. Returning False saves and stops.
    progress: whether to show progress on stderr.
    settings: any flag of `offbeat {} --help`, with underscores for dashes."""


@dataclass(frozen=True)
class Launch:
    """What a training command is given besides its settings."""

    out: str | os.PathLike | None
    seeds: Seeds
    metadata: Mapping[str, Any] | None
    watch: Watch


def training_command(function: Command) -> Command:
    """Ends its docstring with the arguments that they all take."""
    function.__doc__ = f"{inspect.getdoc(function)}\n{_SHARED_ARGUMENTS.format(function.__name__)}"
    return function


def asked_settings(
    file: str | os.PathLike | None, keywords: Mapping[str, Any], launch: Launch
) -> tuple[dict[str, Any], Launch]:
    """The file's settings with the keywords on top, and the launch with any seeds that the file gives."""
    if launch.seeds is not None and "seed" in keywords:
        raise InputError("Both seed and seeds are given. Keep one.")
    keywords = dict(keywords)
    trust = keywords.pop("trust", False)
    values = {} if file is None else _settings_in(Path(file).expanduser(), keywords, trust)
    seeds = values.pop("seeds", None)
    if launch.seeds is None and "seed" not in keywords:
        launch = replace(launch, seeds=seeds)
    return {**values, **keywords}, launch


def _settings_in(path: Path, overrides: Mapping[str, Any], trust: bool) -> dict[str, Any]:
    """The settings in a TOML file, a JSON object, a run or its config.json.

    A run's automatic choices followed from its other settings. If the caller overrides any of those but
    the seed, they are left out, to be made again. `tune` must name its model, so naming the same one is no override.
    """
    if path.is_dir():
        path = RunFolder(path).config
    elif not settings.is_run_record(values := settings.read_file(path)):
        is_in_a_run = path.name == "config.json" and any(path.parent.glob("*.safetensors"))
        if not is_in_a_run:  # where plain settings would be a way round the check of trust
            return values
    stored = read_stored_config(path)
    code = {"relabel", "reward", "ray"} - overrides.keys()
    references.check_trust(stored, path.parent, code if "trust_remote_code" in overrides else {*code, "model"}, trust)
    record = references.with_absolute_paths(stored, path.parent)
    same_model = ("model", record["settings"].get("model"))
    is_changed = any(override[0] != "seed" and override != same_model for override in overrides.items())
    kinds = ("internal", "automatic") if is_changed else ("internal",)
    stale = [name for kind in kinds if isinstance(record.get(kind), list) for name in record[kind]]
    return {name: value for name, value in record["settings"].items() if name not in stale}


def with_env_settings_of(run: str | os.PathLike, values: Mapping[str, Any], env: EnvLike | None) -> dict[str, Any]:
    """`values`, with the env_kwargs and max_episode_steps of an earlier run, or its policy, unless given again."""
    path = Path(run).expanduser()
    folder = RunFolder(path if path.is_dir() else path.parent)
    if env is None or not folder.config.is_file():
        return dict(values)
    earlier = folder.read_config()["settings"]
    saved, given = (
        settings.convert("env_kwargs", each.get("env_kwargs"), dict[str, Any] | None) for each in (earlier, values)
    )
    if values.get("env_kwargs") == "none":
        given = {}
    kept: dict[str, Any] = {}
    if saved:
        kept["env_kwargs"] = inherited_kwargs(env, saved, given, folder.path)
    if values.get("max_episode_steps") is None and not isinstance(env, VectorEnv):
        kept["max_episode_steps"] = earlier.get("max_episode_steps")
    return {**values, **kept}


def source_for(env: EnvLike, config: ControlConfig) -> EnvSource:
    return make_env_source(env, config.env_kwargs, config.max_episode_steps, config.timeout)


def starting_policy(values: Mapping[str, Any], encoder: Any) -> tuple[policy_files.Policy | None, dict[str, Any]]:
    """The policy that `init` names, and the settings with those that the policy decides."""
    name = settings.convert("init", values.get("init"), str | None)
    if name is None:
        return None, dict(values)
    path = policy_path(name)
    tensors, header = storage.load_tensors(path)
    if header.get("kind") != policy_files.KIND:
        raise InputError(f"{path} is of the kind {header.get('kind')!r}, but --init takes a cloned or a PPO policy.")
    with storage.reporting_damage(path):
        policy = policy_files.load_policy(path, tensors, header, None)
    policy.attach_encoder(encoder, path)
    own = network_settings(policy.spec) | {"normalise_obs": bool(policy.normaliser)}
    asked = settings.build(NetworkConfig, {name: values.get(name, value) for name, value in own.items()})
    for name, value in own.items():
        if (given := getattr(asked, name)) not in (None, value):
            raise InputError(f"{name} is {given}, but {path} has {value}. With --init, leave {name} out.")
    return policy, {**values, **own, "init": str(path.resolve())}


def saved_spec(folder: RunFolder, encoder: Any) -> PolicySpec:
    """Of a PPO or cloning run that is to go on."""
    weights = storage.load_tensors(folder.policy)[0] if encoder is not None and folder.policy.exists() else {}
    with storage.reporting_damage(folder.config):
        spec = PolicySpec.from_json(folder.read_config()["policy"])
    return policy_files.with_saved_encoder(spec, encoder, weights, folder.path)


def new_record(
    kind: str, source: EnvSource | None, asked: Any, resolved: Any, metadata: Mapping[str, Any] | None
) -> dict[str, Any]:
    """What every kind of run keeps in its config.json."""
    return {
        "kind": kind,
        "env": source and source.text,
        "env_name": source and source.name,
        "env_identity": source and env_digest(source),
        "settings": asdict(resolved),
        "automatic": [name for name, value in asdict(asked).items() if value != getattr(resolved, name)],
        "internal": settings.internal_names(resolved),
        "metadata": settings.convert("metadata", metadata or {}, dict[str, Any]),
    }


def check_runnable(config: RunConfig) -> None:
    """Raise now for a device or an extra that this machine lacks."""
    if config.device != "cpu":
        from offbeat.policies.modules import usable_device

        usable_device(config.device)
    if config.tensorboard:
        from offbeat.runs.board import require_tensorboard

        require_tensorboard()
