"""The bit-flipping task of Andrychowicz et al. (2017), in which random actions all but never reach the goal."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class BitFlipping(gym.Env):
    """Each action flips one bit and costs 1, unless it makes the bits equal the goal. An episode has a step a bit."""

    def __init__(self, bits: int = 20) -> None:
        self.action_space = spaces.Discrete(bits)
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({key: spaces.MultiBinary(bits) for key in keys})
        self._n_bits = bits

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        super().reset(seed=seed)
        self._bits = self._goal = self.np_random.integers(2, size=self._n_bits, dtype=np.int8)
        while (self._bits == self._goal).all():
            self._goal = self.np_random.integers(2, size=self._n_bits, dtype=np.int8)
        self._steps = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[dict[str, np.ndarray], float, bool, bool, dict[str, Any]]:
        self._bits[action] ^= 1
        self._steps += 1
        reward = float(self.compute_reward(self._bits, self._goal, {}))
        return self._observe(), reward, reward == 0, self._steps >= self._n_bits, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return -(achieved_goal != desired_goal).any(axis=-1).astype(float)

    def _observe(self) -> dict[str, np.ndarray]:
        return {"observation": self._bits.copy(), "achieved_goal": self._bits.copy(), "desired_goal": self._goal.copy()}
