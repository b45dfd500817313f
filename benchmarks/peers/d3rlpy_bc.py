"""d3rlpy's behaviour cloning, in the peer's environment. Takes a JSON job and prints a JSON result."""

import json
import sys
import time
from typing import Any

import d3rlpy
import numpy as np
import torch


def main(job: dict[str, Any]) -> None:
    torch.set_num_threads(job["threads"])
    arrays = np.load(job["data"])
    dataset = d3rlpy.dataset.MDPDataset(
        **{key: arrays[key] for key in arrays if key not in ("next_observations", "log_prob")}
    )
    encoder = d3rlpy.models.VectorEncoderFactory([64, 64], activation="tanh")
    config = d3rlpy.algos.DiscreteBCConfig if job["discrete"] else d3rlpy.algos.BCConfig
    quiet = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
    epochs = config(batch_size=256, encoder_factory=encoder).create().fitter(dataset, job["steps"], 100, **quiet)
    marks = [time.perf_counter() for _ in epochs]
    print(json.dumps({"rate": 256 * 100 * (len(marks) - 1) / (marks[-1] - marks[0])}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
