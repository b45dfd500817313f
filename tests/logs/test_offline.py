"""Offline RL improves on its logger, stays where the logs are, and can go on online."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from exact_values import Bandit, TabularProblem, softmax
from gymnasium import spaces

import offbeat
from offbeat import InputError
from offbeat.offpolicy.learner import _with_new_bounds, _without_value_offset
from offbeat.policies.policy import Policy, mlp_outputs

pytestmark = pytest.mark.filterwarnings("ignore::offbeat.errors.Notice")
SMALL = {"hidden": (32, 32), "critic_hidden": (32, 32), "progress": False}


def test_a_tabular_problem_is_nearly_solved_and_its_gain_is_estimated():
    rng = np.random.default_rng(0)
    problem, logger = TabularProblem.random(rng, 5, 3, 40, terminates=True), np.full((5, 3), 1 / 3)
    result = offbeat.offline(problem.log(logger, 1500, rng), steps=3000, **SMALL)
    value = problem.value(np.eye(3)[offbeat.load(result).act_batch(np.arange(5))[0]])
    assert value - problem.value(logger) > 0.8 * (problem.value(None) - problem.value(logger))
    low, high = result.details["estimated_ci95"]
    assert abs(result.details["estimated_return"] - value) < high - low and result.details["difference_ci95"][0] > 0


def test_a_bandit_log(cli, visit):
    rng = np.random.default_rng(0)
    bandit = Bandit(rng.normal(size=(3, 4)), bias=-1.0)
    np.savez(
        "clicks.npz", **(logs := bandit.log(lambda contexts: softmax(-0.3 * contexts @ bandit.weights), 6000, rng))
    )
    printed = cli("offline", "clicks.npz", "--out", "run", "--hidden", "32,32").out
    assert "The policy is better than the logger." in printed
    policy, contexts = offbeat.load("run"), rng.standard_normal((5000, 3))
    rates, logged = bandit.click_rates(contexts), logs["reward"].mean()
    value = rates[np.arange(5000), policy.act_batch(contexts)[0]].mean()
    assert value - logged > 0.8 * (rates.max(axis=1).mean() - logged)
    assert policy.value(contexts).mean() == pytest.approx(value, abs=0.1)
    assert "chosen" in visit(Path("run/report.html")).inner_text("body")
    later = bandit.log(lambda contexts: softmax(-0.3 * contexts @ bandit.weights), 300, rng)
    np.savez("longer.npz", **{name: np.concatenate([column, later[name]]) for name, column in logs.items()})
    for name, episodes in (("clicks.npz", 1200), ("longer.npz", 1500)):
        assert json.loads(cli("estimate", "run", "--data", name, "--json").out)["episodes"] == episodes


def test_an_action_that_was_never_logged_in_a_state_is_not_taken_there():
    """Action 2 pays best, but only in state 1 do the logs show that."""
    rng = np.random.default_rng(0)
    state = rng.integers(2, size=3000)
    action = rng.integers(2 + state)
    logs = {"obs": state, "action": action, "reward": action - 5.0}
    policy = offbeat.load(offbeat.offline(logs, each_row="episode", validation=0, **SMALL))
    assert [policy.act([0]), policy.act([1])] == [1, 2]


def test_dqn_goes_on_online_with_the_values_of_centred_rewards():
    logs = {"obs": np.zeros((400, 4)), "action": np.arange(400) % 2, "reward": 7.0 + np.arange(400) % 2}
    start = offbeat.offline(logs, each_row="episode", max_episode_steps=1, validation=0, **SMALL)
    policy = offbeat.load(start)
    assert policy.value_offset == 7.5
    weights, scale = _without_value_offset(policy, policy.weights)
    assert Policy(policy.spec, weights, policy.normaliser, value_scale=scale).value(np.zeros(4)) == pytest.approx(
        policy.value(np.zeros(4))
    )
    online = offbeat.train("CartPole-v1", init=start, steps=64, final_episodes=0, progress=False)
    assert offbeat.load(online).spec.head == "q_values"
    assert offbeat.evaluate(start, env="CartPole-v1").mean_length > 1, (
        "the logs' horizon is no time limit of the simulator"
    )


def test_masks_are_obeyed():
    rng = np.random.default_rng(0)
    masks = np.column_stack([np.ones((2000, 2), bool), rng.random(2000) < 0.5])
    action = rng.integers(masks.sum(axis=1))
    logs = {"obs": np.zeros(2000), "action_mask": masks, "action": action, "reward": action * 1.0}
    policy = offbeat.load(offbeat.offline(logs, each_row="episode", **SMALL))
    assert [policy.act([0], mask=mask) for mask in ([1, 1, 0], [1, 1, 1])] == [1, 2]


class Valve(gym.Env):
    """A level in millimetres, a flow in litres, and a profit that is mostly constant."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,), np.float64), spaces.Box(0, 1000, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.np_random.normal(5000, 100, 1)
        return self.level, {}

    def step(self, action):
        self.level = 5000 + 0.8 * (self.level - 5000) + (action - 300) + self.np_random.normal(0, 60, 1)
        return self.level, 1e4 - float(abs(self.level[0] - 5000)), False, False, {}


VALVE = {"env": Valve, "max_episode_steps": 50}


@pytest.fixture(scope="module")
def valve_run(tmp_path_factory):
    """From one unbroken log of a flow that ignores the level."""
    env, rng, rows, folder = Valve(), np.random.default_rng(0), [], tmp_path_factory.mktemp("valve")
    level, _ = env.reset(seed=0)
    for flow in rng.uniform(180, 420, 6000):
        following, profit, *_ = env.step(flow)
        rows.append(f"{level[0]},{flow},{profit}\n")
        level = following
    (folder / "plant.csv").write_text("height,flow,profit\n" + "".join(rows))
    columns = {"action": "flow", "reward_column": "profit", "max_episode_steps": 50}
    return offbeat.offline(folder / "plant.csv", **columns, steps=3000, gamma=0.9, out=folder / "run", **SMALL)


def test_a_continuing_log_in_physical_units(valve_run):
    details, true_return = valve_run.details, offbeat.evaluate(valve_run, episodes=100, **VALVE).mean_return
    cost, logged_cost = 50e4 - true_return, 50e4 - details["logged_value"]
    assert cost < 0.6 * logged_cost and details["difference_ci95"][0] > 0
    assert 50e4 - details["estimated_return"] == pytest.approx(cost, rel=0.25)
    policy = offbeat.load(valve_run)
    assert 180 <= policy.act([6000])[0] < 300 < policy.act([4000])[0] <= 420
    assert policy.value([5000]) == pytest.approx((1e4 - cost / 50) / (1 - 0.9), abs=400)


def test_training_goes_on_online_in_wider_bounds_without_a_collapse(valve_run):
    result = offbeat.train(Valve, init=valve_run, steps=2000, max_episode_steps=50, eval_every=400, progress=False)
    rows = [json.loads(line) for line in (result.run / "metrics.jsonl").read_text().splitlines()]
    assert json.loads((result.run / "config.json").read_text())["kind"] == "sac"
    assert min(row["eval_return"] for row in rows if "eval_return" in row) > valve_run.details["logged_value"]
    before, after = (offbeat.evaluate(run, episodes=50, **VALVE).mean_return for run in (valve_run, result))
    assert 50e4 - after < 1.2 * (50e4 - before)


def test_critics_give_the_same_values_in_new_bounds(valve_run):
    policy, scale, shift = offbeat.load(valve_run), np.array([0.24]), np.array([-0.4])
    inputs = np.random.default_rng(0).uniform(-1, 1, (9, 2))
    mapped = _with_new_bounds(policy.spec, policy.weights, scale, shift)
    moved = np.column_stack([inputs[:, 0], inputs[:, 1] * scale + shift])
    for critic in ("critic", "second_critic"):
        np.testing.assert_allclose(
            mlp_outputs(policy.spec, mapped, critic, moved),
            mlp_outputs(policy.spec, policy.weights, critic, inputs),
            atol=1e-3,
        )


def test_images_and_stacked_frames():
    """The right action is the brightness of the frame before."""
    rng = np.random.default_rng(0)
    bright, action = rng.integers(2, size=2000), rng.integers(2, size=2000)
    images = np.broadcast_to((255 * bright).astype(np.uint8)[:, None, None], (2000, 16, 16))
    logs = {
        "obs": images,
        "action": action,
        "reward": (action == np.roll(bright, 1)) * 1.0,
        "episode": np.arange(2000) // 50,
    }
    policy = offbeat.load(
        offbeat.offline(logs, frames=2, gamma=0, thresholds=[0], steps=300, learning_rate=1e-3, validation=0, **SMALL)
    )
    assert [policy.act(image) for image in images[:12]][1:] == bright[:11].tolist()


def test_with_too_few_episodes_it_says_that_nothing_was_compared(cli):
    rng = np.random.default_rng(0)
    np.savez("few.npz", **TabularProblem.random(rng, 3, 2, 30, terminates=False).log(np.full((3, 2), 0.5), 6, rng))
    assert "was not compared with the logger" in cli("offline", "few.npz", "--steps", 8).out


def test_mixed_actions_are_refused():
    logs = {"x": [0.5, 1.5], "side": ["buy", "sell"], "lots": [0.5, 0.7], "reward": [1, 0]}
    with pytest.raises(InputError, match="Pick columns of one kind"):
        offbeat.offline(logs, action="side,lots")
