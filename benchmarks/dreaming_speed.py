"""Dreamer's speed: the whole loop on the `cpu` preset, a cold start, a slow simulator, and one update beside sheeprl's.

An update includes sampling the replay buffer and writing model states back. torch counts the floating-point operations
of an eager update, so they are the ones that offbeat really performs.
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from harness import HERE, measure, metrics, offbeat, peer_python, print_machine, print_table
from torch.utils.flop_counter import FlopCounterMode

from offbeat.dreamer import defaults
from offbeat.dreamer.learner import Learner
from offbeat.dreamer.replay import zero_steps
from offbeat.envs.layout import make_layout

ENV = "Pendulum-v1"
CATCH = f"{HERE.parent}/examples/catch.py:Catch"
_STOPPED_EARLY = """
import json, sys, offbeat
settings = {"log_every": 500, "final_episodes": 0, "callback": lambda row, _: row["steps"] < 2000}
offbeat.dream(sys.argv[1], **settings, **json.loads(sys.argv[2]))
print("{}")
"""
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
    config = defaults.resolve({"preset": preset, "engine": "torch", "compile": False}, obs, None, can_evaluate=True)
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


def steps_per_second(env: str, variables: dict[str, str], **settings: Any) -> float:
    """Of the whole loop with the defaults of a full-length run, over 1,000 steps once it has warmed up."""
    with tempfile.TemporaryDirectory() as out:
        measure([sys.executable, "-c", _STOPPED_EARLY, env, json.dumps(settings | {"out": out})], variables)
        rows = {row["steps"]: row["seconds"] for row in metrics(out)}
    return 1000 / (rows[2000] - rows[1000])


def loop_rows(other_source: Path | None, repeats: int) -> Iterator[list[str]]:
    """Beside the compiled torch engine, or beside the defaults of another checkout."""
    for env, explore in ((ENV, "none"), (ENV, "bonus"), (CATCH, "none")):
        other = ({}, {"engine": "torch"}) if other_source is None else ({"PYTHONPATH": str(other_source)}, {})
        pairs = [
            (steps_per_second(env, {}, explore=explore), steps_per_second(env, other[0], explore=explore, **other[1]))
            for _ in range(repeats)
        ]
        ours, theirs = np.median(pairs, axis=0)
        yield [Path(env).name, explore, f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.1f}x"]


def start_rows() -> Iterator[list[str]]:
    """The whole command, up to its third update and its saving, with nothing compiled yet."""
    for explore in ("none", "bonus"):
        with tempfile.TemporaryDirectory() as scratch:
            variables = {"NUMBA_CACHE_DIR": f"{scratch}/cache"}
            run = offbeat("dream", ENV, env=variables, out=f"{scratch}/run", explore=explore, steps=520)
        yield [explore, f"{run.seconds:.1f}"]


def slow_simulator_rows() -> Iterator[list[str]]:
    for workers in (0, 1, 4):
        yield [str(workers), f"{steps_per_second(f'{__file__}:slow_pendulum', {}, workers=workers):.0f}"]


def slow_pendulum() -> gym.Env:
    """Waits 4 ms at each step, so that four copies take about as long as an update."""
    return gym.wrappers.TransformReward(gym.make(ENV), lambda reward: time.sleep(0.004) or reward)


def update_rows() -> Iterator[list[str]]:
    peak_flops, sheeprl_time = matmul_flops_per_second(), sheeprl_seconds()
    print(f"Matrix rate {peak_flops / 1e9:.0f} GFLOP/s. sheeprl takes {sheeprl_time:.2f} s an update.", file=sys.stderr)
    for preset in ("paper", "cpu"):
        flops = flops_per_update(preset)
        for flag in ("--engine=fused", "--engine=torch"):  # the run is too short to be compiled
            seconds = offbeat_seconds(preset, flag)
            speedup = f"{sheeprl_time / seconds:.1f}x" if preset == "paper" else ""
            yield [preset, flag, f"{flops / 1e9:.1f}", f"{seconds:.3f}", f"{flops / seconds / peak_flops:.0%}", speedup]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=["loop", "start", "slow", "update"], metavar="loop|start|slow|update"
    )
    parser.add_argument("--against", type=Path, metavar="SRC", help="the src folder of another commit")
    parser.add_argument("--repeats", type=int, default=3, help="of each timing of the loop")
    arguments = parser.parse_args()
    tables = {
        "loop": (["Task", "Explore", "Steps/s", "The other", "Ratio"], loop_rows(arguments.against, arguments.repeats)),
        "start": (["Explore", "Seconds for a first run of 520 steps"], start_rows()),
        "slow": (["Workers", "Steps/s"], slow_simulator_rows()),
        "update": (["Preset", "Engine", "GFLOP", "Seconds", "Of the matrix rate", "Over sheeprl"], update_rows()),
    }
    print_machine()
    for part in arguments.parts:
        print_table(*tables[part])
