import csv
import json
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import ROOT
from toys import Counter, Mimic, toy

import offbeat
from offbeat import InputError
from offbeat.data.demos.config import DemoConfig
from offbeat.data.demos.reading import read_demonstrations
from offbeat.envs.layout import make_layout


def parity(obs):
    return int(obs[0]) % 2


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_each_row_pairs_an_observation_with_the_action_taken_from_it(mode):
    env = SyncVectorEnv([lambda: Counter(length=3)] * 2, autoreset_mode=mode) if mode else Counter(length=3)
    recording = offbeat.record(parity, env=env, episodes=3)
    arrays = np.load(recording)
    assert (recording.episodes, recording.steps, recording.mean_return) == (3, 9, 6)
    assert arrays["observations"].ravel().tolist() == [0, 1, 2] * 3 and arrays["actions"].tolist() == [0, 1, 0] * 3
    assert arrays["rewards"].tolist() == [1, 2, 3] * 3
    assert arrays["timeouts"].tolist() == [0, 0, 1] * 3 and not arrays["terminals"].any()


def test_minari_itself_opens_the_dataset(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
    offbeat.record(parity, env=toy("Counter"), env_kwargs={"terminates": True}, episodes=2, out="toys/counter-v0")
    dataset = minari.load_dataset("toys/counter-v0")
    assert (dataset.total_episodes, dataset.total_steps, dataset.id) == (2, 10, "toys/counter-v0")
    assert dataset[1].observations.ravel().tolist() == [0, 1, 2, 3, 4, 5]
    assert dataset[1].terminations.tolist() == [0, 0, 0, 0, 1] and dataset.action_space == Counter.action_space
    offbeat.record(lambda _: 0, env="CartPole-v1", max_episode_steps=5, out="cartpole-v0")
    assert minari.load_dataset("cartpole-v0").recover_environment().spec.max_episode_steps == 5
    with pytest.raises(InputError, match="such as expert-v0"):
        offbeat.record(parity, env=Counter, out="plain")


@pytest.mark.parametrize("out", ["demos.npz", "demos.csv", "demos-v0"])
def test_every_format_reads_back_exactly(out):
    shown = []
    offbeat.record(lambda obs: shown.append(obs[0]["wanted"]) or shown[-1], env=Mimic, episodes=3, out=out)
    layouts = make_layout(Mimic.observation_space, "observation"), make_layout(Mimic.action_space, "action")
    demos = read_demonstrations(out, DemoConfig(), layouts)
    for leaves in (demos.obs, demos.actions):
        for leaf, wanted in zip(leaves, zip(*map(layouts[1].split, shown), strict=True), strict=True):
            np.testing.assert_array_equal(leaf, wanted)
    assert demos.counts["episodes"] == 3


def test_a_run_is_recorded_and_never_overwritten(cli, run):
    result = json.loads(cli("record", run, "--out", "demos.csv", "--episodes", 2, "--json").out)
    with Path("demos.csv").open() as file:
        rows = list(csv.DictReader(file))
    policy = offbeat.load(run)
    assert len(rows) == result["steps"] == 2 * result["mean_return"]
    assert all(policy.act([float(row[f"obs_{i}"]) for i in range(4)]) == int(row["action"]) for row in rows)
    for out, message in (("demos.csv", "never overwritten"), ("demos.xlsx", "must end in .npz or .csv")):
        done = cli("record", run, "--out", out)
        assert done.status == 2 and message in done.err


def test_a_controller_in_a_file_is_teacher_and_baseline():
    pilot, env = f"{ROOT}/examples/pilot.py:steer", f"{ROOT}/examples/docking.py:Docking"
    assert offbeat.evaluate(pilot, env=env).success_rate == 1
    clone = offbeat.clone(offbeat.record(pilot, env=env, out="flights.csv"), env=env, steps=1000, progress=False)
    assert offbeat.evaluate(clone).success_rate > 0.9


def test_a_class_starts_each_episode_afresh():
    class FirstOnly:
        def reset(self):
            self.has_acted = False

        def act(self, _obs):
            action, self.has_acted = int(not self.has_acted), True
            return action

    assert np.load(offbeat.record(FirstOnly, env=Counter, episodes=2))["actions"].tolist() == [1, 0, 0, 0, 0] * 2


def test_a_controllers_faults():
    with pytest.raises(InputError, match="Give --env"):
        offbeat.evaluate(parity)
    with pytest.raises(InputError, match=r"returned 2, which Counter cannot take.*Discrete\(2\)"):
        offbeat.evaluate(lambda _: 2, env=Counter)
    with pytest.raises(InputError, match="must take one observation"):
        offbeat.evaluate(lambda: 0, env=Counter)
    with pytest.raises(ZeroDivisionError):
        offbeat.record(lambda _: 1 / 0, env=Counter)
    assert not list(Path().iterdir())
    with pytest.warns(UserWarning, match="clipped"):
        recording = offbeat.record(lambda _: 9.0, env=lambda: gym.make("Pendulum-v1"), episodes=1)
    assert set(np.load(recording)["actions"].ravel()) == {2}
