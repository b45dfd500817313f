"""PPO's defaults on tasks that need memory, a grid or action masks: each seed's final policy on 100 new episodes."""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from harness import print_machine, print_table

import offbeat

SEEDS = (0, 1, 2)


def without_velocities() -> gym.Env:
    """CartPole with only the positions observed."""
    space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda obs: obs[::2], space)


class StrictTaxi(gym.Wrapper):
    """Taxi that raises at an illegal action, in training too."""

    def __init__(self) -> None:
        super().__init__(gym.make("Taxi-v4"))

    def step(self, action: int) -> Any:
        taxi: Any = self.unwrapped
        if not taxi.action_mask(taxi.s)[action]:
            raise RuntimeError(f"The action {action} is illegal in the state {taxi.s}.")
        return super().step(action)


TASKS: dict[str, tuple[Any, dict[str, Any]]] = {
    "memory": (without_velocities, {"steps": 300_000, "memory": "gru"}),
    "frames": (without_velocities, {"steps": 300_000, "frames": 4}),
    "memoryless": (without_velocities, {"steps": 300_000}),
    "doorkey": ("minigrid:MiniGrid-DoorKey-5x5-v0", {"steps": 150_000}),
    "taxi": (StrictTaxi, {"steps": 500_000}),
    "unmasked": ("Taxi-v4", {"steps": 500_000, "masks": False}),
}


def table_rows(names: list[str], seeds: list[int]) -> Iterator[list[str]]:
    for name in names:
        env, settings = TASKS[name]
        with tempfile.TemporaryDirectory() as out:
            runs = offbeat.train(env, seeds=seeds, out=out, progress=False, **settings).runs
            returns = [offbeat.evaluate(run, env=env, episodes=100).mean_return for run in runs]
        yield [
            name,
            f"{settings['steps']:,}",
            f"{statistics.fmean(returns):.3g}",
            " / ".join(f"{value:.3g}" for value in returns),
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), metavar="|".join(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    arguments = parser.parse_args()
    print_machine()
    print_table(["Task", "Steps", "Mean return", "Each seed"], table_rows(arguments.tasks, arguments.seeds))
