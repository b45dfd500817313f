"""PPO's steps per second: with and without policy lag, on Ray and in workers, and against Stable-Baselines3 on Atari.

Each figure is the median of interleaved runs, and leaves out start-up and the first updates.
"""

import argparse
import json
import pickle
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from harness import HERE, measure, metrics, peer_python, print_machine, print_table
from sealed import sealed

import offbeat
from offbeat.envs.sources import make_env_source
from offbeat.sampling.local import LocalSampler, SamplerSpec
from offbeat.sampling.rollout import RolloutRequest, draw_noise

REPEATS = 3
WARMUP_UPDATES = 2
FRAME_SKIP = 4
# The learner's share is set by its epochs, so that it about equals the 0.64 s that a rollout waits.
SLOW_CARTPOLE = {"envs": 8, "workers": 2, "rollout_steps": 32, "steps": 256 * 12, "hidden": "256,256", "epochs": 240}
SLOW_CARTPOLE |= {"minibatch_size": 64, "target_kl": "none"}
CHEETAH = {"envs": 16, "workers": 2, "rollout_steps": 128, "steps": 2048 * 80, "target_kl": "none"}
PONG = {"envs": 8, "rollout_steps": 128, "minibatch_size": 256, "epochs": 4, "steps": 1024 * 6}


class SlowCartPole(gym.Wrapper):
    """CartPole with a 5 ms sleep in each step, like a simulator in another process."""

    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action: Any) -> Any:
        time.sleep(0.005)
        return super().step(action)


def train(env: str, **settings: Any) -> list[dict[str, Any]]:
    """Train in a new process, and return the rows of metrics from the end of the warm-up on."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "offbeat", "train", env, *flags, "--out", out, "--json"]
        with sealed(command) as (sealed_command, environ):
            measure(sealed_command, environ)
        return metrics(out)[WARMUP_UPDATES - 1 :]


def steps_per_second(rows: list[dict[str, Any]]) -> float:
    return (rows[-1]["steps"] - rows[0]["steps"]) / (rows[-1]["seconds"] - rows[0]["seconds"])


def phase_seconds(rows: list[dict[str, Any]]) -> list[float]:
    """The median seconds of collecting a rollout, and of updating on it."""
    return [statistics.median(row[name] for row in rows[1:]) for name in ("collect_seconds", "update_seconds")]


def compare(env: str, settings: dict[str, Any], **arms: dict[str, Any]) -> None:
    """Print each arm's median run, and its speed relative to the first arm's."""
    repeats = [{name: train(env, **settings | arm) for name, arm in arms.items()} for _ in range(REPEATS)]
    median_runs = {
        name: sorted((repeat[name] for repeat in repeats), key=steps_per_second)[REPEATS // 2] for name in arms
    }
    baseline = steps_per_second(next(iter(median_runs.values())))

    table = []
    for name, rows in median_runs.items():
        milliseconds = [f"{1000 * seconds:.0f}" for seconds in phase_seconds(rows)]
        table.append(
            [name, f"{steps_per_second(rows):,.0f}", f"{steps_per_second(rows) / baseline:.2f}", *milliseconds]
        )
    print_table(["", "Steps/s", "Ratio", "Waiting for a rollout, ms", "Update, ms"], table)


def overlap() -> None:
    compare(f"{__file__}:SlowCartPole", SLOW_CARTPOLE, lag_0={"lag": 0}, lag_1={"lag": 1})


def ray() -> None:
    compare("HalfCheetah-v5", CHEETAH, workers={}, ray={"ray": "local"})


def costs() -> None:
    """The time per step of one worker and of the learner, and the bytes that pass between them."""

    def message_bytes(env: str, settings: dict[str, Any]) -> tuple[int, int]:
        """The pickled bytes of a rollout request, and of one step of a rollout."""
        with tempfile.TemporaryDirectory() as out:
            policy = offbeat.load(offbeat.train(env, steps=8, out=out, progress=False))
        spec = policy.spec
        noise = draw_noise(spec.action, settings["rollout_steps"], 1, np.random.default_rng(0))
        with closing(LocalSampler(SamplerSpec(make_env_source(env), spec, 0, range(1), 1))) as sampler:
            request = RolloutRequest(policy.weights, policy.normaliser, 0, noise, 0)
            sampler.submit(request)
            return len(pickle.dumps(request)), len(pickle.dumps(sampler.collect())) // len(noise)

    def rows() -> Iterator[list[str]]:
        for env, settings in (("HalfCheetah-v5", CHEETAH), ("ale_py:ALE/Pong-v5", PONG)):
            steps = settings["envs"] * settings["rollout_steps"]
            collect, update = phase_seconds(train(env, **settings | {"workers": 1, "steps": 5 * steps}))
            request, step = message_bytes(env, settings)
            yield [env, f"{1e6 * collect / steps:,.0f}", f"{1e6 * update / steps:,.0f}", f"{step:,}", f"{request:,}"]

    print_table(
        ["Environment", "Sampling, µs a step", "Learning, µs a step", "Bytes a step", "Bytes a request"], rows()
    )


def atari() -> None:
    def run_sb3(vector: str) -> float:
        command = [
            peer_python("sb3_atari"),
            HERE / "peers" / "baselines_atari.py",
            json.dumps(PONG | {"vector": vector}),
        ]
        return measure(command).output["rate"]

    runners: dict[str, Callable[[], float]] = {
        "Stable-Baselines3, in one process": partial(run_sb3, "DummyVecEnv"),
        "Stable-Baselines3, in eight": partial(run_sb3, "SubprocVecEnv"),
        "offbeat": lambda: steps_per_second(train("ale_py:ALE/Pong-v5", **PONG, workers=2, target_kl="none")),
    }
    repeats = [{name: runner() for name, runner in runners.items()} for _ in range(REPEATS)]
    speeds = {name: statistics.median(repeat[name] for repeat in repeats) for name in runners}
    best_peer = max(list(speeds.values())[:2])
    print_table(
        ["", "Frames/s", "Ratio"],
        ([name, f"{FRAME_SKIP * speed:,.0f}", f"{speed / best_peer:.2f}"] for name, speed in speeds.items()),
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (overlap, ray, atari, costs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    print_machine()
    for part in parser.parse_args().parts:
        parts[part]()
