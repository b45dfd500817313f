"""The defaults learn real tasks."""

import pytest
from helpers import ROOT, metrics
from toys import Mimic, Timeless

import offbeat


@pytest.mark.parametrize(
    ("env", "settings", "target"),
    [
        ("CartPole-v1", {"steps": 50_000}, 475),
        ("CartPole-v1", {"steps": 20_000, "engine": "torch"}, 300),
        ("envpool:CartPole-v1", {"steps": 50_000}, 475),
        ("Pendulum-v1", {"steps": 300_000}, -250),
        ("Blackjack-v1", {"steps": 50_000}, -0.12),  # random play loses 0.4 a hand, and the best about 0.05
    ],
)
def test_gymnasium_tasks(env, settings, target):
    run = offbeat.train(env, progress=False, **settings)
    assert offbeat.evaluate(run, episodes=3000 if "Blackjack" in env else 20).mean_return > target


def test_a_tree_of_every_kind_of_space():
    with pytest.warns(UserWarning, match=r"text in observation\[0\]\['note'\]"):
        run = offbeat.train(Mimic, steps=30_000, gamma=0, workers=0, progress=False)
    assert offbeat.evaluate(run, env=Mimic).mean_return > 0.95 * 5


def test_a_best_action_near_its_bound_is_found():
    """Without the bound penalty the mean passes the bound, and the policy orders nothing on some days: about 65,500."""
    run = offbeat.train(f"{ROOT}/benchmarks/simulators/tuning_half.py:Inventory", steps=500_000, progress=False)
    assert offbeat.evaluate(run).mean_return > 68_000


def test_the_example_simulator():
    run = offbeat.train(f"{ROOT}/examples/docking.py:Docking", steps=200_000, progress=False)
    assert metrics(run)[-1]["success_rate"] > 0.8
    assert offbeat.evaluate(run).success_rate > 0.8


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_the_values_of_a_task_that_only_times_out_are_right_after_one_update(engine):
    run = offbeat.train(Timeless, steps=512, gamma=0.99, engine=engine, progress=False)
    assert offbeat.load(run).value([0]) == pytest.approx(100, rel=0.02)
