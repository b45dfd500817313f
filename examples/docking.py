"""A custom Gymnasium environment in one file: steer a drifting craft onto a dock.

offbeat train examples/docking.py:Docking --steps 200k --info-keys distance
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SECONDS_PER_STEP = 0.1
MAX_EPISODE_STEPS = 150


class Docking(gym.Env):
    """A point mass in the plane. The action is its acceleration, and the goal is to reach the origin slowly."""

    def __init__(self, wind: float = 0.1) -> None:
        self.wind = wind
        plane = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.observation_space = spaces.Dict({"position": plane, "velocity": plane})
        self.action_space = spaces.Box(-1.0, 1.0, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-2, 2, 2)
        self.velocity = self.np_random.uniform(-0.5, 0.5, 2)
        self.steps = 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.velocity += SECONDS_PER_STEP * (action + self.np_random.normal(0, self.wind, 2))
        self.position += SECONDS_PER_STEP * self.velocity
        self.steps += 1

        distance = float(np.linalg.norm(self.position))
        docked = distance < 0.25 and float(np.linalg.norm(self.velocity)) < 0.5
        reward = 10.0 if docked else -SECONDS_PER_STEP * distance
        info = {"is_success": docked, "distance": distance}
        return self._observe(), reward, docked, self.steps >= MAX_EPISODE_STEPS, info

    def _observe(self) -> dict[str, np.ndarray]:
        return {"position": self.position.copy(), "velocity": self.velocity.copy()}
