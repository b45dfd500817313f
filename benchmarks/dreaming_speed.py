"""Seconds for one DreamerV3 update, compared with the machine's matrix-multiplication rate and with sheeprl.

An update includes sampling the replay buffer and writing model states back. torch counts the floating-point operations
of an eager update, so they are the ones that offbeat really performs.
"""

import contextlib
import statistics
import tempfile
import time

import gymnasium as gym
import numpy as np
import torch
from harness import measure, metrics, offbeat, peer_python, print_machine, print_table
from torch.utils.flop_counter import FlopCounterMode

from offbeat.dreamer import defaults
from offbeat.dreamer.learner import Learner
from offbeat.dreamer.replay import zero_steps
from offbeat.envs.layout import make_layout

ENV = "Pendulum-v1"
SHEEPRL = f"""
    exp=dreamer_v3_5 algo=dreamer_v3_5_1M env=gym env.id={ENV} env.num_envs=1 env.sync_env=True env.capture_video=False
    algo.cnn_keys.encoder=[] algo.mlp_keys.encoder=[state] algo.learning_starts=1100 algo.replay_ratio=1
    algo.run_test=False buffer.size=10000 buffer.memmap=False checkpoint.save_last=False metric.log_level=0
    num_threads={torch.get_num_threads()}
""".split()


def matmul_flops_per_second() -> float:
    """Floating-point operations a second, on all cores, for square float32 matrices."""
    matrix, seconds = torch.randn(2048, 2048), []
    for _ in range(15):
        start = time.perf_counter()
        matrix @ matrix
        seconds.append(time.perf_counter() - start)
    return 2 * 2048**3 / statistics.median(seconds)


def flops_per_update(preset: str) -> int:
    with gym.make(ENV) as env:
        obs, action = make_layout(env.observation_space, "observation"), make_layout(env.action_space, "action")
    config = defaults.resolve({"preset": preset, "compile": False}, obs, None, can_evaluate=True)
    learner = Learner(config, defaults.agent_spec(config, obs, action))
    with FlopCounterMode(display=False) as counter:
        learner.update(zero_steps(learner.spec, config.batch_length + 1, config.batch_size))
    return counter.get_total_flops()


def offbeat_seconds(preset: str, flag: str) -> float:
    """The median time of an update in a short run, leaving out the first row of metrics."""
    with tempfile.TemporaryDirectory() as out:
        offbeat("dream", ENV, flag, out=out, preset=preset, envs=1, learning_starts=1100, steps=1140, log_every=5)
        rows = [row for row in metrics(out) if "update_seconds" in row]
    updates = np.diff([row["updates"] for row in rows])
    return statistics.median(row["update_seconds"] / count for row, count in zip(rows[1:], updates, strict=True))


def sheeprl_seconds() -> float:
    """The time of sheeprl's update, from two runs that differ only by 30 updates, after one that warms the caches."""
    command = peer_python("sheeprl").with_name("sheeprl")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        runs = [measure([command, *SHEEPRL, f"algo.total_steps={n}"], prints_json=False) for n in (1102, 1105, 1135)]
    return (runs[2].seconds - runs[1].seconds) / 30


if __name__ == "__main__":
    print_machine()
    peak_flops = matmul_flops_per_second()
    sheeprl_time = sheeprl_seconds()
    print(f"Matrix rate {peak_flops / 1e9:.0f} GFLOP/s. sheeprl takes {sheeprl_time:.2f} s an update.")
    rows = []
    for preset in ("paper", "cpu"):
        flops = flops_per_update(preset)
        for mode, flag in (("compiled", "--compile"), ("eager", "--no-compile")):
            seconds = offbeat_seconds(preset, flag)
            speedup = f"{sheeprl_time / seconds:.1f}x" if preset == "paper" else ""
            utilisation = flops / seconds / peak_flops
            rows.append([preset, mode, f"{flops / 1e9:.1f}", f"{seconds:.3f}", f"{utilisation:.0%}", speedup])
    print_table(["Preset", "Update", "GFLOP", "Seconds", "Of the matrix rate", "Over sheeprl"], rows)
