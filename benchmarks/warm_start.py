"""From 10 episodes of a half-trained policy, through a clone, to PPO's full return.

For each seed, PPO runs for 1M steps, and its last policy's mean over 20 episodes is the goal. The teacher is
the first policy of that same run, among those evaluated every 25k steps, that has half of it. The clone then
goes to PPO for 700k steps, and is evaluated on 20 episodes every 25k. The control is plain fine-tuning: no
warm-up, no added noise, no KL penalty and no averaging.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import metrics, print_machine, print_table

import offbeat

SEEDS, EPISODES, INTERVAL = (0, 1, 2), 20, 25_000
METHODS = {"warm-start": {}, "plain": {"warmup_steps": 0, "min_noise": 0, "kl_coef": 0, "averaged_updates": 1}}


def clone_of_half(env: str, seed: int, folder: Path) -> tuple[float, float, Path]:
    """The goal, the teacher's return, and the clone. Runs that are already in `folder` are used again."""
    full, half, clone = (folder / f"{name}-{seed}" for name in ("seed", "half", "clone"))
    settings = {"steps": 1_000_000, "seed": seed, "progress": False}
    if not full.exists():
        offbeat.train(env, out=full, **settings)
    goal = offbeat.evaluate(full, episodes=EPISODES).mean_return
    if not half.exists():
        evaluation = {"eval_every": INTERVAL, "eval_episodes": EPISODES}
        offbeat.train(
            env, out=half, callback=lambda row: row.get("eval_return", 0) < goal / 2, **evaluation, **settings
        )
    if not clone.exists():
        demos = offbeat.record(half, episodes=10, seed=seed, out=folder / f"demos-{seed}.npz")
        offbeat.clone(demos, env=env, seed=seed, out=clone, eval_episodes=0, progress=False)
    return goal, metrics(half)[-1]["eval_return"], clone


def rows(env: str, folder: Path) -> Iterator[list[str]]:
    starts = {seed: clone_of_half(env, seed, folder) for seed in SEEDS}
    for method, settings in METHODS.items():
        curves = []
        for seed, (goal, teacher, clone) in starts.items():
            run = folder / f"{method}-{seed}"
            if not run.exists():
                evaluation = {"eval_every": INTERVAL, "eval_episodes": EPISODES, "progress": False}
                offbeat.train(env, init=clone, steps=700_000, seed=seed, out=run, **evaluation, **settings)
            scores = {row["steps"]: row["eval_return"] for row in metrics(run) if "eval_return" in row}
            curves.append([goal, teacher, offbeat.evaluate(clone, episodes=EPISODES).mean_return, *scores.values()])
            yield [env, method, str(seed), *summary(list(scores), *curves[-1])]
        yield [env, method, "mean", *summary(list(scores), *map(statistics.fmean, zip(*curves, strict=True)))]


def summary(steps: list[int], goal: float, teacher: float, clone: float, *scores: float) -> list[str]:
    reached = next((f"{step // 1000}k" for step, score in zip(steps, scores, strict=True) if score >= goal), "no")
    returns = (f"{value:,.0f}" for value in (goal, teacher, clone))
    return [*returns, f"{min(scores) / clone:.0%}", reached, f"{scores[-1]:,.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=["Hopper-v5", "HalfCheetah-v5"], metavar="ENV")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the runs there; learning.py's are used too")
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        header = [
            "Environment",
            "Method",
            "Seed",
            "Goal",
            "Teacher",
            "Clone",
            "Lowest, of the clone's",
            "Goal at",
            "Last",
        ]
        print_table(
            header, (row for env in arguments.envs for row in rows(env, (arguments.keep or Path(scratch)) / env))
        )
