"""A `gymnasium.vector.VectorEnv` or an envpool as a `VecEnv`."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import TransformObservation

from offbeat.envs import vector_info
from offbeat.envs.arrays import ArrayKind, array_kind, from_numpy, keep_steps_during_resets, to_numpy
from offbeat.envs.calls import EnvCall
from offbeat.envs.layout import Leaves, make_layout
from offbeat.envs.readings import (
    call_if_callable,
    describe_lossy_cast,
    read_success,
    render_frame,
    store_leaf,
)
from offbeat.envs.vec_env import MASK_KEY, MASK_METHOD, NO_EPISODE_ENDS, EpisodeEnds, InvalidEnvValue, VecStep
from offbeat.errors import InputError


class VectorEnvAdapter:
    """Steps a Gymnasium vector environment, in any of its three autoreset modes, or an envpool.

    One that computes in torch or JAX gets its own kind of arrays, and what it returns is converted to NumPy.
    """

    def __init__(
        self, name: str, envs: VectorEnv, info_keys: tuple[str, ...], *, closes_envs: bool, seed: int | None
    ) -> None:
        if getattr(envs.unwrapped, "is_async", False):
            raise async_envpool_error(name)
        self.count, self.agents = envs.num_envs, 1
        self.obs_layout = make_layout(envs.single_observation_space, "observation")
        self.action_layout = make_layout(envs.single_action_space, "action")
        self._name, self._envs, self._info_keys = name, envs, info_keys
        self._closes_envs, self._seed = closes_envs, seed
        self.mode = _autoreset_mode(envs)
        self.arrays: ArrayKind | None = None
        """Known after a reset."""
        self.critic_keys: tuple[str, ...] = getattr(envs, "critic_keys", ())
        keep_steps_during_resets(envs)

        self._pending_resets: list[int] = []
        self._previous_obs: Leaves = []
        self._latest_infos: list[Any] = []
        self.may_have_info_mask = self.reads_final_masks = False
        self._has_unfinished_call = False

        # In same-step mode Gymnasium resets before it copies the final observation, so a simulator that reuses its
        # buffer would overwrite it. Sub-environments in this process are wrapped in place, to copy first.
        self._wrapped_sub_envs: list[Any] = []
        if self.mode is AutoresetMode.SAME_STEP and isinstance(envs.unwrapped, SyncVectorEnv):
            self._wrapped_sub_envs = envs.unwrapped.envs
            self._wrapped_sub_envs[:] = [TransformObservation(env, copy.deepcopy, None) for env in envs.unwrapped.envs]

    def reset(self) -> Leaves:
        self._pending_resets = []
        obs, info = self.raw_reset()
        if self.arrays is not None:
            obs, info = to_numpy((obs, info))
        self._keep_info(info)
        self.obs_layout.split_checked(obs, batched=True)
        return self._keep_obs(self._split_obs(obs))

    def step(self, actions: Leaves) -> VecStep:
        if self.arrays is None:
            result = self.raw_step(actions)
        else:
            result = to_numpy(self.raw_step([from_numpy(leaf, self.arrays) for leaf in actions]))
        obs, rewards, terminated, truncated, info = result
        leaves = self._split_obs(obs)
        rewards = self._as_vector("reward", rewards)
        terminated = self._as_vector("terminated", terminated)
        truncated = self._as_vector("truncated", truncated)

        idle = self._pending_resets
        done = np.logical_or(terminated, truncated)
        done[idle] = False
        ended = done.nonzero()[0]
        ends = self._episode_ends(ended, terminated, truncated, leaves, info) if len(ended) else NO_EPISODE_ENDS

        self._keep_info(info)
        info_values = None
        if self._info_keys:
            info_values = np.stack([vector_info.numbers(info, key, self.count) for key in self._info_keys], axis=1)

        if self.mode is AutoresetMode.NEXT_STEP:
            self._pending_resets = ended.tolist()
        elif self.mode is AutoresetMode.DISABLED and len(ended):
            rewards = np.array(rewards)  # the reset may overwrite them
            obs, reset_info = to_numpy(self.raw_reset(done if self.arrays is None else from_numpy(done, self.arrays)))
            leaves = self._split_obs(obs)
            self._keep_info(reset_info)
            self._latest_infos = [reset_info if is_done else info for is_done in done]
        return VecStep(self._keep_obs(leaves), rewards, ends, idle, info_values)

    def raw_reset(self, mask: Any = None) -> tuple[Any, Any]:
        """The environment's own result of resetting every copy, or those that `mask` flags."""
        if mask is not None:
            return self._call(self._envs.reset, options={"reset_mask": mask})
        obs, info = self._call(self._envs.reset, seed=self._seed)
        with contextlib.suppress(LookupError, TypeError):  # a malformed observation is reported with its space
            self.arrays = array_kind(self.obs_layout.split(obs)[0])
        return obs, info

    def raw_step(self, actions: list[Any]) -> tuple[Any, ...]:
        """The environment's own result, for an array of its own kind at each leaf of the action."""
        result = self._call(self._envs.step, self.action_layout.join(actions))
        if self.mode is AutoresetMode.NEXT_STEP and vector_info.final_observations(result[-1]) is not None:
            self.mode = AutoresetMode.SAME_STEP  # it has reset already, though it did not declare that it would
        return result

    def masks_from_info(self) -> Sequence[Any]:
        shares_one_info = self.mode is not AutoresetMode.DISABLED
        if shares_one_info and MASK_KEY not in (self._latest_infos[0] or {}):
            return [None] * self.count
        return [
            info[MASK_KEY][index] if vector_info.has_key(info or {}, MASK_KEY, index) else None
            for index, info in enumerate(self._latest_infos)
        ]

    def masks_from_method(self) -> Sequence[Any] | None:
        unwrapped = self._envs.unwrapped
        for envs in (self._envs, unwrapped):
            if hasattr(envs, MASK_METHOD):
                return call_if_callable(getattr(envs, MASK_METHOD))
        # Look before calling, since an error inside `call` kills an AsyncVectorEnv's process.
        if hasattr(unwrapped, "call") and all(unwrapped.call("has_wrapper_attr", MASK_METHOD)):
            return unwrapped.call(MASK_METHOD)
        return None

    def pending_resets(self) -> Sequence[int]:
        return self._pending_resets

    def apply(self, call: EnvCall) -> list[Any]:
        """A vector environment without copies of its own, such as one written in NumPy, is the only copy."""
        envs: Any = self._envs.unwrapped
        if not (hasattr(envs, "call") and all(envs.call("has_wrapper_attr", call.name))):
            return [call.apply(self._envs)]
        if call.kind == "set":
            envs.set_attr(call.name, [*call.args] * self.count)
            return [None] * self.count
        return list(envs.get_attr(call.name) if call.kind == "get" else envs.call(call.name, *call.args, **call.kwargs))

    def render(self) -> tuple[Any, float]:
        frames, fps = render_frame(self._envs)
        return None if frames is None else frames[0], fps

    def close(self) -> None:
        self._wrapped_sub_envs[:] = [wrapper.env for wrapper in self._wrapped_sub_envs]
        if not self._closes_envs:
            return
        if self._has_unfinished_call and isinstance(self._envs.unwrapped, AsyncVectorEnv):
            self._envs.close(terminate=True)  # a plain close would wait for that call
        else:
            self._envs.close()

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a method of the vector environment, and remember if a timeout or an error cut it short."""
        self._has_unfinished_call = True
        result = method(*args, **kwargs)
        self._has_unfinished_call = False
        return result

    def _split_obs(self, obs: Any) -> Leaves:
        """The leaves of a batch of observations, checked against their shapes and integer dtypes."""
        leaves = []
        for leaf, value in zip(self.obs_layout.leaves, self.obs_layout.split(obs), strict=True):
            array, shape = np.asarray(value), (self.count, *leaf.shape)
            if array.shape != shape:
                if leaf.shape != (1,) or array.shape != (self.count,):
                    raise self._shape_error(leaf.name, array.shape, shape)
                array = array[:, None]

            if array.dtype != leaf.dtype and leaf.dtype.kind != "f":
                with np.errstate(invalid="ignore"):
                    changed_by_cast = np.argwhere(array.astype(leaf.dtype) != array)
                if len(changed_by_cast):
                    index = int(changed_by_cast[0, 0])
                    raise InvalidEnvValue(index, describe_lossy_cast(leaf, array[index]), self._name)
            leaves.append(array)
        return leaves

    def _as_vector(self, name: str, values: Any) -> np.ndarray:
        """Rewards or end flags, with shape (envs,)."""
        array = np.asarray(values)
        if array.size != self.count:
            raise self._shape_error(name, array.shape, (self.count,))
        return array.reshape(self.count)

    def _shape_error(self, name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> InvalidEnvValue:
        return InvalidEnvValue(0, f"the batch of {name} has shape {shape}, not {expected}", self._name)

    def _keep_info(self, info: Any) -> None:
        self._latest_infos = [info] * self.count
        self.may_have_info_mask = self.may_have_info_mask or MASK_KEY in (info or {})

    def _keep_obs(self, obs: Leaves) -> Leaves:
        if self.mode is AutoresetMode.SAME_STEP:
            self._previous_obs = [leaf.copy() for leaf in obs]
        return obs

    def _episode_ends(
        self, ended: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, obs: Leaves, info: Any
    ) -> EpisodeEnds:
        success = np.full(self.count, read_success(lambda info, key: vector_info.numbers(info, key, self.count), info))
        masks = [None] * len(ended)
        if self.reads_final_masks:
            masks = [copy.deepcopy(self._final_mask(index, info, terminated[index])) for index in ended]
        flags = terminated[ended].astype(bool), truncated[ended].astype(bool)
        return EpisodeEnds(ended, *flags, self._final_obs(ended, obs, info), success[ended], masks)

    def _final_obs(self, ended: np.ndarray, obs: Leaves, info: Any) -> Leaves:
        """Where a simulator has reset and gives none, the observation before the step stands in, as in rsl_rl."""
        given = vector_info.final_observations(info)
        is_one_by_one = isinstance(given, list) or getattr(given, "dtype", None) == np.dtype(object)
        if self.mode is not AutoresetMode.SAME_STEP or not is_one_by_one:
            if self.mode is AutoresetMode.SAME_STEP:
                obs = self._previous_obs if given is None else self._split_obs(given)
            return [values[ended].astype(leaf.dtype) for leaf, values in zip(self.obs_layout.leaves, obs, strict=True)]

        final_obs = self.obs_layout.zeros(len(ended))
        for row, index in enumerate(ended.tolist()):
            values = self.obs_layout.split(to_numpy(given[index]))
            try:
                for leaf, batch, value in zip(self.obs_layout.leaves, final_obs, values, strict=True):
                    store_leaf(leaf, batch, row, value)
            except InputError as error:
                raise InvalidEnvValue(index, f"the final {error}", self._name) from None
        return final_obs

    def _final_mask(self, index: int, info: Any, terminated: bool) -> Any:
        has_reset = self.mode is AutoresetMode.SAME_STEP
        final_info = (info or {}).get("final_info", {}) if has_reset else info or {}
        if vector_info.has_key(final_info, MASK_KEY, index):
            return final_info[MASK_KEY][index]
        masks = None if has_reset or terminated else self.masks_from_method()
        return None if masks is None else masks[index]


def async_envpool_error(name: str) -> InputError:
    return InputError(
        f"{name} is an asynchronous envpool: a step returns only the copies that are ready, where every copy is "
        "needed. Leave batch_size out."
    )


def _autoreset_mode(envs: Any) -> AutoresetMode:
    # Gymnasium 1.1 to 1.3 share `metadata` between instances of a class, so the attribute takes precedence.
    for candidate in (envs, envs.unwrapped):
        if getattr(candidate, "autoreset_mode", None) is not None:
            return AutoresetMode(candidate.autoreset_mode)
    return AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
