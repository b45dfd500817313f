"""The audit's recall and false positives on whole rollouts of real language models, with one fault, two or none.

Each case is sampled once, and then read from a cache. To use several cores, start a process for each model.
"""

import argparse
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import orjson
from harness import HERE, print_table
from planted_rollouts import FAULTS, WORKERS, Model, Recipe, add_fault, roll_out

import offbeat

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
SOUND_SAMPLERS = {
    "bfloat16": Recipe(noise="bfloat16"),
    "fp8": Recipe(noise="fp8"),
    "expert routing": Recipe(noise="expert routing"),
    "peaked text": Recipe(shared_temperature=0.25),
    "2,000 tokens": Recipe(sequences=4, length=2000),
    "synced every 3 steps": Recipe(sync="every 3"),
    "one step behind": Recipe(sync="1 behind"),
}
PAIRS = (
    *(("temperature", other) for other in ("truncation", "penalty", "rounding", "placeholder")),
    *(("penalty", other) for other in ("truncation", "rounding", "misaligned")),
    *(("stale", other) for other in ("placeholder", "shift", "penalty")),
    ("truncation", "shift"),
    ("truncation", "misaligned"),
    ("rounding", "placeholder"),
)


def design(index: int, rng: np.random.Generator) -> tuple[tuple[str, ...], str, Recipe]:
    """A case's faults, a name for its kind, and its recipe. In turn, a case has no fault, one and two."""
    count, turn = index % 3, index // 3
    if not count:
        name = list(SOUND_SAMPLERS)[turn % len(SOUND_SAMPLERS)]
        return (), name, SOUND_SAMPLERS[name]
    faults = (FAULTS[turn % len(FAULTS)],) if count == 1 else PAIRS[turn % len(PAIRS)]
    recipe = Recipe(noise="bfloat16" if rng.random() < 0.25 else "bfloat16 head")
    for fault in faults:
        recipe = add_fault(recipe, fault, rng)
    if faults in (("temperature",), ("truncation",), ("penalty",)) and rng.random() < 0.25:
        recipe = replace(recipe, worker=int(rng.integers(WORKERS)))
    return faults, " and ".join(faults), recipe


@cache
def load(name: str) -> Model:
    from real_models import RealModel

    return RealModel(name)


def audited_cases(name: str, cases: int, seed: int) -> Iterator[tuple[tuple[str, ...], str, Recipe, Any]]:
    folder = HERE / ".peers" / "rollouts" / f"{name.replace('/', '-')}-seed-{seed}"
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(cases):
        rng = np.random.default_rng([seed, index, *name.encode()])
        faults, kind, recipe = design(index, rng)
        path = folder / f"{index:04}.json"
        if not path.exists():
            dump = roll_out(load(name), recipe, rng)
            path.with_suffix(".partial").write_bytes(orjson.dumps(dump, default=np.ndarray.tolist))
            path.with_suffix(".partial").replace(path)
        yield faults, kind, recipe, offbeat.audit(path)


def print_results(results: Iterable[tuple[tuple[str, ...], str, Recipe, Any]]) -> None:
    planted: Counter[tuple[str, int]] = Counter()
    found: Counter[tuple[str, int]] = Counter()
    extra: Counter[str] = Counter()
    mistakes = []
    for faults, kind, recipe, audit in results:
        keys = [(fault, len(faults)) for fault in faults] or [(kind, 0)]
        planted.update(keys)
        is_accused = audit.is_bug or audit.cause == "unknown"
        found.update(key for key in keys if (key[0] in audit.causes if faults else is_accused))
        extra.update(set(audit.causes) - set(faults) if faults else ())
        if set(audit.causes) != set(faults) and (faults or is_accused):
            changed = {key: value for key, value in vars(recipe).items() if value != getattr(Recipe, key)}
            mistakes.append([kind, changed, ", ".join(audit.causes)])

    def recall_row(fault: str) -> list[Any]:
        total = (found[fault, 1] + found[fault, 2]) / max(1, planted[fault, 1] + planted[fault, 2])
        return [fault, *(f"{found[fault, n]} of {planted[fault, n]}" for n in (1, 2)), f"{total:.0%}", extra[fault]]

    print_table(["Cause", "Alone", "With another", "Recall", "Named beside other faults"], map(recall_row, FAULTS))
    print_table(["Sound sampler", "Accused"], ([x, f"{found[x, 0]} of {planted[x, 0]}"] for x in SOUND_SAMPLERS))
    print_table(["Mistaken case", "Its recipe", "Verdict"], mistakes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=150, help="for each model")
    parser.add_argument("--seed", type=int, default=2, help="the tests were chosen on seeds 0 and 1")
    parser.add_argument("--models", nargs="+", default=MODELS, help="Hugging Face model names")
    arguments = parser.parse_args()
    print_results(case for name in arguments.models for case in audited_cases(name, arguments.cases, arguments.seed))
