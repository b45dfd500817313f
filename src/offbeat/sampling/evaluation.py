"""Running a fixed policy for whole episodes, to evaluate or record it."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Protocol

import numpy as np

from offbeat.envs.layout import Layout, Leaves
from offbeat.envs.sources import EnvSource, make_vec_env
from offbeat.envs.vec_env import InvalidEnvValue, VecEnv, VecStep
from offbeat.errors import notify
from offbeat.intervals import interval95
from offbeat.policies.interface import BatchActor, LogpListener
from offbeat.policies.policy import Policy
from offbeat.sampling.episodes import mean_without_nan
from offbeat.sampling.play_tracker import PlayedEpisode, PlayTracker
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

    def batch_actor(
        self, obs: Layout, action: Layout, env_name: str, deterministic: bool, on_logp: LogpListener | None = None
    ) -> BatchActor:
        """A function that acts in these spaces. Raises InputError if the policy cannot."""


class Observer(Protocol):
    """Hooks around each step of an evaluation."""

    def before_step(
        self, envs: VecEnv, obs: Leaves, actions: Leaves, masks: np.ndarray | None, is_counted: np.ndarray, /
    ) -> None:
        """`is_counted` flags the environments whose current episode is one of those asked for."""

    def after_step(self, step: VecStep, /) -> None: ...


@dataclass(frozen=True)
class InfoSummary:
    """A number in `info`, over an evaluation's episodes."""

    mean: float
    """Over the steps that gave it."""
    final: float | None
    """The mean at the episodes' ends, if any gave it."""
    sum: float
    """The mean of the episodes' sums."""
    sum_ci95: tuple[float, float] | None


@dataclass(frozen=True)
class PassRate:
    """The chance that at least one of k sampled completions of a prompt passes, over the prompts."""

    mean: float
    ci95: tuple[float, float]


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
    info: dict[str, InfoSummary] = field(default_factory=dict)
    against: "Evaluation | None" = None
    """Another policy's results on the same seeds."""
    difference: float | None = None
    """This mean return less that of `against`."""
    difference_ci95: tuple[float, float] | None = None
    """The interval for the mean of the paired differences."""
    pass_at_k: dict[int, PassRate] = field(default_factory=dict)
    """By k, for a language model that was sampled."""

    def compared_with(self, other: "Evaluation") -> "Evaluation":
        differences = [ours - theirs for ours, theirs in zip(self.returns, other.returns, strict=False)]
        return replace(self, against=other, difference=fmean(differences), difference_ci95=interval95(differences))

    def metrics(self) -> dict[str, float]:
        """The metrics that a training run logs for an evaluation."""
        metrics = {"eval_return": self.mean_return}
        if self.success_rate is not None:
            metrics["eval_success_rate"] = self.success_rate
        for k, rate in self.pass_at_k.items():
            low, high = rate.ci95
            metrics |= {f"eval_pass@{k}": rate.mean, f"eval_pass@{k}_low": low, f"eval_pass@{k}_high": high}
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
    observer: Observer | None = None,
    on_logp: LogpListener | None = None,
) -> Evaluation:
    """Play `episodes` episodes, of which only the first in each copy is seeded, and average over them."""
    return summarise_episodes(
        play(policy, source, episodes, seed, deterministic=deterministic, observer=observer, on_logp=on_logp)
    )


def play(
    policy: ActingPolicy,
    source: EnvSource,
    episodes: int,
    seed: int,
    *,
    deterministic: bool = True,
    info_keys: tuple[str, ...] = (),
    max_steps: int | None = None,
    observer: Observer | None = None,
    on_logp: LogpListener | None = None,
) -> list[PlayedEpisode]:
    """Run the policy in one environment, or spread over a vector environment's copies, in order of the copies.

    After `max_steps` steps, the episodes that are under way are cut off.
    """
    source = replace(source, use_atari_wrapper=uses_atari_wrapper(policy))
    with seeded_globals(seed), contextlib.closing(make_vec_env(source, 1, seed, info_keys)) as envs:
        act = policy.batch_actor(envs.obs_layout, envs.action_layout, source.name, deterministic, on_logp)
        # Each copy has a fixed quota. Taking whichever episodes end first would favour short ones.
        n_copies = envs.count // envs.agents
        remaining = np.array([len(range(copy, episodes, n_copies)) for copy in range(n_copies)])
        tracker, played = PlayTracker(envs.count, envs.agents, len(info_keys)), defaultdict(list)

        obs = envs.reset()
        read_masks = mask_reader_for(policy, envs, source.name)
        for steps in itertools.count(1):
            untracked_steps = 0
            try:
                check_observations(envs.obs_layout, obs)
                masks = checked_masks(read_masks, envs.action_layout, obs)
                actions = act(obs, tracker.lengths == 0, masks)
                if observer is not None:
                    observer.before_step(envs, obs, actions, masks, (remaining > 0).repeat(envs.agents))
                untracked_steps = 1
                step = envs.step(actions)
                finished = tracker.add(step)
            except InvalidEnvValue as error:
                where = f"at step {tracker.lengths[error.env] + untracked_steps} of an evaluation episode"
                raise invalid_value_error(source.name, error.description, where) from None
            obs = step.obs
            if observer is not None:
                observer.after_step(step)

            for copy, episode in finished.items():
                if remaining[copy]:
                    played[copy].append(episode)
                    remaining[copy] -= 1
            is_endless = source.max_episode_steps is None and tracker.longest >= MAX_EPISODE_STEPS
            if is_endless:
                notify(
                    f"An episode of {source.name} had not ended after {MAX_EPISODE_STEPS:,} steps, so the "
                    "evaluation stopped there. Bound episodes with --max-episode-steps."
                )
            if is_endless or steps == max_steps or not remaining.any():
                break

    for copy in np.flatnonzero(remaining).tolist():
        played[copy].append(tracker.cut_off(copy))
    return [episode for copy in sorted(played) for episode in played[copy]]


def uses_atari_wrapper(policy: ActingPolicy) -> bool:
    return isinstance(policy, Policy) and policy.spec.preprocessing.atari


def summarise_episodes(episodes: Sequence[PlayedEpisode], info_keys: Sequence[str] = ()) -> Evaluation:
    """Average over episodes. An info key that no step gave is left out."""
    returns, info = tuple(episode.total_reward for episode in episodes), {}
    for column, key in enumerate(info_keys):
        sums, counts, finals = np.array([episode.info[:, column] for episode in episodes]).T
        if counts.any():
            info[key] = InfoSummary(sums.sum() / counts.sum(), mean_without_nan(finals), fmean(sums), interval95(sums))
    return Evaluation(
        mean_return=fmean(returns),
        ci95=interval95(returns),
        episodes=len(episodes),
        mean_length=fmean(episode.length for episode in episodes),
        success_rate=mean_without_nan([episode.success for episode in episodes]),
        returns=returns,
        info=info,
    )
