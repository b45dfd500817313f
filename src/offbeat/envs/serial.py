"""A list of `gymnasium.Env` as a `VecEnv`."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from offbeat.envs.calls import EnvCall
from offbeat.envs.layout import Leaves, make_layout
from offbeat.envs.readings import (
    call_if_callable,
    info_number,
    read_success,
    render_frame,
    store_observation,
)
from offbeat.envs.vec_env import MASK_KEY, MASK_METHOD, EpisodeEnd, EpisodeEnds, VecStep
from offbeat.errors import InputError

# A malformed observation within this many steps means that the declared space is wrong, so it counts as bad input.
_STRICTLY_CHECKED_STEPS = 8


class EnvCopies:
    """The part of a `VecEnv` that holds copies of an environment in this process."""

    def __init__(self, envs: list[Any], *, closes_envs: bool) -> None:
        self._envs, self._closes_envs = envs, closes_envs

    def apply(self, call: EnvCall) -> list[Any]:
        return list(map(call.apply, self._envs))

    def render(self) -> tuple[Any, float]:
        return render_frame(self._envs[0])

    def close(self) -> None:
        if self._closes_envs:
            for env in self._envs:
                env.close()


class SerialVecEnv(EnvCopies):
    """Steps a list of environments one after another, and resets each within the step that ends its episode."""

    def __init__(
        self,
        name: str,
        envs: list[gym.Env],
        info_keys: tuple[str, ...],
        *,
        closes_envs: bool,
        seed: int,
        has_played: bool = False,
    ) -> None:
        self.count, self.agents = len(envs), 1
        self.obs_layout = make_layout(envs[0].observation_space, "observation")
        self.action_layout = make_layout(envs[0].action_space, "action")
        super().__init__(envs, closes_envs=closes_envs)
        self._name, self._info_keys = name, info_keys
        self._seed = seed

        self._obs = self.obs_layout.zeros(self.count)
        self._rewards = np.zeros(self.count)
        self._info_values = np.zeros((self.count, len(info_keys))) if info_keys else None
        self._latest_infos: list[Any] = [None] * self.count
        self.may_have_info_mask = self.reads_final_masks = False
        self._steps = _STRICTLY_CHECKED_STEPS if has_played else 0

    def reset(self) -> Leaves:
        for index, env in enumerate(self._envs):
            seed = self._seed + index
            env.observation_space.seed(seed)  # a simulator may sample its spaces
            env.action_space.seed(seed)
            result = env.reset(seed=seed) if _reset_takes_seed(env.unwrapped) else None
            if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping | None)):
                raise InputError(
                    "The environment needs Gymnasium's reset(self, *, seed=None, options=None), which must "
                    "return (observation, info)."
                )
            self._store(index, *result)
        return self._obs

    def step(self, actions: Leaves) -> VecStep:
        episode_ends = []
        self._steps += 1
        for index, action in enumerate(self.action_layout.unbatch(actions)):
            env = self._envs[index]
            result = env.step(action)
            try:
                obs, self._rewards[index], terminated, truncated, info = result
            except (TypeError, ValueError):
                obs, self._rewards[index], terminated, truncated, info = _with_scalar_reward(result)
            self._store(index, obs, info)
            if self._info_values is not None:
                self._info_values[index] = [info_number(info, key) for key in self._info_keys]

            if terminated or truncated:
                final_obs = [leaf[index : index + 1].copy() for leaf in self._obs]
                success = read_success(info_number, info)
                mask = self._final_mask(env, info, terminated) if self.reads_final_masks else None
                episode_ends.append(EpisodeEnd(index, bool(terminated), bool(truncated), final_obs, success, mask))
                self._store(index, *env.reset())
        return VecStep(self._obs, self._rewards, EpisodeEnds.of(episode_ends), (), self._info_values)

    def masks_from_info(self) -> Sequence[Any]:
        return [info.get(MASK_KEY) if info else None for info in self._latest_infos]

    def masks_from_method(self) -> Sequence[Any] | None:
        if not self._envs[0].has_wrapper_attr(MASK_METHOD):
            return None
        return [call_if_callable(env.get_wrapper_attr(MASK_METHOD)) for env in self._envs]

    def pending_resets(self) -> Sequence[int]:
        return ()

    def _final_mask(self, env: gym.Env, info: Any, terminated: bool) -> Any:
        mask = info.get(MASK_KEY) if info else None
        if mask is None and not terminated and env.has_wrapper_attr(MASK_METHOD):
            mask = call_if_callable(env.get_wrapper_attr(MASK_METHOD))
        return copy.deepcopy(mask)  # the reset may overwrite it

    def _store(self, index: int, obs: Any, info: Any) -> None:
        """Copy an observation into the batch at once, since the environment may reuse its buffer."""
        self._latest_infos[index] = info
        if info and MASK_KEY in info:
            self.may_have_info_mask = True
        if self._steps < _STRICTLY_CHECKED_STEPS:
            self.obs_layout.check_fits_space(obs)
        store_observation(self.obs_layout, self._obs, index, obs, self._name)


def _with_scalar_reward(step_result: Any) -> tuple[Any, float, Any, Any, Any]:
    """Unwrap a reward that came in an array. Any other malformed result of `step` raises InputError."""
    try:
        obs, reward, terminated, truncated, info = step_result
        return obs, np.float64(np.asarray(reward).item()), terminated, truncated, info
    except (TypeError, ValueError):
        raise InputError(
            "The environment's step() must return (observation, reward, terminated, truncated, info), "
            f"with one number for the reward, but returned {step_result!r:.200}."
        ) from None


def _reset_takes_seed(env: gym.Env) -> bool:
    parameters = inspect.signature(env.reset).parameters.values()
    return any(parameter.name == "seed" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
