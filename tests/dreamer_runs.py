"""Settings for tiny runs of `offbeat.dream`, and reading what they saved."""

from pathlib import Path

from offbeat.storage import load_tensors

TINY = {"size": "nano", "batch_size": 4, "batch_length": 4, "horizon": 3, "learning_starts": 20, "train_ratio": 1}
TINY |= {"envs": 2, "progress": False}


def checkpoint(run):
    return load_tensors(Path(run, "checkpoint.safetensors"))[0]
