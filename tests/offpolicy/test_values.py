"""Whole runs on tasks whose true values are known, for both algorithms and both kinds of end."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from helpers import assert_same_weights
from offpolicy_runs import Corridor, Target, Trap, tiny
from toys import Quiz, Toy

import offbeat

QUICK = {"steps": 1500, "update_ratio": 1, "batch_size": 32, "hidden": (32,), "learning_rate": 5e-3, "tau": 0.1}


def trained(env, algo, **settings):
    return offbeat.load(offbeat.train(env, **tiny(algo, **QUICK | settings)), encoder=settings.get("encoder"))


@pytest.mark.parametrize("algo", ["sac", "dqn"])
@pytest.mark.parametrize("n_step", [1, 2])
@pytest.mark.parametrize(("terminates", "values"), [(True, [1.75, 1.5, 1]), (False, [2, 2, 2])])
def test_a_truncation_bootstraps_and_a_termination_does_not(algo, n_step, terminates, values):
    no_bonus = {"temperature": 1e-6} if algo == "sac" else {}
    policy = trained(partial(Corridor, algo, terminates, reward=-300.0), algo, gamma=0.5, n_step=n_step, **no_bonus)
    assert policy.value(np.float32([[0], [1], [2]])) == pytest.approx(-300 * np.array(values), rel=0.04)


def in_a_vector(make, mode):
    return make if mode is None else partial(gym.vector.SyncVectorEnv, [make] * 2, autoreset_mode=mode)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("place", ["info", "obs", "method"])
def test_values_count_only_on_legal_actions_after_a_truncation_too(place, mode):
    """V(first) = 10 + V(second) / 2 and V(second) = 1 + V(first) / 2."""
    policy, env = trained(in_a_vector(partial(Trap, place), mode), "dqn", gamma=0.5, n_step=1), Trap(place)
    for env.t, (action, value) in enumerate([(0, 14), (1, 8)]):
        assert policy.act(env.observe()[0], mask=env.mask()) == action
        assert policy.value(env.observe()[0], mask=env.mask()) == pytest.approx(value, rel=0.03)


def test_sac_learns_in_raw_physical_units():
    policy, excess = trained(Target, "sac", steps=4000, critic_hidden=(64, 64)), np.linspace(100, 900, 9)
    forces, _ = policy.act_batch(1e6 + excess[:, None])
    assert np.abs(forces[:, 0] - (1500 - excess)).mean() < 60  # the best constant is off by 222


class Choices(Toy):
    """One step. It pays for each choice that equals the cue or, with `coupled`, if the first two sum to it."""

    observation_space = spaces.Discrete(3)

    def __init__(self, sizes, coupled):
        super().__init__(length=1, terminates=True)
        self.action_space, self.coupled = spaces.MultiDiscrete(sizes, start=[-1] * len(sizes)), coupled

    def observe(self):
        self.cue = int(self.np_random.integers(3)) if self.t == 0 else self.cue
        return self.cue

    def reward(self, action):
        return float((action[0] + action[1]) % 3 == self.cue if self.coupled else np.mean(action == self.cue))


@pytest.mark.parametrize(("sizes", "coupled"), [([3, 3], True), ([4, 5, 6, 4], False)])
def test_dqn_learns_multi_discrete_actions(sizes, coupled):
    env = partial(Choices, sizes, coupled)
    run = offbeat.train(env, **tiny("dqn", **QUICK | {"steps": 3000, "exploration_steps": 2500}, noise_hold=1))
    assert offbeat.evaluate(run, env=env).mean_return == 1


def test_dqn_learns_from_stacked_images_with_masks():
    env = partial(Quiz, (16, 16), delay=1, masks="info")
    settings = {"steps": 1200, "frames": 2, "update_ratio": 0.4, "learning_rate": 1e-3, "exploration_steps": 600}
    assert offbeat.evaluate(offbeat.train(env, **tiny("dqn", **QUICK | settings)), env=env).mean_return == 1


class Lamp(Toy):
    """One step. The best action is -0.5 if the picture is dark, and 0.5 if it is bright."""

    observation_space, action_space = spaces.Box(0, 255, (16, 16), np.uint8), spaces.Box(-1, 1, (1,))

    def observe(self):
        self.is_bright = self.np_random.random() < 0.5 if self.t == 0 else self.is_bright
        return np.full((16, 16), 200 if self.is_bright else 50, np.uint8)

    def reward(self, action):
        return -abs(float(action[0]) - (self.is_bright - 0.5))


def test_sac_learns_from_images():
    env = partial(Lamp, length=1, terminates=True)
    settings = {"steps": 900, "learning_starts": 200, "learning_rate": 2e-3, "critic_hidden": (64, 64)}
    assert offbeat.evaluate(offbeat.train(env, **tiny("sac", **QUICK | settings)), env=env).mean_return > -0.25


def test_sac_swings_up_a_pendulum_in_a_few_thousand_steps():
    settings = {"hidden": (64, 64), "critic_hidden": (64, 64), "batch_size": 64, "update_ratio": 1.5}
    run = offbeat.train("Pendulum-v1", algo="sac", steps=8000, progress=False, **settings)
    assert offbeat.evaluate(run).mean_return > -400  # random actions score about -1,200


@pytest.mark.parametrize(("terminates", "n_step", "pessimism"), [(True, 3, 1.0), (False, 1, 0.5)])
def test_sacs_returns_and_pessimism_follow_whether_episodes_terminate(terminates, n_step, pessimism):
    env, settings = partial(Corridor, "sac", terminates, reward=1.0), {"steps": 200, "learning_starts": 32}
    chosen, given = trained(env, "sac", **settings), trained(env, "sac", n_step=n_step, pessimism=pessimism, **settings)
    assert_same_weights(chosen.weights, given.weights)
