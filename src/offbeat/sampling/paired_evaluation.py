"""Evaluating two policies on the same environment seeds, within a step budget that grows with the run."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
import numpy as np

from offbeat.envs.sources import EnvSource, make_env
from offbeat.envs.user_code import guard_calls
from offbeat.envs.vec_env import MASK_METHOD, VecStep
from offbeat.policies.policy import Policy
from offbeat.sampling.evaluation import evaluate_policy
from offbeat.seeds import seeded_globals
from offbeat.timeouts import CallGuard

MAX_EPISODES = 100
ENOUGH_EPISODES = 20
MIN_EPISODE_LIMIT = 1000
MAX_STEPS_FOR_A_SHORT_RUN = 10_000


@dataclass(frozen=True)
class PairedReturns:
    """The returns of two policies. Episodes at the same index began from the same seed."""

    first: np.ndarray
    second: np.ndarray
    cut_off_at: int | None
    """The length at which episodes were cut off, if any was."""


@dataclass(frozen=True)
class _StepBudget:
    """How many calls of `step` one policy may make. A vector environment steps all its copies in one call."""

    soft_limit: int
    """Exceeded only to reach `ENOUGH_EPISODES`."""
    hard_limit: int
    episode_limit: int


def paired_returns(
    first: Policy, second: Policy, source: EnvSource, seed: int, run_steps: int, mean_length: float
) -> PairedReturns:
    """Evaluate both policies, starting episode i from the seed `seed + i`.

    The run's `run_steps`, and the `mean_length` of its latest episodes, set the budget.
    """
    with _reusable_env(source, first, seed) as (instance, n_envs):
        budget = _step_budget(run_steps // n_envs, mean_length)
        first_batches = list(_run_episode_batches(first, instance, n_envs, seed, budget))
    with _reusable_env(source, second, seed) as (instance, n_envs):
        # The second policy may use the hard limit to match the first one's episodes. `zip` stops it there.
        second_budget = replace(budget, soft_limit=budget.hard_limit)
        second_batches = _run_episode_batches(second, instance, n_envs, seed, second_budget)
        pairs = list(zip(first_batches, second_batches, strict=False))

    was_cut_off = any(batch.is_running.any() for pair in pairs for batch in pair)
    return PairedReturns(
        first=np.ravel([batch.returns for batch, _ in pairs]),
        second=np.ravel([batch.returns for _, batch in pairs]),
        cut_off_at=budget.episode_limit if was_cut_off else None,
    )


def _step_budget(run_step_calls: int, mean_length: float) -> _StepBudget:
    """Allow a quarter of the run's steps. A short run may use twice its length, or it could compare nothing."""
    soft_limit = run_step_calls // 4
    hard_limit = max(soft_limit, min(2 * run_step_calls, MAX_STEPS_FOR_A_SHORT_RUN))
    # The start of an episode says little about its return, so only a very long one is cut off.
    episode_limit = max(MIN_EPISODE_LIMIT, hard_limit // 10, round(2 * mean_length))
    return _StepBudget(soft_limit, hard_limit, episode_limit)


class _OutOfSteps(Exception):
    pass


class _EpisodeBatch:
    """An `Observer` that sums the rewards of each environment's first episode, for at most `max_steps` steps."""

    def __init__(self, n_envs: int, max_steps: int) -> None:
        self.returns = np.zeros(n_envs)
        self.is_running = np.ones(n_envs, bool)
        self.steps = 0
        self._max_steps = max_steps

    def before_step(self, *_: object) -> None:
        if self.steps >= self._max_steps:
            raise _OutOfSteps

    def after_step(self, step: VecStep) -> None:
        self.steps += 1
        self.returns += np.where(self.is_running, step.rewards, 0.0)
        for end in step.episode_ends:
            self.is_running[end.env] = False


def _run_episode_batches(
    policy: Policy, source: EnvSource, n_envs: int, seed: int, budget: _StepBudget
) -> Iterator[_EpisodeBatch]:
    """Run one episode in each environment, again and again until the budget is spent.

    Each batch is seeded afresh. Otherwise two policies, which use different amounts of randomness, would drift apart.
    """
    steps = 0
    for episodes in range(0, MAX_EPISODES, n_envs):
        if steps >= budget.hard_limit or (steps >= budget.soft_limit and episodes >= ENOUGH_EPISODES):
            return
        batch = _EpisodeBatch(n_envs, max_steps=min(budget.episode_limit, budget.hard_limit - steps))
        try:
            evaluate_policy(policy, source, n_envs, seed + episodes, observer=batch)
        except _OutOfSteps:
            if batch.steps < budget.episode_limit:
                return
        steps += batch.steps
        yield batch


@contextlib.contextmanager
def _reusable_env(source: EnvSource, policy: Policy, seed: int) -> Iterator[tuple[EnvSource, int]]:
    """Yield the source as an instance, and its number of copies. Making a simulator can cost more than an episode."""
    if source.is_envpool:  # a pool takes its seed only when it is made
        yield source, 1
        return

    with contextlib.ExitStack() as stack:
        guard = stack.enter_context(guard_calls(source.name, source.timeout))
        env = source.target
        if not source.is_instance:
            with seeded_globals(seed):
                env = guard(make_env)(replace(source, use_atari_wrapper=policy.spec.preprocessing.atari))
            stack.callback(guard(env.close))

        instance = replace(source, target=env, kwargs={}, registration=None)
        if isinstance(env, gym.Env):
            yield replace(instance, target=_GuardedEnv(env, source.name, guard), timeout=0), 1
        else:
            yield instance, env.num_envs


class _GuardedEnv(gym.Wrapper):
    """Keeps one timeout guard for all episodes. Starting a guard's process for each would cost as much as they do."""

    def __init__(self, env: gym.Env, name: str, guard: CallGuard) -> None:
        super().__init__(env)
        self.__name__ = name
        self._reset, self._step = guard(env.reset), guard(env.step)
        if env.has_wrapper_attr(MASK_METHOD) and callable(method := env.get_wrapper_attr(MASK_METHOD)):
            self.action_masks = guard(method)

    def reset(self, **kwargs: Any) -> Any:
        return self._reset(**kwargs)

    def step(self, action: Any) -> Any:
        return self._step(action)
