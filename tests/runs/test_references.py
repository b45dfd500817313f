"""What a run names: its files when a project moves, and its code when the run is someone else's."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import SMALL, settings_of

import offbeat

SIMULATOR = """\
from pathlib import Path

import gymnasium as gym

Path("imported").touch()


class Sim(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, pay=PAY):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        return [0.0], {}

    def step(self, action):
        return [0.0], self.pay, True, False, {}


gym.register("Registered-v0", Sim)
"""


def write_simulator(path, pay=1.0):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(SIMULATOR.replace("PAY", str(pay)).replace('gym.register("Registered-v0", Sim)', ""))


@pytest.fixture
def become_another_user(monkeypatch, tmp_path):
    def switch():
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another-user"))
        Path("imported").unlink(missing_ok=True)
        for simulator in Path().rglob("sim.py"):  # so that it would be imported again
            simulator.write_text(simulator.read_text() + "\n")

    return switch


def edit_config(run, change):
    path = Path(run, "config.json")
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))


def test_a_copied_project_uses_its_own_files():
    write_simulator("first/sim.py")
    Path("first/demos.csv").write_text("x,action\n" + "0.1,0\n0.7,1\n0.3,0\n" * 20)
    offbeat.clone("first/demos.csv", env="first/sim.py:Sim", steps=2, hidden=8, out="first/runs/clone", progress=False)
    offbeat.train("first/sim.py:Sim", init="first/runs/clone", steps=64, out="first/runs/ppo", **SMALL)
    assert str(Path.cwd()) not in Path("first/runs/ppo/config.json").read_text()

    shutil.copytree("first", "second")
    write_simulator("second/sim.py", pay=5.0)
    assert [offbeat.evaluate(f"{name}/runs/ppo").mean_return for name in ("first", "second")] == [1, 5]
    shutil.rmtree("first")
    assert offbeat.resume("second/runs/clone", steps=4, progress=False).mean_return == 5
    assert offbeat.train("second/sim.py:Sim", config="second/runs/ppo", progress=False).mean_return == 5


def test_a_run_moved_alone_finds_what_stayed_behind():
    write_simulator("project/sim.py", pay=3.0)
    offbeat.train("project/sim.py:Sim", steps=32, out="project/run", **SMALL)
    Path("archive/old").mkdir(parents=True)
    shutil.move("project/run", "archive/old/run")
    with pytest.warns(UserWarning, match="has moved away from .*project/sim.py"):
        assert offbeat.resume("archive/old/run", steps=64, progress=False).mean_return == 3
    assert offbeat.evaluate("archive/old/run").mean_return == 3


@pytest.mark.parametrize(
    "words", ["eval run", "eval run/policy.safetensors", "record run --out demos.npz", "resume run --steps 64"]
)
def test_another_users_run_needs_trust(words, cli, become_another_user):
    write_simulator("sim.py")
    offbeat.train("sim.py:Sim", steps=32, out="run", **SMALL)
    become_another_user()
    refused = cli(*words.split())
    assert refused.status == 2 and str(Path("sim.py").resolve()) in refused.err and "--trust" in refused.err
    assert not Path("imported").exists()
    assert cli(*words.split(), "--trust").status == 0
    assert cli("eval", "run").status == 0


def test_trust_by_the_variable_is_not_remembered(cli, become_another_user, monkeypatch):
    write_simulator("sim.py")
    offbeat.train("sim.py:Sim", steps=32, out="run", **SMALL)
    become_another_user()
    monkeypatch.setenv("OFFBEAT_TRUST", "1")
    assert cli("resume", "run", "--steps", 64).status == 0
    monkeypatch.setenv("OFFBEAT_TRUST", "0")
    assert cli("eval", "run").status == 2


def test_code_that_the_user_names_and_plain_ids_need_no_trust(run, become_another_user):
    write_simulator("sim.py")
    write_simulator("mine.py", pay=2.0)
    offbeat.train("sim.py:Sim", steps=32, out="theirs", **SMALL)
    become_another_user()
    assert offbeat.evaluate(run, episodes=1).episodes == 1
    assert offbeat.evaluate("theirs", env="mine.py:Sim").mean_return == 2
    offbeat.resume("theirs", env="mine.py:Sim", steps=64, progress=False)
    assert offbeat.evaluate("theirs").mean_return == 2


@pytest.mark.parametrize("env", ["../sim.py:Sim", "sim.py:Sim", "sim:Registered-v0"])
def test_an_edited_run_loses_its_trust(env, run):
    Path("sim.py").write_text(SIMULATOR.replace("PAY", "1"))
    edit_config(run, lambda record: record.update(env=env))
    with pytest.raises(offbeat.InputError, match="neither made nor trusted"):
        offbeat.evaluate(run)
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    "named",
    [
        {"relabel": "../sim.py:Sim"},
        {"reward": ["../sim.py:Sim"]},
        {"reward": "sim.py:Sim,len"},
        {"reward": ["sim.py:Sim,len"]},
        {"model": "someone/model", "trust_remote_code": True},
        {"trust_remote_code": True},
        {"ray": "127.0.0.1:1"},
    ],
    ids=str,
)
def test_every_kind_of_code_in_the_settings_needs_trust(named, run, cli):
    write_simulator("sim.py")
    edit_config(run, lambda record: record["settings"].update(named))
    for words in (["dream", "CartPole-v1", "--config", run], ["train", "CartPole-v1", "--config", run / "config.json"]):
        assert "neither made nor trusted" in cli(*words).err
    assert "neither made nor trusted" in cli("resume", run).err
    assert not Path("imported").exists()


@pytest.mark.parametrize("name", ["env", "encoder"])
@pytest.mark.parametrize("words", ["resume run", "train CartPole-v1 --config run"])
def test_code_cannot_hide_among_a_runs_settings(name, words, run, cli):
    write_simulator("sim.py")
    edit_config(run, lambda record: record["settings"].update({name: "sim.py:Sim"}))
    assert cli(*words.split()).status == 2
    assert not Path("imported").exists()


def test_a_run_cannot_pass_for_plain_settings(run, cli):
    write_simulator("sim.py")
    (run / "config.json").write_text(json.dumps({"relabel": "sim.py:Sim", "init": "run"}))
    for config in (run, run / "config.json"):
        assert "no format version" in cli("dream", "CartPole-v1", "--config", config).err


def test_a_format_1_run_keeps_its_absolute_paths_and_its_vtrace():
    write_simulator("sim.py", pay=4.0)
    offbeat.train("sim.py:Sim", steps=32, lag=1, workers=0, out="run", **SMALL)

    def as_format_1(record):
        del record["id"], record["settings"]["vtrace"]
        record.update(format=1, env=f"{Path('sim.py').resolve()}:Sim")

    edit_config("run", as_format_1)
    assert offbeat.evaluate("run", trust=True).mean_return == 4
    assert settings_of(offbeat.train("sim.py:Sim", config="run", progress=False))["vtrace"]
    offbeat.resume("run", steps=64, progress=False)
    assert settings_of("run")["vtrace"] and json.loads(Path("run/config.json").read_text())["env"] == "../sim.py:Sim"
    assert offbeat.evaluate("run").mean_return == 4
