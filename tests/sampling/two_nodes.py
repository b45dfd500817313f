"""Run by test_cluster.py, sealed off: trains on a Ray cluster of two nodes, and kills one of them."""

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


def kill_a_node(row):
    if row["updates"] == 3:
        shutil.rmtree("simulator")  # so that a new actor has only what was shipped
        cluster.remove_node(second, allow_graceful=False)
        while all(node["Alive"] for node in ray.nodes()):  # or this short run would end before its actor did
            time.sleep(0.1)


cluster, told = Cluster(initialize_head=True, head_node_args=NODE | {"include_dashboard": False}), {}
try:
    second = cluster.add_node(**NODE)
    with warnings.catch_warnings(record=True) as notices:
        offbeat.train(
            "simulator/sim.py:Sim",
            ray=cluster.address,
            steps=640,
            out="run",
            info_keys=["node"],
            callback=kill_a_node,
            **SETTINGS,
        )
    told["notices"], told["is_connected"] = [str(notice.message) for notice in notices], ray.is_initialized()

    ray.init(cluster.address)
    for fault in ("raise", "crash"):
        try:
            offbeat.train("toys.py:Faulty", env_kwargs={"fault": fault, "when": 5}, ray="auto", **SETTINGS)
        except offbeat.RunError as error:
            told[fault] = str(error)
    told["stays_connected"] = ray.is_initialized()
finally:
    ray.shutdown()
    cluster.shutdown()
Path("told.json").write_text(json.dumps(told))
