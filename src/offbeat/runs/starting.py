"""What every training command does before its run exists: gather the settings, and open a policy to start from."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

from offbeat import settings, storage
from offbeat.envs.sources import EnvLike, EnvSource, source_of
from offbeat.errors import InputError
from offbeat.policies import policy as policy_files
from offbeat.policies.config import NetworkConfig
from offbeat.policies.shaping import settings_of
from offbeat.policies.spec import PolicySpec
from offbeat.runs.config import ControlConfig, RunConfig
from offbeat.runs.folder import RunFolder, policy_path
from offbeat.runs.journal import Watch

Seeds = Sequence[int] | str | None


Command = TypeVar("Command", bound=Callable[..., Any])

_SHARED_ARGUMENTS = """\
    out: the run's folder, which must be new or empty. By default, a new one under `runs/`.
    config: a TOML file of settings, or a run's `config.json`. Keywords override it.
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
    values = {} if file is None else settings.read_file(file, keywords)
    seeds = values.pop("seeds", None)
    if launch.seeds is None and "seed" not in keywords:
        launch = replace(launch, seeds=seeds)
    return {**values, **keywords}, launch


def source_for(env: EnvLike, config: ControlConfig) -> EnvSource:
    return source_of(env, config.env_kwargs, config.max_episode_steps, config.timeout)


def starting_policy(values: Mapping[str, Any], encoder: Any) -> tuple[policy_files.Policy | None, dict[str, Any]]:
    """The policy that `init` names, and the settings with those that the policy decides."""
    name = settings.convert("init", values.get("init"), str | None)
    if name is None:
        return None, dict(values)
    path = policy_path(name)
    tensors, header = storage.load_tensors(path)
    if header.get("kind") != policy_files.KIND:
        raise InputError(f"{path} is of the kind {header.get('kind')!r}, but --init takes a cloned or a PPO policy.")
    with storage.expected_whole(path):
        policy = policy_files.restore_policy(tensors, header, None)
    policy.take_encoder(encoder, path)
    own = settings_of(policy.spec) | {"normalise_obs": bool(policy.normaliser)}
    asked = settings.build(NetworkConfig, {name: values.get(name, value) for name, value in own.items()})
    for name, value in own.items():
        if (given := getattr(asked, name)) not in (None, value):
            raise InputError(f"{name} is {given}, but {path} has {value}. With --init, leave {name} out.")
    return policy, {**values, **own, "init": str(path.resolve())}


def saved_spec(folder: RunFolder, encoder: Any) -> PolicySpec:
    """Of a PPO or cloning run that is to go on."""
    weights = storage.load_tensors(folder.policy)[0] if encoder is not None and folder.policy.exists() else {}
    with storage.expected_whole(folder.config):
        spec = PolicySpec.from_json(folder.read_config()["policy"])
    return policy_files.with_encoder_again(spec, encoder, weights, folder.path)


def new_record(
    kind: str, source: EnvSource | None, asked: Any, resolved: Any, metadata: Mapping[str, Any] | None
) -> dict[str, Any]:
    """What every kind of run keeps in its config.json."""
    return {
        "kind": kind,
        "env": source and source.text,
        "env_name": source and source.name,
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
