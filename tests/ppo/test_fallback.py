"""A warm-started run is compared with its starting policy, and saves the better of the two."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import ROOT, assert_same_weights
from logged import report_findings
from scipy import stats
from toys import Quiz, Toy, toy

import offbeat
from offbeat import storage
from offbeat.training.fallback import compare_returns
from offbeat.training.findings import describe_comparison

QUICK = {"rollout_steps": 64, "learning_rate": 0.01, "warmup_steps": 0, "kl_coef": 0, "progress": False}
STATES = np.arange(5.0)[:, None]
WORSE = "The trained policy is worse than the starting policy."

pytestmark = pytest.mark.filterwarnings("ignore:The trained policy scored below")


class Ledge(Toy):
    """Pays most at 0.5, just before a drop. A noisy policy does best further back, where a steady one earns less.

    The luck of an episode is far larger than that loss, and the actions decide how many numbers are drawn.
    """

    action_space = gym.spaces.Box(-1, 1, (1,))
    steps_taken = copies_made = 0

    def __init__(self, length=5):
        super().__init__(length)
        Ledge.copies_made += 1

    def reward(self, action):
        Ledge.steps_taken += 1
        luck = self.np_random.normal(100, 3) if self.t == 1 else 0.0
        self.np_random.random(1 + int(action[0] > 0.4))
        return luck + (0.2 * float(action[0]) if action[0] < 0.6 else -30.0)


class Slope(Ledge):
    def reward(self, action):
        return float(action[0])


@pytest.fixture(scope="module")
def expert(tmp_path_factory):
    data = {"obs": np.tile(STATES, (20, 1)), "action": np.full((100, 1), 0.5)}
    folder = tmp_path_factory.mktemp("expert")
    return offbeat.clone(data, env=Ledge, hidden=(8,), steps=300, eval_episodes=0, out=folder, progress=False).run


def actor_weights(run):
    return {name: values for name, values in offbeat.load(run).weights.items() if name.startswith("actor.")}


def start_comparison(result):
    return result.details["start_comparison"]


def test_a_slightly_worse_policy_is_detected_and_not_saved(expert):
    with pytest.warns(UserWarning, match="is the starting policy"):
        run = offbeat.train(Ledge, init=expert, steps=2048, envs=2, metadata={"by": "me"}, **QUICK)
    comparison = start_comparison(run)
    assert comparison["worse"] == comparison["episodes"] == 100
    assert 0 < 1 - comparison["trained_return"] / comparison["start_return"] < 0.02
    assert comparison["margin95"] < 0.01  # only because both had the same luck
    assert_same_weights(actor_weights(run), actor_weights(expert))  # with its own noise, not the run's
    assert offbeat.load(run).metadata == {"by": "me"} and np.isfinite(offbeat.load(run).value(STATES)).all()
    assert WORSE in report_findings(run) and "rose" not in str(report_findings(run))


def test_a_better_policy_is_saved(expert):
    run = offbeat.train(Slope, init=expert, steps=1024, envs=2, **QUICK)
    assert offbeat.evaluate(run, env=Slope).mean_return == pytest.approx(start_comparison(run)["trained_return"])
    assert offbeat.evaluate(expert, env=Slope).mean_return == pytest.approx(start_comparison(run)["start_return"])
    assert list(report_findings(run)) == ["The trained policy beats the starting policy."]


def test_resuming_keeps_the_choice_and_goes_on_from_the_learner(expert):
    clone = shutil.copytree(expert, "clone")
    run = offbeat.train(Ledge, init=clone, steps=1024, envs=2, **QUICK)
    shutil.rmtree(clone)
    policy, steps_taken = (run.run / "policy.safetensors").read_bytes(), Ledge.steps_taken
    learned = storage.without_prefix("weights.", storage.load_tensors(run.run / "checkpoint.safetensors")[0])
    assert start_comparison(offbeat.resume(run, env=Ledge, progress=False)) == start_comparison(run)
    assert (run.run / "policy.safetensors").read_bytes() == policy and Ledge.steps_taken == steps_taken
    assert_same_weights(
        storage.without_prefix("weights.", storage.load_tensors(run.run / "checkpoint.safetensors")[0]), learned
    )
    assert not np.array_equal(learned["actor.layers.1.bias"], actor_weights(expert)["actor.layers.1.bias"])

    assert not start_comparison(offbeat.resume(run, env=Slope, steps=6000, progress=False))["keeps_start"]
    assert offbeat.load(run).act(STATES[0]) > 0.6


def test_a_run_that_its_callback_stops_is_compared(expert):
    run = offbeat.train(Ledge, init=expert, steps=10**5, envs=2, callback=lambda row: row["steps"] < 1024, **QUICK)
    assert_same_weights(actor_weights(run), actor_weights(expert))


def test_ctrl_c_waits_for_no_comparison_and_says_so(expert):
    def interrupt(row):
        if row["steps"] == 1024:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as stop:
        offbeat.train(Ledge, init=expert, steps=1024, envs=2, callback=interrupt, out="run", **QUICK)
    assert "not compared" in stop.value.__notes__[0] and "Not compared with the starting policy." in report_findings(
        "run"
    )
    offbeat.resume("run", env=Ledge, progress=False)
    assert_same_weights(actor_weights("run"), actor_weights(expert))


@pytest.mark.parametrize("mode", [None, *gym.vector.AutoresetMode])
def test_a_ready_environment_is_compared_in_too(expert, mode):
    env = Ledge() if mode is None else gym.vector.SyncVectorEnv([Ledge] * 3, autoreset_mode=mode)
    comparison = start_comparison(offbeat.train(env, init=expert, steps=1024, **QUICK))
    assert (
        comparison["keeps_start"]
        and comparison["worse"] == comparison["episodes"] >= 20
        and comparison["margin95"] < 0.01
    )


def test_the_best_policy_is_never_below_the_start(expert):
    run = offbeat.train(Ledge, init=expert, steps=1024, envs=2, eval_every=1024, eval_episodes=1, **QUICK)
    assert_same_weights(actor_weights(run.run / "best.safetensors"), actor_weights(expert))


@pytest.mark.parametrize(("steps", "episodes"), [(128, 0), (1024, 2)])
def test_the_cost_is_bounded_where_episodes_never_end(expert, steps, episodes):
    steps_taken, copies_made = Ledge.steps_taken, Ledge.copies_made
    run = offbeat.train(Ledge, init=expert, steps=steps, envs=2, env_kwargs={"length": 10**9}, **QUICK)
    assert Ledge.steps_taken - steps_taken <= 5 * steps and Ledge.copies_made - copies_made <= 5
    assert start_comparison(run)["episodes"] == episodes
    assert ("of at most 1,000 steps" if episodes else "Too short to compare") in str(report_findings(run))


@pytest.mark.parametrize("masks", ["info", "method"])
def test_both_policies_obey_masks(masks):
    settings = {"env_kwargs": {"masks": masks}, "steps": 64, "envs": 2, "progress": False}
    run = offbeat.train(Quiz, init=offbeat.train(Quiz, hidden=(8,), **settings), **settings)
    assert start_comparison(run)["episodes"] == 20  # the quiz raises at an illegal action


def test_the_terminal_shows_the_comparison(cli):
    first = offbeat.train(toy("Toy"), steps=64, hidden=(8,), progress=False)
    words = "train", toy("Toy"), "--init", first.run, "--steps", 256
    assert "it scored 5 against 5, a difference of 0 ± 0" in cli(*words).out
    assert json.loads(cli(*words, "--json").out)["start_comparison"]["episodes"] == 20


def test_a_format_1_run_is_compared_once_it_goes_on():
    shutil.copytree(ROOT / "tests/frozen/format-1", Path.cwd(), dirs_exist_ok=True)
    start, run = offbeat.load("runs/clone"), Path("runs/handover")
    shutil.rmtree("runs/clone")
    for _ in range(2):
        assert start_comparison(offbeat.resume(run, env="sim.py:Cue", progress=False)) is None
    assert start_comparison(offbeat.resume(run, env="sim.py:Cue", steps=128, progress=False))["episodes"] == 20
    saved = storage.without_prefix("start.", storage.load_tensors(run / "checkpoint.safetensors")[0])
    np.testing.assert_array_equal(saved["actor.layers.0.weight"], start.weights["actor.layers.0.weight"])


def test_the_interval_is_the_paired_t_tests():
    start, trained = np.random.default_rng(0).normal(size=(2, 30))
    low, high = stats.ttest_rel(trained, start).confidence_interval()
    assert compare_returns(start, trained, 0, None).margin95 == pytest.approx((high - low) / 2)


@pytest.mark.parametrize(
    ("gains", "keeps_start", "words"),
    [
        ([-1] * 88 + [1] * 12, True, "is worse"),
        ([-1] * 88 + [60, -60] * 6, True, "may be worse"),
        ([0, -480, -470, -475], True, "may be worse"),
        ([-1] * 88 + [100] * 12, False, "beats"),  # it gives up a little to avoid disasters
        ([1, -1.1] * 50, False, "No clear difference"),
        ([0] * 100, False, "No clear difference"),
        ([1, 1], False, "Too few episodes"),
    ],
)
def test_the_comparison_and_its_description(gains, keeps_start, words):
    comparison = compare_returns(np.full(len(gains), 500.0), 500.0 + np.array(gains), 0, None)
    assert comparison.keeps_start == keeps_start and words in describe_comparison(comparison).title
