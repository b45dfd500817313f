"""A goal environment's `compute_reward` and `compute_terminated`, checked on a few real steps and made to take batches.

In Gymnasium-Robotics' convention an observation is a Dict with an `achieved_goal` and a `desired_goal`, and both
functions take `(achieved_goal, desired_goal, info)`.
"""

import contextlib
import copy
import math
import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from offbeat.envs.layout import Layout, is_image
from offbeat.envs.masks import mask_reader
from offbeat.envs.sources import EnvSource, make_env, make_vec_env
from offbeat.envs.user_code import guard_calls
from offbeat.errors import InputError
from offbeat.policies.actions import ActionMap
from offbeat.policies.distributions import select_actions
from offbeat.seeds import seeded_globals

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
REWARD, TERMINATED = "compute_reward", "compute_terminated"
_PROBE_EPISODES, _PROBE_STEPS = 4, 6


@dataclass(frozen=True)
class GoalProbe:
    """What a few steps showed of a goal environment's functions."""

    takes_batches: dict[str, bool]
    """By the name of each function that it has."""
    info_keys: tuple[str, ...]
    """The numbers in `info` that the functions may read."""
    largest_reward: float
    """In size, among the real rewards and those for reaching the goal."""


@dataclass(frozen=True)
class GoalFunction:
    """`compute_reward` or `compute_terminated`, for batches."""

    function: Callable[..., Any]
    takes_batches: bool
    info_keys: tuple[str, ...]

    def __call__(self, achieved: np.ndarray, desired: np.ndarray, info: np.ndarray) -> np.ndarray:
        """A float for each row. `info` is (rows, info keys), with NaN for an absent key."""
        if self.takes_batches:
            # An array of dicts is what Stable-Baselines3 passes, and so what environments expect.
            result = np.asarray(self.function(achieved.copy(), desired.copy(), np.full(len(info), {})), float)
            return np.broadcast_to(result.ravel(), len(info))
        infos = [
            {key: value for key, value in zip(self.info_keys, row, strict=True) if not math.isnan(value)}
            for row in info.tolist()
        ]
        return _call_on_rows(self.function, achieved, desired, infos)


class _Step(NamedTuple):
    desired_before: np.ndarray
    achieved: np.ndarray
    desired: np.ndarray
    reward: float
    info: dict[str, Any]


class _Recorder(gym.Wrapper):
    """Keeps each step's goals, reward and whole `info`."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.steps: list[_Step] = []

    def reset(self, **kwargs: Any) -> Any:
        obs, info = self.env.reset(**kwargs)
        self._desired = np.array(obs[DESIRED])
        return obs, info

    def step(self, action: Any) -> Any:
        obs, reward, _, _, info = result = self.env.step(action)
        achieved, desired = np.array(obs[ACHIEVED]), np.array(obs[DESIRED])
        reward = np.asarray(reward, float).item()
        self.steps.append(_Step(self._desired, achieved, desired, reward, copy.copy(info or {})))
        self._desired = desired
        return result


class _WatchedInfo(dict[str, Any]):
    """An `info` that notes the keys that are looked up."""

    def __init__(self, info: dict[str, Any], read_keys: set[str]) -> None:
        super().__init__(info)
        self._read_keys = read_keys

    def __getitem__(self, key: str) -> Any:
        self._read_keys.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        self._read_keys.add(key)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (this is `get`)


def has_goals(obs: Layout) -> bool:
    return {(ACHIEVED,), (DESIRED,)} <= {leaf.path[:1] for leaf in obs.leaves}


def check_goal_space(obs: Layout, env_name: str) -> None:
    """Raise InputError unless the observation has an achieved goal that can stand in for its desired one."""
    keys = {leaf.path[0] for leaf in obs.leaves if leaf.path}
    if missing := [key for key in (ACHIEVED, DESIRED) if key not in keys]:
        raise InputError(
            f"her (--her) needs goals in the observation, but that of {env_name} has no {' and no '.join(missing)}: "
            f"it is {obs.space}. Make it a Dict with the keys {ACHIEVED} and {DESIRED}, or leave --her out."
        )
    goals = [leaf for leaf in obs.leaves if leaf.path[0] in (ACHIEVED, DESIRED)]
    forms = {(len(leaf.path), leaf.shape, leaf.is_continuous, *leaf.sizes, *leaf.starts) for leaf in goals}
    if len(goals) > 2 or len(forms) > 1 or len(goals[0].path) > 1 or any(map(is_image, goals)):
        raise InputError(
            f"her (--her) puts one goal in place of the other, so {ACHIEVED} and {DESIRED} must be arrays of the same "
            f"shape and kind, and no images. In {env_name} they are {goals[0].space} and {goals[-1].space}."
        )


def probe_goals(source: EnvSource) -> GoalProbe:
    """Take a few random steps. Raise InputError unless `compute_reward` gives their rewards from their goals."""
    with seeded_globals(0), _goal_env(source) as (env, functions):
        steps = _random_steps(env, source)
        # Only now, so that a function that reads the simulator's state instead of its arguments is found out.
        desired_before, achieved, desired, rewards = (np.array(column) for column in list(zip(*steps, strict=True))[:4])
        read_keys: set[str] = set()
        infos = [_WatchedInfo(step.info, read_keys) for step in steps]
        computed = [_call_on_rows(functions[REWARD], achieved, goals, infos) for goals in (desired, desired_before)]
        if problem := describe_wrong_reward(rewards, *computed):
            raise InputError(f"In {source.name}, {problem}")

        # Each step under its real goal, and then under the one that it achieved.
        pairs = np.concatenate([achieved, achieved]), np.concatenate([desired, achieved])
        results = {name: _call_on_rows(function, *pairs, 2 * infos) for name, function in functions.items()}
        if read_keys and np.array_equal(results[REWARD][: len(infos)], results[REWARD][len(infos) :]):
            raise InputError(
                f"In {source.name}, {REWARD} gives the same reward whatever the goal, so --her cannot change the goal. "
                f"It reads info[{min(read_keys)!r}]; compute success from {ACHIEVED} and {DESIRED} instead."
            )
        takes_batches = {
            name: not read_keys and _takes_batches(function, *pairs, results[name])
            for name, function in functions.items()
        }
    return GoalProbe(takes_batches, _numeric_keys(steps, read_keys), float(np.abs(results[REWARD]).max()))


@contextlib.contextmanager
def goal_functions(source: EnvSource, probe: GoalProbe) -> Iterator[dict[str, GoalFunction]]:
    """The functions, by name, of a copy of the environment that is kept for the length of the block."""
    with _goal_env(source) as (_, functions):
        yield {name: GoalFunction(functions[name], probe.takes_batches[name], probe.info_keys) for name in functions}


def describe_wrong_reward(rewards: np.ndarray, computed: np.ndarray, computed_before: np.ndarray) -> str | None:
    """Describe the first real reward that `compute_reward` gives neither for the goal after its step nor before it."""
    tolerance = 1e-4 * np.abs(rewards).max(initial=0) + 1e-6  # a simulator may know its goals to more digits
    is_right = (np.abs(computed - rewards) <= tolerance) | (np.abs(computed_before - rewards) <= tolerance)
    if is_right.all():
        return None
    row = is_right.argmin()
    return (
        f"{REWARD} does not reproduce the real rewards: it gives {computed[row]:.6g} for a step whose reward was "
        f"{rewards[row]:.6g}. --her needs the reward to follow from {ACHIEVED}, {DESIRED} and info alone. Check for "
        "a wrapper that changes rewards or goals, and for terms that only step() adds."
    )


@contextlib.contextmanager
def _goal_env(source: EnvSource) -> Iterator[tuple[gym.Env, dict[str, Callable[..., Any]]]]:
    """Yield one copy of the environment, and those of the two functions that it has, under the source's timeout."""
    with guard_calls(source.name, source.timeout) as guard:
        env = None if source.is_envpool else guard(make_env)(source)
        try:
            if not isinstance(env, gym.Env):
                raise InputError(
                    f"her (--her) calls an environment's {REWARD}, but {source.name} is a vector environment. Give "
                    "the id or the factory of a single one."
                )
            if not env.has_wrapper_attr(REWARD):
                raise InputError(
                    f"her (--her) needs a method {REWARD}({ACHIEVED}, {DESIRED}, info), but {source.name} has none."
                )
            names = filter(env.has_wrapper_attr, (REWARD, TERMINATED))
            yield env, {name: guard(env.get_wrapper_attr(name)) for name in names}
        finally:
            if env is not None and not source.is_instance:
                guard(env.close)()


def _random_steps(env: gym.Env, source: EnvSource) -> list[_Step]:
    recorder, rng = _Recorder(env), np.random.default_rng(0)
    source = replace(source, target=recorder, kwargs={}, max_episode_steps=None)
    for seed in range(_PROBE_EPISODES):
        with contextlib.closing(make_vec_env(source, count=1, seed=seed)) as envs:
            obs, layout = envs.reset(), envs.action_layout
            read_masks, action_map = mask_reader(envs, source.name), ActionMap(layout)
            for _ in range(_PROBE_STEPS):
                outputs, masks = np.zeros((1, layout.width)), read_masks(obs) if read_masks else None
                raw_actions = select_actions(layout, outputs, np.zeros(layout.n_continuous), masks, rng)
                obs = envs.step(action_map.to_env(raw_actions)).obs
    return recorder.steps


def _call_on_rows(function: Callable[..., Any], achieved: np.ndarray, desired: np.ndarray, infos: Any) -> np.ndarray:
    results = map(function, achieved.copy(), desired.copy(), infos)
    return np.array([np.asarray(result, float).item() for result in results])


def _takes_batches(
    function: Callable[..., Any], achieved: np.ndarray, desired: np.ndarray, expected: np.ndarray
) -> bool:
    """Whether one call gives what a call for each row gave. Many functions return a wrong number, and no error."""
    try:
        result = GoalFunction(function, True, ())(achieved, desired, np.empty((len(achieved), 0)))
    except Exception:  # it is the user's code, and was not written for batches
        return False
    return np.allclose(result, expected, rtol=1e-5, atol=1e-8)


def _numeric_keys(steps: list[_Step], read_keys: set[str]) -> tuple[str, ...]:
    """If any key is read, every number in `info`, since a branch that the steps missed may read another."""
    if not read_keys:
        return ()
    is_number: dict[str, bool] = dict.fromkeys(read_keys, True)
    for step in steps:
        for key, value in step.info.items():
            is_number[key] = is_number.get(key, True) and isinstance(value, numbers.Real | np.bool_)
    if other := next((key for key in sorted(read_keys) if not is_number[key]), None):
        raise InputError(f"{REWARD} reads info[{other!r}], but --her keeps only single numbers of info. Split it up.")
    return tuple(sorted(key for key in is_number if is_number[key] and isinstance(key, str)))
