"""Sampling on a real Ray cluster. Whatever calls `ray.init` runs in another process, through `sealed`."""

import json
import socket
import sys
from pathlib import Path

import numpy as np
from helpers import OFFBEAT, ROOT, SMALL, assert_same_weights, metrics, run_sealed

import offbeat
from offbeat.storage import load_tensors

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

ENCODER = """
from encoder_layers import Scaled

class Encoder(Scaled):
    pass
"""

ENCODER_LAYERS = """
from pathlib import Path
import torch

SCALE = float(Path(__file__).with_name("scale.txt").read_text())

class Scaled(torch.nn.Module):
    def forward(self, obs):
        return SCALE * obs
"""

# It has a token, as the user of a real cluster would, and shortens the 40 seconds for which Ray waits.
TRAIN_AT_A_SILENT_PORT = """
import os, socket
os.environ["RAY_AUTH_TOKEN"] = "made-up"
os.environ["RAY_py_gcs_connect_timeout_s"] = os.environ["RAY_gcs_rpc_server_connect_timeout_s"] = "1"
import offbeat

with socket.create_server(("127.0.0.1", 0)) as server:
    try:
        offbeat.train("CartPole-v1", ray=f"127.0.0.1:{server.getsockname()[1]}")
    except offbeat.InputError as error:
        print(error)
"""


def test_a_run_survives_the_loss_of_a_node():
    toys = (ROOT / "tests" / "toys.py").read_text()
    files = {
        "simulator/sim.py": SIMULATOR,
        "simulator/toys.py": toys,
        "simulator/length.txt": "7",
        "simulator/.gitignore": "*.txt",
        "networks/encoder.py": ENCODER,
        "networks/encoder_layers.py": ENCODER_LAYERS,
        "networks/scale.txt": "2",
        "project/sims/toys.py": toys,
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    run_sealed(sys.executable, Path(__file__).with_name("two_nodes.py"))
    outcome, rows = json.loads(Path("outcome.json").read_text()), metrics("run")

    assert [row["steps"] for row in rows] == list(range(64, 641, 64))
    assert sum("Sending 6 files" in notice for notice in outcome["notices"]) == 1
    assert sum("was lost" in notice for notice in outcome["notices"]) == 1
    assert rows[0]["info/node"] != rows[-1]["info/node"]
    assert {row["mean_length"] for row in rows} == {7}  # no lost episode ran on into a new one

    assert "the gearbox broke" in outcome["raise"] and "lost 3 times in a row" in outcome["crash"]
    assert "sims/toys.py" in outcome["raise"] and str(Path("project").resolve()) not in outcome["raise"]  # Ray's copy
    assert outcome["stays_connected"] and not outcome["is_connected"]


def test_a_local_cluster_gives_the_same_weights():
    flags = ["--envs=2", "--rollout-steps=16", "--epochs=2", "--hidden=8", "--steps=320", "--lag=2"]
    ray_run = json.loads(run_sealed(*OFFBEAT, "train", "CartPole-v1", "--ray=local", "--json", *flags))["run"]
    single_process_run = offbeat.train("CartPole-v1", steps=320, lag=2, workers=0, **SMALL)
    assert_same_weights(offbeat.load(ray_run).weights, offbeat.load(single_process_run).weights)
    assert offbeat.resume(ray_run, steps=352, ray="none", workers=0, progress=False).steps == 352


def test_a_local_cluster_gives_dqn_the_same_weights():
    words = ["train", "Taxi-v4", "--algo=dqn", "--hidden=8", "--steps=320", "--workers=2", "--json"]
    ray_run = json.loads(run_sealed(*OFFBEAT, *words, "--ray=local"))["run"]
    single_process_run = offbeat.train("Taxi-v4", algo="dqn", hidden=8, steps=320, progress=False)
    assert_same_weights(offbeat.load(ray_run).weights, offbeat.load(single_process_run).weights)


DREAMING = ["--size=nano", "--envs=2", "--batch-size=2", "--batch-length=4", "--learning-starts=20", "--train-ratio=2"]
CRASHING_ONCE = """
import os, pathlib
import gymnasium as gym, numpy as np

class Sim(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)
    lifetime = 0

    def reset(self, **options):
        self.t = 0
        return np.float32([0]), {}

    def step(self, action):
        self.t, self.lifetime = self.t + 1, self.lifetime + 1
        if self.lifetime == 17 and not pathlib.Path("crashed").exists():
            pathlib.Path("crashed").touch()
            os._exit(1)
        return np.float32([self.t]), 1.0, False, self.t == 7, {}
"""


def test_a_local_cluster_gives_dreamer_the_same_weights(cli):
    words = ["dream", "CartPole-v1", "--steps=100", *DREAMING]
    run_sealed(*OFFBEAT, *words, "--ray=local", "--out=on-ray")
    cli(*words, "--out=here")
    assert_same_weights(*(load_tensors(Path(run, "checkpoint.safetensors"))[0] for run in ("on-ray", "here")))


def test_dreamer_joins_no_lost_episode_to_the_next():
    Path("sim.py").write_text(CRASHING_ONCE)
    run_sealed(*OFFBEAT, "dream", "sim.py:Sim", "--steps=80", "--ray=local", "--workers=1", "--out=run", *DREAMING)
    saved = load_tensors(Path("run/checkpoint.safetensors"))[0]
    times, goes_on = saved["replay.obs.0"][:, 0], ~saved["replay.first"]
    assert Path("crashed").exists() and metrics("run")[-1]["mean_length"] == 7
    assert (np.diff(times)[goes_on[1:]] == 1).all() and (times[~goes_on] == 0).all()
    assert (saved["replay.reward"] == goes_on).all()


def test_a_closed_port_is_reported_before_anything_is_made(cli):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        result = cli("train", "CartPole-v1", "--ray", f"127.0.0.1:{closed_port.getsockname()[1]}")
    assert result.status == 2 and "No Ray cluster can be reached" in result.err
    assert not Path("runs").exists()


def test_a_server_that_is_not_ray_is_reported_and_leaves_no_run():
    # With its default of 20 attempts, Ray would take longer than this.
    assert "Cannot join the Ray cluster" in run_sealed(sys.executable, "-c", TRAIN_AT_A_SILENT_PORT, timeout=60)
    assert not list(Path().glob("runs/*"))


def test_a_wrong_address_or_environment_is_refused(cli):
    assert "must be the head node's HOST:PORT" in cli("train", "CartPole-v1", "--ray", "cluster").err
    assert "workers is 0" in cli("train", "CartPole-v1", "--ray", "local", "--workers", 0).err


SWEEP_AND_CURRICULUM = """
import json, sys, offbeat
from offbeat.sampling.cluster import connect
from offbeat.sampling.shipping import UserCode

toys, small = sys.argv[1], {"steps": 320, "envs": 2, "rollout_steps": 16, "ray": "local", "progress": False}
with connect("local", UserCode((), ".")):
    run = offbeat.train(f"{toys}:Levelled", lag=1, callback=lambda row, run: run.set_attr("level", 2.0), **small)
    best = offbeat.sweep(f"{toys}:Throttle", space={"learning_rate": [0.02]}, trials=2, final_seeds=2, **small)
print(json.dumps([run.details["training_return"], best.settings, offbeat.evaluate(best).episodes]))
"""


def test_a_callback_reaches_the_actors_and_a_sweep_brings_its_runs_home():
    printed = run_sealed(sys.executable, "-c", SWEEP_AND_CURRICULUM, ROOT / "tests" / "toys.py")
    assert json.loads(printed.splitlines()[-1]) == [10, {"learning_rate": 0.02}, 20]
