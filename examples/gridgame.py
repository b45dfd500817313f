"""A grid game drawn as text, and a scripted player to clone into a language model.

The player, @, walks to the exit, X, around any walls, #. It turns or steps ahead. The text does not show which way it
faces, so that is a second column, `facing`, which the model gets as a side input.

python examples/gridgame.py moves.jsonl
offbeat clone moves.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --env examples/gridgame.py:GridGame
"""

import json
import sys
from collections import deque
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

LEVELS = {"open": (3, 0), "wide": (4, 0), "walled": (4, 2)}  # the grid's size, and the number of walls
AHEAD, LEFT, RIGHT = range(3)
MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))  # by facing: up, right, down, left
MAX_EPISODE_STEPS = 20

State = tuple[int, int, int]
"""Row, column and facing."""


class GridGame(gym.Env):
    """One layout in five is held out for `unseen` games, so that a clone cannot succeed by memorising."""

    def __init__(self, unseen: bool = True) -> None:
        self.unseen = unseen
        self.observation_space = spaces.Dict({"text": spaces.Text(64, charset=" .#@X\n"), "facing": spaces.Discrete(4)})
        self.action_space = spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.steps = 0
        self.level = list(LEVELS)[self.np_random.integers(len(LEVELS))]
        self.size, wall_count = LEVELS[self.level]
        while True:
            start, *exit_and_walls = self.np_random.choice(self.size**2, 2 + wall_count, replace=False).tolist()
            self.exit, *self.walls = (divmod(cell, self.size) for cell in exit_and_walls)
            self.state = (*divmod(start, self.size), int(self.np_random.integers(4)))
            is_held_out = (start + sum(exit_and_walls)) % 5 == 0
            if is_held_out == self.unseen and self.best_action() is not None:
                return self._observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.state = self._next_state(self.state, action)
        self.steps += 1
        terminated = self.state[:2] == self.exit
        truncated = self.steps >= MAX_EPISODE_STEPS
        return self._observe(), float(terminated), terminated, truncated, {"is_success": terminated}

    def best_action(self) -> int | None:
        """The first action of a shortest path to the exit, by breadth-first search. None if there is no path."""
        visited = {self.state}
        queue = deque[tuple[State, int | None]]([(self.state, None)])
        while queue:
            state, first_action = queue.popleft()
            if state[:2] == self.exit:
                return first_action
            for action in (AHEAD, LEFT, RIGHT):
                if (next_state := self._next_state(state, action)) not in visited:
                    visited.add(next_state)
                    queue.append((next_state, action if first_action is None else first_action))
        return None

    def _next_state(self, state: State, action: int) -> State:
        row, column, facing = state
        if action != AHEAD:
            return row, column, (facing + (1 if action == RIGHT else -1)) % 4
        cell = row + MOVES[facing][0], column + MOVES[facing][1]
        is_free = 0 <= min(cell) <= max(cell) < self.size and cell not in self.walls
        return (*cell, facing) if is_free else state

    def _observe(self) -> dict[str, Any]:
        cells = np.full((self.size, self.size), " .")
        for wall in self.walls:
            cells[wall] = " #"
        cells[self.exit] = " X"
        cells[self.state[:2]] = " @"
        return {"text": "\n".join(map("".join, cells)), "facing": self.state[2]}


def demonstrations(episodes: int) -> list[dict[str, Any]]:
    """A row for each of the scripted player's moves."""
    game = GridGame(unseen=False)
    rows = []
    for episode in range(episodes):
        obs, _ = game.reset(seed=episode)
        terminated = False
        while not terminated:
            action = game.best_action()
            rows.append({**obs, "target": action, "episode": episode, "level": game.level})
            obs, _, terminated, _, _ = game.step(action)
    return rows


if __name__ == "__main__":
    Path(sys.argv[1]).write_text("".join(json.dumps(row) + "\n" for row in demonstrations(1000)))
