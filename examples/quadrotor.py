"""Thousands of quadrotors in torch, which must each fly to a point through a steady wind.

    offbeat train examples/quadrotor.py:Quadrotors --env-kwargs '{"device": "cuda"}' --steps 30M

The policy cannot see the wind, but the critic may: add `--critic-keys critic`. Nothing here reads from the device.
"""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

SECONDS_PER_STEP, EPISODE_STEPS, GRAVITY, MAX_DISTANCE = 0.04, 200, 9.81, 5.0


class Quadrotors(VectorEnv):
    """An action is the thrust, from 0 to twice the weight, and three angular accelerations in the body's frame."""

    single_observation_space = spaces.Dict(
        policy=spaces.Box(-np.inf, np.inf, (12,), np.float32), critic=spaces.Box(-np.inf, np.inf, (3,), np.float32)
    )
    single_action_space = spaces.Box(-1, 1, (4,), np.float32)

    def __init__(self, num_envs: int = 4096, device: str = "cpu") -> None:
        self.num_envs, self.device = num_envs, torch.device(device)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.generator = torch.Generator(self.device)
        # Position, velocity, roll, pitch and yaw, their rates, and the wind's acceleration.
        self.spread = torch.tensor([2.0, 0.5, 0.3, 0.3, 1.0], device=self.device).repeat_interleave(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.generator.manual_seed(seed)
        self.state, self.steps = self._first_states(), torch.zeros(self.num_envs, device=self.device)
        return self._observe(self.state), {}

    def step(self, actions: Tensor) -> tuple[Any, Tensor, Tensor, Tensor, dict[str, Any]]:
        position, velocity, angles, rates, wind = self.state.split(3, dim=1)
        actions = actions.clamp(-1, 1)
        rates = rates + SECONDS_PER_STEP * (20 * actions[:, 1:] - 4 * rates)
        angles = angles + SECONDS_PER_STEP * rates

        (sin_roll, sin_pitch, sin_yaw), (cos_roll, cos_pitch, cos_yaw) = angles.sin().T, angles.cos().T
        forward, thrust = cos_roll * sin_pitch, 1 + actions[:, 0]
        x, y = forward * cos_yaw + sin_roll * sin_yaw, forward * sin_yaw - sin_roll * cos_yaw
        push = GRAVITY * torch.stack([thrust * x, thrust * y, thrust * cos_roll * cos_pitch - 1], dim=1)
        velocity = velocity + SECONDS_PER_STEP * (push + wind - 0.3 * velocity)
        position = position + SECONDS_PER_STEP * velocity

        distance, steps = position.norm(dim=1), self.steps + 1
        rewards = 1 / (1 + 2 * distance) - 0.01 * rates.norm(dim=1)
        terminated, truncated = (distance > MAX_DISTANCE) | (cos_roll * cos_pitch < 0), steps >= EPISODE_STEPS

        final, done = torch.cat([position, velocity, angles, rates, wind], dim=1), terminated | truncated
        self.state, self.steps = torch.where(done[:, None], self._first_states(), final), steps * ~done
        info = {"final_obs": self._observe(final), "distance": distance}
        return self._observe(self.state), rewards, terminated, truncated, info

    def _first_states(self) -> Tensor:
        return self.spread * (2 * torch.rand(self.num_envs, 15, generator=self.generator, device=self.device) - 1)

    def _observe(self, state: Tensor) -> dict[str, Tensor]:
        return {"policy": state[:, :12], "critic": state[:, 12:]}
