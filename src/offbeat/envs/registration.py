"""Finding an id in Gymnasium's registry, and importing the module that registers it."""

import importlib
import sys
from pathlib import Path

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from offbeat.errors import InputError, did_you_mean, install_hint


def find_registration(env_string: str) -> EnvSpec:
    """Look up `Id` or `module:Id` in Gymnasium's registry. An id without a version means the latest."""
    module, _, env_id = env_string.rpartition(":")
    if module:
        _import_registering_module(module)
    if env_id in gym.registry:
        return gym.registry[env_id]
    versions = [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == env_id]
    if versions:
        return max(versions, key=lambda spec: spec.version or 0)
    raise InputError(
        f"There is no environment {env_id!r}.{did_you_mean(env_id, gym.registry)} Give a Gymnasium id, "
        "module:Id for one that a package registers, envpool:Id, or path/file.py:name."
    )


def _import_registering_module(module: str) -> None:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # `python -m` looks there, but an installed command does not
    if not all(part.isidentifier() for part in module.split(".")):
        raise InputError(f"{module!r} is neither a module's name nor a path that ends in .py.")
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the module exists, but one of its imports does not
        raise InputError(
            f"There is no module {module!r}. Check the spelling, or install it; for the common "
            f"environments, {install_hint('envs')}."
        ) from error
