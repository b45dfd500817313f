"""The audit's confusion matrix, over known causes of mismatch planted in the logits of real language models."""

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
    parser.add_argument("--cases", type=int, default=50, help="test cases for each cause and model")
    parser.add_argument("--sequences", type=int, default=48, help="sequences in each test case")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--models", nargs="+", default=MODELS, help="Hugging Face model names")
    arguments = parser.parse_args()

    rng = np.random.default_rng(arguments.seed)
    confusion: Counter[tuple[str, str]] = Counter()
    mistakes: Counter[tuple[str, ...]] = Counter()
    for model in arguments.models:
        bank = real_bank(model)
        for cause in CAUSES:
            for _ in range(arguments.cases):
                case = plant(cause, bank, rng, arguments.sequences)
                verdict = offbeat.audit(case.logp_train, case.logp_sampler).cause
                confusion[cause, verdict] += 1
                if verdict != cause:
                    mistakes[model, cause, case.description, verdict] += 1

    cases_per_cause = arguments.cases * len(arguments.models)
    print_table(
        ["Planted", *VERDICTS, "Recall"],
        (
            [
                cause,
                *(confusion[cause, verdict] or "" for verdict in VERDICTS),
                f"{confusion[cause, cause] / cases_per_cause:.1%}",
            ]
            for cause in CAUSES
        ),
    )
    false_positives = sum(confusion[benign, bug] for benign in CAUSES[:2] for bug in CAUSES[2:])
    print(f"\n{false_positives} of {2 * cases_per_cause} bug-free samplers were diagnosed with a bug.")
    print_table(
        ["Model", "Planted", "Variant", "Verdict", "Cases"], ([*mistake, count] for mistake, count in mistakes.items())
    )
