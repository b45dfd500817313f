"""What a callback can do with the run that is under way."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from helpers import SMALL, assert_same_weights, metrics
from offpolicy_runs import tiny
from toys import Levelled, toy

import offbeat

WRAPPED = partial(gym.wrappers.RecordEpisodeStatistics, stats_key="stats")
DREAMING = {"size": "nano", "learning_starts": 1000, "envs": 2, "log_every": 40, "progress": False}


def curriculum(row, run):
    if row["steps"] == 160:
        run.set_attr("level", 2.0)
        assert set(run.call("raise_level", by=1)) == {3.0}
    run.log("level", np.mean(run.get_attr("level")))


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (lambda: WRAPPED(Levelled()), SMALL),
        (toy("Levelled"), SMALL | {"workers": 2}),
        (lambda: gym.vector.SyncVectorEnv([lambda: WRAPPED(Levelled())] * 2, autoreset_mode="SameStep"), SMALL),
        (Levelled, tiny("dqn", log_every=32)),
    ],
)
def test_a_curriculum_reaches_every_copy(env, settings):
    run = offbeat.train(env, steps=480, callback=curriculum, **settings)
    assert {row["steps"]: row["user/level"] for row in metrics(run)}.items() >= {128: 0, 160: 3, 480: 3}.items()
    assert metrics(run)[-1]["mean_return"] == 15
    assert "user/level" in (run.run / "report.html").read_text()


def test_it_reaches_dreamers_environments_too():
    assert metrics(offbeat.dream(Levelled, steps=480, callback=curriculum, **DREAMING))[-1]["mean_return"] == 15


def test_workers_change_nothing_even_when_they_are_a_rollout_ahead():
    runs = [offbeat.train(toy("Levelled"), steps=320, callback=curriculum, lag=2, workers=n, **SMALL) for n in (0, 2)]
    assert_same_weights(*(offbeat.load(run).weights for run in runs))


def test_a_misspelt_attribute_is_named_and_the_workers_go_on():
    def callback(row, run):
        with pytest.raises(offbeat.InputError, match="no attribute 'levle'. Did you mean 'level'"):  # noqa: RUF043
            run.set_attr("levle", 1)

    assert offbeat.train(toy("Levelled"), steps=64, workers=2, callback=callback, **SMALL).steps == 64


def test_it_has_the_current_policy():
    policies = []
    run = offbeat.train(Levelled, steps=64, callback=lambda row, run: policies.append(run.policy), **SMALL)
    assert_same_weights(policies[-1].weights, offbeat.load(run).weights)
    assert policies[0].value([0]) != policies[-1].value([0])


def test_a_variable_that_it_shares_with_the_simulator_still_works_in_a_long_run():
    shared = {"level": 0.0}

    class Shared(Levelled):
        def reward(self, action):
            return shared["level"]

    def callback(row):
        shared["level"] = 1.0
        return row["steps"] < 2000

    assert offbeat.train(Shared, steps=100_000, callback=callback, progress=False).details["training_return"] == 5
    with pytest.warns(UserWarning, match="run.set_attr"):
        offbeat.train(Shared, steps=32, workers=1, callback=callback, **SMALL)
