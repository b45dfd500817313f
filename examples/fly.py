"""Fly docking.py with an exported policy. It needs onnxruntime, and not offbeat.

python examples/fly.py docking.onnx
"""

import sys

import onnxruntime
from docking import Docking

if __name__ == "__main__":
    session, env, docked = onnxruntime.InferenceSession(sys.argv[1]), Docking(), 0
    for seed in range(20):
        obs, is_over = env.reset(seed=seed)[0], False
        while not is_over:
            (actions,) = session.run(["action"], {f"obs.{key}": value[None] for key, value in obs.items()})
            obs, _, terminated, truncated, info = env.step(actions[0])
            is_over = terminated or truncated
        docked += info["is_success"]
    print(f"Docked in {docked} of 20 flights.")
