"""Dreamer's environments in workers: the same run, with the simulator stepping while the learner updates."""

import time
from pathlib import Path

import pytest
from dreamer_runs import TINY, checkpoint
from helpers import assert_same_weights, metrics, settings_of, wait_until
from toys import Toy, toy

import offbeat
from offbeat import RunError
from offbeat.dreamer.learner import Learner

SPLIT = TINY | {"envs": 3, "train_ratio": 4}


@pytest.mark.parametrize(
    ("env", "settings"),
    [("CartPole-v1", {"explore": "bonus"}), (toy("Quiz"), {"env_kwargs": {"masks": "info"}, "action_repeat": 2})],
)
def test_the_number_of_workers_changes_nothing(env, settings):
    alone, shared = (offbeat.dream(env, steps=120, workers=workers, **SPLIT | settings) for workers in (0, 2))
    assert_same_weights(checkpoint(alone), checkpoint(shared))
    offbeat.resume(alone, steps=150, workers=3, progress=False)
    offbeat.resume(shared, steps=150, workers=0, progress=False)
    assert_same_weights(checkpoint(alone), checkpoint(shared))
    assert metrics(alone)[-1]["mean_return"] == metrics(shared)[-1]["mean_return"]


class Waiting(Toy):
    """Its 30th step ends only once an update has run during it."""

    def step(self, action):
        if self.lifetime == 29:
            Path("stepping").touch()
            while not Path("updated").exists():
                time.sleep(0.01)
        return super().step(action)


def test_the_simulator_steps_while_the_learner_updates(monkeypatch):
    update, steps = Learner.update, []

    def meet_the_simulator(*arguments):
        if steps[-1] == 29:
            wait_until(Path("stepping").exists)
            Path("updated").touch()
        return update(*arguments)

    monkeypatch.setattr(Learner, "update", meet_the_simulator)
    settings = SPLIT | {"envs": 1, "train_ratio": 16, "log_every": 1, "final_episodes": 0, "timeout": 60}
    offbeat.dream(Waiting, steps=32, workers=1, callback=lambda row, _: steps.append(row["steps"]), **settings)
    assert Path("updated").exists()


def test_an_unusable_value_names_the_runs_environment():
    with pytest.raises(RunError, match=r"reward is inf, in environment \d at its step 30"):
        offbeat.dream(
            toy("Faulty"), env_kwargs={"fault": "reward", "when": 30}, steps=200, workers=2, out="run", **SPLIT
        )
    assert metrics("run")[-1]["steps"] == 87


def test_a_long_run_on_the_users_simulator_has_workers(monkeypatch):
    monkeypatch.setattr("offbeat.training.placement.usable_cores", lambda: 2)
    for env, workers in ((toy("Toy"), 2), ("CartPole-v1", 0)):
        run = offbeat.dream(env, callback=lambda *_: False, log_every=3, final_episodes=0, **SPLIT)
        assert settings_of(run)["workers"] == workers
