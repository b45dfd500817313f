"""What a sweep of 16 trials gains over the defaults, on the practical simulators. Both are scored on fresh seeds."""

import argparse
import tempfile
from collections.abc import Iterator, Sequence

from harness import offbeat, print_machine, print_table
from practical import FAULTS, TASKS

TRIALS = 16


def rows(names: Sequence[str], steps: int) -> Iterator[list[str]]:
    for name in names:
        with tempfile.TemporaryDirectory() as out:
            result = offbeat("sweep", f"{TASKS[name].file}:{name}", out=out, steps=steps, trials=TRIALS).output
        yield [name, f"{result['default_return']:,.1f}", f"{result['mean_return']:,.1f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=[name for name, task in TASKS.items() if task.file != FAULTS])
    parser.add_argument("--steps", type=int, default=100_000)
    arguments = parser.parse_args()
    print_machine()
    print_table(["Task", "Defaults", "Winner"], rows(arguments.tasks, arguments.steps))
