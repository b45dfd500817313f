"""PPO, SAC and Dreamer on one GPU: beside rsl_rl, Stable-Baselines3, and offbeat's own update without CUDA graphs.

`--device cpu` only checks the script, at toy sizes.
"""

import argparse
import json
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from harness import HERE, measure, metrics, offbeat, peer_python, print_machine, print_table
from torch.utils.flop_counter import FlopCounterMode

from offbeat.dreamer import defaults
from offbeat.dreamer.learner import Learner
from offbeat.dreamer.replay import zero_steps
from offbeat.envs.layout import make_layout

QUADROTORS = HERE.parent / "examples" / "quadrotor.py"
ROLLOUT_STEPS, EPOCHS, MINIBATCHES, HIDDEN, STD, ENTROPY_COEF = 24, 5, 4, (512, 256, 128), 0.6, 0.005
UPDATES_TO_SKIP, RETURN_WINDOW = 5, 10
Rows = list[dict[str, Any]]


def ppo_rows(device: str) -> Iterator[list[str]]:
    envs, updates = (4096, 300) if device != "cpu" else (64, 30)
    settings = {"num_learning_epochs": EPOCHS, "num_mini_batches": MINIBATCHES, "entropy_coef": ENTROPY_COEF}
    job = {"file": str(QUADROTORS), "envs": envs, "device": device, "hidden": HIDDEN, "std": STD, "updates": updates}
    job |= {"rollout_steps": ROLLOUT_STEPS}
    runs = {}
    for name, is_mixed in (("rsl_rl, TF32", False), ("rsl_rl, mixed precision", True)):
        argument = json.dumps(job | {"settings": settings | {"use_mixed_precision": is_mixed}})
        runs[name] = measure([peer_python("rsl_rl"), HERE / "peers" / "rsl_rl_ppo.py", argument]).output
    best_peer = max(runs.values(), key=steps_per_second)
    target = 0.95 * recent_return(best_peer)
    runs["offbeat"] = own_ppo(device, envs, updates)

    for name, rows in runs.items():
        ends = range(RETURN_WINDOW, len(rows) + 1)
        seconds = next((f"{rows[end - 1]['seconds']:.1f}" for end in ends if recent_return(rows[:end]) >= target), "")
        rate = steps_per_second(rows)
        yield [
            name,
            f"{rate:,.0f}",
            f"{rate / steps_per_second(best_peer):.2f}x",
            f"{recent_return(rows):.1f}",
            seconds,
        ]


def own_ppo(device: str, envs: int, updates: int) -> Rows:
    with tempfile.TemporaryDirectory() as out:
        offbeat(
            "train",
            f"{QUADROTORS}:Quadrotors",
            "--on-device",
            "--no-time-baseline",
            out=out,
            env_kwargs=json.dumps({"num_envs": envs, "device": device}),
            steps=updates * envs * ROLLOUT_STEPS,
            rollout_steps=ROLLOUT_STEPS,
            epochs=EPOCHS,
            minibatch_size=envs * ROLLOUT_STEPS // MINIBATCHES,
            hidden=",".join(map(str, HIDDEN)),
            activation="elu",
            critic_keys="critic",
            log_std=math.log(STD),
            entropy_coef=ENTROPY_COEF,
            learning_rate=1e-3,
            max_grad_norm=1.0,
            desired_kl=0.01,
            final_episodes=0,
        )
        rows = metrics(out)
    counts = np.diff([row["episodes"] for row in rows], prepend=0)
    return [row | {"episodes": n, "total": n * row.get("mean_return", 0)} for row, n in zip(rows, counts, strict=True)]


def steps_per_second(rows: Rows) -> float:
    first, last = rows[UPDATES_TO_SKIP], rows[-1]
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def recent_return(rows: Rows) -> float:
    """Over enough updates for every copy to end an episode."""
    recent = rows[-RETURN_WINDOW:]
    return sum(row["total"] for row in recent) / max(1, sum(row["episodes"] for row in recent))


def sac_rows(device: str) -> Iterator[list[str]]:
    """Both sample their batches on the host, and update the actor at every step."""
    updates = 1024 if device != "cpu" else 16
    job = {"env": "HalfCheetah-v5", "device": device, "batch_size": 512, "hidden": [256, 256], "updates": updates}
    command = [peer_python("sb3"), HERE / "peers" / "baselines_sac_update.py"]
    peer = min(measure([*command, json.dumps(job | {"precision": name})]).output for name in ("highest", "high"))
    with tempfile.TemporaryDirectory() as out:
        sizes = {"batch_size": 512, "hidden": "256,256", "critic_hidden": "256,256", "actor_every": 1}
        counts = {"learning_starts": 1024, "steps": 1024 + 3 * updates, "update_ratio": 1, "log_every": updates}
        offbeat("train", job["env"], algo="sac", engine="torch", device=device, out=out, **sizes, **counts)
        *_, before, last = metrics(out)
    own = last["update_seconds"] / (last["updates"] - before["updates"])
    yield [f"{1000 * own:.2f}", f"{1000 * peer:.2f}", f"{peer / own:.1f}x"]


def median_seconds(function: Callable[[], object], device: str, repeats: int) -> float:
    seconds = []
    for _ in range(4 + repeats):  # the third call captures
        start = time.perf_counter()
        function()
        if device != "cpu":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[4:])


def dreamer_rows(device: str) -> Iterator[list[str]]:
    side, repeats = (8192, 15) if device != "cpu" else (256, 1)
    matrix = torch.randn(side, side, device=device, dtype=torch.bfloat16)
    peak_flops = 2 * side**3 / median_seconds(lambda: matrix @ matrix, device, repeats)
    spaces = {"12m": gym.spaces.Box(-np.inf, np.inf, (24,)), "200m": gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)}
    action = make_layout(gym.spaces.Box(-1, 1, (6,)), "action")

    for size, space in spaces.items():
        obs, seconds = make_layout(space, "observation"), {}
        shape = {"size": size} if device != "cpu" else {"size": "1m", "batch_size": 2, "batch_length": 2}
        given = {"preset": "paper", "device": device, "compile": False, "steps": 1000, **shape}
        config = defaults.resolve(given, obs, None, can_evaluate=True)
        for mode in ("eager", "graph"):
            with mock.patch.dict(os.environ, {"OFFBEAT_NO_CUDA_GRAPHS": "1" if mode == "eager" else ""}):
                learner = Learner(config, defaults.agent_spec(config, obs, action))
            sequences = zero_steps(learner.spec, config.batch_length + 1, config.batch_size)
            if mode == "eager":
                with FlopCounterMode(display=False) as counter:
                    learner.update(sequences)
            seconds[mode] = median_seconds(lambda: learner.update(sequences), device, repeats)  # noqa: B023
        share = counter.get_total_flops() / seconds["graph"] / peak_flops
        ratio = seconds["eager"] / seconds["graph"]
        yield [
            size,
            f"{1000 * seconds['graph']:.0f}",
            f"{1000 * seconds['eager']:.0f}",
            f"{ratio:.1f}x",
            f"{share:.0%}",
        ]


TABLES = {
    "ppo": (ppo_rows, ["PPO", "Steps/s", "Over the faster peer", "Return", "Seconds to 95% of that peer's return"]),
    "sac": (sac_rows, ["SAC's update, ms", "Stable-Baselines3's", "Ratio"]),
    "dreamer": (dreamer_rows, ["Dreamer's size", "Update, ms", "Eager", "Ratio", "Of the bfloat16 matrix rate"]),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    print_machine()
    if arguments.device != "cpu":
        print(torch.cuda.get_device_name(arguments.device), "with torch", torch.__version__)
    for table in arguments.tables:
        make_rows, header = TABLES[table]
        print_table(header, make_rows(arguments.device))
