"""What a lag costs in return, with the correction and without: the last policy of each seed, on 20 fresh episodes."""

import argparse
import statistics
import tempfile
from collections.abc import Iterator

from harness import metrics, print_machine, print_table

import offbeat

STEPS, SEEDS = 1_000_000, (5, 6, 7, 8, 9)
CORRECTIONS = {"default": {}, "`none`": {"correction": "none"}, "`--vtrace`": {"vtrace": True}}
# For each environment: the corrections to try at each lag.
LAGS = {"LunarLander-v3": {1: ["default", "`none`"], 16: [*CORRECTIONS]}, "HalfCheetah-v5": {4: [*CORRECTIONS]}}


def rows(envs: list[str], seeds: list[int], workers: int | None) -> Iterator[list[str]]:
    for env in envs:
        arms = [(0, "", {}), *((lag, name, CORRECTIONS[name]) for lag, names in LAGS[env].items() for name in names)]
        means = []
        for lag, name, flags in arms:
            settings = {"steps": STEPS, "lag": lag, "workers": workers, "progress": False, **flags}
            with tempfile.TemporaryDirectory() as out:
                runs = offbeat.train(env, seeds=seeds, out=out, **settings).runs
                returns = [offbeat.evaluate(run).mean_return for run in runs]
                k3 = statistics.median(
                    statistics.median(row.get("mismatch_k3", 0) for row in metrics(run.run)) for run in runs
                )
            means.append(statistics.fmean(returns))
            each = " / ".join(f"{value:,.0f}" for value in returns)
            yield [env, lag, name, f"{k3:.2g}", f"{means[-1]:,.0f}", f"{means[-1] / means[0]:.0%}", each]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=list(LAGS), metavar="ENV")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--workers", type=int, help="it changes no figure")
    arguments = parser.parse_args()
    print_machine()
    header = ["Environment", "Lag", "Correction", "Median k3", "Mean return", "Of lag 0", "Each seed"]
    print_table(header, rows(arguments.envs, arguments.seeds, arguments.workers))
