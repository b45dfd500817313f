"""Training steps a second, side by side with Stable-Baselines3, SBX and rejax.

Everyone gets the same networks and settings, with no KL stop. offbeat runs through its command line,
with its normalisers, logging and checkpoints on. Rates leave out start-up and the first update.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial

import gymnasium as gym
from harness import HERE, measure, metrics, offbeat, peer_python, print_machine, print_table


@dataclass(frozen=True)
class Work:
    env: str
    envs: int
    rollout_steps: int
    minibatch_size: int
    epochs: int

    def __str__(self) -> str:
        return f"{self.env}, {self.envs} x {self.rollout_steps}, minibatch {self.minibatch_size}, {self.epochs} epochs"


WORKS = (
    Work("CartPole-v1", 1, 2048, 64, 10),
    Work("CartPole-v1", 8, 32, 256, 20),
    Work("HalfCheetah-v5", 16, 128, 256, 10),
)
OWN_STEPS, PEER_STEPS = 204_800, 12_288


def offbeat_rate(work: Work, seed: int) -> float:
    settings = asdict(work) | {"steps": OWN_STEPS, "seed": seed, "target_kl": "none"}
    with tempfile.TemporaryDirectory() as out:
        offbeat(
            "train",
            settings.pop("env"),
            "--no-anneal",
            out=out,
            learning_rate=3e-4,
            entropy_coef=0,
            **settings,
        )
        first, *_, last = metrics(out)
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def baselines_rate(library: str, threads: int, work: Work, seed: int) -> float:
    settings = {"n_steps": work.rollout_steps, "batch_size": work.minibatch_size, "n_epochs": work.epochs}
    job = {"library": library, "threads": threads, "env": work.env, "envs": work.envs, "seed": seed}
    job |= {"steps": PEER_STEPS, "settings": settings}
    command = [peer_python("sb3"), HERE / "peers" / "baselines_ppo.py", json.dumps(job)]
    return measure(command, cores=threads).output["rate"]  # XLA takes its thread count from the cores


def rejax_rate(work: Work, seed: int) -> float:
    job = asdict(work) | {"steps": OWN_STEPS // 2, "seed": seed}
    return measure([peer_python("rejax"), HERE / "peers" / "rejax_ppo.py", json.dumps(job)]).output["rate"]


def environment_rate(work: Work, seed: int) -> float:
    """One process that does nothing but step one environment."""
    with gym.make(work.env) as env:
        env.reset(seed=seed)
        actions = [env.action_space.sample() for _ in range(20_000)]
        start = time.perf_counter()
        for action in actions:
            *_, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        return len(actions) / (time.perf_counter() - start)


def rows(works: list[Work], repeats: int) -> Iterator[list[str]]:
    for work in works:
        runners: dict[tuple[str, int], Callable[[Work, int], float]] = {("offbeat", 0): offbeat_rate}
        for library in ("stable_baselines3", "sbx"):
            runners |= {(library, threads): partial(baselines_rate, library, threads) for threads in (1, 2)}
        runners["environment", 0] = environment_rate
        if work == WORKS[1]:
            runners["rejax", 0] = rejax_rate
        samples = defaultdict(list)
        for seed in range(repeats):  # in turns, so that a slow spell of the machine falls on everyone
            for name, runner in runners.items():
                samples[name].append(runner(work, seed))
        best: dict[str, float] = {}
        for (name, _), rates in samples.items():
            best[name] = max(best.get(name, 0), statistics.median(rates))
        ratio = best["offbeat"] / max(best["stable_baselines3"], best["sbx"])
        names = ("offbeat", "stable_baselines3", "sbx", "rejax", "environment")
        yield [str(work), f"{ratio:.1f}x", *(f"{best[name]:,.0f}" if name in best else "" for name in names)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rows", type=int, nargs="+", choices=(1, 2, 3), default=(1, 2, 3))
    arguments = parser.parse_args()
    print_machine()
    header = [
        "Work",
        "Over the faster peer",
        "offbeat",
        "Stable-Baselines3",
        "SBX",
        "rejax",
        "Environment alone",
    ]
    print_table(header, rows([WORKS[row - 1] for row in arguments.rows], arguments.repeats))
