"""`learn`: `offbeat offline` beside the logger, the best clone, and d3rlpy's defaults given the same time.
`rank`: how well `offbeat estimate` orders eight policies of mixed quality, and how far it is from their true returns.
"""

import argparse
import json
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import harness
import numpy as np
from logged_datasets import NAMES, Dataset, dataset
from scipy.stats import spearmanr

import offbeat
from offbeat.commands.acting import load_actor
from offbeat.commands.estimating import estimate_actors, read_logs
from offbeat.data.demos.formats.locating import locate_data
from offbeat.estimation.config import EstimateConfig
from offbeat.pages.markup import format_number

EPISODES = 50


def true_return(policy: Any, data: Dataset) -> float:
    return offbeat.evaluate(policy, env=data.env, episodes=EPISODES).mean_return


def peer_policy(algo: str, data: Dataset, seed: int, seconds: float, folder: Path) -> Callable[[np.ndarray], Any]:
    import torch

    job = {"data": str(data.path), "algo": algo, "seed": seed, "seconds": seconds, "out": str(folder / f"{algo}.pt")}
    harness.measure([harness.peer_python("d3rlpy"), harness.HERE / "peers" / "d3rlpy_offline.py", json.dumps(job)])
    network = torch.jit.load(job["out"])
    return lambda obs: network(torch.tensor(obs, dtype=torch.float32)[None])[0].detach().numpy()


def learn(name: str, seed: int, folder: Path, *, with_peer: bool) -> list[Any]:
    data = dataset(name)
    run, found = harness.offbeat("offline", data.path, seed=seed, out=folder / "offline"), offbeat.inspect(data.path)
    clones = [
        offbeat.clone(data.path, weights=weights, seed=seed, out=folder / weights, progress=False)
        for weights in ("uniform", "return")
    ]
    algos = ["DiscreteCQL"] if found.action_space["type"] == "Discrete" else ["IQL", "TD3PlusBC"]
    peers = {algo: true_return(peer_policy(algo, data, seed, run.seconds, folder), data) for algo in algos if with_peer}
    returns = (
        found.returns["mean"],
        max(true_return(clone.run, data) for clone in clones),
        true_return(run.output["run"], data),
    )
    peer_text = ", ".join(f"{algo} {format_number(value)}" for algo, value in peers.items())
    return [*map(format_number, (*returns, run.output["estimated_return"])), peer_text, f"{run.seconds / 60:.1f}"]


@cache
def ranked_returns(env: str) -> np.ndarray:
    """The true returns of the policies to rank, which a task's datasets share."""
    data = dataset(next(name for name in NAMES if name.startswith(env)))
    return np.array([true_return(policy, data) for policy in data.policies])


def rank(name: str, seed: int) -> list[Any]:
    """Where no figure is given, the ranking takes the one that was withheld."""
    data = dataset(name)
    truths = ranked_returns(name.split("/")[0])
    limit = {"LunarLander-v3": 1000, "Hopper-v5": 1000}.get(data.env)
    # What `offbeat estimate` does for each, without fitting the same models eight times.
    config = EstimateConfig(seed=seed, max_episode_steps=limit)
    actors = [load_actor(policy, seed, None, "cpu")[0] for policy in data.policies]
    actors = [getattr(actor, "actor_alone", actor) for actor in actors]
    logs = read_logs(locate_data(data.path), config, actors[0])
    _, estimates = estimate_actors(actors, logs, np.ones(len(logs.lengths), bool), config)
    values = np.array([estimate.estimators[estimate.estimator or "model"].value for estimate in estimates])
    holds = [
        estimate.ci95[0] <= truth <= estimate.ci95[1]
        for estimate, truth in zip(estimates, truths, strict=True)
        if estimate.ci95
    ]
    error = np.median(np.abs(values - truths)) / np.ptp(truths)
    return [f"{spearmanr(values, truths)[0]:.2f}", f"{error:.0%}", len(holds), sum(holds)]


def rows(arguments: argparse.Namespace) -> Iterator[list[Any]]:
    for name in arguments.datasets:
        for seed in arguments.seeds:
            with tempfile.TemporaryDirectory() as folder:
                if arguments.part == "learn":
                    yield [name, seed, *learn(name, seed, Path(folder), with_peer=arguments.peer)]
                else:
                    yield [name, seed, *rank(name, seed)]


HEADERS = {
    "learn": ["Logger", "Best clone", "`offline`", "Its estimate", "d3rlpy", "Minutes"],
    "rank": ["Spearman", "Median error over range", "Figures given", "Hold the truth"],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=list(HEADERS))
    parser.add_argument("--datasets", nargs="+", default=NAMES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--peer", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    harness.print_machine()
    harness.print_table(["Dataset", "Seed", *HEADERS[arguments.part]], rows(arguments))
