"""Run by test_cluster.py through `sealed`: trains on a Ray cluster of two nodes, and kills one of them."""

import json
import shutil
import time
import warnings
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

import offbeat

SETTINGS = {"envs": 4, "rollout_steps": 16, "epochs": 1, "hidden": (8,), "progress": False, "lag": 1}
NODE = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 80 * 2**20}


def train_and_lose_a_node(cluster):
    """offbeat connects, and uploads the folders of the simulator and the encoder. Returns the notices."""
    second_node = cluster.add_node(**NODE)

    def kill_second_node(metrics):
        if metrics["updates"] == 3:
            for folder in ("simulator", "networks"):  # so that a new actor has only what was uploaded
                shutil.rmtree(folder)
            cluster.remove_node(second_node, allow_graceful=False)
            while all(node["Alive"] for node in ray.nodes()):  # or this short run would end before its actor did
                time.sleep(0.1)

    with warnings.catch_warnings(record=True) as notices:
        offbeat.train(
            "simulator/sim.py:Sim",
            encoder="networks/encoder.py:Encoder",
            ray=cluster.address,
            steps=640,
            out="run",
            info_keys=["node"],
            callback=kill_second_node,
            **SETTINGS,
        )
    return [str(notice.message) for notice in notices]


def train_on_the_callers_connection(cluster):
    """The caller connects, and uploads a folder above the simulator's. Returns each fault's error message."""
    ray.init(cluster.address, runtime_env={"working_dir": "project"})
    errors = {}
    for fault in ("raise", "crash"):
        try:
            offbeat.train("project/sims/toys.py:Faulty", env_kwargs={"fault": fault, "when": 5}, ray="auto", **SETTINGS)
        except offbeat.RunError as error:
            errors[fault] = str(error)
    return errors


cluster = Cluster(initialize_head=True, head_node_args=NODE | {"include_dashboard": False})
try:
    outcome = {"notices": train_and_lose_a_node(cluster), "is_connected": ray.is_initialized()}
    outcome |= train_on_the_callers_connection(cluster)
    outcome["stays_connected"] = ray.is_initialized()
finally:
    ray.shutdown()
    cluster.shutdown()
Path("outcome.json").write_text(json.dumps(outcome))
