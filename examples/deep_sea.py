"""Deep sea, from bsuite (Osband et al., 2020): a test of exploration that chance passes once in 2^size episodes.

offbeat dream examples/deep_sea.py:DeepSea --explore bonus
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class DeepSea(gym.Env):
    """A diver sinks a row at each step, to the left or the right. Only going right every time finds the treasure.

    Going right costs a little, so the best return is 0.99, and the best without the treasure is 0. Which action goes
    right differs from cell to cell, by `map_seed`.
    """

    def __init__(self, size: int = 14, map_seed: int = 0) -> None:
        self.size = size
        self.right_action = np.random.default_rng(map_seed).integers(2, size=(size, size))
        self.observation_space = spaces.Box(0, 1, (size * size,))
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.row = self.column = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        goes_right = bool(action == self.right_action[self.row, self.column])
        self.row += 1
        self.column = self.column + 1 if goes_right else max(0, self.column - 1)
        has_treasure = self.column == self.size
        reward = has_treasure - goes_right * 0.01 / self.size
        return self._observe(), reward, self.row == self.size, False, {"is_success": has_treasure}

    def _observe(self) -> np.ndarray:
        """The diver's cell, one-hot. At the bottom, all zeros."""
        grid = np.zeros((self.size, self.size), np.float32)
        if self.row < self.size:
            grid[self.row, self.column] = 1
        return grid.ravel()
