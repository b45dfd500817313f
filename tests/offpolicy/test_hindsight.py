"""Relabelled transitions against the rules of the environment, and the checks of its `compute_reward`."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from bit_flipping import BitFlipping
from gymnasium import spaces
from offpolicy_runs import Line, tiny

import offbeat
from offbeat.offpolicy import experience


class RowByRow(Line):
    """Given a batch, it returns one number and no error."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -float(np.linalg.norm(achieved_goal - desired_goal) > 0)


class Declared(Line):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(self.ends_on_success and (achieved_goal == desired_goal).all())


class Effortful(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, info) - 0.25 * info.get("effort", 0)


def last_sample(monkeypatch, env, **settings):
    """Many transitions from the replay buffer at the end of a run of random actions."""
    calls, sample_transitions = [], experience.sample_transitions
    monkeypatch.setattr(experience, "sample_transitions", lambda *args: calls.append(args) or sample_transitions(*args))
    offbeat.train(env, **tiny("dqn", her=True, steps=800, learning_starts=790, gamma=0.5, **settings))
    replay, _, *others = calls[-1]
    return sample_transitions(replay, 5000, *others)


@pytest.mark.parametrize("kind", [Line, RowByRow, Declared, Effortful])
@pytest.mark.parametrize("ends_on_success", [True, False])
def test_a_relabelled_transition_is_one_that_the_environment_would_give(kind, ends_on_success, monkeypatch):
    sample = last_sample(monkeypatch, partial(kind, ends_on_success, cliff=-2, goals=(2, 3)), info_keys="is_success")
    (position, goal), (next_position, next_goal) = (np.hstack(obs).T for obs in (sample.obs, sample.next_obs))
    action = sample.actions[:, 0]
    assert (next_goal == goal).all() and (next_position == position + 2 * action - 1).all()
    assert (sample.returns == -1.0 * (next_position != goal) - (0.25 * action if kind is Effortful else 0)).all()
    terminates = (ends_on_success & (next_position == goal)) | (next_position == -2)
    assert (sample.discounts == np.where(terminates, 0, 0.5)).all()
    assert set(goal) >= {-2, -1, 0, 1, 2, 3}


def test_four_fifths_are_relabelled_with_a_goal_from_later_in_the_episode(monkeypatch):
    class Rightwards(Line):
        def step(self, action):
            return super().step(1)

    sample = last_sample(monkeypatch, partial(Rightwards, goals=(50,)), frames=2)
    position, goal = sample.obs[0][:, -1, 0], sample.obs[1][:, -1, 0]
    assert (sample.obs[1][:, 0] == sample.obs[1][:, 1]).all()
    assert np.mean(goal != 50) == pytest.approx(0.8, abs=0.03)
    for start in range(8):
        assert set(goal[position == start]) == {*range(start + 1, 9), 50}


def test_a_window_has_one_goal_and_stops_where_that_is_reached(monkeypatch):
    sample = last_sample(monkeypatch, partial(Declared, goals=(50,)), n_step=3)
    goal, last_position = sample.obs[1][:, 0], sample.next_obs[0][:, 0]
    is_reached = last_position == goal
    assert ((sample.discounts == 0) == is_reached).all()
    assert set(sample.returns[is_reached]) == {0, -1, -1.5} and set(sample.returns[~is_reached]) == {-1, -1.5, -1.75}


def test_hindsight_solves_what_plain_replay_cannot():
    success = {}
    for her in (True, False):
        run = offbeat.train(partial(BitFlipping, 12), algo="dqn", her=her, steps=12_000, hidden=(96,), progress=False)
        success[her] = offbeat.evaluate(run, env=partial(BitFlipping, 12), episodes=50).success_rate
    assert success[True] > 0.7 > 0.3 > success[False]


class Shaped(Line):
    def step(self, action):
        obs, reward, *others = super().step(action)
        return obs, reward - 0.5 * action, *others


class Stateful(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -float(abs(self.position - self.goal))


class Parroting(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["is_success"] - 1.0


class WrongLater(Line):
    lifetime = 0

    def step(self, action):
        obs, reward, *others = super().step(action)
        self.lifetime += 1
        return obs, reward + (self.lifetime > 40), *others


class Rewardless(gym.Env):
    observation_space, action_space = Line.observation_space, Line.action_space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}


class Lopsided(Rewardless):
    observation_space = spaces.Dict(achieved_goal=spaces.Box(0, 1, (2,)), desired_goal=spaces.Box(0, 1, (3,)))


class Aimless(Rewardless):
    observation_space = spaces.Dict(observation=spaces.Box(0, 1, (2,)), achieved_goal=spaces.Box(0, 1, (2,)))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("CartPole-v1", "has no achieved_goal and no desired_goal"),
        (Aimless, "has no desired_goal:"),
        (Lopsided, "must be arrays of the same shape"),
        (Rewardless, "needs a method compute_reward"),
        (Shaped, "does not reproduce the real rewards: it gives -1 for a step whose reward was -1.5"),
        (Stateful, "does not reproduce the real rewards"),
        (lambda: gym.wrappers.TransformReward(Line(), lambda reward: 2 * reward), "does not reproduce the real"),
        (Parroting, r"the same reward whatever the goal.*is_success"),
        (lambda: gym.vector.SyncVectorEnv([Line] * 2), "is a vector environment"),
    ],
)
def test_an_environment_that_cannot_be_relabelled_is_refused(env, message, tmp_path):
    with pytest.raises(offbeat.InputError, match=message):
        offbeat.train(env, **tiny("dqn", her=True, steps=64, out="run"))
    assert not (tmp_path / "run").exists()


def test_rewards_are_checked_throughout_the_run():
    with pytest.raises(offbeat.InputError, match="does not reproduce the real rewards"):
        offbeat.train(WrongLater, **tiny("dqn", her=True, steps=200))


def test_goals_without_her_get_a_hint():
    with pytest.warns(UserWarning, match="--her will learn far sooner"):
        offbeat.train(Line, **tiny("dqn", steps=32))
