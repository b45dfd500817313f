"""Finding the policy that acts and the environment that it acts in, for `eval`, `record` and `estimate`."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offbeat import settings, storage
from offbeat.commands.loading import load
from offbeat.envs.sources import EnvLike, EnvSource, make_env_source
from offbeat.envs.user_code import is_file_reference, load_callable
from offbeat.errors import InputError
from offbeat.policies.interface import ControlPolicy
from offbeat.registry import LANGUAGE_POLICY
from offbeat.runs.config import EnvConfig
from offbeat.runs.folder import RunFolder, policy_path
from offbeat.runs.inheritance import inherit_env_settings
from offbeat.sampling.controllers import Controller
from offbeat.sampling.evaluation import ActingPolicy

OUT_OF_MEMORY = "Running the episodes ran out of memory. If the policy is not a large one, the simulator may leak it."


@dataclass(frozen=True)
class EnvOptions:
    """What the caller said of the environment, on top of what the run was trained with."""

    env: EnvLike | None
    """None for the run's environment."""
    config: EnvConfig
    folder: RunFolder | None
    """The run, if there is one."""

    def source(self, policy_file: Path | None) -> EnvSource:
        env = self.env
        if env is None:
            if self.folder is None:
                raise InputError(f"{policy_file} is not in a run's folder, so its environment is unknown. Give --env.")
            env = self.folder.env()
        return make_env_source(env, self.config.env_kwargs, self.config.max_episode_steps, self.config.timeout)


def resolve_env_options(
    folder: RunFolder | None, env: EnvLike | None, *, env_kwargs: Any, max_episode_steps: Any, timeout: Any, trust: bool
) -> EnvOptions:
    """Raises InputError if the run's environment is to be used, and is code that this user has not trusted."""
    given = {"env_kwargs": env_kwargs, "max_episode_steps": max_episode_steps}
    if folder is not None:
        record = folder.read_config()
        timeout = record["settings"].get("timeout") if timeout is None else timeout
        if env is None:
            folder.check_trust({"env"}, trust)
        given = inherit_env_settings(folder.path, given, record["env"] if env is None else env)
    if timeout is not None:
        given["timeout"] = timeout
    return EnvOptions(env, settings.parse_config(EnvConfig, given), folder)


def resolve_policy(
    run: Any, options: EnvOptions, seed: int, encoder: Any, device: str
) -> tuple[ActingPolicy, EnvSource]:
    """`load_actor`, with the environment to act in."""
    if is_saved_policy(run) and not is_language_policy(run):
        return load_actor(run, seed, encoder, device)[0], options.source(policy_path(run))
    actor, name = load_actor(run, seed, encoder, device)
    if options.env is None and options.folder is None:
        raise InputError(f"{name} has no environment of its own. Give --env.")
    return actor, options.source(None)


def load_actor(run: Any, seed: int, encoder: Any, device: str) -> tuple[ControlPolicy | Controller, str]:
    """A saved control policy, a loaded one or a controller, with a name for it."""
    if is_language_policy(run):
        raise InputError(f"{run} is a language policy, whose observations are text. Logs hold only numbers and words.")
    text = os.fspath(run) if isinstance(run, str | os.PathLike) else None
    if text is not None and text.endswith(".py"):
        raise InputError(f"Name the controller in {text}, as in {text}:control.")
    if text is not None and not is_file_reference(text):
        return load(text, device=device, encoder=encoder, seed=seed), text

    if encoder is not None:
        raise InputError("encoder is only for a saved policy. Leave it out.")
    if text is None and not (callable(run) or hasattr(run, "act")):
        raise InputError(f"{run!r:.80} is no policy. Give a run, a policy file, file.py:name or a function.")
    name = getattr(run, "__name__", type(run).__name__) if text is None else Path(text).name
    if isinstance(run, ControlPolicy):
        return run, name
    return Controller(run if text is None else load_callable(text), name), name


def is_language_policy(run: Any) -> bool:
    return is_saved_policy(run) and storage.read_kind(policy_path(run)) == LANGUAGE_POLICY


def needs_encoder(run: Any) -> bool:
    return is_saved_policy(run) and bool(
        storage.load_tensors(policy_path(run))[1].get("network", {}).get("encoder_width")
    )


def containing_run(run: Any) -> RunFolder | None:
    """The run that a saved policy is in, if it is in one."""
    if not is_saved_policy(run):
        return None
    path = policy_path(run)
    folder = RunFolder(path.parent)
    return folder if storage.read_kind(path) and folder.config.is_file() else None


def is_saved_policy(run: Any) -> bool:
    return isinstance(run, str | os.PathLike) and not re.search(r"\.py(:[^:]*)?$", os.fspath(run))
