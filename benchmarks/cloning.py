"""What `offbeat clone` learns with its defaults: seeds 0, 1 and 2, each on 100 fresh episodes."""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from harness import HERE, print_machine, print_table

import offbeat

PUBLISHED = {
    "imitation_cartpole.npz": "CartPole-v1",
    "baselines_cartpole.npz": "CartPole-v1",
    "imitation_pendulum.npz": "Pendulum-v1",
}
SEEDS, EPISODES = (0, 1, 2), 100


def cloned_return(data: object, env: str, seed: int, **settings: object) -> float:
    with tempfile.TemporaryDirectory() as out:
        run = offbeat.clone(data, env=env, seed=seed, out=out, progress=False, **settings)
        return offbeat.evaluate(run, episodes=EPISODES).mean_return


def told(returns: list[float]) -> list[str]:
    return [f"{statistics.fmean(returns):,.0f}", " / ".join(f"{value:,.0f}" for value in returns)]


def mixed(teacher: Path, folder: Path) -> Iterator[list[str]]:
    """10 episodes of the teacher among 40 of uniform random actions, recorded anew for each seed."""
    env, rng = "Pendulum-v1", np.random.default_rng(0)

    def flail(_obs: np.ndarray) -> np.ndarray:
        return rng.uniform(-2, 2, 1)

    good, random = (offbeat.evaluate(own, env=env, episodes=EPISODES).mean_return for own in (teacher, flail))
    yield ["the teacher", f"{good:,.0f}", "", "100%"]
    yield ["random actions", f"{random:,.0f}", "", "0%"]
    files = {
        seed: [
            offbeat.record(teacher, episodes=10, seed=seed, out=folder / f"good-{seed}.npz"),
            offbeat.record(flail, env=env, episodes=40, seed=100 + seed, out=folder / f"random-{seed}.npz"),
        ]
        for seed in SEEDS
    }
    for weights in ("return", "uniform"):
        returns = [cloned_return(files[seed], env, seed, weights=weights) for seed in SEEDS]
        yield [
            f"`--weights {weights}`",
            *told(returns),
            f"{(statistics.fmean(returns) - random) / (good - random):.0%}",
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--demos", type=Path, default=HERE.parents[1] / "shared" / "data" / "demos")
    demos = parser.parse_args().demos
    print_machine()
    print_table(
        ["File", "Environment", "Mean return", "Each seed"],
        (
            [name, env, *told([cloned_return(demos / name, env, seed) for seed in SEEDS])]
            for name, env in PUBLISHED.items()
        ),
    )
    with tempfile.TemporaryDirectory() as scratch:
        trained = offbeat.train("Pendulum-v1", steps=300_000, out=Path(scratch, "teacher"), progress=False)
        print_table(["Policy", "Mean return", "Each seed", "Gap recovered"], mixed(trained.run, Path(scratch)))
