"""What `offbeat dream` learns with its CPU defaults, and what `--explore bonus` adds to it, to SAC and to DQN.

Every seed is shown, with its minutes. To use several cores, start one process for each, with its own --seeds.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from harness import HERE, metrics, print_machine, print_table

import offbeat
from offbeat.storage import load_tensors

EXAMPLES = HERE.parent / "examples"
EPISODES = 20
# A random policy needs 4 million steps for one success on this map.
LAKE = {"env_kwargs": {"is_slippery": False, "desc": generate_random_map(10, seed=0)}}
DEEP_SEA = f"{EXAMPLES}/deep_sea.py:DeepSea"
BOTH = ("bonus", "none")

Task = Callable[[Path, int, str], list[str]]
"""From a folder, a seed and a value of `explore` to the result and its minutes."""


def train_or_resume(folder: Path, env: str, **settings: Any) -> Path:
    """Train a run in `folder`, or finish the one that is already there."""
    if folder.exists():
        return offbeat.resume(folder, progress=False, trust=True).run
    train = offbeat.train if "algo" in settings else offbeat.dream
    return train(env, out=folder, progress=False, workers=0, **settings).run


def minutes(*runs: Path) -> str:
    return f"{sum(metrics(run)[-1]['seconds'] for run in runs) / 60:.1f}"


def control(env: str, steps: int, folder: Path, seed: int, explore: str, **settings: Any) -> list[str]:
    """The saved policy's return on fresh episodes."""
    run = train_or_resume(folder, env, steps=steps, seed=seed, explore=explore, **settings)
    return [f"{offbeat.evaluate(run, episodes=EPISODES).mean_return:.4g}", minutes(run)]


def maze(folder: Path, seed: int, explore: str) -> list[str]:
    """Coverage with no reward, against a random policy's, and then zero-shot success at a relabelled goal."""
    env, steps = f"{EXAMPLES}/maze.py:Maze", 25_000
    # With no reward, the policy of `none` would stay uniform, and its updates only cost time.
    world = train_or_resume(
        folder / "world",
        env,
        steps=steps,
        seed=seed,
        explore=explore,
        **({"train_ratio": 0} if explore == "none" else {}),
    )
    cells, noise = maze_coverage(load_tensors(world / "checkpoint.safetensors")[0]["replay.obs.0"])

    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as scratch:
        walk = offbeat.record(lambda _: rng.integers(4), env=env, episodes=steps // 100, out=f"{scratch}/walk.npz")
        random_cells, random_noise = maze_coverage(np.load(walk)["observations/place"])
    result = f"{cells} cells (random: {random_cells}); {noise:.0%} of steps on the noise ({random_noise:.0%})"
    if explore == "none":
        return [result, minutes(world)]

    goal = f"{EXAMPLES}/maze.py:at_goal"
    task = train_or_resume(folder / "task", env, init=world, relabel=goal, updates=3000, seed=seed)
    success = offbeat.evaluate(task, episodes=EPISODES).success_rate
    return [f"{result}; zero-shot success {success:.0%}", minutes(world, task)]


def maze_coverage(places: np.ndarray) -> tuple[int, float]:
    """The number of cells visited, and the share of steps that were spent on the noisy ones."""
    sys.path.insert(0, str(EXAMPLES))
    from maze import PLAN

    return len(np.unique(places, axis=0)), float(np.mean([PLAN[y][x] == "~" for y, x in places]))


# Each task's function, its number of seeds, and its values of `explore`.
TASKS: dict[str, tuple[Task, int, tuple[str, ...]]] = {
    "cartpole": (partial(control, "CartPole-v1", 15_000), 3, BOTH),
    "pendulum": (partial(control, "Pendulum-v1", 10_000), 3, BOTH),
    "pixels": (partial(control, f"{EXAMPLES}/catch.py:Catch", 12_000), 1, ("none",)),
    "swingup": (partial(control, "envpool:CartpoleSwingup-v1", 100_000, action_repeat=2), 3, BOTH),
    "sparse-swingup": (partial(control, "envpool:CartpoleSwingupSparse-v1", 200_000, action_repeat=2), 3, BOTH),
    "car": (partial(control, "MountainCarContinuous-v0", 30_000), 5, BOTH),
    "lake": (partial(control, "FrozenLake-v1", 40_000, **LAKE), 5, BOTH),
    "sea": (partial(control, DEEP_SEA, 20_000), 5, BOTH),
    "maze": (maze, 5, ("pure", "none")),
    "car-sac": (partial(control, "MountainCarContinuous-v0", 15_000, algo="sac"), 3, BOTH),
    "lake-dqn": (partial(control, "FrozenLake-v1", 20_000, algo="dqn", **LAKE), 3, BOTH),
    "sea-dqn": (partial(control, DEEP_SEA, 15_000, algo="dqn"), 3, BOTH),
}


def result_rows(arguments: argparse.Namespace, folder: Path) -> Iterator[list[str]]:
    for name in arguments.tasks:
        run_task, seeds, modes = TASKS[name]
        for explore in arguments.explore or modes:
            for seed in arguments.seeds or range(seeds):
                yield [name, explore, str(seed), *run_task(folder / name / explore / f"seed-{seed}", seed, explore)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), metavar="|".join(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--explore", nargs="+")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the runs there, and go on with any that are")
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as temporary:
        rows = result_rows(arguments, arguments.keep or Path(temporary))
        print_table(["Task", "Explore", "Seed", "Result", "Minutes"], rows)
