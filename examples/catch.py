"""A game seen only as pixels: move a paddle under a falling ball. A catch pays 1, and a miss costs 1.

offbeat dream examples/catch.py:Catch --steps 12k
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

CELLS = 8
PIXELS_PER_CELL = 4


class Catch(gym.Env):
    """The ball is yellow and the paddle is blue. The actions -1, 0 and 1 are left, stay and right."""

    def __init__(self) -> None:
        side = CELLS * PIXELS_PER_CELL
        self.observation_space = spaces.Box(0, 255, (side, side, 3), np.uint8)
        self.action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.row, self.column = 0, int(self.np_random.integers(CELLS))
        self.paddle = CELLS // 2
        return self._draw(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.row += 1
        self.paddle = min(max(self.paddle + action, 0), CELLS - 1)

        has_landed = self.row == CELLS - 1
        is_caught = self.paddle == self.column
        reward = (1.0 if is_caught else -1.0) if has_landed else 0.0
        return self._draw(), reward, has_landed, False, {"is_success": is_caught}

    def _draw(self) -> np.ndarray:
        cells = np.zeros((CELLS, CELLS, 3), np.uint8)
        cells[self.row, self.column, :2] = 255
        cells[-1, self.paddle, 2] = 255
        return cells.repeat(PIXELS_PER_CELL, axis=0).repeat(PIXELS_PER_CELL, axis=1)
