"""PPO's defaults against hand-written controllers, on simulators in physical units, paired on the same episodes."""

import argparse
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from harness import HERE, offbeat, print_machine, print_table

TUNING, HELD_OUT = HERE / "simulators" / "tuning_half.py", HERE / "simulators" / "held_out_half.py"
FAULTS = HERE.parent.parent / "shared" / "data" / "faults" / "simulators.py"
EPISODES = 50


class Task(NamedTuple):
    file: Path
    controller: str
    steps: int | None = 1_000_000
    seeds: int = 3


TASKS = {
    "Inventory": Task(TUNING, "base_stock"),
    "Battery": Task(TUNING, "price_thresholds"),
    "Reactor": Task(TUNING, "cascade"),
    "Staffing": Task(TUNING, "square_root_staffing"),
    "Fares": Task(HELD_OUT, "run_out_fare"),
    "HeatPump": Task(HELD_OUT, "thermostat"),
    "Tanks": Task(HELD_OUT, "TwoPILoops"),
    "Dispatch": Task(HELD_OUT, "shortest_delay"),
    "Crane": Task(FAULTS, "pd", steps=20_000, seeds=5),
    "Rooms": Task(FAULTS, "thermostat", steps=None),
}


def rows(names: Sequence[str]) -> Iterator[list[str]]:
    for name in names:
        task, results = TASKS[name], []
        for seed in range(task.seeds):
            with tempfile.TemporaryDirectory() as out:
                budget = {} if task.steps is None else {"steps": task.steps}
                steps = offbeat("train", f"{task.file}:{name}", out=out, seed=seed, **budget).output["steps"]
                results.append(offbeat("eval", out, against=f"{task.file}:{task.controller}", episodes=EPISODES).output)
        returns = [result["mean_return"] for result in results]
        controller, each = results[0]["against"]["mean_return"], " / ".join(f"{value:,.1f}" for value in returns)
        yield [name, f"{steps:,}", f"{controller:,.1f}", f"{statistics.fmean(returns):,.1f}", each]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), metavar="TASK", help=", ".join(TASKS))
    print_machine()
    print_table(["Task", "Steps", "Controller", "Mean return", "Each seed"], rows(parser.parse_args().tasks))
