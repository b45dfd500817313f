"""A maze with no reward and a patch of pure noise near its start. Explore it, then ask for a goal.

offbeat dream examples/maze.py:Maze --explore pure --steps 25k --out runs/maze
offbeat dream examples/maze.py:Maze --init runs/maze --relabel examples/maze.py:at_goal --updates 3000
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

PLAN = """\
###################
#S..#.....#.......#
#...#.###.#.#####.#
#~~.#.#...#.....#.#
#~~...#.#######.#.#
#######.#.....#.#.#
#.......#.###.#.#.#
#.#######.#.#...#.#
#.......#.#.#####.#
#######.#.#.......#
#...G...#.#.#######
#.#######.#.......#
#.........#######.#
#.#######.........#
###################""".splitlines()
MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])
POSITIONS = {mark: (y, x) for y, row in enumerate(PLAN) for x, mark in enumerate(row)}
START, GOAL = POSITIONS["S"], POSITIONS["G"]
MAX_EPISODE_STEPS = 100


class Maze(gym.Env):
    """The agent observes its row and column, and a screen that is blank except on `~`, where it is random."""

    def __init__(self) -> None:
        place = spaces.MultiDiscrete([len(PLAN), len(PLAN[0])])
        self.observation_space = spaces.Dict({"place": place, "screen": spaces.Discrete(8)})
        self.action_space = spaces.Discrete(len(MOVES))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.place = START
        self.steps = 0
        self.has_reached_goal = False
        return self._observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        y, x = (self.place + MOVES[action]).tolist()
        if PLAN[y][x] != "#":
            self.place = y, x
        self.steps += 1
        self.has_reached_goal |= self.place == GOAL
        return self._observe(), 0.0, False, self.steps >= MAX_EPISODE_STEPS, {"is_success": self.has_reached_goal}

    def _observe(self) -> dict[str, Any]:
        is_noisy = PLAN[self.place[0]][self.place[1]] == "~"
        return {"place": np.array(self.place), "screen": int(self.np_random.integers(8)) if is_noisy else 0}


def at_goal(obs: dict[str, np.ndarray], action: np.ndarray, next_obs: dict[str, np.ndarray]) -> np.ndarray:
    """The reward function for `--relabel`: 1 for each transition of the batch that ends at the goal."""
    return (next_obs["place"] == GOAL).all(axis=1)
