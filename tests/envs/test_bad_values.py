"""Values that NumPy would silently reshape, round or wrap, and simulators that give nothing to learn from."""

import warnings
from functools import partial

import envpool
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorObservationWrapper
from helpers import SMALL, metrics
from toys import Spaces, Toy

import offbeat

VECTOR, BYTES = spaces.Box(-9, 9, (3,)), spaces.Box(0, 255, (2,), np.uint8)


class BadAtStep40(Toy):
    """Returns `bad_obs` at its 40th step, counted across episodes."""

    def __init__(self, space, bad_obs):
        super().__init__(length=7)
        self.observation_space, self.bad_obs = space, bad_obs

    def observe(self):
        return self.bad_obs if self.lifetime == 40 else self.observation_space.sample()


@pytest.mark.parametrize(
    ("space", "bad_obs", "message"),
    [
        (VECTOR, 1.0, r"observation has shape \(\), but its space says \(3,\)"),
        (VECTOR, np.ones(1, np.float32), r"observation has shape \(1,\)"),
        (VECTOR, [[1, 2, 3]], r"observation has shape \(1, 3\)"),
        (spaces.Box(0, 1, (2, 3)), np.ones(3), r"observation has shape \(3,\)"),
        (spaces.Dict(arm=VECTOR), {"arm": [2.0]}, r"observation\['arm'\] has shape \(1,\)"),
        (spaces.Discrete(5), 2.5, "observation is 2.5"),
        (BYTES, np.array([300, 1]), r"observation is \[300   1\]"),
    ],
)
def test_a_late_malformed_observation_stops_the_run(space, bad_obs, message):
    env = partial(BadAtStep40, space, bad_obs)
    with pytest.raises(offbeat.RunError, match=f"unusable value: {message}.* in environment 0 at its step 40"):
        offbeat.train(env, steps=256, out="run", **SMALL)
    assert metrics("run")[-1]["steps"] == 64
    with pytest.raises(offbeat.RunError, match=f"{message}.* at step 5 of an evaluation episode"):
        offbeat.evaluate("run", env=env)


def test_a_late_malformed_batch_from_a_vector_environment_stops_the_run():
    class TruncatesAtCall20(VectorObservationWrapper):
        calls = 0

        def observations(self, obs):
            self.calls += 1
            return obs[:, :1] if self.calls == 20 else obs

    envs = TruncatesAtCall20(SyncVectorEnv([partial(BadAtStep40, VECTOR, np.zeros(3, np.float32))] * 2))
    with pytest.raises(offbeat.RunError, match=r"has shape \(2, 1\), not \(2, 3\)"):
        offbeat.train(envs, steps=256, **SMALL)


def test_an_asynchronous_envpool_is_refused():
    with pytest.raises(offbeat.InputError, match="asynchronous envpool"):
        offbeat.train("envpool:CartPole-v1", env_kwargs={"batch_size": 2}, envs=4)
    with pytest.raises(offbeat.InputError, match="asynchronous envpool"):
        offbeat.train("envpool:CartPole-v1", env_kwargs={"batch_size": 1}, envs=4)
    with pytest.raises(offbeat.InputError, match="asynchronous envpool"):
        offbeat.train(envpool.make("CartPole-v1", env_type="gymnasium", num_envs=4, batch_size=2))


def test_a_reward_that_is_always_0_gets_an_early_notice():
    class ZeroReward(Toy):
        def reward(self, action):
            return 0.0

    with pytest.warns(UserWarning, match="Every reward of ZeroReward has been 0 for 96 steps"):
        offbeat.train(ZeroReward, steps=384, callback=lambda row: row["steps"] < 96, **SMALL)
    with warnings.catch_warnings(action="error"):
        offbeat.train(Toy, steps=384, **SMALL)


@pytest.mark.parametrize("unit", [1e-9, 1e-20])
def test_observations_in_a_tiny_unit_are_learned(unit):
    class TinyObservations(Toy):
        observation_space = spaces.Box(-1, 1, (3,))

        def observe(self):
            self.cue = self.np_random.choice([-1, 1])
            return np.float32([unit * self.cue, 0, 0.1])

        def reward(self, action):
            return float(action == (self.cue > 0))

    run = offbeat.train(TinyObservations, steps=6000, progress=False)
    assert offbeat.evaluate(run, env=TinyObservations).mean_return == 5


@pytest.mark.parametrize(("low", "high", "best_action"), [(3, np.inf, 4), (-np.inf, -50, -51)])
def test_an_action_with_one_bound_is_learned_wherever_the_bound_is(low, high, best_action):
    class OneSided(Toy):
        action_space = spaces.Box(low, high, (1,))

        def reward(self, action):
            return -abs(float(action[0]) - best_action)

    policy = offbeat.load(offbeat.train(OneSided, steps=10_000, progress=False))
    assert policy.act([2]) == pytest.approx(best_action, abs=0.3)


def test_an_action_that_cannot_be_explored_is_refused():
    with pytest.raises(offbeat.InputError, match="Give it such bounds"):
        offbeat.train(partial(Spaces, action_space=spaces.Box(1e10, 2e10, (1,))), **SMALL)
