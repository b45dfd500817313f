"""Scoring a saved policy on fresh episodes."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offbeat import settings
from offbeat.commands.loading import load, policy_path
from offbeat.commands.video import filming
from offbeat.envs.sources import EnvLike, EnvSource, source_of, with_rendering
from offbeat.errors import InputError
from offbeat.runs.folder import RunFolder
from offbeat.sampling.scoring import Evaluation, score
from offbeat.seeds import Stream, env_seed


def evaluate(
    run: str | os.PathLike,
    *,
    episodes: int = 20,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    seed: int = 0,
    deterministic: bool = True,
    video: str | os.PathLike | None = None,
) -> Evaluation:
    """Play whole episodes, on seeds that training never used, and return their mean with a 95% interval.

    Args:
        run: a run's folder, or a policy file.
        episodes: how many to play.
        env: an environment with the same spaces. By default, the run's own, with its arguments.
        env_kwargs: keyword arguments for the environment, on top of the run's if it is the run's own.
        max_episode_steps: cut episodes off at this length.
        seed: picks the episodes, and the actions if they are sampled.
        deterministic: take each action's mode instead of sampling it.
        video: an .mp4, .webm or .gif file for the first episode.
    """
    episodes = settings.convert("episodes", episodes, int, {"at least": 1})
    seed = settings.convert("seed", seed, int, {"at least": 0})
    kwargs = settings.convert("env_kwargs", env_kwargs, dict[str, Any] | None)
    limit = settings.convert("max_episode_steps", max_episode_steps, int | None, {"at least": 1})
    policy = load(run, seed=seed)
    source = _source(policy_path(run), env, kwargs or {}, limit)
    with contextlib.nullcontext() if video is None else filming(video, source.name) as camera:
        source = source if video is None else with_rendering(source)
        first_seed = env_seed(seed, Stream.EVALUATION_ENVS)
        return score(policy, source, episodes, first_seed, deterministic=deterministic, watch=camera)


def _source(policy_file: Path, env: EnvLike | None, kwargs: dict[str, Any], limit: int | None) -> EnvSource:
    folder = RunFolder(policy_file.parent)
    if not folder.config.is_file():
        if env is None:
            raise InputError(f"{policy_file} is not in a run's folder, so its environment is unknown. Give --env.")
        return source_of(env, kwargs, limit)
    given = None if env is None else source_of(env, kwargs, limit)
    if given is not None and (given.is_ready or given.name != folder.read_config()["env_name"]):
        return given
    own = folder.env_source(env)
    return source_of(own.target, {**own.kwargs, **kwargs}, limit or own.max_episode_steps)
