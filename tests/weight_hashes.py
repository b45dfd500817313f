"""Prints a hash of every saved tensor after a short run, and after resuming it, for each method and its main options.

A refactoring must leave the output as it was. Compare two commits on one machine:

    python tests/weight_hashes.py > after.txt && diff before.txt after.txt
"""

import contextlib
import hashlib
import io
import os
import sys
import tempfile
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # sums depend on the thread count
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "benchmarks"))

from kinds import KINDS, write_inputs
from safetensors.numpy import load_file

from offbeat.cli import main

RELABEL = "def leftwards(obs, action, next_obs):\n    return -next_obs[:, 0]\n"
SMALL = "--envs 2 --rollout-steps 8 --epochs 2"
DREAM, CLONE, SFT, TUNE = (KINDS[kind][0] for kind in ("dream", "clone", "clone_language", "tune"))

# Each run's command and steps. A later one may start from an earlier one.
RUNS = {
    **{kind: (words, 4 * steps_per_row) for kind, (words, steps_per_row) in KINDS.items()},
    "ppo_defaults": ("train Pendulum-v1", 1024),
    "ppo_torch": (f"train Pendulum-v1 --engine torch {SMALL}", 64),
    "ppo_memory": (f"train Pendulum-v1 --memory gru --frames 2 {SMALL}", 64),
    "ppo_images": (f"train sim.py:Pictured {SMALL}", 32),
    "ppo_workers": (f"train CartPole-v1 --workers 2 --lag 2 --vtrace {SMALL}", 96),
    "ppo_masks": (f"train Taxi-v4 --seeds 0,1 {SMALL}", 64),
    "ppo_from_clone": (f"train sim.py:Cue --init clone --demos demos.csv --eval-every 32 {SMALL}", 128),
    "ppo_from_ppo": (f"train Pendulum-v1 --init ppo_defaults --warmup-steps 16 {SMALL}", 64),
    "clone_defaults": ("clone demos.csv --seeds 1,2", 150),
    "clone_memory": (f"{CLONE} --memory gru", 4),
    "clone_from_ppo": (f"{CLONE} --init ppo", 4),
    "dream_continuous": (DREAM.replace("sim.py:Cue", "Pendulum-v1") + " --action-repeat 2 --train-ratio 8", 48),
    "dream_masks": (DREAM.replace("sim.py:Cue", "Taxi-v4") + " --explore none", 32),
    "dream_images": (DREAM.replace("Cue", "Pictured") + " --image-size 16", 32),
    "dream_pure": (f"{DREAM} --explore pure --eval-every 16", 32),
    "dream_relabelled": (f"{DREAM} --init dream_pure --relabel task.py:leftwards --updates 3", 16),
    "clone_language_again": (f"{SFT} --init clone_language", 2),
    "tune_int8": (f"{TUNE} --sampler int8 --kl-coef 0.1 --updates-per-batch 2 --top-k 3", 4),
    "tune_from_tune": (f"{TUNE} --init tune --sampler bf16 --seeds 0,1", 2),
}


def run_quietly(*words):
    with contextlib.redirect_stdout(io.StringIO()):
        assert main([*map(str, words), "--no-progress"]) == 0, words


def hash_of(run):
    digest = hashlib.sha256()
    for file in sorted(Path(run).rglob("*.safetensors")):
        if file.stem in ("checkpoint", "policy", "best"):
            for name, array in sorted(load_file(file).items()):
                digest.update(f"{file} {name} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()[:16]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["XDG_DATA_HOME"] = folder
        write_inputs(folder)
        Path("task.py").write_text(RELABEL)
        for name, (words, steps) in RUNS.items():
            run_quietly(*words.split(), "--steps", steps, "--out", name)
            first_hash = hash_of(name)
            run_quietly("resume", name, "--steps", 2 * steps)
            print(f"{name:22} {first_hash} {hash_of(name)}", flush=True)
