"""Stable-Baselines3's or SBX's SAC, in the peer's environment. Takes a JSON job and prints a JSON result."""

import importlib
import json
import statistics
import sys
import time
from typing import Any

import torch
from stable_baselines3.common.callbacks import BaseCallback


class Stopper(BaseCallback):
    """Stops once the last 20 episodes average the target, or at the deadline."""

    def __init__(self, target: float, deadline: float) -> None:
        super().__init__()
        self.target, self.deadline = target, deadline
        self.reached, self.mean_return = False, None

    def _on_step(self) -> bool:
        if returns := [episode["r"] for episode in self.model.ep_info_buffer][-20:]:
            self.mean_return = statistics.fmean(returns)
            self.reached = len(returns) == 20 and self.mean_return >= self.target
        return not self.reached and time.time() < self.deadline


def main(job: dict[str, Any]) -> None:
    torch.set_num_threads(job["threads"])
    algorithm = importlib.import_module(job["library"]).SAC
    model = algorithm("MlpPolicy", job["env"], seed=job["seed"], device="cpu", **job["settings"])
    stopper = Stopper(job["target"], job["deadline"])
    model.learn(10**6, callback=stopper)
    print(json.dumps({"steps": model.num_timesteps, "reached": stopper.reached, "mean_return": stopper.mean_return}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
