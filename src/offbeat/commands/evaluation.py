"""Scoring a saved policy on fresh episodes."""

import contextlib
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from offbeat import settings
from offbeat.commands.players import is_language_policy, player_and_source, source_for, where_of
from offbeat.commands.video import filming
from offbeat.envs.sources import EnvLike, with_rendering
from offbeat.errors import InputError, import_extra
from offbeat.runs.folder import policy_path
from offbeat.sampling.scoring import Evaluation, score
from offbeat.seeds import Stream, env_seed


def evaluate(
    run: Any,
    *,
    episodes: int = 20,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    seed: int = 0,
    deterministic: bool = True,
    video: str | os.PathLike | None = None,
    reward: Any = None,
    encoder: Any = None,
    device: str = "cpu",
    timeout: float | None = settings.USUAL_TIMEOUT,
) -> Evaluation:
    """Play whole episodes, on seeds that training never used, and return their mean with a 95% interval.

    Args:
        run: a run's folder, a policy file, or a controller: `path/file.py:name`, a function or a class.
        episodes: how many to play. For a tuned language model, the most held-out prompts to answer.
        env: an environment with the same spaces. By default, the run's own; a controller needs one.
        env_kwargs: keyword arguments for the environment, on top of the run's if it is the run's own.
        max_episode_steps: cut episodes off at this length.
        seed: picks the episodes, and the actions if they are sampled.
        deterministic: take each action's mode instead of sampling it.
        video: an .mp4, .webm or .gif file for the first episode.
        reward: for a tuned language model, reward functions to sum instead of the run's own.
        encoder: for a policy that was trained with one.
        device: where a torch network acts.
        timeout: seconds to wait for a call of the simulator or a reward function, or None.
    """
    episodes = settings.convert("episodes", episodes, int, {"at least": 1})
    seed = settings.convert("seed", seed, int, {"at least": 0})
    where = where_of(env, env_kwargs, max_episode_steps, timeout)
    if is_language_policy(run):
        if video is not None:
            raise InputError(f"{run} is a language policy, which cannot be filmed. Leave --video out.")
        evaluate_file = import_extra("offbeat.language.evaluation", "language").evaluate_file
        path = policy_path(run)
        source_of = partial(source_for, path, where)
        return evaluate_file(path, source_of, episodes, seed, deterministic, env, reward, where.timeout)
    if reward is not None:
        raise InputError("reward is only for a tuned language model. Leave it out.")
    player, source = player_and_source(run, where, seed, encoder, device)
    with contextlib.nullcontext() if video is None else filming(video, source.name) as camera:
        source = source if video is None else with_rendering(source)
        first_seed = env_seed(seed, Stream.EVALUATION_ENVS)
        return score(player, source, episodes, first_seed, deterministic=deterministic, watch=camera)
