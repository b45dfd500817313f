"""d3rlpy's offline RL with its defaults, in the peer's environment. Takes a JSON job, and saves TorchScript."""

import json
import sys
import time
from typing import Any

import d3rlpy
import numpy as np

STEPS_PER_EPOCH = 100


def main(job: dict[str, Any]) -> None:
    start, arrays = time.perf_counter(), np.load(job["data"])
    d3rlpy.seed(job["seed"])
    dataset = d3rlpy.dataset.MDPDataset(
        *(arrays[key] for key in ("observations", "actions", "rewards", "terminals", "timeouts"))
    )
    # In physical units its actors saturate without its scalers, which would be no fair comparison.
    scalers = {}
    if arrays["actions"].dtype.kind == "f" and np.abs(arrays["actions"]).max() > 1:
        scalers = {
            "action_scaler": d3rlpy.preprocessing.MinMaxActionScaler(),
            "observation_scaler": d3rlpy.preprocessing.StandardObservationScaler(),
        }
    algo = getattr(d3rlpy.algos, f"{job['algo']}Config")(**scalers).create()
    quiet = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "save_interval": 10**9}
    for epoch, _ in algo.fitter(dataset, 10**9, STEPS_PER_EPOCH, **quiet):
        if time.perf_counter() - start > job["seconds"]:
            algo.save_policy(job["out"])
            print(json.dumps({"steps": epoch * STEPS_PER_EPOCH}))
            return


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
