"""Playing whole episodes with a frozen policy, to score it or to record it."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from offbeat.envs.layout import Layout, Leaves
from offbeat.envs.sources import EnvSource, make_vec_env
from offbeat.envs.stepping import InvalidEnvValue, VecEnv, VecStep
from offbeat.errors import notify
from offbeat.intervals import margin95
from offbeat.policies.interface import BatchActor
from offbeat.policies.policy import Policy
from offbeat.sampling.episodes import Episode, EpisodeTracker
from offbeat.sampling.transformed_env import MaskUser, masks_for
from offbeat.sampling.validation import check_observations, checked_masks, invalid_value_error
from offbeat.seeds import Stream, env_seed, seeded_globals

# An episode this long, with no limit given, is taken for one that never ends.
LONGEST_UNBOUNDED_EPISODE = 200_000


class ActingPolicy(MaskUser, Protocol):
    def batch_actor(self, obs: Layout, action: Layout, env_name: str, deterministic: bool) -> BatchActor:
        """Raises InputError if it cannot act in these spaces."""


class Observer(Protocol):
    def acting(self, envs: VecEnv, obs: Leaves, actions: Leaves, masks: np.ndarray | None, counts: np.ndarray) -> None:
        """Before each step. `counts` flags the environments whose current episode is one of those asked for."""

    def stepped(self, step: VecStep) -> None: ...


@dataclass(frozen=True)
class Evaluation:
    mean_return: float
    ci95: tuple[float, float] | None
    """Student's 95% interval for the mean. None for a single episode."""
    episodes: int
    mean_length: float
    success_rate: float | None
    """The mean of `info["is_success"]`, where the environment reports it."""
    returns: tuple[float, ...]

    def metrics(self) -> dict[str, float]:
        """As a training run logs it."""
        success = {} if self.success_rate is None else {"eval_success_rate": self.success_rate}
        return {"eval_return": self.mean_return, **success}


def evaluate_during_training(policy: ActingPolicy, source: EnvSource, episodes: int, run_seed: int) -> Evaluation:
    """On seeds that neither training nor `offbeat eval` uses."""
    return evaluate_policy(policy, source, episodes, env_seed(run_seed, Stream.SELECTION_ENVS))


def evaluate_policy(
    player: ActingPolicy,
    source: EnvSource,
    episodes: int,
    seed: int,
    *,
    deterministic: bool = True,
    watch: Callable[[VecEnv, int], None] | None = None,
    observer: Observer | None = None,
) -> Evaluation:
    """`watch` is called before each step, with the number of episodes that environment 0 has finished."""
    uses_atari_steps = isinstance(player, Policy) and player.spec.preprocessing.atari
    source = replace(source, has_atari_steps=uses_atari_steps)
    with seeded_globals(seed), contextlib.closing(make_vec_env(source, 1, seed)) as envs:
        act = player.batch_actor(envs.obs_layout, envs.action_layout, source.name, deterministic)
        # Each environment plays a fixed share. Taking whichever episodes end first would favour short ones.
        shares = np.array([len(range(env, episodes, envs.count)) for env in range(envs.count)])
        played, tracker = np.zeros_like(shares), EpisodeTracker(envs.count)
        results: list[Episode] = []

        obs = envs.reset()
        read_masks = masks_for(player, envs, source.name)
        while len(results) < episodes:
            steps_ahead = 0  # of the tracker, for the message below
            try:
                check_observations(envs.obs_layout, obs)
                masks = checked_masks(read_masks, envs.action_layout, obs)
                if watch is not None:
                    watch(envs, played[0])
                actions = act(obs, tracker.lengths == 0, masks)
                if observer is not None:
                    observer.acting(envs, obs, actions, masks, played < shares)
                steps_ahead = 1
                step = envs.step(actions)
                ended = tracker.add(step)
            except InvalidEnvValue as error:
                where = f"at step {tracker.lengths[error.env] + steps_ahead} of an evaluation episode"
                raise invalid_value_error(source.name, error.what, where) from None
            obs = step.obs
            if observer is not None:
                observer.stepped(step)

            for env, episode in ended.items():
                if played[env] < shares[env]:
                    results.append(episode)
                    played[env] += 1
            if source.max_episode_steps is None and tracker.lengths.max() >= LONGEST_UNBOUNDED_EPISODE:
                notify(
                    f"An episode of {source.name} had not ended after {LONGEST_UNBOUNDED_EPISODE:,} steps, so the "
                    "evaluation stopped there. Bound episodes with --max-episode-steps."
                )
                longest = tracker.lengths.argmax()
                results.append((float(tracker.returns[longest]), float(tracker.lengths[longest]), math.nan))
                break
    return summarise_episodes(*zip(*results, strict=True))


def summarise_episodes(
    returns: tuple[float, ...], lengths: tuple[float, ...], successes: tuple[float, ...]
) -> Evaluation:
    mean, margin = float(np.mean(returns)), float(margin95(returns))
    reported = [success for success in successes if not math.isnan(success)]
    return Evaluation(
        mean_return=mean,
        ci95=None if math.isnan(margin) else (mean - margin, mean + margin),
        episodes=len(returns),
        mean_length=float(np.mean(lengths)),
        success_rate=float(np.mean(reported)) if reported else None,
        returns=returns,
    )
