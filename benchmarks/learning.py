"""What the defaults learn: the last policy of seeds 0, 1 and 2, each on 20 fresh episodes."""

import argparse
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness import offbeat, print_machine, print_table

BUDGETS = {
    "CartPole-v1": 100_000,
    "Pendulum-v1": 300_000,
    "LunarLander-v3": 1_000_000,
    "InvertedDoublePendulum-v5": 500_000,
    "HalfCheetah-v5": 1_000_000,
    "Hopper-v5": 1_000_000,
    "Walker2d-v5": 1_000_000,
}
SEEDS = (0, 1, 2)


def rows(tasks: Sequence[str], folder: Path) -> Iterator[list[str]]:
    for task in tasks:
        env, _, budget = task.partition("=")
        steps, returns = int(budget or BUDGETS[env]), []
        for seed in SEEDS:
            run = folder / env / f"seed-{seed}"
            offbeat("train", env, out=run, steps=steps, seed=seed)
            returns.append(offbeat("eval", run, episodes=20).output["mean_return"])
        each = " / ".join(f"{value:,.0f}" for value in returns)
        yield [
            env,
            f"{steps:,}",
            f"{statistics.fmean(returns):,.0f}",
            each,
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(BUDGETS), metavar="ENV[=STEPS]")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the runs there")
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        header = ["Environment", "Steps", "Mean return", "Each seed"]
        print_table(header, rows(arguments.tasks, arguments.keep or Path(scratch)))
