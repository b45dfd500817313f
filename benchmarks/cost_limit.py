"""How near the saved policy comes to a cost limit that is half of what the policy without one costs."""

import argparse
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from harness import HERE, offbeat, print_machine, print_table

TASKS = ("WornBattery", "SmallWarehouse")
BUDGETS = {"ppo": 500_000, "sac": 40_000}
SEEDS, EPISODES = (0, 1, 2), 100


def return_and_cost(task: str, algo: str, **settings: Any) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as out:
        env = f"{HERE / 'simulators' / 'with_costs.py'}:{task}"
        offbeat("train", env, out=out, algo=algo, steps=BUDGETS[algo], **settings)
        result = offbeat("eval", out, episodes=EPISODES, info_keys="cost").output
    return result["mean_return"], result["info"]["cost"]["sum"]


def rows(algos: Sequence[str], tasks: Sequence[str]) -> Iterator[list[str]]:
    for task in tasks:
        for algo in algos:
            free_return, free_cost = return_and_cost(task, algo)
            limit = free_cost / 2
            returns, costs = zip(*(return_and_cost(task, algo, cost_limit=limit, seed=s) for s in SEEDS), strict=True)
            shares = " / ".join(f"{cost / limit:.0%}" for cost in costs)
            yield [task, algo, f"{free_return:,.0f}", f"{limit:.3g}", shares, f"{statistics.fmean(returns):,.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algos", nargs="*", default=list(BUDGETS))
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    arguments = parser.parse_args()
    print_machine()
    header = ["Task", "Algorithm", "Return without a limit", "Limit", "Each seed's cost, of the limit", "Mean return"]
    print_table(header, rows(arguments.algos, arguments.tasks))
