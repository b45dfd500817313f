"""Who plays, and where, for `eval` and `record`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offbeat import settings, storage
from offbeat.commands.kinds import LANGUAGE_POLICY
from offbeat.commands.loading import load
from offbeat.envs.sources import EnvLike, EnvSource, source_of
from offbeat.envs.user_files import is_file_reference, load_callable
from offbeat.errors import InputError
from offbeat.runs.folder import RunFolder, policy_path
from offbeat.sampling.controllers import Controller
from offbeat.sampling.scoring import Player


def is_language_policy(run: Any) -> bool:
    is_saved = isinstance(run, str | os.PathLike) and not re.search(r"\.py(:[^:]*)?$", os.fspath(run))
    return is_saved and storage.kind_of(policy_path(run)) == LANGUAGE_POLICY


def player_and_source(
    run: Any,
    env: EnvLike | None,
    env_kwargs: Mapping[str, Any] | None,
    max_episode_steps: int | None,
    seed: int,
    encoder: Any,
    device: str,
) -> tuple[Player, EnvSource]:
    if is_language_policy(run):
        raise InputError(f"{run} is a language policy, whose observations are text. Recordings hold only numbers.")
    text = os.fspath(run) if isinstance(run, str | os.PathLike) else None
    if text is not None and text.endswith(".py"):
        raise InputError(f"Name the controller in {text}, as in {text}:control.")
    if text is not None and not is_file_reference(text):
        return load(text, device=device, encoder=encoder, seed=seed), source_for(
            policy_path(text), env, env_kwargs, max_episode_steps
        )
    if encoder is not None:
        raise InputError("encoder is only for a saved policy. Leave it out.")
    if text is None and not (callable(run) or hasattr(run, "act")):
        raise InputError(f"{run!r:.80} is no policy. Give a run, a policy file, file.py:name or a function.")
    name = getattr(run, "__name__", type(run).__name__) if text is None else Path(text).name
    if env is None:
        raise InputError(f"{name} has no environment of its own. Give --env.")
    player = run if hasattr(run, "playing") else Controller(run if text is None else load_callable(text), name)
    return player, source_of(env, *_arguments(env_kwargs, max_episode_steps))


def source_for(policy_file: Path, env: EnvLike | None, env_kwargs: Any, max_episode_steps: int | None) -> EnvSource:
    folder, (kwargs, limit) = RunFolder(policy_file.parent), _arguments(env_kwargs, max_episode_steps)
    if not folder.config.is_file():
        if env is None:
            raise InputError(f"{policy_file} is not in a run's folder, so its environment is unknown. Give --env.")
        return source_of(env, kwargs, limit)
    given = None if env is None else source_of(env, kwargs, limit)
    if given is not None and (given.is_ready or given.name != folder.read_config()["env_name"]):
        return given
    own = folder.env_source(env)
    return source_of(own.target, {**own.kwargs, **kwargs}, limit or own.max_episode_steps)


def _arguments(env_kwargs: Any, max_episode_steps: int | None) -> tuple[dict[str, Any], int | None]:
    kwargs = settings.convert("env_kwargs", env_kwargs, dict[str, Any] | None) or {}
    limit = settings.convert("max_episode_steps", max_episode_steps, int | None, {"at least": 1})
    return kwargs, limit
