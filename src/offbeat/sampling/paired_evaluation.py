"""Playing two policies on the same seeds, at a cost in proportion to the run that asks for it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
import numpy as np

from offbeat.envs.guarding import guard_calls
from offbeat.envs.layout import Leaves
from offbeat.envs.sources import EnvSource, _make
from offbeat.envs.stepping import VecEnv, VecStep
from offbeat.policies.policy import Policy
from offbeat.sampling.evaluation import evaluate_policy
from offbeat.seeds import seeded_globals
from offbeat.timeouts import CallGuard

MOST_EPISODES, ENOUGH_EPISODES = 100, 20
_SHORTEST_CUT_OFF = 1000
_MOST_STEPS_FOR_A_SHORT_RUN = 10_000


@dataclass(frozen=True)
class PairedReturns:
    first: np.ndarray
    second: np.ndarray
    cut_off_at: int | None
    """The length at which episodes were cut off, if any was."""


@dataclass(frozen=True)
class Budget:
    """For one policy, in calls of the simulator: a vector environment steps all of its copies in one."""

    usual: int
    """It is passed only to reach `ENOUGH_EPISODES`."""
    most: int
    episode: int


def budget_for(run_calls: int, mean_length: float) -> Budget:
    """A quarter of the run. A short run may spend up to twice its own length, or it could compare nothing."""
    usual = run_calls // 4
    most = max(usual, min(2 * run_calls, _MOST_STEPS_FOR_A_SHORT_RUN))
    # The start of an episode says little about its return, so only a very long one is cut off.
    return Budget(usual, most, episode=max(_SHORTEST_CUT_OFF, most // 10, round(2 * mean_length)))


def paired_returns(
    first: Policy, second: Policy, source: EnvSource, seed: int, run_steps: int, mean_length: float
) -> PairedReturns:
    """Episode i of each begins from the seed `seed + i`. `mean_length` is that of the run's latest episodes."""
    with _made_once(source, first, seed) as (ready, copies):
        budget = budget_for(run_steps // copies, mean_length)
        first_rounds = list(_rounds(first, ready, copies, seed, budget))
    with _made_once(source, second, seed) as (ready, copies):
        second_rounds = _rounds(second, ready, copies, seed, replace(budget, usual=budget.most))
        pairs = list(zip(first_rounds, second_rounds, strict=False))
    return PairedReturns(
        first=np.ravel([ours.returns for ours, _ in pairs]),
        second=np.ravel([theirs.returns for _, theirs in pairs]),
        cut_off_at=budget.episode if any(one.is_open.any() for pair in pairs for one in pair) else None,
    )


class _OutOfSteps(Exception):
    pass


class _Round:
    """Observes the first episode of each copy of an environment, and ends the play after `limit` steps."""

    def __init__(self, copies: int, limit: int) -> None:
        self.returns, self.is_open = np.zeros(copies), np.ones(copies, bool)
        self.calls, self._limit = 0, limit

    def acting(self, envs: VecEnv, obs: Leaves, actions: Leaves, masks: np.ndarray | None, counts: np.ndarray) -> None:
        if self.calls >= self._limit:
            raise _OutOfSteps

    def stepped(self, step: VecStep) -> None:
        self.calls += 1
        self.returns += np.where(self.is_open, step.rewards, 0.0)
        for ending in step.endings:
            self.is_open[ending.env] = False


def _rounds(policy: Policy, source: EnvSource, copies: int, seed: int, budget: Budget) -> Iterator[_Round]:
    """Each is seeded anew. Left to run on, the generator would be drawn from differently under each policy."""
    calls = 0
    for episodes in range(0, MOST_EPISODES, copies):
        if calls >= budget.most or (calls >= budget.usual and episodes >= ENOUGH_EPISODES):
            return
        observer = _Round(copies, limit=min(budget.episode, budget.most - calls))
        try:
            evaluate_policy(policy, source, copies, seed + episodes, observer=observer)
        except _OutOfSteps:
            if observer.calls < budget.episode:
                return
        calls += observer.calls
        yield observer


@contextlib.contextmanager
def _made_once(source: EnvSource, policy: Policy, seed: int) -> Iterator[tuple[EnvSource, int]]:
    """The source as a ready environment, since making a simulator can cost more than an episode, and its copies."""
    if source.is_envpool:  # a pool takes its seed only when it is made
        yield source, 1
        return
    with contextlib.ExitStack() as stack:
        watched = stack.enter_context(guard_calls(source.name, source.timeout))
        env = source.target
        if not source.is_ready:
            with seeded_globals(seed):
                env = watched(_make)(replace(source, has_atari_steps=policy.spec.preprocessing.atari))
            stack.callback(watched(env.close))
        ready = replace(source, target=env, kwargs={}, registration=None)
        if isinstance(env, gym.Env):
            yield replace(ready, target=_WatchedEnv(env, source.name, watched), timeout=0), 1
        else:
            yield ready, env.num_envs


class _WatchedEnv(gym.Wrapper):
    """Under one timeout for all of its episodes. A process to watch each would cost as much as playing them."""

    def __init__(self, env: gym.Env, name: str, watched: CallGuard) -> None:
        super().__init__(env)
        self.__name__ = name
        self._reset, self._step = watched(env.reset), watched(env.step)
        if env.has_wrapper_attr("action_masks") and callable(masks := env.get_wrapper_attr("action_masks")):
            self.action_masks = watched(masks)

    def reset(self, **keywords: Any) -> Any:
        return self._reset(**keywords)

    def step(self, action: Any) -> Any:
        return self._step(action)
