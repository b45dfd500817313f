"""Seconds and peak memory of a whole process, at a usual size and at ten times that.

cloning_speed.py and audit_speed.py do the same for their commands.
"""

import json
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from harness import HERE, Finished, measure, offbeat, print_machine, print_table


def lengths(completions: list[str]) -> list[int]:
    return list(map(len, completions))


def cases(home: Path) -> dict[str, tuple[int, Callable[[int], Finished]]]:
    def tune(prompts: int) -> Finished:
        rng, file = random.Random(0), home / "prompts.jsonl"
        texts = ("".join(rng.choices("abcdefgh ", k=60)) for _ in range(prompts))
        file.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
        settings = {"reward": f"{__file__}:lengths", "max_new_tokens": 8, "steps": prompts // 500}
        return offbeat("tune", home / "tiny", prompts=file, out=home / f"tune-{prompts}", **settings)

    def dream(steps: int) -> Finished:
        """With few updates, so that the replay is what grows."""
        return offbeat("dream", "CartPole-v1", steps=steps, envs=32, train_ratio=0.1, out=home / f"dream-{steps}")

    def record(episodes: int) -> Finished:
        return offbeat("record", home / "train-1000000", episodes=episodes, out=home / f"{episodes}.npz")

    return {
        "`train` on CartPole, steps": (
            100_000,
            lambda n: offbeat("train", "CartPole-v1", steps=n, out=home / f"train-{n}"),
        ),
        "`report` of that run, steps": (100_000, lambda n: offbeat("report", home / f"train-{n}")),
        "`record` of it, episodes": (20, record),
        "`dream` on CartPole, steps": (30_000, dream),
        "`tune` of a tiny Llama, prompts": (5000, tune),
    }


def rows() -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as home:
        # In another process, since a child's peak memory starts from its parent's.
        making = "import sys, pathlib, tiny_models; tiny_models.save_model(pathlib.Path(sys.argv[1]), 'llama')"
        measure([sys.executable, "-c", making, Path(home, "tiny")], {"PYTHONPATH": str(HERE)}, prints_json=False)
        for name, (size, run) in cases(Path(home)).items():
            both = run(size), run(10 * size)
            seconds, megabytes = [f"{run.seconds:.1f}" for run in both], [f"{run.peak_megabytes:,.0f}" for run in both]
            yield [name, f"{size:,}", *seconds, *megabytes]


if __name__ == "__main__":
    print_machine()
    print_table(["Command", "Size", "Seconds", "At ten times", "Peak MB", "At ten times"], rows())
