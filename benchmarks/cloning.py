"""The returns of behaviour cloning with its defaults: seeds 0, 1 and 2, each evaluated on 100 fresh episodes."""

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


def clone_and_evaluate(data: object, env: str, seed: int, **settings: object) -> float:
    with tempfile.TemporaryDirectory() as out:
        run = offbeat.clone(data, env=env, seed=seed, out=out, progress=False, **settings)
        return offbeat.evaluate(run, episodes=EPISODES).mean_return


def format_returns(returns: list[float]) -> list[str]:
    return [f"{statistics.fmean(returns):,.0f}", " / ".join(f"{value:,.0f}" for value in returns)]


def mixed_quality_rows(teacher: Path, folder: Path) -> Iterator[list[str]]:
    """Clone 10 teacher episodes mixed with 40 of uniform random actions, recorded afresh for each seed."""
    env, rng = "Pendulum-v1", np.random.default_rng(0)

    def act_randomly(_obs: np.ndarray) -> np.ndarray:
        return rng.uniform(-2, 2, 1)

    teacher_return = offbeat.evaluate(teacher, env=env, episodes=EPISODES).mean_return
    random_return = offbeat.evaluate(act_randomly, env=env, episodes=EPISODES).mean_return
    yield ["the teacher", f"{teacher_return:,.0f}", "", "100%"]
    yield ["random actions", f"{random_return:,.0f}", "", "0%"]

    files = {
        seed: [
            offbeat.record(teacher, episodes=10, seed=seed, out=folder / f"teacher-{seed}.npz"),
            offbeat.record(act_randomly, env=env, episodes=40, seed=100 + seed, out=folder / f"random-{seed}.npz"),
        ]
        for seed in SEEDS
    }
    for weights in ("return", "uniform"):
        returns = [clone_and_evaluate(files[seed], env, seed, weights=weights) for seed in SEEDS]
        gap_recovered = (statistics.fmean(returns) - random_return) / (teacher_return - random_return)
        yield [f"`--weights {weights}`", *format_returns(returns), f"{gap_recovered:.0%}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--demos", type=Path, default=HERE.parents[1] / "shared" / "data" / "demos")
    demos = parser.parse_args().demos
    print_machine()
    print_table(
        ["File", "Environment", "Mean return", "Each seed"],
        (
            [name, env, *format_returns([clone_and_evaluate(demos / name, env, seed) for seed in SEEDS])]
            for name, env in PUBLISHED.items()
        ),
    )
    with tempfile.TemporaryDirectory() as scratch:
        teacher_run = offbeat.train("Pendulum-v1", steps=300_000, out=Path(scratch, "teacher"), progress=False)
        print_table(
            ["Policy", "Mean return", "Each seed", "Gap recovered"], mixed_quality_rows(teacher_run.run, Path(scratch))
        )
