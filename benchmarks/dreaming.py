"""What `offbeat dream` learns with its CPU defaults. Every seed is shown, with its minutes."""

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

Rows = Iterator[list[str]]


def train_or_resume(folder: Path, env: str, **settings: Any) -> Path:
    """Train a run in `folder`, or finish the one that is already there."""
    if folder.exists():
        return offbeat.resume(folder, progress=False).run
    return offbeat.dream(env, out=folder, progress=False, **settings).run


def minutes(*runs: Path) -> str:
    return f"{sum(metrics(run)[-1]['seconds'] for run in runs) / 60:.0f}"


def replayed_obs(run: Path) -> np.ndarray:
    """The first part of every observation in a run's replay buffer."""
    tensors, _ = load_tensors(run / "checkpoint.safetensors")
    return tensors["replay.obs.0"]


def control(env: str, steps: int, folder: Path, seed: int, **settings: Any) -> Rows:
    """The final return on a control task, and the learning curve."""
    run = train_or_resume(
        folder / f"seed-{seed}", env, steps=steps, seed=seed, eval_every=steps // 10, eval_episodes=3, **settings
    )
    evaluations = [row for row in metrics(run) if "eval_return" in row]
    curve = ", ".join(f"{row['eval_return']:.4g}" for row in evaluations)
    in_time = [row for row in evaluations if row["seconds"] <= 20 * 60]
    early_return = ""
    if 0 < len(in_time) < len(evaluations):
        early_return = f"; {in_time[-1]['eval_return']:.4g} within 20 minutes"
    final = offbeat.evaluate(run, episodes=EPISODES).mean_return
    yield [f"{final:.4g} at {steps:,} steps{early_return}. At each tenth: {curve}", minutes(run)]


def sparse(folder: Path, seed: int) -> Rows:
    """`bonus` against `none`, on a FrozenLake map where a random policy needs 4 million steps for one success."""
    lake = {"is_slippery": False, "desc": generate_random_map(10, seed=0)}
    for explore in ("bonus", "none"):
        settings = {"env_kwargs": lake, "explore": explore, "seed": seed, "eval_every": 2000, "eval_episodes": 3}
        run = train_or_resume(folder / explore / f"seed-{seed}", "FrozenLake-v1", steps=20_000, **settings)
        offbeat.resume(run, steps=40_000, progress=False)
        first_solved = next((f"at {row['steps']:,}" for row in metrics(run) if row.get("eval_return")), "never")
        cells = len(np.unique(replayed_obs(run)))
        final = offbeat.evaluate(run, episodes=EPISODES).mean_return
        yield [f"`{explore}`: {final:.2g} at 40,000 steps; first solved {first_solved}; {cells} cells", minutes(run)]


def maze(folder: Path, seed: int) -> Rows:
    """Pure exploration against a random policy, and then zero-shot success at a relabelled goal."""
    env, steps = f"{EXAMPLES}/maze.py:Maze", 25_000
    world = train_or_resume(folder / f"world-{seed}", env, steps=steps, seed=seed, explore="pure")
    task = train_or_resume(
        folder / f"task-{seed}", env, init=world, relabel=f"{EXAMPLES}/maze.py:at_goal", updates=3000, seed=seed
    )

    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as scratch:
        walk = offbeat.record(lambda _: rng.integers(4), env=env, episodes=steps // 100, out=f"{scratch}/walk.npz")
        random_places = np.load(walk)["observations/place"]
    explored_cells, explored_noise = maze_coverage(replayed_obs(world))
    random_cells, random_noise = maze_coverage(random_places)

    success = offbeat.evaluate(task, episodes=EPISODES).success_rate
    result = (
        f"{explored_cells} cells against a random policy's {random_cells}; {explored_noise:.0%} of steps on the noise "
        f"against {random_noise:.0%}; zero-shot success {success:.0%}"
    )
    yield [result, minutes(world, task)]


def maze_coverage(places: np.ndarray) -> tuple[int, float]:
    """The number of cells visited, and the share of steps that were spent on the noisy ones."""
    sys.path.insert(0, str(EXAMPLES))
    from maze import PLAN

    return len(np.unique(places, axis=0)), float(np.mean([PLAN[y][x] == "~" for y, x in places]))


# Each task's number of seeds, and the function that runs one.
TASKS: dict[str, tuple[int, Callable[[Path, int], Rows]]] = {
    "cartpole": (3, partial(control, "CartPole-v1", 30_000)),
    "pendulum": (3, partial(control, "Pendulum-v1", 20_000)),
    "swingup": (2, partial(control, "envpool:CartpoleSwingup-v1", 100_000, action_repeat=2)),
    "pixels": (1, partial(control, f"{EXAMPLES}/catch.py:Catch", 12_000)),
    "maze": (3, maze),
    "sparse": (3, sparse),
}


def result_rows(tasks: list[str], folder: Path) -> Rows:
    for name in tasks:
        seeds, run_task = TASKS[name]
        for seed in range(seeds):
            for row in run_task(folder / name, seed):
                yield [name, str(seed), *row]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), metavar="|".join(TASKS))
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the runs there, and go on with any that are")
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as temporary:
        rows = result_rows(arguments.tasks, arguments.keep or Path(temporary))
        print_table(["Task", "Seed", "Result", "Minutes"], rows)
