"""Stable-Baselines3's or SBX's PPO, in the peer's environment. Takes a JSON job and prints a JSON result."""

import importlib
import json
import statistics
import sys
import time
from typing import Any

import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env


class Stopwatch(BaseCallback):
    """Notes when each rollout starts, and stops once the last 20 episodes average the target."""

    def __init__(self, target: float | None) -> None:
        super().__init__()
        self.target, self.reached = target, False
        self.marks: list[tuple[int, float]] = []

    def _on_rollout_start(self) -> None:
        self.marks.append((self.model.num_timesteps, time.perf_counter()))
        returns = [episode["r"] for episode in self.model.ep_info_buffer][-20:]
        self.reached = self.target is not None and len(returns) == 20 and statistics.fmean(returns) >= self.target

    def _on_step(self) -> bool:
        return not self.reached


def main(job: dict[str, Any]) -> None:
    torch.set_num_threads(job["threads"])
    settings = job["settings"]
    for name in job.get("annealed", ()):
        settings[name] = lambda remaining, start=settings[name]: start * remaining
    env = make_vec_env(job["env"], job["envs"], seed=job["seed"])
    model = importlib.import_module(job["library"]).PPO("MlpPolicy", env, seed=job["seed"], device="cpu", **settings)
    stopwatch = Stopwatch(job.get("target"))
    model.learn(job["steps"], callback=stopwatch)
    # From the second rollout on, so that compilation counts against nobody.
    (first_step, start), (last_step, end) = stopwatch.marks[1], stopwatch.marks[-1]
    print(
        json.dumps(
            {
                "rate": (last_step - first_step) / (end - start),
                "steps": last_step,
                "reached": stopwatch.reached,
            }
        )
    )


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
