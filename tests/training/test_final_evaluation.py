"""A run ends by evaluating its saved policy on fresh episodes."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL
from offpolicy_runs import tiny
from scipy import stats
from toys import Raffle, Throttle, Toy, toy

import offbeat


class Counted(Toy):
    total_steps = 0

    def reward(self, action):
        Counted.total_steps += 1
        return 1.0


@pytest.mark.parametrize("settings", [SMALL, tiny("sac")], ids=["ppo", "sac"])
def test_the_headline_is_the_deterministic_policys_return_and_not_that_of_training(settings):
    result = offbeat.train(Throttle, steps=640, **settings)
    policy = offbeat.load(result)
    assert result.mean_return == pytest.approx(sum(policy.act([t])[0] for t in range(5)))
    assert result.mean_return != pytest.approx(result.details["training_return"])


def test_the_interval_is_students_and_is_printed(cli):
    output = cli("train", toy("Raffle"), "--steps", 2000, "--out", "run")
    returns = json.loads(Path("run/evaluation.json").read_text())["returns"]
    assert "95% interval" in output.out and "on 20 fresh episodes" in output.out
    resumed = json.loads(cli("resume", "run", "--json").out)
    assert resumed["ci95"] == pytest.approx(stats.t.interval(0.95, 19, np.mean(returns), stats.sem(returns)))
    assert not set(returns) & set(offbeat.evaluate("run", episodes=100).returns)


@pytest.mark.parametrize(("length", "episodes"), [(2, 80), (32, 10), (160, 4), (400, 0)])
def test_it_takes_a_twentieth_of_the_steps_or_at_most_a_fifth(length, episodes):
    Counted.total_steps = 0
    result = offbeat.train(partial(Counted, length), steps=3200, **SMALL)
    assert Counted.total_steps == 3200 + episodes * length
    assert result.details.get("episodes", 0) == episodes and result.mean_return == length


def test_it_is_made_again_only_after_more_training():
    first = offbeat.train(Raffle, steps=640, **SMALL)
    assert offbeat.resume(first, env=Raffle, progress=False).mean_return == first.mean_return
    assert offbeat.resume(first, env=Raffle, steps=1280, progress=False).mean_return != first.mean_return


def test_a_simulator_that_has_moved_by_the_end_costs_only_the_evaluation():
    simulator = Path("sim.py")
    simulator.write_text("from toys import Toy\n")
    with pytest.warns(UserWarning, match="saved, but could not be evaluated"):
        result = offbeat.train("sim.py:Toy", steps=320, callback=lambda row: simulator.unlink(missing_ok=True), **SMALL)
    assert result.mean_return == 5 and result.ci95 is None


def test_it_can_be_switched_off():
    result = offbeat.train(Raffle, steps=640, final_episodes=0, **SMALL)
    assert result.ci95 is None and result.mean_return == result.details["training_return"]
