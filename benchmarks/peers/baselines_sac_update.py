"""The seconds of Stable-Baselines3's SAC update, in the peer's environment. Takes a JSON job and prints the result."""

import json
import sys
import time
from typing import Any

import torch
from stable_baselines3 import SAC


def main(job: dict[str, Any]) -> None:
    torch.set_float32_matmul_precision(job["precision"])
    settings = {"batch_size": job["batch_size"], "policy_kwargs": {"net_arch": job["hidden"]}}
    model = SAC("MlpPolicy", job["env"], learning_starts=1000, device=job["device"], **settings).learn(1010)
    start = time.perf_counter()
    model.train(job["updates"], job["batch_size"])  # it reads its losses at every update, so nothing is left queued
    print(json.dumps((time.perf_counter() - start) / job["updates"]))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
