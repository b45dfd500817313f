"""rsl_rl's `VecEnv`, the interface of Isaac Lab and mjlab, as a Gymnasium vector environment in torch."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from offbeat.errors import InputError

_PRIVILEGED_GROUPS = ("critic", "privileged", "teacher")


class RslRlVectorEnv(VectorEnv):
    """Its observation is a Dict of the groups. It resets within the step that ends an episode."""

    def __init__(self, env: Any, name: str) -> None:
        self.env, self.num_envs = env, env.num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        groups = env.get_observations()
        if not isinstance(groups, Mapping):
            raise InputError(f"get_observations() of {name} must return a TensorDict of groups, as since rsl_rl 3.")

        # A wide clip, such as the usual 100, only guards against outliers: scaling actions to it would be ruinous.
        clip = getattr(env, "clip_actions", None)
        bound = clip if clip is not None and clip <= 1 else np.inf
        self.single_observation_space, self.single_action_space = _space(groups), _box(bound, env.num_actions)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

        names = [name for name, _ in groups.items()]  # iterating a TensorDict gives its rows
        privileged = tuple(name for name in names if name.startswith(_PRIVILEGED_GROUPS))
        self.critic_keys = privileged if len(privileged) < len(names) else ()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """The interface has neither `seed` nor `reset`, though the simulators' own wrappers have both."""
        env, torch = self.env, sys.modules["torch"]
        if seed is not None:
            getattr(env, "seed", torch.manual_seed)(seed)
        if hasattr(env, "reset"):
            env.reset()
        else:  # run every episode into its time limit
            env.episode_length_buf[:] = env.max_episode_length
            env.step(torch.zeros(env.num_envs, env.num_actions, device=env.device))
        return env.get_observations(), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, rewards, dones, extras = self.env.step(actions)
        done = dones.bool()
        truncated = done & (extras["time_outs"].bool() if "time_outs" in extras else False)
        return obs, rewards, done & ~truncated, truncated, {**extras.get("log", {}), **extras}

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def __del__(self) -> None:
        """Gymnasium would close it, but it may be the user's."""


def _space(obs: Any) -> spaces.Space:
    if isinstance(obs, Mapping):
        return spaces.Dict({key: _space(value) for key, value in obs.items()})
    return _box(np.inf, *obs.shape[1:])


def _box(bound: float, *shape: int) -> spaces.Box:
    return spaces.Box(-bound, bound, shape, np.float32)
