"""What each release stored still opens, acts the same and resumes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from behaviour import behaviour_of
from helpers import assert_same_weights, metrics, settings_of

import offbeat
from offbeat.dreamer.checkpointing import restore
from offbeat.dreamer.config import DreamerConfig
from offbeat.dreamer.spec import AgentSpec
from offbeat.policies.torch_utils import to_numpy
from offbeat.registry import METHODS
from offbeat.runs.folder import RunFolder
from offbeat.settings import parse_config
from offbeat.storage import FORMAT_VERSION, without_prefix

HERE = Path(__file__).parent
FORMATS = [HERE / f"format-{number}" for number in range(1, FORMAT_VERSION + 1)]
RUNS = sorted(run for stored in FORMATS for run in stored.glob("runs/*"))
CLONED = "validation_loss rows episodes train_rows validation_rows test_rows dropped_rows"
DETAILS = {"clone": f"{CLONED} clipped_rows", "clone_language": CLONED, "dream": "updates", "tune": "eval_return model"}


def named(path):
    return str(path.relative_to(HERE))


def test_every_kind_is_frozen_in_todays_format():
    kinds = {json.loads(config.read_text())["kind"] for config in FORMATS[-1].glob("runs/*/config.json")}
    assert kinds == METHODS.keys()


@pytest.mark.parametrize("stored", FORMATS, ids=named)
def test_policies_act_the_same(stored, monkeypatch):
    monkeypatch.chdir(stored)
    for name, actions in json.loads(Path("behaviour.json").read_text()).items():
        if isinstance(actions[0], str):
            assert behaviour_of(name) == actions, name
        else:
            np.testing.assert_allclose(behaviour_of(name), actions, atol=1e-5, err_msg=name)
        assert offbeat.load(name).metadata == {"made": "once"}


@pytest.mark.parametrize("stored", RUNS, ids=named)
def test_a_run_resumes_from_its_own_state(stored, cli):
    shutil.copytree(stored.parents[1], Path.cwd(), dirs_exist_ok=True)
    run = Path("runs", stored.name)
    rows, before = metrics(run), behaviour_of(run)
    result_json = json.loads(cli("resume", run, "--json", "--trust").out)
    assert result_json["steps"] == rows[-1]["steps"]
    assert {"run", "mean_return", "report", *DETAILS.get(run.name, "").split()} <= result_json.keys(), "a key has gone"
    assert behaviour_of(run) == before  # the policy was written again, from the checkpoint
    assert offbeat.resume(run, steps=2 * rows[-1]["steps"], progress=False).steps == 2 * rows[-1]["steps"]
    assert metrics(run)[: len(rows)] == rows
    assert rows[-1].keys() <= set().union(*metrics(run)[len(rows) :]), "a metric has gone"
    assert offbeat.evaluate(run, episodes=1).episodes == 1 and offbeat.report(run).exists()
    assert not (run / "logprobs").exists() or offbeat.audit(run).tokens > 0


@pytest.mark.parametrize("stored", FORMATS, ids=named)
@pytest.mark.parametrize("name", ["played.npz", "played.csv", "played-v0"])
def test_a_recording_is_read_whole(stored, name):
    counts = offbeat.clone(stored / name, steps=1, validation=0, progress=False).details
    assert counts["train_rows"] == 12


@pytest.mark.parametrize("stored", FORMATS, ids=named)
def test_resuming_changes_no_setting_and_makes_no_automatic_one_the_users(stored):
    shutil.copytree(stored, Path.cwd(), dirs_exist_ok=True)
    for name in ("ppo", "clone", "dream"):
        before = RunFolder(Path("runs", name)).read_config()["settings"]
        offbeat.resume(f"runs/{name}", trust=True, progress=False)
        assert RunFolder(Path("runs", name)).read_config()["settings"].items() >= before.items()
    warm = offbeat.train("sim.py:Cue", config="runs/ppo", init="runs/clone", steps=128, progress=False)
    assert settings_of(warm).items() >= {"warmup_steps": 64, "hold_steps": 32}.items()


def test_a_bonus_run_from_before_the_explorer_gets_a_copy_of_its_task_policy():
    shutil.copytree(FORMATS[0], Path.cwd(), dirs_exist_ok=True)
    before = RunFolder(Path("runs/dream")).read_checkpoint().tensors
    assert settings_of("runs/dream")["explore"] == "bonus" and not without_prefix("weights.explorer.", before)
    offbeat.resume("runs/dream", trust=True, progress=False)
    config, spec = (RunFolder(Path("runs/dream")).read_config()[key] for key in ("settings", "policy"))
    config, checkpoint = parse_config(DreamerConfig, config), RunFolder(Path("runs/dream")).read_checkpoint()
    learner, _ = restore(config, AgentSpec.from_json(spec), checkpoint, Path("runs/dream"))

    after, networks = to_numpy(learner.networks.state_dict()), learner.networks
    assert_same_weights(without_prefix("explorer.", after), without_prefix("weights.task.", before))
    sizes = [sum(p.numel() for p in network.parameters() if p.requires_grad) for network in networks.children()]
    world, task, ensemble, explorer = learner.optimiser.squares.split(sizes)
    np.testing.assert_array_equal(np.concatenate([world, task, ensemble]), before["optimiser.squares"])
    np.testing.assert_array_equal(explorer, task)
