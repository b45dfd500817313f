"""Stepping a vector environment in torch or JAX without reading from its device."""

import sys
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from offbeat.cuda.transfers import to_device
from offbeat.envs.arrays import array_kind
from offbeat.envs.vec_env import MASK_KEY
from offbeat.envs.vector import VectorEnvAdapter
from offbeat.envs.vector_info import final_observations
from offbeat.errors import RunError

SUCCESS_KEY = "is_success"


class Step(NamedTuple):
    """One step of N environments, in tensors that the simulator does not hold. Observations are (N, columns)."""

    next_obs: Tensor
    """What the step led to: where an episode ended, its final observation."""
    rewards: Tensor
    terminated: Tensor
    done: Tensor
    valid: Tensor
    """False where the environment only reset. Such a step has no reward, and is never done."""
    info: Tensor
    """(N, info keys + 1): NaN for an absent key. The last is `is_success`."""


class Simulator:
    """Resets `envs`, whose observations must all be Boxes. `obs` holds the observations to act on."""

    def __init__(self, envs: VectorEnvAdapter, name: str, info_keys: tuple[str, ...], *, obeys_masks: bool) -> None:
        self._envs, self._name, self._info_keys = envs, name, (*info_keys, SUCCESS_KEY)
        self._refuses_masks = obeys_masks and envs.action_layout.options > 0
        obs, _ = envs.raw_reset()
        assert envs.arrays is not None  # the probe has seen them
        self._is_jax, self.device = envs.arrays.library == "jax", torch.device(envs.arrays.device)
        is_double = any(leaf.dtype == np.float64 for leaf in envs.obs_layout.leaves)
        self._dtype = torch.float64 if is_double else torch.float32
        self.obs = self._flatten(obs)
        self._will_step = torch.ones(envs.count, dtype=torch.bool, device=self.device)
        self._absent = torch.full((envs.count,), torch.nan, device=self.device)
        self._no_info = self._absent[:, None].expand(-1, len(self._info_keys))

    @torch.no_grad()
    def step(self, actions: list[Tensor]) -> Step:
        """`actions` has a tensor for each leaf of the action space."""
        obs, rewards, terminated, truncated, info = self._envs.raw_step(list(map(self._to_simulator, actions)))
        info, mode, valid = info or {}, self._envs.mode, self._will_step
        if self._refuses_masks and MASK_KEY in info:
            raise RunError(f"{self._name} has begun to give action masks. Train with --no-on-device, which obeys them.")

        rewards = torch.where(valid, self._column(rewards, "reward"), 0.0).float()
        terminated = self._column(terminated, "terminated").bool() & valid
        done = (terminated | self._column(truncated, "truncated").bool()) & valid
        previous_obs, numbers = self.obs, self._numbers(info)
        self.obs = next_obs = self._flatten(obs)

        if mode is AutoresetMode.NEXT_STEP:
            self._will_step = ~done
        elif mode is AutoresetMode.SAME_STEP:
            final_obs = final_observations(info)  # without one, the observation before stands in, as in rsl_rl
            next_obs = torch.where(
                done[:, None], previous_obs if final_obs is None else self._flatten(final_obs), next_obs
            )
        elif done.any():  # Gymnasium forbids a mask that resets nothing, so this mode costs a read
            self.obs = self._flatten(self._envs.raw_reset(self._to_simulator(done.clone()))[0])
        return Step(next_obs, rewards, terminated, done, valid, numbers)

    def _flatten(self, obs: Any) -> Tensor:
        """A copy, since simulators reuse their buffers."""
        layout, count, columns = self._envs.obs_layout, self._envs.count, []
        for leaf, value in zip(layout.leaves, layout.split(obs), strict=True):
            tensor = self._to_torch(value)
            if tensor.shape != (count, *leaf.shape) and (leaf.shape, tensor.shape) != ((1,), (count,)):
                raise self._shape_error(leaf.name, tensor, (count, *leaf.shape))
            columns.append(tensor.reshape(count, -1).to(self._dtype))
        return torch.cat(columns, dim=1)

    def _column(self, values: Any, name: str) -> Tensor:
        tensor = self._to_torch(values)
        if tensor.numel() != self._envs.count:
            raise self._shape_error(name, tensor, (self._envs.count,))
        return tensor.reshape(-1)

    def _numbers(self, info: Any) -> Tensor:
        if "final_info" not in info and not any(key in info for key in self._info_keys):
            return self._no_info
        numbers = torch.stack([self._number(info, key) for key in self._info_keys], dim=1)
        if "final_info" in info:  # for those, the outer entries describe the reset that followed
            has_reset = self._column(info["_final_info"], "info['_final_info']").bool()
            return torch.where(has_reset[:, None], self._numbers(info["final_info"]), numbers)
        return numbers

    def _number(self, info: Any, key: str) -> Tensor:
        """A lone number is every environment's."""
        if key not in info:
            return self._absent
        values = self._to_torch(info[key]).float()
        values = values.reshape(1).expand_as(self._absent) if values.numel() == 1 else values
        values = self._column(values, f"info[{key!r}]")
        if f"_{key}" in info:
            return torch.where(self._column(info[f"_{key}"], f"info['_{key}']").bool(), values, torch.nan)
        return values

    def _to_torch(self, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value.to(self.device)
        if array_kind(value) is not None:
            return from_dlpack(value).to(self.device)
        return to_device(np.array(value), self.device)

    def _to_simulator(self, tensor: Tensor) -> Any:
        return sys.modules["jax"].numpy.from_dlpack(tensor.contiguous()) if self._is_jax else tensor

    def _shape_error(self, name: str, tensor: Tensor, expected: tuple[int, ...]) -> RunError:
        return RunError(f"{self._name} returned a batch of {name} of shape {tuple(tensor.shape)}, not {expected}.")
