"""Whole-process seconds until SAC's last 20 training episodes average a target, beside Stable-Baselines3's and SBX's.

offbeat runs with its defaults and a warm Numba cache. The peers have RL Baselines3 Zoo's settings, and save nothing.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace

from harness import HERE, Finished, measure, offbeat, peer_python, print_machine, print_table

SEEDS = (0, 1, 2)
# The target, and the peers' settings.
TASKS = {"Pendulum-v1": (-200, {"learning_rate": 1e-3}), "HalfCheetah-v5": (5000, {"learning_starts": 10_000})}
PEERS = {"SBX": "sbx", "Stable-Baselines3": "stable_baselines3"}


def offbeat_run(env: str, seed: int, **settings: int) -> Finished:
    with tempfile.TemporaryDirectory() as out:
        run = offbeat("train", env, out=out, algo="sac", seed=seed, stop_at_return=TASKS[env][0], **settings)
    return replace(run, output=run.output | {"mean_return": run.output["training_return"]})


def peer_run(name: str, env: str, seed: int, seconds: float) -> Finished:
    python, (target, settings) = peer_python("sb3"), TASKS[env]
    job = {"library": PEERS[name], "env": env, "seed": seed, "target": target, "settings": settings, "threads": 2}
    return measure([python, HERE / "peers" / "baselines_sac.py", json.dumps(job | {"deadline": time.time() + seconds})])


def rows(env: str, peers: list[str], patience: float) -> Iterator[list[str]]:
    runs: dict[str, list[Finished]] = {name: [] for name in ("offbeat", *peers)}
    for seed in SEEDS:
        runs["offbeat"].append(ours := offbeat_run(env, seed))
        for name in peers:
            runs[name].append(peer_run(name, env, seed, patience * ours.seconds))

    def seconds(run: Finished) -> str:
        has_reached = run.output["mean_return"] >= TASKS[env][0] and run.output.get("reached", True)
        return f"{run.seconds:.1f}" if has_reached else f"over {run.seconds:.0f} (at {run.output['mean_return']:,.0f})"

    medians = {name: statistics.median(run.seconds for run in finished) for name, finished in runs.items()}
    for name, finished in runs.items():
        steps = " / ".join(f"{run.output['steps']:,}" for run in finished)
        yield [env, name, " / ".join(map(seconds, finished)), steps, f"{medians[name] / medians['offbeat']:.1f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=list(TASKS))
    parser.add_argument("--peers", nargs="+", default=list(PEERS), choices=PEERS)
    parser.add_argument("--patience", type=float, default=30, help="stop a peer at this many times offbeat's seconds")
    arguments = parser.parse_args()
    print_machine()
    offbeat_run("Pendulum-v1", seed=0, steps=64)  # fills the cache
    header = ["Environment", "Library", "Seconds of each seed", "Steps", "Median, over offbeat's"]
    print_table(header, (row for env in arguments.envs for row in rows(env, arguments.peers, arguments.patience)))
