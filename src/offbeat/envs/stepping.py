"""Every reset convention, turned into one kind of step."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import TransformObservation

from offbeat.envs.layout import Layout, Leaf, Leaves, make_layout
from offbeat.errors import InputError, RunError, notify

# An observation of the wrong form this early is a mistake in the simulator's spaces, and so is bad input.
_FIRST_STEPS = 8
MASK_KEY, _MASK_METHOD = "action_mask", "action_masks"
ASYNCHRONOUS_POOL = (
    "is an asynchronous envpool: a step returns only the copies that are ready, where every copy is needed. "
    "Leave batch_size out."
)


class InvalidEnvValue(RunError):
    """A value from environment number `env` that no learner could use. A caller that knows more says where."""

    def __init__(self, env: int, what: str, env_name: str = "The simulator") -> None:
        super().__init__(f"{env_name} returned an unusable value: {what}, in environment {env}.")
        self.env, self.what = env, what


class Ending(NamedTuple):
    env: int
    terminated: bool
    truncated: bool
    final_obs: Leaves
    """A copy of the episode's true last observation, with a batch axis of 1."""
    success: float
    """`info["is_success"]`, or NaN."""


class VecStep(NamedTuple):
    """What N environments answered. The arrays are only good until the next step."""

    obs: Leaves
    """What to act on next."""
    rewards: np.ndarray
    endings: list[Ending]
    idle: Sequence[int]
    """The environments that ignored their action and reset instead. Their rows are no transitions."""
    info: np.ndarray | None
    """(N, info keys), NaN where a key is absent."""


class VecEnv(Protocol):
    count: int
    obs_layout: Layout
    action_layout: Layout

    def reset(self) -> Leaves: ...
    def step(self, actions: Leaves) -> VecStep: ...
    def masks_in_info(self) -> Sequence[Any]:
        """Each environment's action mask for its next step, as it gave it, or None."""

    def masks_by_method(self) -> Sequence[Any] | None:
        """What each environment's `action_masks()` returns, or None if there is no such method."""

    def resetting(self) -> Sequence[int]:
        """The environments that will be idle in the next step."""

    def render(self) -> tuple[Any, float]:
        """The first environment's frame, and frames a second."""

    def close(self) -> None: ...


class SingleEnvs:
    """Plain environments stepped in turn, each reset within the step that ends it."""

    def __init__(self, name: str, envs: list[gym.Env], info_keys: tuple[str, ...], *, owned: bool, seed: int) -> None:
        self.count, self._name = len(envs), name
        self.obs_layout = make_layout(envs[0].observation_space, "observation")
        self.action_layout = make_layout(envs[0].action_space, "action")
        self._envs, self._info_keys, self._owned, self._seed = envs, info_keys, owned, seed
        self._obs = self.obs_layout.zeros(self.count)
        self._rewards = np.zeros(self.count)
        self._info = np.zeros((self.count, len(info_keys))) if info_keys else None
        self._steps = 0
        self._latest_infos: list[Any] = [None] * self.count
        self._is_tree = bool(self.obs_layout.leaves[0].path)
        self._first_leaf = self.obs_layout.leaves[0]

    def reset(self) -> Leaves:
        for index, env in enumerate(self._envs):
            seed = self._seed + index
            env.observation_space.seed(seed)  # a simulator may sample its own spaces
            env.action_space.seed(seed)
            if not _takes_seed(env.unwrapped) or not _is_pair(answer := env.reset(seed=seed)):
                raise InputError(
                    "The environment needs Gymnasium's reset(self, *, seed=None, options=None), which must "
                    "return (observation, info)."
                )
            self._store(index, *answer)
        return self._obs

    def step(self, actions: Leaves) -> VecStep:
        endings = []
        self._steps += 1
        for index, action in enumerate(self.action_layout.unbatch(actions)):
            env = self._envs[index]
            answer = env.step(action)
            try:
                obs, self._rewards[index], terminated, truncated, info = answer
            except (TypeError, ValueError):
                terminated, truncated, obs, info = self._unusual_answer(index, answer)
            self._store(index, obs, info)
            if self._info is not None:
                self._info[index] = [_number(info, key) for key in self._info_keys]
            if terminated or truncated:
                final_obs = [leaf[index : index + 1].copy() for leaf in self._obs]
                success = _success(_number, info)
                endings.append(Ending(index, bool(terminated), bool(truncated), final_obs, success))
                self._store(index, *env.reset())
        return VecStep(self._obs, self._rewards, endings, (), self._info)

    def masks_in_info(self) -> Sequence[Any]:
        return [info.get(MASK_KEY) if info else None for info in self._latest_infos]

    def masks_by_method(self) -> Sequence[Any] | None:
        if not self._envs[0].has_wrapper_attr(_MASK_METHOD):
            return None
        return [_called(env.get_wrapper_attr(_MASK_METHOD)) for env in self._envs]

    def resetting(self) -> Sequence[int]:
        return ()

    def render(self) -> tuple[Any, float]:
        return _render(self._envs[0])

    def close(self) -> None:
        for env in self._envs if self._owned else ():
            env.close()

    def _store(self, index: int, obs: Any, info: Any) -> None:
        """Copy at once, since an environment may reuse its buffer."""
        self._latest_infos[index] = info
        if self._steps < _FIRST_STEPS:
            self.obs_layout.check_storable(obs)
        try:
            if self._is_tree:
                values = self.obs_layout.split(obs)
                for leaf, stored, value in zip(self.obs_layout.leaves, self._obs, values, strict=True):
                    _store_leaf(leaf, stored, index, value)
            else:
                _store_leaf(self._first_leaf, self._obs[0], index, obs)
        except InputError as error:
            raise InvalidEnvValue(index, str(error), self._name) from None
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            what = f"the observation {obs!r:.200} does not fit {self.obs_layout.space} ({error!r})"
            raise InvalidEnvValue(index, what, self._name) from error

    def _unusual_answer(self, index: int, answer: Any) -> tuple[Any, Any, Any, Any]:
        """Accept a reward wrapped in an array, and explain anything else."""
        try:
            obs, reward, terminated, truncated, info = answer
            self._rewards[index] = np.asarray(reward).item()
        except (TypeError, ValueError):
            raise InputError(
                "The environment's step() must return (observation, reward, terminated, truncated, info), "
                f"with one number for the reward, but returned {answer!r:.200}."
            ) from None
        return terminated, truncated, obs, info


class VectorEnvs:
    """A Gymnasium vector environment in any of its three reset modes, or an envpool."""

    def __init__(
        self, name: str, envs: VectorEnv, info_keys: tuple[str, ...], *, owned: bool, seed: int | None
    ) -> None:
        if getattr(envs.unwrapped, "is_async", False):
            raise InputError(f"{name} {ASYNCHRONOUS_POOL}")
        self.count, self._name = envs.num_envs, name
        self.obs_layout = make_layout(envs.single_observation_space, "observation")
        self.action_layout = make_layout(envs.single_action_space, "action")
        self._envs, self._info_keys, self._owned, self._seed = envs, info_keys, owned, seed
        self._mode = _reset_mode(envs)
        self._resetting: list[int] = []
        self._is_in_a_call = False
        self._latest_infos: list[Any] = []
        # In same-step mode Gymnasium resets before it copies the final observation, so a simulator that
        # reuses its buffer would overwrite it. Members in this process can be made to copy first.
        is_exposed = self._mode is AutoresetMode.SAME_STEP and isinstance(envs.unwrapped, SyncVectorEnv)
        self._members: list[Any] = getattr(envs.unwrapped, "envs", []) if is_exposed else []
        self._members[:] = [TransformObservation(member, copy.deepcopy, None) for member in self._members]

    def reset(self) -> Leaves:
        self._resetting = []
        obs, info = self._called(self._envs.reset, seed=self._seed)
        self._latest_infos = [info] * self.count
        self.obs_layout.split_checked(obs, batched=True)
        return self._leaves(obs)

    def step(self, actions: Leaves) -> VecStep:
        obs, rewards, terminated, truncated, info = self._called(self._envs.step, self.action_layout.join(actions))
        idle, leaves = self._resetting, self._leaves(obs)
        rewards = self._column("reward", rewards)
        terminated, truncated = self._column("terminated", terminated), self._column("truncated", truncated)
        done = np.logical_or(terminated, truncated)
        ended = [index for index in done.nonzero()[0].tolist() if index not in idle]
        endings = [
            Ending(index, bool(terminated[index]), bool(truncated[index]), *self._last_of(index, leaves, info))
            for index in ended
        ]
        values, self._latest_infos = None, [info] * self.count
        if self._info_keys:
            values = np.array([[_entry(info, key, i) for key in self._info_keys] for i in range(self.count)])
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = ended
        elif self._mode is AutoresetMode.DISABLED and ended:
            rewards = np.array(rewards)
            obs, fresh = self._called(self._envs.reset, options={"reset_mask": done})
            leaves, self._latest_infos = self._leaves(obs), [fresh if is_done else info for is_done in done]
        return VecStep(leaves, rewards, endings, idle, values)

    def masks_in_info(self) -> Sequence[Any]:
        if self._mode is not AutoresetMode.DISABLED and MASK_KEY not in (self._latest_infos[0] or {}):
            return [None] * self.count  # they all share one info
        return [
            info[MASK_KEY][index] if _has_entry(info or {}, MASK_KEY, index) else None
            for index, info in enumerate(self._latest_infos)
        ]

    def masks_by_method(self) -> Sequence[Any] | None:
        base: Any = self._envs.unwrapped
        if holder := next((own for own in (self._envs, base) if hasattr(own, _MASK_METHOD)), None):
            return _called(getattr(holder, _MASK_METHOD))
        # Asked first, since an error in `call` ends an asynchronous environment's process.
        has_method = hasattr(base, "call") and all(base.call("has_wrapper_attr", _MASK_METHOD))
        return base.call(_MASK_METHOD) if has_method else None

    def resetting(self) -> Sequence[int]:
        return self._resetting

    def render(self) -> tuple[Any, float]:
        frames, rate = _render(self._envs)
        return None if frames is None else frames[0], rate

    def close(self) -> None:
        self._members[:] = [member.env for member in self._members]
        if self._owned:  # its processes may be stuck in a call that was given up, which it would wait for
            is_stuck = self._is_in_a_call and isinstance(self._envs.unwrapped, AsyncVectorEnv)
            self._envs.close(**{"terminate": True} if is_stuck else {})

    def _called(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._is_in_a_call = True
        answer = method(*arguments, **keywords)
        self._is_in_a_call = False
        return answer

    def _leaves(self, obs: Any) -> Leaves:
        leaves = []
        for leaf, value in zip(self.obs_layout.leaves, self.obs_layout.split(obs), strict=True):
            array, shape = np.asarray(value), (self.count, *leaf.shape)
            if array.shape != shape:
                if leaf.shape != (1,) or array.shape != (self.count,):
                    raise InvalidEnvValue(
                        0, f"the batch of {leaf.name} has shape {array.shape}, not {shape}", self._name
                    )
                array = array[:, None]
            if array.dtype != leaf.dtype and leaf.dtype.kind != "f":
                with np.errstate(invalid="ignore"):
                    changed = np.argwhere(array.astype(leaf.dtype) != array)
                if len(changed):
                    row = int(changed[0, 0])
                    raise InvalidEnvValue(row, _does_not_hold(leaf, array[row]), self._name)
            leaves.append(array)
        return leaves

    def _column(self, what: str, values: Any) -> np.ndarray:
        array = np.asarray(values)
        if array.size != self.count:
            raise InvalidEnvValue(0, f"the batch of {what} has shape {array.shape}, not {(self.count,)}", self._name)
        return array.reshape(self.count)

    def _last_of(self, index: int, obs: Leaves, info: dict[str, Any]) -> tuple[Leaves, float]:
        if self._mode is not AutoresetMode.SAME_STEP:
            final_obs = [leaf[index] for leaf in obs]
        else:
            final_obs = self.obs_layout.split(info["final_obs"][index])
        copies = self.obs_layout.zeros(1)
        try:
            for leaf, stored, value in zip(self.obs_layout.leaves, copies, final_obs, strict=True):
                _store_leaf(leaf, stored, 0, value)
        except InputError as error:
            raise InvalidEnvValue(index, f"the final {error}", self._name) from None
        return copies, _success(partial(_entry, index=index), info)


def _store_leaf(leaf: Leaf, stored: np.ndarray, index: int, value: Any) -> None:
    """`stored[index] = value`, unless NumPy would silently broadcast, round or wrap it."""
    if type(value) is np.ndarray and value.shape == leaf.shape and value.dtype is leaf.dtype:
        stored[index] = value
        return
    if type(value) is int and not leaf.shape:
        stored[index] = value
        return
    array = np.asarray(value)
    is_bare_number = leaf.shape == (1,) and not array.shape
    if array.shape != leaf.shape and not is_bare_number:
        raise InputError(f"{leaf.name} has shape {array.shape}, but its space says {leaf.shape}")
    if leaf.dtype.kind == "f":
        stored[index] = array
        return
    with np.errstate(invalid="ignore"):
        stored[index] = array.astype(leaf.dtype)
    if (stored[index] != array).any():
        raise InputError(_does_not_hold(leaf, array))


def _does_not_hold(leaf: Leaf, value: np.ndarray) -> str:
    return f"{leaf.name} is {value!s:.200}, which {leaf.space} cannot hold"


def _reset_mode(envs: Any) -> AutoresetMode:
    # Gymnasium 1.1 to 1.3 share `metadata` between instances of a class, so the attribute comes first.
    for holder in (envs, envs.unwrapped):
        if getattr(holder, "autoreset_mode", None) is not None:
            return AutoresetMode(holder.autoreset_mode)
    return AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


def _takes_seed(env: gym.Env) -> bool:
    parameters = inspect.signature(env.reset).parameters.values()
    return any(parameter.name == "seed" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _is_pair(answer: Any) -> bool:
    return isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], Mapping | None)


def _success(read: Callable[[Any, str], float], info: Any) -> float:
    try:
        return read(info, "is_success")
    except InputError:  # nobody asked for this key, so it is no reason to stop
        notify("info['is_success'] is not a single number, so no success rate is logged.")
        return math.nan


def _render(env: Any) -> tuple[Any, float]:
    frame = env.render() if env.render_mode == "rgb_array" else None
    return frame, env.metadata.get("render_fps") or 30


def _number(info: Mapping[str, Any], key: str) -> float:
    value = info.get(key) if info else None
    try:
        return math.nan if value is None else float(np.asarray(value).item())
    except (TypeError, ValueError):
        raise InputError(f"info[{key!r}] is {value!r:.80}, but only single numbers can be logged.") from None


def _called(method: Any) -> Any:
    return method() if callable(method) else method


def _has_entry(info: Mapping[str, Any], key: str, index: int) -> bool:
    """In a vector info, `_key` flags who has it."""
    return key in info and (f"_{key}" not in info or bool(info[f"_{key}"][index]))


def _entry(info: Mapping[str, Any], key: str, index: int) -> float:
    """One environment's number in a vector info."""
    if "final_info" in info and info["_final_info"][index]:
        info = info["final_info"]  # the outer entries describe the reset that followed
    if not _has_entry(info, key, index):
        return math.nan
    return _number({key: info[key] if isinstance(info[key], Mapping) else info[key][index]}, key)
