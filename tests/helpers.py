import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from sealed import NAMESPACES, sealed

from offbeat.envs.layout import make_layout
from offbeat.policies.spec import PolicySpec

ROOT = Path(__file__).resolve().parents[1]
OFFBEAT = [sys.executable, "-m", "offbeat"]
SMALL = {"envs": 2, "rollout_steps": 16, "epochs": 2, "hidden": (8,), "progress": False}


def metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def settings_of(run):
    return json.loads(Path(run, "config.json").read_text())["settings"]


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, **options).stdout


def run_sealed(*command, timeout=400, status=0):
    """Run a command that listens on the network. Return its stdout, or stderr if it fails."""
    if os.geteuid() == 0 and subprocess.run([*NAMESPACES, "true"], capture_output=True).returncode:
        pytest.skip("as root, this only runs in a network namespace, and none can be made here")
    with sealed(command) as (sealed_command, env):
        process = subprocess.run(sealed_command, env=env, capture_output=True, text=True, timeout=timeout)
    assert process.returncode == status, process.stderr[-4000:]
    return process.stderr if status else process.stdout


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.005)


def spec_of(observation_space, action_space, hidden=(8,), activation="tanh"):
    return PolicySpec(
        make_layout(observation_space, "observation"), make_layout(action_space, "action"), hidden, activation
    )


def random_weights(spec, rng, scale=0.5):
    shapes = {name: shape for network in spec.networks for name, shape in spec.shapes(network).items()}
    return {name: rng.normal(0, scale, shape).astype(np.float32) for name, shape in shapes.items()}


def assert_same_weights(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)


def shared(name):
    """A file of the public test data, which is kept beside the repository rather than in it."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/data/{name}")
    return path
