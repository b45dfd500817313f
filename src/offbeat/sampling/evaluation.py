"""Playing whole episodes with a frozen policy, to score it or to record it."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from offbeat.envs.layout import Layout, Leaves
from offbeat.envs.masks import first_row_without_legal_action
from offbeat.envs.sources import EnvSource, make_vec_env
from offbeat.envs.stepping import InvalidEnvValue, VecEnv, VecStep
from offbeat.errors import RunError, notify
from offbeat.intervals import margin95
from offbeat.policies.policy import BatchActor, Policy
from offbeat.sampling.transformed_env import NO_LEGAL_ACTION, masks_for
from offbeat.seeds import Stream, env_seed, seeded_globals

# An episode this long, with no limit given, is taken for one that never ends.
LONGEST_UNBOUNDED_EPISODE = 200_000


class ActingPolicy(Protocol):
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
    spec = player.spec if isinstance(player, Policy) else None
    source = replace(source, has_atari_steps=spec is not None and spec.preprocessing.atari)
    with seeded_globals(seed), contextlib.closing(make_vec_env(source, 1, seed)) as envs:
        play = player.batch_actor(envs.obs_layout, envs.action_layout, source.name, deterministic)
        # Each environment plays a fixed share. Taking whichever episodes end first would favour short ones.
        shares = np.array([len(range(env, episodes, envs.count)) for env in range(envs.count)])
        played, returns, lengths = np.zeros_like(shares), np.zeros(envs.count), np.zeros_like(shares)
        results: list[tuple[float, float, float]] = []
        obs = envs.reset()
        read_masks = masks_for(spec or player, envs, source.name)
        while len(results) < episodes:
            if fault := envs.obs_layout.first_invalid(obs):
                raise _unusable(source, fault[1], lengths[fault[0]])
            masks = None if read_masks is None else read_masks(obs)
            if masks is not None and (stuck := first_row_without_legal_action(envs.action_layout, masks)) is not None:
                raise _unusable(source, NO_LEGAL_ACTION, lengths[stuck])
            if watch is not None:
                watch(envs, played[0])
            actions = play(obs, lengths == 0, masks)
            if observer is not None:
                observer.acting(envs, obs, actions, masks, played < shares)
            try:
                step = envs.step(actions)
            except InvalidEnvValue as error:
                raise _unusable(source, error.what, lengths[error.env] + 1) from None
            obs = step.obs
            _add_step(step, returns, lengths, source)
            if observer is not None:
                observer.stepped(step)
            if source.max_episode_steps is None and lengths.max() >= LONGEST_UNBOUNDED_EPISODE:
                notify(
                    f"An episode of {source.name} had not ended after {LONGEST_UNBOUNDED_EPISODE:,} steps, so the "
                    "evaluation stopped there. Bound episodes with --max-episode-steps."
                )
                results.append((float(returns[lengths.argmax()]), float(lengths.max()), math.nan))
                break
            for env, *_, success in step.endings:
                if played[env] < shares[env]:
                    results.append((float(returns[env]), float(lengths[env]), success))
                    played[env] += 1
                returns[env], lengths[env] = 0, 0
    return summarise_episodes(*zip(*results, strict=True))


def _add_step(step: VecStep, returns: np.ndarray, lengths: np.ndarray, source: EnvSource) -> None:
    for env, reward in enumerate(step.rewards.tolist()):
        if env in step.idle:
            continue
        returns[env] += reward
        lengths[env] += 1
        if not math.isfinite(reward):
            raise _unusable(source, f"reward is {reward}", lengths[env])


def _unusable(source: EnvSource, what: str, step: int) -> RunError:
    return RunError(f"{source.name} returned an unusable value: {what}, at step {step} of an evaluation episode.")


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
