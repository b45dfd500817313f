"""Running a fixed policy for whole episodes, to evaluate or record it."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from offbeat.envs.layout import Layout, Leaves
from offbeat.envs.sources import EnvSource, make_vec_env
from offbeat.envs.vec_env import InvalidEnvValue, VecEnv, VecStep
from offbeat.errors import notify
from offbeat.intervals import margin95
from offbeat.policies.interface import BatchActor
from offbeat.policies.policy import Policy
from offbeat.sampling.episodes import Episode, EpisodeTracker
from offbeat.sampling.validation import (
    MaskUser,
    check_observations,
    checked_masks,
    invalid_value_error,
    mask_reader_for,
)
from offbeat.seeds import Stream, env_seed, seeded_globals

# Without max_episode_steps, an episode this long is assumed never to end.
MAX_EPISODE_STEPS = 200_000


class ActingPolicy(MaskUser, Protocol):
    """Anything that can be evaluated: a trained policy or a controller."""

    def batch_actor(self, obs: Layout, action: Layout, env_name: str, deterministic: bool) -> BatchActor:
        """A function that acts in these spaces. Raises InputError if the policy cannot."""


class Observer(Protocol):
    """Hooks around each step of an evaluation."""

    def before_step(
        self, envs: VecEnv, obs: Leaves, actions: Leaves, masks: np.ndarray | None, is_counted: np.ndarray, /
    ) -> None:
        """`is_counted` flags the environments whose current episode is one of those asked for."""

    def after_step(self, step: VecStep, /) -> None: ...


@dataclass(frozen=True)
class Evaluation:
    """A policy's results over a number of episodes."""

    mean_return: float
    ci95: tuple[float, float] | None
    """The 95% Student's t interval for the mean return. None for a single episode."""
    episodes: int
    mean_length: float
    success_rate: float | None
    """The mean of `info["is_success"]`, where the environment reports it."""
    returns: tuple[float, ...]

    def metrics(self) -> dict[str, float]:
        """The metrics that a training run logs for an evaluation."""
        metrics = {"eval_return": self.mean_return}
        if self.success_rate is not None:
            metrics["eval_success_rate"] = self.success_rate
        return metrics


def evaluate_during_training(policy: ActingPolicy, source: EnvSource, episodes: int, run_seed: int) -> Evaluation:
    """Evaluate on environment seeds that neither training nor `offbeat eval` uses."""
    return evaluate_policy(policy, source, episodes, env_seed(run_seed, Stream.SELECTION_ENVS))


def evaluate_policy(
    policy: ActingPolicy,
    source: EnvSource,
    episodes: int,
    seed: int,
    *,
    deterministic: bool = True,
    on_step: Callable[[VecEnv, int], None] | None = None,
    observer: Observer | None = None,
) -> Evaluation:
    """Run the policy for `episodes` episodes, in one environment or spread over a vector environment's copies.

    `on_step` is called before each action is chosen, with the number of episodes that environment 0 has finished.
    """
    source = replace(source, use_atari_wrapper=isinstance(policy, Policy) and policy.spec.preprocessing.atari)
    with seeded_globals(seed), contextlib.closing(make_vec_env(source, count=1, seed=seed)) as envs:
        act = policy.batch_actor(envs.obs_layout, envs.action_layout, source.name, deterministic)
        # Each environment has a fixed quota. Taking whichever episodes end first would favour short ones.
        quotas = np.array([len(range(env, episodes, envs.count)) for env in range(envs.count)])
        n_finished = np.zeros_like(quotas)
        tracker = EpisodeTracker(envs.count)
        results: list[Episode] = []

        obs = envs.reset()
        read_masks = mask_reader_for(policy, envs, source.name)
        while len(results) < episodes:
            untracked_steps = 0
            try:
                check_observations(envs.obs_layout, obs)
                masks = checked_masks(read_masks, envs.action_layout, obs)
                if on_step is not None:
                    on_step(envs, n_finished[0])
                actions = act(obs, tracker.lengths == 0, masks)
                if observer is not None:
                    observer.before_step(envs, obs, actions, masks, n_finished < quotas)
                untracked_steps = 1
                step = envs.step(actions)
                finished = tracker.add(step)
            except InvalidEnvValue as error:
                where = f"at step {tracker.lengths[error.env] + untracked_steps} of an evaluation episode"
                raise invalid_value_error(source.name, error.description, where) from None
            obs = step.obs
            if observer is not None:
                observer.after_step(step)

            for env, episode in finished.items():
                if n_finished[env] < quotas[env]:
                    results.append(episode)
                    n_finished[env] += 1
            if source.max_episode_steps is None and tracker.lengths.max() >= MAX_EPISODE_STEPS:
                results.append(_cut_off_longest_episode(tracker, source.name))
                break

    returns, lengths, successes = zip(*results, strict=True)
    return summarise_episodes(returns, lengths, successes)


def summarise_episodes(
    returns: tuple[float, ...], lengths: tuple[float, ...], successes: tuple[float, ...]
) -> Evaluation:
    """Average over episodes. A success is NaN where the environment reported none."""
    mean, margin = float(np.mean(returns)), float(margin95(returns))
    reported_successes = [success for success in successes if not math.isnan(success)]
    return Evaluation(
        mean_return=mean,
        ci95=None if math.isnan(margin) else (mean - margin, mean + margin),
        episodes=len(returns),
        mean_length=float(np.mean(lengths)),
        success_rate=float(np.mean(reported_successes)) if reported_successes else None,
        returns=returns,
    )


def _cut_off_longest_episode(tracker: EpisodeTracker, env_name: str) -> Episode:
    notify(
        f"An episode of {env_name} had not ended after {MAX_EPISODE_STEPS:,} steps, so the "
        "evaluation stopped there. Bound episodes with --max-episode-steps."
    )
    env = tracker.lengths.argmax()
    return Episode(float(tracker.returns[env]), float(tracker.lengths[env]), success=math.nan)
