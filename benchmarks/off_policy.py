"""What SAC and DQN learn with their defaults: the last policy of seeds 0, 1 and 2, each on fresh episodes."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from harness import HERE, offbeat, print_machine, print_table

SEEDS = (0, 1, 2)
CRANE_FILE = HERE.parent.parent / "shared" / "data" / "faults" / "simulators.py"
FETCH, BITS = "gymnasium_robotics:FetchReach-v4", f"{HERE / 'bit_flipping.py'}:BitFlipping"
# Gymnasium-Robotics fails an assertion of its own on MuJoCo 4.2, so its task runs with these ahead of ours on the path.
ROBOTICS_PACKAGES = ("gymnasium-robotics==1.4.2", "pettingzoo==1.28.0", "mujoco==3.3.7")


class Task(NamedTuple):
    env: str
    algo: str
    steps: int
    episodes: int = 100
    flags: tuple[str, ...] = ()


TASKS = {
    "HalfCheetah": Task("HalfCheetah-v5", "sac", 100_000, episodes=20),
    "Hopper": Task("Hopper-v5", "sac", 100_000, episodes=20),
    "Walker2d": Task("Walker2d-v5", "sac", 100_000, episodes=20),
    "CartpoleSwingup": Task("envpool:CartpoleSwingup-v1", "sac", 100_000, episodes=20),
    "Crane": Task(f"{CRANE_FILE}:Crane", "sac", 10_000),
    "CartPole": Task("CartPole-v1", "dqn", 50_000),
    "Acrobot": Task("Acrobot-v1", "dqn", 100_000),
    "MountainCar": Task("MountainCar-v0", "dqn", 120_000),
    "FetchReach-her": Task(FETCH, "sac", 20_000, flags=("--her",)),
    "FetchReach": Task(FETCH, "sac", 20_000),
    "BitFlipping-her": Task(BITS, "dqn", 50_000, flags=("--her",)),
    "BitFlipping": Task(BITS, "dqn", 50_000),
}


def robotics_variables() -> dict[str, str]:
    folder = HERE / ".peers" / "robotics"
    if not folder.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
        subprocess.run([*install, *ROBOTICS_PACKAGES], check=True)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def rows(names: Sequence[str]) -> Iterator[list[str]]:
    for name in names:
        task, results, runs = TASKS[name], [], []
        run = partial(offbeat, env=robotics_variables() if task.env == FETCH else None)
        for seed in SEEDS:
            with tempfile.TemporaryDirectory() as out:
                runs.append(run("train", task.env, *task.flags, out=out, algo=task.algo, steps=task.steps, seed=seed))
                results.append(run("eval", out, episodes=task.episodes).output)
        metric, form = ("mean_return", ",.0f") if results[0].get("success_rate") is None else ("success_rate", ".0%")
        scores = [result[metric] for result in results]
        yield [
            name,
            task.algo,
            f"{task.steps:,}",
            format(statistics.fmean(scores), form),
            " / ".join(format(score, form) for score in scores),
            f"{max(run.seconds for run in runs):.0f}",
            f"{max(run.peak_megabytes for run in runs):.0f}",
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), metavar="TASK", help=", ".join(TASKS))
    names = parser.parse_args().tasks
    print_machine()
    print_table(["Task", "Algorithm", "Steps", "Mean", "Each seed", "Most seconds", "Peak MB"], rows(names))
    if "Crane" in names:
        controller = offbeat("eval", f"{CRANE_FILE}:pd", "--env", TASKS["Crane"].env, episodes=TASKS["Crane"].episodes)
        print(f"\nThe crane's own controller, on the same episodes: {controller.output['mean_return']:.0f}")
