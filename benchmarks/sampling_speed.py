"""Steps a second: with a lag against without, on Ray against workers, and on Atari against Stable-Baselines3.

Each figure is the median of runs taken in turns, and leaves out start-up and the first updates.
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

REPEATS, WARM_UPDATES = 3, 2
# The learner's share is set by its epochs, so that it about equals the 0.64 s that a rollout waits.
WAITING = {"envs": 8, "workers": 2, "rollout_steps": 32, "steps": 256 * 12, "hidden": "256,256", "epochs": 240}
WAITING |= {"minibatch_size": 64, "target_kl": "none"}
CHEETAH = {"envs": 16, "workers": 2, "rollout_steps": 128, "steps": 2048 * 80, "target_kl": "none"}
PONG = {"envs": 8, "rollout_steps": 128, "minibatch_size": 256, "epochs": 4, "steps": 1024 * 6}


class Waiting(gym.Wrapper):
    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action: Any) -> Any:
        time.sleep(0.005)
        return super().step(action)


def trained(env: str, **settings: Any) -> list[dict[str, Any]]:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    with tempfile.TemporaryDirectory() as out:
        with sealed([sys.executable, "-m", "offbeat", "train", env, *flags, "--out", out, "--json"]) as (words, own):
            measure(words, own)
        return metrics(out)[WARM_UPDATES - 1 :]


def rate(rows: list[dict[str, Any]]) -> float:
    return (rows[-1]["steps"] - rows[0]["steps"]) / (rows[-1]["seconds"] - rows[0]["seconds"])


def phases(rows: list[dict[str, Any]]) -> list[float]:
    return [statistics.median(row[name] for row in rows[1:]) for name in ("collect_seconds", "update_seconds")]


def compare(env: str, settings: dict[str, Any], **arms: dict[str, Any]) -> None:
    turns = [{name: trained(env, **settings | arm) for name, arm in arms.items()} for _ in range(REPEATS)]
    middle = {name: sorted((turn[name] for turn in turns), key=rate)[REPEATS // 2] for name in arms}
    first = rate(next(iter(middle.values())))
    print_table(
        ["", "Steps/s", "Ratio", "Waiting for a rollout, ms", "Update, ms"],
        (
            [name, f"{rate(rows):,.0f}", f"{rate(rows) / first:.2f}", *(f"{1000 * own:.0f}" for own in phases(rows))]
            for name, rows in middle.items()
        ),
    )


def overlap() -> None:
    compare(f"{__file__}:Waiting", WAITING, lag_0={"lag": 0}, lag_1={"lag": 1})


def ray() -> None:
    compare("HalfCheetah-v5", CHEETAH, workers={}, ray={"ray": "local"})


def costs() -> None:
    """What one process spends on a step, where it samples and where it learns, and what a step takes to send."""

    def sizes(env: str, settings: dict[str, Any]) -> tuple[int, int]:
        with tempfile.TemporaryDirectory() as out:
            policy = offbeat.load(offbeat.train(env, steps=8, out=out, progress=False))
        spec = policy.spec
        noise = draw_noise(spec.action, settings["rollout_steps"], 1, np.random.default_rng(0))
        with closing(LocalSampler(SamplerSpec(make_env_source(env), spec, 0, range(1), 1))) as sampler:
            sampler.submit(request := RolloutRequest(policy.weights, policy.normaliser, 0, noise, 0))
            return len(pickle.dumps(request)), len(pickle.dumps(sampler.collect())) // len(noise)

    def rows() -> Iterator[list[str]]:
        for env, settings in (("HalfCheetah-v5", CHEETAH), ("ale_py:ALE/Pong-v5", PONG)):
            steps = settings["envs"] * settings["rollout_steps"]
            collect, update = phases(trained(env, **settings | {"workers": 1, "steps": 5 * steps}))
            request, step = sizes(env, settings)
            yield [env, f"{1e6 * collect / steps:,.0f}", f"{1e6 * update / steps:,.0f}", f"{step:,}", f"{request:,}"]

    print_table(
        ["Environment", "Sampling, µs a step", "Learning, µs a step", "Bytes a step", "Bytes a request"], rows()
    )


def atari() -> None:
    def peer(vector: str) -> float:
        command = [
            peer_python("sb3_atari"),
            HERE / "peers" / "baselines_atari.py",
            json.dumps(PONG | {"vector": vector}),
        ]
        return measure(command).output["rate"]

    runners: dict[str, Callable[[], float]] = {
        "Stable-Baselines3, in one process": partial(peer, "DummyVecEnv"),
        "Stable-Baselines3, in eight": partial(peer, "SubprocVecEnv"),
        "offbeat": lambda: rate(trained("ale_py:ALE/Pong-v5", **PONG, workers=2, target_kl="none")),
    }
    turns = [{name: runner() for name, runner in runners.items()} for _ in range(REPEATS)]
    rates = {name: statistics.median(turn[name] for turn in turns) for name in runners}
    best = max(list(rates.values())[:2])
    print_table(
        ["", "Frames/s", "Ratio"], ([name, f"{4 * own:,.0f}", f"{own / best:.2f}"] for name, own in rates.items())
    )


if __name__ == "__main__":
    parts = {own.__name__: own for own in (overlap, ray, atari, costs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    print_machine()
    for part in parser.parse_args().parts:
        parts[part]()
