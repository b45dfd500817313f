"""Policies against each other and against controllers: `eval --against`, and a report's baselines."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from helpers import SMALL
from scipy import stats
from toys import Counter, Raffle, always_one, always_zero, toy

import offbeat
from offbeat.reporting.across_tasks import bootstrap_interval, interquartile_mean


@pytest.mark.parametrize("env", [Raffle, partial(gym.vector.SyncVectorEnv, [Raffle] * 3)])
def test_two_policies_meet_the_same_episodes_however_many_random_numbers_they_use(env):
    paired = offbeat.evaluate(always_one, against=always_zero, env=env, episodes=8)
    assert paired.difference == pytest.approx(5) and paired.difference_ci95 == pytest.approx((5, 5))
    assert len(set(paired.returns)) == 8
    assert paired.against.returns == offbeat.evaluate(always_zero, env=env, episodes=8).returns


def test_the_difference_has_the_paired_interval_and_a_controller_takes_the_runs_environment(cli, run):
    result = json.loads(cli("eval", toy("always_one"), "--against", run, "--json").out)
    expected = stats.ttest_rel(result["returns"], result["against"]["returns"]).confidence_interval()
    assert result["difference_ci95"] == pytest.approx(list(expected), nan_ok=True)
    assert result["difference"] == pytest.approx(result["mean_return"] - result["against"]["mean_return"])
    assert "Difference" in cli("eval", run, "--against", toy("always_one")).out
    assert "difference" not in json.loads(cli("eval", run, "--json").out)


def test_info_keys_are_summarised_by_step_by_end_and_by_episode():
    with pytest.warns(UserWarning, match="never put 'absent'"):
        info = offbeat.evaluate(always_one, env=Counter, episodes=3, info_keys="twice,absent").info
    assert list(info) == ["twice"]
    assert (info["twice"].mean, info["twice"].final, info["twice"].sum) == (6, 10, 30)


def test_a_report_plays_a_controller_on_the_runs_own_episodes(visit):
    run = offbeat.train(toy("Raffle"), steps=4000, learning_rate=0.01, entropy_coef=0, **SMALL)
    gain = offbeat.evaluate(run, against=always_zero).difference
    text = visit(offbeat.report(run, toy("always_zero"))).inner_text("body")
    # The prizes vary by hundreds, so only pairing can show so small a gain.
    assert f"less toys.py:always_zero is {gain:.4g} (95% interval {gain:.4g} to {gain:.4g})" in text.replace(
        "-0 ", "0 "
    )


def test_the_interquartile_mean_and_its_interval():
    scores = np.random.default_rng(0).normal(size=11)
    assert interquartile_mean(scores) == pytest.approx(stats.trim_mean(scores, 0.25))
    # Resampling within each task cannot change the mix of tasks.
    assert bootstrap_interval([np.zeros(4), np.ones(4)]) == (0.5, 0.5)
    # The mean of two draws from {0, 1} is 0 or 1 a quarter of the time each.
    assert bootstrap_interval([np.array([0.0, 1.0])]) == (0, 1)
    assert bootstrap_interval([np.zeros(1), np.ones(4)]) is None


def test_a_report_of_several_tasks_ranks_the_settings_over_all_of_them(visit):
    settings = {**SMALL, "steps": 1600, "seeds": (0, 1), "entropy_coef": 0}
    runs = [
        offbeat.train(toy("Throttle"), env_kwargs={"length": length}, learning_rate=rate, **settings)
        for length in (3, 6)
        for rate in (0, 0.01)
    ]
    rows = visit(offbeat.report(runs)).locator("section:has-text('Across tasks') tbody tr").all_inner_texts()
    (frozen, tasks, count, low, _), (_, _, _, high, _) = (row.split("\t") for row in rows)
    assert (frozen, tasks, count) == ("learning_rate=0.0", "2", "4")
    assert float(low) < 0.5 < float(high) <= 1.1
