"""The real clients of MLflow and Weights & Biases, in other processes, with no network and their telemetry off."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import OFFBEAT, metrics
from sealed import NAMESPACES, OFFLINE, sealed

TRAIN = [*OFFBEAT, "train", "CartPole-v1", "--envs", "2", "--rollout-steps", "32", "--steps", "192", "--out", "run"]
READ_MLFLOW = """
import json, mlflow
client = mlflow.MlflowClient()
(run,) = client.search_runs([client.get_experiment_by_name("offbeat").experiment_id])
history = {point.step: point.value for point in client.get_metric_history(run.info.run_id, "value_loss")}
print(json.dumps({"params": run.data.params, "status": run.info.status, "history": sorted(history.items())}))
"""


def run_offline(*command, **variables):
    if os.geteuid() == 0 and subprocess.run([*NAMESPACES, "true"], capture_output=True).returncode:
        pytest.skip("as root, the clients only run in a network namespace, and none can be made here")
    with sealed(command) as (words, env):
        process = subprocess.run(words, env=env | OFFLINE | variables, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr[-3000:]
    return process


def test_mlflow_gets_the_settings_and_every_row_in_one_run_across_a_resume(tmp_path):
    store = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/store.db"}
    assert "logger" not in run_offline(*TRAIN, "--logger", "mlflow", **store).stderr
    run_offline(*OFFBEAT, "resume", "run", "--steps", "256", **store)
    stored = json.loads(run_offline(sys.executable, "-c", READ_MLFLOW, **store).stdout)
    assert stored["history"] == [[row["steps"], row["value_loss"]] for row in metrics("run")]
    assert stored["params"].items() >= {"env": "CartPole-v1", "rollout_steps": "32"}.items()
    assert stored["status"] == "FINISHED"


def test_wandb_gets_every_row_and_no_secret():
    Path("sim.py").write_text("import gymnasium\ndef make(api_key):\n    return gymnasium.make('CartPole-v1')\n")
    train = [word.replace("CartPole-v1", "sim.py:make") for word in TRAIN]
    assert "logger" not in run_offline(*train, "--env-kwargs", '{"api_key": "hunter2"}', "--logger", "wandb").stderr
    (log,) = Path("run/wandb").glob("offline-*/*.wandb")
    assert all(repr(row["value_loss"])[:10].encode() in log.read_bytes() for row in metrics("run"))
    assert not [file for file in Path("run/wandb").rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]


@pytest.mark.parametrize(
    ("name", "variables"),
    [("mlflow", {"MLFLOW_TRACKING_URI": "nonsense://store"}), ("wandb", {"WANDB_PROJECT": "a/b"})],
)
def test_a_logger_that_fails_does_not_end_the_run(name, variables):
    assert f"The {name} logger failed" in run_offline(*TRAIN, "--logger", name, **variables).stderr
    assert metrics("run")[-1]["steps"] == 192
