"""Samplers on a real Ray cluster. Whatever starts Ray runs sealed off, in another process."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import OFFBEAT, ROOT, SMALL, assert_same_weights, metrics
from sealed import NAMESPACES, sealed

import offbeat

SIMULATOR = """
import ray, zlib
from pathlib import Path
from toys import Toy

class Sim(Toy):
    def __init__(self):
        super().__init__(length=int(Path(__file__).with_name("length.txt").read_text()))

    def info(self):
        return {"node": zlib.crc32(ray.get_runtime_context().get_node_id().encode())} if self.lifetime else {}
"""


def run_sealed(*command):
    if os.geteuid() == 0 and subprocess.run([*NAMESPACES, "true"], capture_output=True).returncode:
        pytest.skip("as root, Ray only runs in a network namespace, and none can be made here")
    with sealed(command) as (words, env):
        done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def test_a_run_outlives_a_node():
    Path("simulator").mkdir()
    Path("simulator/sim.py").write_text(SIMULATOR)
    Path("simulator/length.txt").write_text("7")
    for folder in ("simulator", "."):
        shutil.copy(ROOT / "tests" / "toys.py", folder)
    run_sealed(sys.executable, Path(__file__).with_name("two_nodes.py"))
    told, rows = json.loads(Path("told.json").read_text()), metrics("run")

    assert [row["steps"] for row in rows] == list(range(64, 641, 64))
    assert sum("was lost" in notice for notice in told["notices"]) == 1
    assert rows[0]["info/node"] != rows[-1]["info/node"]
    assert {row["mean_length"] for row in rows} == {7}  # no lost episode ran on into a new one
    assert "the gearbox broke" in told["raise"] and "lost 3 times in a row" in told["crash"]
    assert told["stays_connected"] and not told["is_connected"]


def test_a_local_cluster_gives_the_same_weights():
    flags = ["--envs=2", "--rollout-steps=16", "--epochs=2", "--hidden=8", "--steps=320", "--lag=2"]
    told = json.loads(run_sealed(*OFFBEAT, "train", "CartPole-v1", "--ray=local", "--json", *flags))
    alone = offbeat.train("CartPole-v1", steps=320, lag=2, workers=0, **SMALL)
    assert_same_weights(offbeat.load(told["run"]).weights, offbeat.load(alone).weights)
    assert offbeat.resume(told["run"], steps=352, ray="none", workers=0, progress=False).steps == 352


@pytest.mark.parametrize("listens", [False, True])
def test_an_unreachable_cluster_is_reported_before_anything_is_made(listens, cli):
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        if listens:
            own.listen()
        result = cli("train", "CartPole-v1", "--ray", f"127.0.0.1:{own.getsockname()[1]}")
    assert result.status == 2 and "No Ray cluster can be reached" in result.err
    assert not Path("runs").exists()


def test_a_wrong_address_or_environment_is_refused(cli):
    assert "must be the head node's HOST:PORT" in cli("train", "CartPole-v1", "--ray", "cluster").err
    assert "workers is 0" in cli("train", "CartPole-v1", "--ray", "local", "--workers", 0).err
