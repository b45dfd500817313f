"""Who plays, and where, for `eval` and `record`."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from offbeat import settings, storage
from offbeat.commands.kinds import LANGUAGE_POLICY
from offbeat.commands.loading import load
from offbeat.envs.sources import EnvLike, EnvSource, source_of
from offbeat.envs.user_files import is_file_reference, load_callable
from offbeat.errors import InputError
from offbeat.runs.config import ControlConfig
from offbeat.runs.folder import RunFolder, policy_path
from offbeat.sampling.controllers import Controller
from offbeat.sampling.scoring import Player


def is_language_policy(run: Any) -> bool:
    return _is_saved(run) and storage.kind_of(policy_path(run)) == LANGUAGE_POLICY


def _is_saved(run: Any) -> bool:
    return isinstance(run, str | os.PathLike) and not re.search(r"\.py(:[^:]*)?$", os.fspath(run))


@dataclass(frozen=True)
class Where:
    """What the caller said of the environment."""

    env: EnvLike | None
    kwargs: dict[str, Any]
    limit: int | None
    timeout: float


def where_of(run: Any, env: EnvLike | None, env_kwargs: Any, max_episode_steps: Any, timeout: Any) -> Where:
    if timeout is None and _is_saved(run) and (folder := RunFolder(policy_path(run).parent)).config.is_file():
        timeout = folder.read_config()["settings"].get("timeout")
    asked = {"env_kwargs": env_kwargs, "max_episode_steps": max_episode_steps}
    asked |= {} if timeout is None else {"timeout": timeout}
    config = settings.build(ControlConfig, asked)
    return Where(env, config.env_kwargs or {}, config.max_episode_steps, config.timeout)


def player_and_source(run: Any, where: Where, seed: int, encoder: Any, device: str) -> tuple[Player, EnvSource]:
    if is_language_policy(run):
        raise InputError(f"{run} is a language policy, whose observations are text. Recordings hold only numbers.")
    text = os.fspath(run) if isinstance(run, str | os.PathLike) else None
    if text is not None and text.endswith(".py"):
        raise InputError(f"Name the controller in {text}, as in {text}:control.")
    if text is not None and not is_file_reference(text):
        return load(text, device=device, encoder=encoder, seed=seed), source_for(policy_path(text), where)
    if encoder is not None:
        raise InputError("encoder is only for a saved policy. Leave it out.")
    if text is None and not (callable(run) or hasattr(run, "act")):
        raise InputError(f"{run!r:.80} is no policy. Give a run, a policy file, file.py:name or a function.")
    name = getattr(run, "__name__", type(run).__name__) if text is None else Path(text).name
    if where.env is None:
        raise InputError(f"{name} has no environment of its own. Give --env.")
    player = run if hasattr(run, "playing") else Controller(run if text is None else load_callable(text), name)
    return player, source_of(where.env, where.kwargs, where.limit, where.timeout)


def source_for(policy_file: Path, where: Where) -> EnvSource:
    folder = RunFolder(policy_file.parent)
    given = None if where.env is None else source_of(where.env, where.kwargs, where.limit, where.timeout)
    if not folder.config.is_file():
        if given is None:
            raise InputError(f"{policy_file} is not in a run's folder, so its environment is unknown. Give --env.")
        return given
    if given is not None and (given.is_ready or given.name != folder.read_config()["env_name"]):
        return given
    own = folder.env_source(where.env, where.timeout)
    return replace(own, kwargs={**own.kwargs, **where.kwargs}, max_episode_steps=where.limit or own.max_episode_steps)
