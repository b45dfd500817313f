"""Fly docking.py with an exported policy. It needs onnxruntime, and not offbeat.

python examples/fly.py docking.onnx
"""

import sys

import onnxruntime
from docking import Docking

if __name__ == "__main__":
    session = onnxruntime.InferenceSession(sys.argv[1])
    env = Docking()
    docked = 0
    for seed in range(20):
        obs, _ = env.reset(seed=seed)
        done = False
        while not done:
            batch = {f"obs.{key}": value[None] for key, value in obs.items()}
            (actions,) = session.run(["action"], batch)
            obs, _, terminated, truncated, info = env.step(actions[0])
            done = terminated or truncated
        docked += info["is_success"]
    print(f"Docked in {docked} of 20 flights.")
