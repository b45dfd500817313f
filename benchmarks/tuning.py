"""What language models learn: the examples, each loss, and whether importance sampling saves a poor sampler."""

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

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = HERE.parent / "examples"
DIGITS = 6


def records(folder: Path) -> None:
    """GRPO on examples/records.py."""
    example = runpy.run_path(str(EXAMPLES / "records.py"))
    rng = random.Random(0)
    result = offbeat.tune(
        MODEL,
        prompts=[example["question"](rng) for _ in range(2000)],
        reward=[example["is_exact"], example["overlap"]],
        reward_weights=(0.5, 0.5),
        max_new_tokens=10,
        sampler="int8",
        steps=50,
        out=folder / "records",
    )
    print_evaluations(result.run)


def stock(folder: Path) -> None:
    """GRPO with a tool, on examples/stock.py."""
    example = runpy.run_path(str(EXAMPLES / "stock.py"))
    result = offbeat.tune(
        MODEL,
        prompts=example["questions"](),
        tools=example["stock"],
        reward=[example["is_right"], example["looked_it_up"]],
        reward_weights=(0.8, 0.2),
        max_new_tokens=32,
        max_turns=2,
        batch_prompts=4,
        learning_rate=2e-4,
        eval_episodes=40,
        eval_every=5,
        steps=20,
        out=folder / "stock",
    )
    print_evaluations(result.run)


def print_evaluations(run: Path) -> None:
    evaluations = [row for row in metrics(run) if "eval_return" in row]
    table = ([row["steps"], f"{row['seconds'] / 60:.1f}", f"{row['eval_return']:.2f}"] for row in evaluations)
    print_table(["Steps", "Minutes", "Held-out reward"], table)


def grid(folder: Path) -> None:
    """Supervised fine-tuning on examples/gridgame.py."""
    game = EXAMPLES / "gridgame.py"
    env = f"{game}:GridGame"
    rows = runpy.run_path(str(game))["demonstrations"](1000)
    result = offbeat.clone(rows, model=MODEL, env=env, eval_episodes=0, out=folder / "grid")

    rng = np.random.default_rng(0)
    clone = offbeat.evaluate(result, env=env, episodes=100)
    chance = offbeat.evaluate(lambda _: rng.integers(3), env=env, episodes=100)
    cells = [len(rows), f"{metrics(result.run)[-1]['seconds'] / 60:.0f}", clone.success_rate, chance.success_rate]
    print_table(["Rows", "Minutes", "Unseen layouts solved", "By random actions"], [cells])


def reversed_digits(prompt: str) -> str:
    """The right answer to a prompt, which is digits and then "="."""
    return prompt.removesuffix("=")[::-1]


def share_reversed(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    """The reward: the share of positions that hold the right digit."""
    return [
        sum(map(operator.eq, completion, reversed_digits(prompt))) / max(DIGITS, len(completion))
        for prompt, completion in zip(prompts, completions, strict=True)
    ]


def mismatch(folder: Path) -> None:
    """Each correction, for a sampler with very coarse weights."""
    arms: dict[str, dict[str, Any]] = {"exact": {"correction": "none"}}
    for correction in ("none", "token_tis", "seq_tis"):
        arms[f"2-bit, `{correction}`"] = {
            "sampler": "int8",
            "sampler_bits": 2,
            "correction": correction,
            "stop_on_bug": False,
        }
    compare_on_reversing(folder / "mismatch", arms)


def objectives(folder: Path) -> None:
    """Each loss, with two updates on a batch, since in the first they have the same gradient. Then lag."""
    arms: dict[str, dict[str, Any]] = {f"`{x}`": {"loss": x, "updates_per_batch": 2} for x in ("grpo", "gspo", "cispo")}
    arms["lag 0"] = {}
    arms |= {f"lag 4, `{correction}`": {"lag": 4, "correction": correction} for correction in ("token_tis", "none")}
    compare_on_reversing(folder / "objectives", arms)


def compare_on_reversing(folder: Path, arms: dict[str, dict[str, Any]]) -> None:
    """A tiny model is fine-tuned on answers that are mostly wrong, and then rewarded for reversing digits."""
    model = save_model(
        folder / "tiny", "llama", "0123456789=", hidden_size=64, intermediate_size=128, initializer_range=0.05
    )
    rng = random.Random(0)
    prompts = ["".join(rng.choices("0123456789", k=DIGITS)) + "=" for _ in range(12_000)]

    def noisy_answer(prompt: str) -> str:
        # Three digits in four are one too large, so the clone's greedy answer is wrong throughout.
        digits = [int(digit) + 1 if rng.random() < 0.75 else int(digit) for digit in reversed_digits(prompt)]
        return "".join(str(digit % 10) for digit in digits)

    clone = offbeat.clone(
        [{"prompt": prompt, "completion": noisy_answer(prompt)} for prompt in prompts[:8000]],
        model=model,
        full_weights=True,
        effective_batch=64,
        learning_rate=3e-3,
        steps=600,
        progress=False,
        out=folder / "clone",
    )

    shared_settings = {
        "prompts": prompts[8000:],
        "reward": share_reversed,
        "init": clone,
        "max_new_tokens": DIGITS + 1,
        "steps": 150,
        "learning_rate": 3e-4,
        "eval_episodes": 300,
        "eval_every": 50,
        "seeds": (0, 1, 2),
        "progress": False,
    }

    def table() -> Iterator[list[str]]:
        for index, (name, arm) in enumerate(arms.items()):
            results = offbeat.tune(model, out=folder / f"arm-{index}", **shared_settings, **arm).runs
            logs = [metrics(result.run) for result in results]
            curves = np.array([[row["eval_return"] for row in log if "eval_return" in row] for log in logs])
            k3 = np.median([row["mismatch_k3"] for log in logs for row in log[1:]])
            final_rewards = " / ".join(f"{reward:.2f}" for reward in curves[:, -1])
            yield [name, f"{k3:.2g}", *(f"{reward:.2f}" for reward in curves.mean(axis=0)), final_rewards]

    print_table(["Run", "Median k3", "Before", "50 steps", "100", "150", "Each seed"], table())


if __name__ == "__main__":
    parts = {part.__name__: part for part in (records, stock, grid, mismatch, objectives)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the runs there")
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as temporary:
        for part in arguments.parts:
            parts[part](arguments.keep or Path(temporary))
