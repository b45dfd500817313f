"""Scoring a saved policy on fresh episodes."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from offbeat import settings
from offbeat.commands.loading import load
from offbeat.commands.players import (
    OUT_OF_MEMORY,
    folder_of,
    is_language_policy,
    player_and_source,
    source_for,
    where_of,
)
from offbeat.commands.video import filming
from offbeat.envs.sources import EnvLike, with_rendering
from offbeat.errors import InputError, RunError, import_extra, memory_explained
from offbeat.runs.folder import policy_path
from offbeat.sampling.evaluation import Evaluation, evaluate_policy
from offbeat.seeds import Stream, env_seed


@memory_explained(RunError, OUT_OF_MEMORY)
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
    timeout: float | None = None,
    trust: bool = False,
) -> Evaluation:
    """Play whole episodes, on seeds that training never used, and return their mean with a 95% interval.

    Args:
        run: a run's folder, a policy file, or a controller: `path/file.py:name`, a function or a class.
        episodes: how many to play. For a tuned language model, the most held-out prompts to answer.
        env: an environment with the same spaces. By default, the run's own; a controller needs one.
        env_kwargs: keyword arguments for the environment, on top of the run's. `{}` drops the run's.
        max_episode_steps: cut episodes off at this length. By default, as in the run; "none" lifts its limit.
        seed: picks the episodes, and the actions if they are sampled.
        deterministic: take each action's mode instead of sampling it.
        video: an .mp4, .webm or .gif file for the first episode.
        reward: for a tuned language model, reward functions to sum instead of the run's own.
        encoder: for a policy that was trained with one.
        device: where a torch network acts.
        timeout: seconds to wait for a call of the simulator or a reward function. By default, the run's own.
        trust: import the code that the run names, though this user did not make the run. It is remembered.
    """
    episodes = settings.convert("episodes", episodes, int, {"at least": 1})
    seed = settings.convert("seed", seed, int, {"at least": 0})
    where = where_of(run, env, env_kwargs, max_episode_steps, timeout, trust)
    first_seed = env_seed(seed, Stream.EVALUATION_ENVS)
    if is_language_policy(run):
        _refuse(f"{run} is a language policy", video=video, encoder=encoder)
        path, language = policy_path(run), import_extra("offbeat.language.evaluation", "language")
        if reward is None and (folder := folder_of(path)) is not None:
            folder.check_trust({"reward"}, trust)
        policy = load(path, device=device, seed=seed)
        if not hasattr(policy, "decisions"):
            _refuse(f"{run} completes text", env=env, env_kwargs=env_kwargs, max_episode_steps=max_episode_steps)
            return import_extra("offbeat.grpo.evaluation", "language").evaluate_on_held_out(
                policy, path, episodes, reward, where.timeout, None if deterministic else seed
            )
        _refuse(f"{run} plays an environment", reward=reward)
        return language.play_episodes(policy, source_for(path, where), episodes, first_seed, deterministic)
    _refuse("This policy plays an environment", reward=reward)
    player, source = player_and_source(run, where, seed, encoder, device)
    with contextlib.nullcontext() if video is None else filming(video, source.name) as camera:
        source = source if video is None else with_rendering(source)
        return evaluate_policy(player, source, episodes, first_seed, deterministic=deterministic, watch=camera)


def _refuse(reason: str, **keywords: Any) -> None:
    for name, value in keywords.items():
        if value is not None:
            raise InputError(f"{reason}, so {name} (--{name.replace('_', '-')}) does not apply. Leave it out.")
