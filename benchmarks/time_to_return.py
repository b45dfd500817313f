"""Whole-process seconds until the last 20 CartPole-v1 training episodes average 475, and peak memory.

offbeat runs with its defaults, and writes its policy and report. Cold means an empty Numba cache.
Stable-Baselines3 has the settings that RL Baselines3 Zoo tuned for this task, and saves nothing.
"""

import json
import statistics
import tempfile

from harness import HERE, Finished, measure, offbeat, peer_python, print_machine, print_table

ENV, TARGET, SEEDS = "CartPole-v1", 475, (0, 1, 2)
TUNED = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gae_lambda": 0.8, "gamma": 0.98}
TUNED |= {"learning_rate": 1e-3, "clip_range": 0.2}


def offbeat_run(seed: int, cache: str) -> Finished:
    with tempfile.TemporaryDirectory() as out:
        finished = offbeat("train", ENV, out=out, seed=seed, stop_at_return=TARGET, env={"NUMBA_CACHE_DIR": cache})
    assert finished.output.get("training_return", finished.output["mean_return"]) >= TARGET
    return finished


def peer(seed: int) -> Finished:
    job = {
        "library": "stable_baselines3",
        "threads": 1,
        "env": ENV,
        "envs": 8,
        "steps": 100_000,
        "seed": seed,
    }
    job |= {"target": TARGET, "settings": TUNED, "annealed": ["learning_rate", "clip_range"]}
    finished = measure([peer_python("sb3"), HERE / "peers" / "baselines_ppo.py", json.dumps(job)])
    assert finished.output["reached"]
    return finished


def peak_megabytes(steps: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        settings = {"envs": 1, "rollout_steps": 2048, "minibatch_size": 64, "epochs": 10, "target_kl": "none"}
        return offbeat("train", ENV, out=out, steps=steps, **settings).peak_megabytes


if __name__ == "__main__":
    print_machine()
    results: dict[str, list[Finished]] = {"Stable-Baselines3": [], "offbeat, cold": [], "offbeat, warm": []}
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as cache:
            for runs, finished in zip(
                results.values(), (peer(seed), offbeat_run(seed, cache), offbeat_run(seed, cache)), strict=True
            ):
                runs.append(finished)
    seconds = {name: statistics.median(run.seconds for run in runs) for name, runs in results.items()}
    print_table(
        ["", "Median seconds", "Times faster", "Steps of each seed", "Peak MB"],
        (
            [
                name,
                f"{seconds[name]:.1f}",
                f"{seconds['Stable-Baselines3'] / seconds[name]:.1f}",
                " / ".join(f"{run.output['steps']:,}" for run in runs),
                f"{max(run.peak_megabytes for run in runs):.0f}",
            ]
            for name, runs in results.items()
        ),
    )
    peak_megabytes(2048)  # fills the usual cache
    print_table(
        ["Steps", "Peak MB"],
        ([f"{steps:,}", f"{peak_megabytes(steps):.0f}"] for steps in (100_000, 1_000_000)),
    )
