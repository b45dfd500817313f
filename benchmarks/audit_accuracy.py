"""The audit's confusion table, over causes planted in the distributions of real models."""

import argparse
from collections import Counter

import numpy as np
from harness import print_table
from planted import CAUSES, plant
from real_banks import real_bank

import offbeat

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct",)
VERDICTS = (*CAUSES, "unknown")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=50, help="for each cause and model")
    parser.add_argument("--sequences", type=int, default=48, help="in each case")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--models", nargs="+", default=MODELS, help="Hugging Face names")
    arguments = parser.parse_args()

    rng = np.random.default_rng(arguments.seed)
    confusion: Counter[tuple[str, str]] = Counter()
    mistakes: Counter[tuple[str, ...]] = Counter()
    for model in arguments.models:
        bank = real_bank(model)
        for cause in CAUSES:
            for _ in range(arguments.cases):
                case = plant(cause, bank, rng, arguments.sequences)
                found = offbeat.audit(case.logp_train, case.logp_sampler).cause
                confusion[cause, found] += 1
                if found != cause:
                    mistakes[model, cause, case.how, found] += 1

    each = arguments.cases * len(arguments.models)
    print_table(
        ["Planted", *VERDICTS, "Recall"],
        (
            [cause, *(confusion[cause, found] or "" for found in VERDICTS), f"{confusion[cause, cause] / each:.1%}"]
            for cause in CAUSES
        ),
    )
    accused = sum(confusion[honest, bug] for honest in CAUSES[:2] for bug in CAUSES[2:])
    print(f"\n{accused} of {2 * each} honest samplers accused.")
    print_table(
        ["Model", "Planted", "How", "Found", "Cases"], ([*mistake, count] for mistake, count in mistakes.items())
    )
