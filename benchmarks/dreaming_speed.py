"""Seconds for one Dreamer update, beside the machine's matrix rate and beside sheeprl.

An update includes sampling the replay and writing states back. The work is counted by torch on an eager
update, so it is what offbeat really multiplies.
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
from offbeat.dreamer.replay import blank_rows
from offbeat.envs.layout import make_layout

ENV = "Pendulum-v1"
SHEEPRL = f"""
    exp=dreamer_v3_5 algo=dreamer_v3_5_1M env=gym env.id={ENV} env.num_envs=1 env.sync_env=True env.capture_video=False
    algo.cnn_keys.encoder=[] algo.mlp_keys.encoder=[state] algo.learning_starts=1100 algo.replay_ratio=1
    algo.run_test=False buffer.size=10000 buffer.memmap=False checkpoint.save_last=False metric.log_level=0
    num_threads={torch.get_num_threads()}
""".split()


def matrix_rate() -> float:
    """Floating-point operations a second, on all cores, for square float32 matrices."""
    matrix, seconds = torch.randn(2048, 2048), []
    for _ in range(15):
        start = time.perf_counter()
        matrix @ matrix
        seconds.append(time.perf_counter() - start)
    return 2 * 2048**3 / statistics.median(seconds)


def operations(preset: str) -> int:
    with gym.make(ENV) as env:
        obs, action = make_layout(env.observation_space, "observation"), make_layout(env.action_space, "action")
    config = defaults.resolve({"preset": preset, "compile": False}, obs, None, can_evaluate=True)
    learner = Learner(config, defaults.agent_spec(config, obs, action))
    with FlopCounterMode(display=False) as counter:
        learner.update(blank_rows(learner.spec, config.batch_length + 1, config.batch_size))
    return counter.get_total_flops()


def own_seconds(preset: str, flag: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        offbeat("dream", ENV, flag, out=out, preset=preset, envs=1, learning_starts=1100, steps=1140, log_every=5)
        rows = [row for row in metrics(out) if "update_seconds" in row]
    updates = np.diff([row["updates"] for row in rows])
    return statistics.median(row["update_seconds"] / count for row, count in zip(rows[1:], updates, strict=True))


def peer_seconds() -> float:
    """From two runs that differ only by 30 updates."""
    command = peer_python("sheeprl").with_name("sheeprl")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        runs = [measure([command, *SHEEPRL, f"algo.total_steps={n}"], prints_json=False) for n in (1102, 1105, 1135)]
    return (runs[2].seconds - runs[1].seconds) / 30


if __name__ == "__main__":
    print_machine()
    rate, peer = matrix_rate(), peer_seconds()
    print(f"Matrix rate {rate / 1e9:.0f} GFLOP/s. sheeprl takes {peer:.2f} s an update.")
    rows = []
    for preset in ("paper", "cpu"):
        work = operations(preset)
        for how, flag in (("compiled", "--compile"), ("eager", "--no-compile")):
            seconds = own_seconds(preset, flag)
            over = f"{peer / seconds:.1f}x" if preset == "paper" else ""
            rows.append([preset, how, f"{work / 1e9:.1f}", f"{seconds:.3f}", f"{work / seconds / rate:.0%}", over])
    print_table(["Preset", "Update", "GFLOP", "Seconds", "Of the matrix rate", "Over sheeprl"], rows)
