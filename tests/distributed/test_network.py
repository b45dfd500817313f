"""Ranks and Ray across a real network: two namespaces of this machine, with nothing else connected."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import metrics, run_sealed

SIMULATOR = """
import socket
from gymnasium.envs.classic_control import CartPoleEnv

class Located(CartPoleEnv):
    def step(self, action):
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect(("10.77.0.1", 9))  # it sends nothing, but chooses the address to send from
            return *super().step(action)[:4], {"host": int(probe.getsockname()[0][-1])}
"""


def across_two_hosts(*words):
    cable = ["unshare", "--net", "ip", "link", "add", "one", "type", "veth", "peer", "name", "two"]
    if os.geteuid() or not shutil.which("ip") or subprocess.run(cable, capture_output=True).returncode:
        pytest.skip("needs root, iproute2 and virtual network devices")
    run_sealed(sys.executable, Path(__file__).with_name("two_hosts.py"), *words)
    assert metrics("run")[-1]["steps"] == 640
    return int(Path("received").read_text())


def test_two_ranks_train_across_a_network():
    gradient_bytes = 4 * (2 * 5 * 8 + 9 * 3)
    assert across_two_hosts("ranks") > 10 * gradient_bytes
    assert not list(Path("elsewhere").iterdir())


def test_ray_samples_across_a_network():
    Path("simulator").mkdir()
    Path("simulator/located.py").write_text(SIMULATOR)
    across_two_hosts("ray", "simulator/located.py:Located", "--info-keys=host")
    assert {row["info/host"] for row in metrics("run")} == {2}
