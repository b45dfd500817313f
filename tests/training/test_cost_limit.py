"""`--cost-limit`, on a task whose constrained optimum is known."""

import json

import pytest
from helpers import SMALL, metrics
from offpolicy_runs import tiny
from toys import Throttle, Toy, toy

import offbeat
from offbeat.training.constraint import FadingMean, deterministic_cost_now

SETTINGS = {
    "ppo": {"steps": 40_000, "workers": 0, "progress": False},
    "sac": tiny("sac", steps=8000, gamma=0.5, update_ratio=1, batch_size=32, critic_hidden=(32, 32), workers=0),
}


@pytest.mark.parametrize("algo", SETTINGS)
def test_the_saved_policy_comes_close_to_the_limit(algo):
    """Without a limit it would cost 500, and the noise of training adds to the cost."""
    result = offbeat.train(Throttle, cost_limit=200, **SETTINGS[algo])
    assert offbeat.evaluate(result, env=Throttle, info_keys="cost").info["cost"].sum == pytest.approx(200, rel=0.2)
    assert result.details["mean_cost"] == pytest.approx(200, rel=0.2)


@pytest.mark.parametrize("settings", [SMALL, SMALL | {"memory": "gru"}, tiny("sac"), tiny("sac", engine="torch")])
def test_the_multiplier_rises_over_the_limit_and_goes_on_after_a_resume(settings):
    run = offbeat.train(Throttle, cost_limit=1, steps=320, **settings)
    rows = metrics(run)
    assert rows[-1]["cost_multiplier"] > 10
    offbeat.resume(run, env=Throttle, steps=322, progress=False)  # too few steps to end an episode
    assert metrics(run)[len(rows)]["mean_cost"] == rows[-1]["mean_cost"]
    assert metrics(run)[len(rows)]["cost_multiplier"] > 10


def test_a_limit_that_was_not_met_is_said_first(cli, visit, tmp_path):
    output = cli("train", toy("Throttle"), "--cost-limit", 1, "--steps", 600, "--out", "run").out
    assert output.startswith("run: The cost limit was not met.")
    assert json.loads(cli("resume", "run", "--json").out)["cost_limit_met"] is False
    assert visit(tmp_path / "run/report.html").inner_text(".findings li").startswith("The cost limit was not met.")
    assert "not met" not in cli("train", toy("Throttle"), "--cost-limit", 501, "--steps", 600).out


def test_a_simulator_without_costs_is_refused(tmp_path):
    with pytest.raises(offbeat.InputError, match=r"info\['cost'\] at every step"):
        offbeat.train(Toy, cost_limit=1, out="run", **SMALL)
    assert not list((tmp_path / "run").iterdir())


def test_a_fading_mean_weighs_by_age():
    mean = FadingMean().add([1, 3], steps=0, memory=10).add([], steps=5, memory=10).add([10], steps=10, memory=10)
    assert mean.value == pytest.approx((4 / 2.718281828 + 10) / (2 / 2.718281828 + 1))


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_sac_lowers_its_noise_as_the_multiplier_rises(engine):
    """A limit of 0 cannot be met, so the multiplier reaches 100, and the target entropy falls by log(101)."""
    settings = tiny("sac", steps=1600, update_ratio=0.5, learning_rate=0.02, anneal=False, engine=engine)
    assert metrics(offbeat.train(Throttle, cost_limit=0, **settings))[-1]["entropy"] < -2


def test_a_falling_cost_is_never_estimated_away():
    assert deterministic_cost_now(training_now=50, deterministic_then=20, training_then=100) == 10
    assert deterministic_cost_now(training_now=50, deterministic_then=0, training_then=0) == 50
