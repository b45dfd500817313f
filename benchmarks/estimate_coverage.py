"""How often the intervals of `offbeat estimate` hold the truth, on random tabular problems and bandits.

Sizes, loggers and targets vary, and a third of the logs lack the logger's probabilities.
"""

import argparse
import tempfile
import warnings
from collections import defaultdict
from typing import Any

import numpy as np
from exact_values import Bandit, TabularProblem, softmax
from harness import print_table

import offbeat
from offbeat.estimation.results import Estimate


def tabular_trial(rng: np.random.Generator) -> tuple[Any, dict[str, Any], float]:
    """A controller, its logs, and its true value."""
    states, actions, horizon = rng.integers(3, 13), rng.integers(2, 5), rng.choice([3, 8, 20, 50])
    problem = TabularProblem.random(rng, states, actions, horizon, terminates=rng.random() < 0.5)
    logits = rng.normal(0, rng.choice([0.3, 1.0, 2.0]), (states, actions))
    target = softmax(logits + rng.normal(0, rng.choice([0.3, 1.0, 30.0]), logits.shape))
    logs = problem.log(softmax(logits), rng.choice([30, 100, 300, 1000]), rng)
    return lambda obs: target[int(obs[0])][: logs["action"].max() + 1], logs, problem.value(target)


def bandit_trial(rng: np.random.Generator) -> tuple[Any, dict[str, Any], float]:
    shape = rng.integers(2, 7), rng.choice([2, 4, 10])
    bandit = Bandit(rng.normal(0, 0.6, shape), bias=rng.choice([0.0, -2.0, -4.5]))
    logger = rng.normal(0, rng.choice([0.1, 0.5, 1.0]), shape)
    weights = logger + rng.normal(0, rng.choice([0.3, 1.0, 30.0]), shape)
    logs = bandit.log(lambda contexts: softmax(contexts @ logger), rng.choice([300, 1000, 5000]), rng)
    return lambda obs: softmax(obs @ weights), logs, bandit.value(lambda contexts: softmax(contexts @ weights))


def run_trial(index: int, seed: int, page: str) -> tuple[str, Estimate, float]:
    kind, trial = ("bandit", bandit_trial) if index % 2 else ("tabular", tabular_trial)
    controller, logs, truth = trial(np.random.default_rng([seed, index]))
    if index % 3 == 2:
        kind += ", no probabilities"
        logs = {name: column for name, column in logs.items() if name not in ("action_prob", "propensity")}
    return kind, offbeat.estimate(controller, logs, out=page), truth


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    outcomes = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for index in range(arguments.trials):
            kind, estimate, truth = run_trial(index, arguments.seed, f"{folder}/estimate.html")
            holds = None if estimate.ci95 is None else estimate.ci95[0] <= truth <= estimate.ci95[1]
            outcomes[kind].append(holds)
            outcomes["all"].append(holds)
    print_table(
        ["Problem", "Trials", "Intervals given", "Hold the truth"],
        ([kind, len(own), len(own) - own.count(None), own.count(True)] for kind, own in sorted(outcomes.items())),
    )
