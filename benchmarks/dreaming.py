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


def trained(folder: Path, env: str, **settings: Any) -> Path:
    """A run that is already in `folder` is finished, or used as it is."""
    if folder.exists():
        return offbeat.resume(folder, progress=False).run
    return offbeat.dream(env, out=folder, progress=False, **settings).run


def minutes(*runs: Path) -> str:
    return f"{sum(metrics(run)[-1]['seconds'] for run in runs) / 60:.0f}"


def control(env: str, steps: int, folder: Path, seed: int, **settings: Any) -> Rows:
    run = trained(
        folder / f"seed-{seed}", env, steps=steps, seed=seed, eval_every=steps // 10, eval_episodes=3, **settings
    )
    scores = [row for row in metrics(run) if "eval_return" in row]
    curve = ", ".join(f"{row['eval_return']:.4g}" for row in scores)
    timely = [row for row in scores if row["seconds"] <= 20 * 60]
    late = f"; {timely[-1]['eval_return']:.4g} within 20 minutes" if 0 < len(timely) < len(scores) else ""
    final = offbeat.evaluate(run, episodes=EPISODES).mean_return
    yield [f"{final:.4g} at {steps:,} steps{late}. At each tenth: {curve}", minutes(run)]


def sparse(folder: Path, seed: int) -> Rows:
    """A lake from Gymnasium's own generator, on which a random policy needs 4 million steps for one success."""
    lake = {"is_slippery": False, "desc": generate_random_map(10, seed=0)}
    for explore in ("bonus", "none"):
        settings = {"env_kwargs": lake, "explore": explore, "seed": seed, "eval_every": 2000, "eval_episodes": 3}
        run = trained(folder / explore / f"seed-{seed}", "FrozenLake-v1", steps=20_000, **settings)
        offbeat.resume(run, steps=40_000, progress=False)
        first = next((f"at {row['steps']:,}" for row in metrics(run) if row.get("eval_return")), "never")
        cells = len(np.unique(load_tensors(run / "checkpoint.safetensors")[0]["replay.obs.0"]))
        final = offbeat.evaluate(run, episodes=EPISODES).mean_return
        yield [f"`{explore}`: {final:.2g} at 40,000 steps; first solved {first}; {cells} cells", minutes(run)]


def maze(folder: Path, seed: int) -> Rows:
    env, steps = f"{EXAMPLES}/maze.py:Maze", 25_000
    world = trained(folder / f"world-{seed}", env, steps=steps, seed=seed, explore="pure")
    task = trained(
        folder / f"task-{seed}", env, init=world, relabel=f"{EXAMPLES}/maze.py:at_goal", updates=3000, seed=seed
    )
    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as scratch:
        walk = offbeat.record(lambda _: rng.integers(4), env=env, episodes=steps // 100, out=f"{scratch}/walk.npz")
        places = [
            load_tensors(world / "checkpoint.safetensors")[0]["replay.obs.0"],
            np.load(walk)["observations/place"],
        ]
    sys.path.insert(0, str(EXAMPLES))
    from maze import PLAN

    cells = [len(np.unique(own, axis=0)) for own in places]
    noisy = [np.mean([PLAN[y][x] == "~" for y, x in own]) for own in places]
    success = offbeat.evaluate(task, episodes=EPISODES).success_rate
    result = f"{cells[0]} cells against a random policy's {cells[1]}; {noisy[0]:.0%} of steps on the noise against "
    yield [f"{result}{noisy[1]:.0%}; zero-shot success {success:.0%}", minutes(world, task)]


TASKS: dict[str, tuple[int, Callable[[Path, int], Rows]]] = {
    "cartpole": (3, partial(control, "CartPole-v1", 30_000)),
    "pendulum": (3, partial(control, "Pendulum-v1", 20_000)),
    "swingup": (2, partial(control, "envpool:CartpoleSwingup-v1", 100_000, action_repeat=2)),
    "pixels": (1, partial(control, f"{EXAMPLES}/catch.py:Catch", 12_000)),
    "maze": (3, maze),
    "sparse": (3, sparse),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), metavar="|".join(TASKS))
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the runs there, and go on with any that are")
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as temporary:
        home = arguments.keep or Path(temporary)
        print_table(
            ["Task", "Seed", "Result", "Minutes"],
            (
                [name, seed, *row]
                for name in arguments.tasks
                for seed in range(TASKS[name][0])
                for row in TASKS[name][1](home / name, seed)
            ),
        )
