"""Who plays, and where, for `eval` and `record`."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offbeat import settings, storage
from offbeat.commands.loading import load
from offbeat.envs.sources import EnvLike, EnvSource, make_env_source
from offbeat.envs.user_files import is_file_reference, load_callable
from offbeat.errors import InputError
from offbeat.registry import LANGUAGE_POLICY
from offbeat.runs.config import EnvConfig
from offbeat.runs.folder import RunFolder, policy_path
from offbeat.runs.inheritance import inherit_env_settings
from offbeat.sampling.controllers import Controller
from offbeat.sampling.evaluation import ActingPolicy

OUT_OF_MEMORY = "Playing the episodes ran out of memory. If the policy is not a large one, the simulator may leak it."


def is_language_policy(run: Any) -> bool:
    return _is_saved(run) and storage.kind_of(policy_path(run)) == LANGUAGE_POLICY


def _is_saved(run: Any) -> bool:
    return isinstance(run, str | os.PathLike) and not re.search(r"\.py(:[^:]*)?$", os.fspath(run))


@dataclass(frozen=True)
class Where:
    """The environment to play in: what the caller said of it, on top of what the run was trained with."""

    env: EnvLike | None
    kwargs: dict[str, Any]
    limit: int | None
    timeout: float


def where_of(
    run: Any, env: EnvLike | None, env_kwargs: Any, max_episode_steps: Any, timeout: Any, trust: bool
) -> Where:
    asked = {"env_kwargs": env_kwargs, "max_episode_steps": max_episode_steps}
    folder = folder_of(run)
    if folder is not None:
        record = folder.read_config()
        timeout = record["settings"].get("timeout") if timeout is None else timeout
        if env is None:
            folder.check_trust({"env"}, trust)
        asked = inherit_env_settings(folder.path, asked, record["env"] if env is None else env)
    config = settings.parse_config(EnvConfig, asked | ({} if timeout is None else {"timeout": timeout}))
    return Where(env, config.env_kwargs or {}, config.max_episode_steps, config.timeout)


def folder_of(run: Any) -> RunFolder | None:
    """The run that a saved policy is in, if it is in one."""
    if _is_saved(run) and storage.kind_of(path := policy_path(run)) and RunFolder(path.parent).config.is_file():
        return RunFolder(path.parent)
    return None


def player_and_source(run: Any, where: Where, seed: int, encoder: Any, device: str) -> tuple[ActingPolicy, EnvSource]:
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
    player = run if hasattr(run, "batch_actor") else Controller(run if text is None else load_callable(text), name)
    return player, make_env_source(where.env, where.kwargs, where.limit, where.timeout)


def source_for(policy_file: Path, where: Where) -> EnvSource:
    folder = folder_of(policy_file)
    if where.env is not None:
        return make_env_source(where.env, where.kwargs, where.limit, where.timeout)
    if folder is None:
        raise InputError(f"{policy_file} is not in a run's folder, so its environment is unknown. Give --env.")
    return make_env_source(folder.env(), where.kwargs, where.limit, where.timeout)
