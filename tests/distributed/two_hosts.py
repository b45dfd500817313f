"""Run by test_network.py through `sealed`: two network namespaces joined by a virtual cable, and a job across them."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

HERE, THERE = "10.77.0.1", "10.77.0.2"
PYTHON, RAY = sys.executable, str(Path(sys.executable).with_name("ray"))
TRAIN = ["train", "CartPole-v1", "--steps=640", "--envs=4", "--rollout-steps=16", "--hidden=8", "--out=run"]


def connect_second_host():
    """Return the words that run a command there. Each host's end of the cable is called wire."""
    holder = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec sleep 600"], stdout=subprocess.PIPE)
    holder.stdout.readline()
    there = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
    subprocess.run(f"ip link add wire type veth peer name wire netns {holder.pid}".split(), check=True)
    for prefix, address in (([], HERE), (there, THERE)):
        for words in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
            subprocess.run([*prefix, "ip", *words.split()], check=True)
    return there


def train_on_two_ranks(there):
    os.environ["GLOO_SOCKET_IFNAME"] = "wire"
    launch = [PYTHON, "-m", "torch.distributed.run", "--nnodes=2", f"--master-addr={HERE}"]
    Path("elsewhere").mkdir()  # a new run needs no shared folder
    second = subprocess.Popen([*there, *launch, "--node-rank=1", "-m", "offbeat", *TRAIN], cwd="elsewhere")
    subprocess.run([*launch, "--node-rank=0", "-m", "offbeat", *TRAIN], check=True)
    assert second.wait() == 0


def sample_on_ray(there):
    os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "made-up"}
    start = [RAY, "start", f"--object-store-memory={80 * 2**20}"]
    head = ["--head", "--port=6379", "--include-dashboard=false", f"--node-ip-address={HERE}", "--num-cpus=0"]
    subprocess.run([*start, *head], check=True)
    subprocess.run([*there, *start, f"--address={HERE}:6379", f"--node-ip-address={THERE}", "--num-cpus=1"], check=True)
    time.sleep(1)
    subprocess.run([PYTHON, "-m", "offbeat", "train", *sys.argv[2:], *TRAIN[2:], f"--ray={HERE}:6379"], check=True)


if __name__ == "__main__":
    {"ranks": train_on_two_ranks, "ray": sample_on_ray}[sys.argv[1]](connect_second_host())
    (link,) = json.loads(subprocess.check_output(["ip", "-json", "-stats", "link", "show", "wire"]))
    Path("received").write_text(str(link["stats64"]["rx"]["bytes"]))
