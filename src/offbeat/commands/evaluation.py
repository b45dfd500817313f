"""`evaluate`: the mean return of a saved policy on fresh episodes."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from offbeat import settings
from offbeat.commands.acting import (
    OUT_OF_MEMORY,
    containing_run,
    is_language_policy,
    needs_encoder,
    resolve_env_options,
    resolve_policy,
)
from offbeat.commands.loading import load
from offbeat.commands.video import video_writer
from offbeat.envs.sources import EnvLike, with_rendering
from offbeat.errors import InputError, RunError, explain_out_of_memory, notify
from offbeat.runs.folder import policy_path
from offbeat.sampling.evaluation import Evaluation, summarise_episodes
from offbeat.sampling.seeded_episodes import play_seeded
from offbeat.seeds import Stream, env_seed


@explain_out_of_memory(RunError, OUT_OF_MEMORY)
def evaluate(
    run: Any,
    *,
    episodes: int = 20,
    against: Any = None,
    info_keys: Sequence[str] | str = (),
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    seed: int = 0,
    deterministic: bool = True,
    video: str | os.PathLike | None = None,
    reward: Any = None,
    tools: Any = None,
    samples: int | None = None,
    pass_reward: float | None = None,
    encoder: Any = None,
    device: str = "cpu",
    timeout: float | None = None,
    trust: bool = False,
) -> Evaluation:
    """Run whole episodes, on seeds that training never used, and return their mean with a 95% interval.

    Args:
        run: a run's folder, a policy file, or a controller: `path/file.py:name`, a function or a class.
        episodes: the number of episodes. For a GRPO run, the maximum number of held-out prompts.
        against: another policy or controller, in the same forms, to play the same episodes and be compared with.
        info_keys: keys of numbers in the environment's info to summarise.
        env: an environment with the same spaces. By default, the run's; a controller needs one.
        env_kwargs: keyword arguments for the environment, on top of the run's. `{}` drops the run's.
        max_episode_steps: truncate episodes at this length. By default, as in the run; "none" lifts its limit.
        seed: the seed of the episodes, and of the actions if they are sampled.
        deterministic: take the mode of the action distribution instead of sampling it.
        video: an .mp4, .webm or .gif file for the first episode.
        reward: for a GRPO run, reward functions to sum instead of the run's.
        tools: for a GRPO run, its tools, if they were Python objects or their file has moved.
        samples: for a GRPO run, sample this many completions of each prompt, for pass@k. By default, as in the run.
        pass_reward: the reward at which a completion passes. By default, as in the run.
        encoder: the custom encoder that the policy was trained with, if any.
        device: the torch device, for a policy that needs torch.
        timeout: seconds to wait for a call of the simulator or a reward function. By default, as in the run.
        trust: import the code that the run names, even if this user did not make the run. It is remembered.
    """
    episodes = settings.convert("episodes", episodes, int, {"at least": 1})
    seed = settings.convert("seed", seed, int, {"at least": 0})
    info_keys = settings.convert("info_keys", info_keys, tuple[str, ...])
    text_options = {"reward": reward, "tools": tools, "samples": samples, "pass_reward": pass_reward}
    env_run = containing_run(run) or containing_run(against)
    options = resolve_env_options(
        env_run, env, env_kwargs=env_kwargs, max_episode_steps=max_episode_steps, timeout=timeout, trust=trust
    )
    first_seed = env_seed(seed, Stream.EVALUATION_ENVS)

    if not is_language_policy(run):
        _refuse("This policy plays an environment", **text_options)
        policy, source = resolve_policy(run, options, seed, _encoder_for(run, against, encoder), device)
        other = None
        if against is not None:
            other, _ = resolve_policy(against, options, seed, _encoder_for(against, run, encoder), device)
        play = partial(play_seeded, seed=first_seed, deterministic=deterministic, info_keys=info_keys)
        with contextlib.nullcontext() if video is None else video_writer(video, source.name) as camera:
            played = play(policy, source if video is None else with_rendering(source), episodes, first_observer=camera)
        evaluation = summarise_episodes(played, info_keys)
        for key in (key for key in info_keys if key not in evaluation.info):
            notify(f"{source.name} never put {key!r} in its info.")
        if other is None:
            return evaluation
        return evaluation.compared_with(summarise_episodes(play(other, source, len(played)), info_keys))

    _refuse(f"{run} is a language policy", video=video, encoder=encoder, against=against, info_keys=info_keys or None)
    path = policy_path(run)
    if (folder := containing_run(path)) is not None:
        folder.check_trust({name for name in ("reward", "tools") if text_options[name] is None}, trust)
    language_policy = load(path, device=device, seed=seed)
    # Only now, since loading has checked that the language extra is installed.
    from offbeat.grpo.evaluation import evaluate_on_held_out
    from offbeat.language.evaluation import play_episodes
    from offbeat.language.policy import DecisionPolicy

    if isinstance(language_policy, DecisionPolicy):
        _refuse(f"{run} plays an environment", **text_options)
        return play_episodes(language_policy, options.source(path), episodes, first_seed, deterministic)
    _refuse(f"{run} completes text", max_episode_steps=max_episode_steps)
    has_env = folder is not None and folder.has_env
    if not has_env:
        _refuse(f"{run} completes text", env=env, env_kwargs=env_kwargs)
    return evaluate_on_held_out(
        language_policy,
        path,
        options.source(path) if has_env else None,
        max_prompts=episodes,
        seed=seed,
        deterministic=deterministic,
        timeout=options.config.timeout,
        **text_options,
    )


def _encoder_for(policy: Any, other: Any, encoder: Any) -> Any:
    """The encoder, unless it is meant for the other policy alone."""
    return None if needs_encoder(other) and not needs_encoder(policy) else encoder


def _refuse(reason: str, **keywords: Any) -> None:
    for name, value in keywords.items():
        if value is not None:
            raise InputError(f"{reason}, so {name} (--{name.replace('_', '-')}) does not apply. Leave it out.")
