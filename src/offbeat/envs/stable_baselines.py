"""Stable-Baselines3's `VecEnv` as a Gymnasium vector environment. It never imports that library."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from offbeat.envs.vec_env import MASK_METHOD
from offbeat.errors import InputError, notify

_FINAL_OBS_KEY = "terminal_observation"


class StableBaselinesVectorEnv(VectorEnv):
    """Resets within the step that ends an episode. `call`, `get_attr` and `set_attr` reach the copies."""

    def __init__(self, venv: Any, name: str) -> None:
        if _is_normalising(venv):
            notify(f"The VecNormalize of {name} is left out: the policy has a normaliser of its own, and keeps it.")
            venv = venv.venv
        if any(map(_is_normalising, _layers(venv))):
            raise InputError(
                f"{name} has a VecNormalize under another wrapper, whose statistics the saved policy would lack. "
                "Remove it: offbeat normalises, and keeps that in the policy."
            )
        self.venv, self.num_envs, self.render_mode = venv, venv.num_envs, venv.render_mode
        self.metadata = {**venv.metadata, "autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space, self.single_action_space = venv.observation_space, venv.action_space
        self.observation_space = batch_space(venv.observation_space, venv.num_envs)
        self.action_space = batch_space(venv.action_space, venv.num_envs)
        self.get_attr = venv.get_attr
        self._has_mask_method = venv.has_attr(MASK_METHOD)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.venv.seed(seed)
        obs, infos = self.venv.reset(), dict[str, Any]()
        for index, info in enumerate(self.venv.unwrapped.reset_infos):
            self._add_info(infos, info, index)
        return obs, infos

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        obs, rewards, dones, each_info = self.venv.step(actions)
        done, infos = np.asarray(dones, bool), dict[str, Any]()
        truncated = done & [bool(info.get("TimeLimit.truncated")) for info in each_info]
        for index, info in enumerate(each_info):
            if done[index]:
                if _FINAL_OBS_KEY not in info:
                    raise InputError(f"A VecEnv must give info[{_FINAL_OBS_KEY!r}] where an episode ends.")
                final_info = {key: value for key, value in info.items() if key != _FINAL_OBS_KEY}
                reset_info = self.venv.unwrapped.reset_infos[index]
                info = {**reset_info, "final_obs": info[_FINAL_OBS_KEY], "final_info": final_info}
            self._add_info(infos, info, index)
        return obs, rewards, done & ~truncated, truncated, infos

    def action_masks(self) -> Any:
        return self.venv.env_method(MASK_METHOD) if self._has_mask_method else None

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self.venv.env_method(name, *args, **kwargs)

    def set_attr(self, name: str, values: list[Any]) -> None:
        """Its own `set_attr` stops at the outermost wrapper."""
        for index, value in enumerate(values):
            self.venv.env_method("set_wrapper_attr", name, value, indices=index)

    def render(self) -> Any:
        return self.venv.get_images()

    def close_extras(self, **kwargs: Any) -> None:
        self.venv.close()

    def __del__(self) -> None:
        """Gymnasium would close it, but it may be the user's."""


def _layers(venv: Any) -> Iterator[Any]:
    while venv is not None:
        yield venv
        venv = vars(venv).get("venv")


def _is_normalising(venv: Any) -> bool:
    return "norm_obs" in vars(venv)
