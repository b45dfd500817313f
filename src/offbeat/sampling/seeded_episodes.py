"""Playing episodes that each begin from a seed of their own, so that two policies can meet the same ones."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym

from offbeat.envs.sources import EnvSource, make_env
from offbeat.envs.user_code import guard_calls
from offbeat.envs.vec_env import MASK_METHOD
from offbeat.sampling.evaluation import ActingPolicy, Observer, play, uses_atari_wrapper
from offbeat.sampling.play_tracker import PlayedEpisode
from offbeat.seeds import seeded_globals
from offbeat.timeouts import CallGuard

MIN_EPISODE_LIMIT = 1000


@dataclass(frozen=True, kw_only=True)
class StepBudget:
    """The transitions that one policy may make, over all the copies of a vector environment."""

    soft_limit: float
    """Exceeded only to reach `enough_episodes`."""
    hard_limit: float
    enough_episodes: int
    usual_length: float
    """Of the run's latest episodes, or 0."""

    def episode_limit(self, n_copies: int) -> int:
        """The start of an episode says little about its return, so only a very long one is cut off."""
        return round(max(MIN_EPISODE_LIMIT, self.hard_limit / n_copies // 10, 2 * self.usual_length))


def play_seeded(
    policy: ActingPolicy,
    source: EnvSource,
    episodes: int,
    seed: int,
    *,
    budget: StepBudget | None = None,
    deterministic: bool = True,
    info_keys: tuple[str, ...] = (),
    first_observer: Observer | None = None,
) -> list[PlayedEpisode]:
    """Start episode i from the seed `seed + i`. Otherwise two policies would drift apart in their random draws.

    With a `budget` there may be fewer episodes, or none, and a vector environment plays one in every copy.
    """
    played: list[PlayedEpisode] = []
    steps = 0.0
    with _reusable_env(source, policy, seed) as (instance, n_copies):
        while len(played) < episodes:
            count, max_steps = min(n_copies, episodes - len(played)), None
            if budget is not None:
                has_enough = steps >= budget.soft_limit and len(played) >= budget.enough_episodes
                max_steps = min(budget.episode_limit(n_copies), math.floor((budget.hard_limit - steps) / n_copies))
                count = n_copies
                if has_enough or max_steps < 1:
                    break

            batch = play(
                policy,
                replace(instance, has_played=bool(played)),
                count,
                seed + len(played),
                deterministic=deterministic,
                info_keys=info_keys,
                max_steps=max_steps,
                observer=None if played else first_observer,
            )
            is_cut_off = any(episode.is_cut_off for episode in batch)
            if is_cut_off and budget is not None and max_steps != budget.episode_limit(n_copies):
                break  # the steps ran out
            played += batch
            steps += n_copies * max(episode.length for episode in batch)
            if is_cut_off and budget is None:
                break
    return played


@contextlib.contextmanager
def _reusable_env(source: EnvSource, policy: ActingPolicy, seed: int) -> Iterator[tuple[EnvSource, int]]:
    """Yield the source as an instance, and its number of copies. Making a simulator can cost more than an episode."""
    if source.is_envpool:  # a pool takes its seed only when it is made
        yield source, 1
        return

    with contextlib.ExitStack() as stack:
        guard = stack.enter_context(guard_calls(source.name, source.timeout))
        env = source.target
        if not source.is_instance:
            with seeded_globals(seed):
                env = guard(make_env)(replace(source, use_atari_wrapper=uses_atari_wrapper(policy)))
            stack.callback(guard(env.close))

        instance = replace(source, target=env, kwargs={}, registration=None, label=source.name)
        if isinstance(env, gym.Env):
            yield replace(instance, target=_GuardedEnv(env, guard), timeout=0), 1
        else:
            yield instance, getattr(env, "num_envs", 1)


class _GuardedEnv(gym.Wrapper):
    """Keeps one timeout guard for all episodes. Starting a guard's process for each would cost as much as they do."""

    def __init__(self, env: gym.Env, guard: CallGuard) -> None:
        super().__init__(env)
        self._reset, self._step, self._render = guard(env.reset), guard(env.step), guard(env.render)
        if env.has_wrapper_attr(MASK_METHOD) and callable(method := env.get_wrapper_attr(MASK_METHOD)):
            self.action_masks = guard(method)

    def reset(self, **kwargs: Any) -> Any:
        return self._reset(**kwargs)

    def step(self, action: Any) -> Any:
        return self._step(action)

    def render(self) -> Any:
        return self._render()
