"""A grid game drawn as text, and a scripted player to clone into a language model.

The player, @, walks to the exit, X, round any walls, #. It turns or steps ahead, and its facing is not drawn.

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

LEVELS = {"open": (3, 0), "wide": (4, 0), "walled": (4, 2)}  # the side, and the number of walls
AHEAD, LEFT, RIGHT = range(3)
STEPS = ((-1, 0), (0, 1), (1, 0), (0, -1))
LONGEST_EPISODE = 20

State = tuple[int, int, int]
"""Row, column and facing."""


class GridGame(gym.Env):
    """One layout in five is kept for `unseen` games, so that a clone cannot pass by remembering."""

    def __init__(self, unseen: bool = True) -> None:
        self.unseen = unseen
        self.observation_space = spaces.Dict({"text": spaces.Text(64, charset=" .#@X\n"), "facing": spaces.Discrete(4)})
        self.action_space = spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.level, self.steps = list(LEVELS)[self.np_random.integers(len(LEVELS))], 0
        self.side, walls = LEVELS[self.level]
        while True:
            start, *fixed = self.np_random.choice(self.side**2, 2 + walls, replace=False).tolist()
            self.exit, *self.walls = (divmod(cell, self.side) for cell in fixed)
            self.state = (*divmod(start, self.side), int(self.np_random.integers(4)))
            if ((start + sum(fixed)) % 5 == 0) == self.unseen and self.best_action() is not None:
                return self._observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.state, self.steps = self._after(self.state, action), self.steps + 1
        is_out = self.state[:2] == self.exit
        return self._observe(), float(is_out), is_out, self.steps >= LONGEST_EPISODE, {"is_success": is_out}

    def best_action(self) -> int | None:
        """The first of a shortest way out, if there is one."""
        seen, queue = {self.state}, deque[tuple[State, int | None]]([(self.state, None)])
        while queue:
            state, first = queue.popleft()
            if state[:2] == self.exit:
                return first
            for action in (AHEAD, LEFT, RIGHT):
                if (after := self._after(state, action)) not in seen:
                    seen.add(after)
                    queue.append((after, action if first is None else first))
        return None

    def _after(self, state: State, action: int) -> State:
        row, column, facing = state
        if action != AHEAD:
            return row, column, (facing + (1 if action == RIGHT else -1)) % 4
        cell = row + STEPS[facing][0], column + STEPS[facing][1]
        return (*cell, facing) if 0 <= min(cell) <= max(cell) < self.side and cell not in self.walls else state

    def _observe(self) -> dict[str, Any]:
        cells = np.full((self.side, self.side), " .")
        for cell, mark in (*((wall, " #") for wall in self.walls), (self.exit, " X"), (self.state[:2], " @")):
            cells[cell] = mark
        return {"text": "\n".join(map("".join, cells)), "facing": self.state[2]}


def demonstrations(episodes: int) -> list[dict[str, Any]]:
    game, rows = GridGame(unseen=False), []
    for episode in range(episodes):
        obs, is_over = game.reset(seed=episode)[0], False
        while not is_over:
            rows.append({**obs, "target": game.best_action(), "episode": episode, "level": game.level})
            obs, _, is_over, _, _ = game.step(rows[-1]["target"])
    return rows


if __name__ == "__main__":
    Path(sys.argv[1]).write_text("".join(json.dumps(row) + "\n" for row in demonstrations(1000)))
