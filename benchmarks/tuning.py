"""What language models learn: the two examples, and whether a correction saves a run from a bad sampler."""

import argparse
import operator
import random
import runpy
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from harness import HERE, metrics, print_machine, print_table
from tiny_models import save_model

import offbeat

MODEL, EXAMPLES = "HuggingFaceTB/SmolLM2-135M-Instruct", HERE.parent / "examples"
DIGITS = 6


def records(home: Path) -> None:
    example, rng = runpy.run_path(str(EXAMPLES / "records.py")), random.Random(0)
    rows = [example["question"](rng) for _ in range(2000)]
    rewards = {"reward": [example["is_exact"], example["overlap"]], "reward_weights": (0.5, 0.5)}
    run = offbeat.tune(
        MODEL, prompts=rows, max_new_tokens=10, sampler="int8", steps=50, out=home / "records", **rewards
    )
    scored = [row for row in metrics(run.run) if "eval_return" in row]
    cells = ([row["steps"], f"{row['seconds'] / 60:.1f}", f"{row['eval_return']:.2f}"] for row in scored)
    print_table(["Steps", "Minutes", "Held-out reward"], cells)


def grid(home: Path) -> None:
    game = EXAMPLES / "gridgame.py"
    rows, env = runpy.run_path(str(game))["demonstrations"](1000), f"{game}:GridGame"
    run = offbeat.clone(rows, model=MODEL, env=env, eval_episodes=0, out=home / "grid")
    rng = np.random.default_rng(0)
    clone, chance = (offbeat.evaluate(own, env=env, episodes=100) for own in (run, lambda _: rng.integers(3)))
    cells = [len(rows), f"{metrics(run.run)[-1]['seconds'] / 60:.0f}", clone.success_rate, chance.success_rate]
    print_table(["Rows", "Minutes", "Unseen layouts solved", "By random actions"], [cells])


def share_reversed(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    return [
        sum(map(operator.eq, own, prompt[-2::-1])) / max(DIGITS, len(own))
        for prompt, own in zip(prompts, completions, strict=True)
    ]


def mismatch(home: Path) -> None:
    """A tiny model is cloned from answers that are mostly wrong, and then rewarded for reversing digits."""
    rng, shape = random.Random(0), {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.05}
    model = save_model(home / "tiny", "llama", "0123456789=", **shape)
    prompts = ["".join(rng.choices("0123456789", k=DIGITS)) + "=" for _ in range(12_000)]

    def answer(prompt: str) -> str:
        # Three digits in four are one too large, so the clone's likeliest answer is wrong throughout.
        return "".join(str((int(digit) + (rng.random() < 0.75)) % 10) for digit in prompt[-2::-1])

    rows = [{"prompt": own, "completion": answer(own)} for own in prompts[:8000]]
    cloning = {"full_weights": True, "effective_batch": 64, "learning_rate": 3e-3, "steps": 600, "progress": False}
    clone = offbeat.clone(rows, model=model, out=home / "clone", **cloning)
    usual = {"prompts": prompts[8000:], "reward": share_reversed, "init": clone, "max_new_tokens": DIGITS + 1}
    usual |= {"steps": 150, "learning_rate": 3e-4, "microbatch": 64, "eval_episodes": 300, "eval_every": 50}
    usual |= {"seeds": (0, 1, 2), "stop_on_bug": False, "progress": False}
    arms = {"exact": {"correction": "none"}}
    arms |= {
        f"2-bit, `{own}`": {"sampler": "int8", "sampler_bits": 2, "correction": own}
        for own in ("none", "token_tis", "seq_tis")
    }

    def table() -> Iterator[list[str]]:
        for number, (name, arm) in enumerate(arms.items()):
            runs = [metrics(own.run) for own in offbeat.tune(model, out=home / f"arm-{number}", **usual, **arm).runs]
            curves = np.array([[row["eval_return"] for row in own if "eval_return" in row] for own in runs])
            k3 = np.median([row["mismatch_k3"] for own in runs for row in own[1:]])
            each = " / ".join(f"{x:.2f}" for x in curves[:, -1])
            yield [name, f"{k3:.2g}", *(f"{x:.2f}" for x in curves.mean(axis=0)), each]

    print_table(["Sampler", "Median k3", "Before", "50 steps", "100", "150", "Each seed"], table())


if __name__ == "__main__":
    parts = {own.__name__: own for own in (records, grid, mismatch)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the runs there")
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as temporary:
        for part in arguments.parts:
            parts[part](arguments.keep or Path(temporary))
