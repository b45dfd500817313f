"""PPO on a real MuJoCo simulator for GPUs, mjlab's cart-pole. It pins MuJoCo, so both run in another environment."""

import argparse
import json
import tempfile

from harness import HERE, measure, metrics, peer_python, print_machine, print_table
from sealed import OFFLINE

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    print_machine()
    with tempfile.TemporaryDirectory() as out:
        env, kwargs = f"{HERE / 'simulators' / 'batched.py'}:mjlab_task", json.dumps({"device": device})
        flags = ["--on-device", "--steps=256k", f"--env-kwargs={kwargs}", f"--out={out}", "--json"]
        run = measure([peer_python("mjlab"), "-m", "offbeat", "train", env, *flags], OFFLINE)
        returns = [row["mean_return"] for row in metrics(out) if "mean_return" in row]
    row = [f"{returns[0]:.1f}", f"{returns[-1]:.1f}", f"{run.seconds:.0f}"]
    print_table(["First training episodes' return", "Last", "Seconds"], [row])
