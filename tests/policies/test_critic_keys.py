"""Observations that only the critic sees."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from offpolicy_runs import tiny
from toys import Toy

import offbeat

PPO = {"steps": 6000, "learning_rate": 3e-3, "progress": False}
SAC = tiny("sac", steps=2500, update_ratio=1, batch_size=32, learning_rate=5e-3, tau=0.1, critic_hidden=(32, 32))


class Guess(Toy):
    """One step, which pays 3 for the `bonus`, and costs the action's distance from a hint plus a secret."""

    action_space = spaces.Box(-2, 2, (1,), np.float32)
    observation_space = spaces.Dict(
        bonus=spaces.Discrete(2), hint=spaces.Box(-1, 1, (1,)), secret=spaces.Box(-1, 1, (1,))
    )

    def __init__(self):
        super().__init__(length=1, terminates=True)

    def observe(self):
        hint, secret = self.np_random.uniform((-1, -0.3), (1, 0.3)).astype(np.float32)
        self.obs = {"bonus": int(self.np_random.integers(2)), "hint": hint[None], "secret": secret[None]}
        return self.obs

    def reward(self, action):
        return 3 * self.obs["bonus"] - float(action[0] - self.obs["hint"][0] - self.obs["secret"][0]) ** 2


@pytest.mark.parametrize("settings", [PPO, PPO | {"engine": "torch", "steps": 3000}, SAC], ids=["ppo", "torch", "sac"])
def test_the_critic_uses_them_and_the_actor_never_does(settings):
    policy = offbeat.load(offbeat.train(Guess, critic_keys="bonus,secret", **settings))
    assert policy.act({"hint": [0.8]}) - policy.act({"hint": [-0.8]}) > 0.5
    assert not policy.weights["actor.layers.0.weight"][:, 1:].any()
    values = [policy.value({"bonus": bonus, "hint": [0], "secret": [0]}) for bonus in (0, 1)]
    assert values[1] - values[0] == pytest.approx(3, abs=1)


def test_it_is_evaluated_and_exported_without_them():
    run = offbeat.train(Guess, critic_keys="bonus,secret", frames=2, steps=1024, progress=False)
    deployed = lambda: gym.wrappers.FilterObservation(Guess(), ["hint"])  # noqa: E731
    assert offbeat.evaluate(run, env=deployed).returns == pytest.approx(offbeat.evaluate(run, env=Guess).returns)

    exported, hint = offbeat.export(run), np.float32([[0.5]])
    assert list(exported.inputs) == ["obs.hint", "first", "state.obs.hint"]
    inputs = {"obs.hint": hint, "first": np.ones(1, bool), "state.obs.hint": np.zeros((1, 2, 1), np.float32)}
    action = onnxruntime.InferenceSession(exported.path).run(["action"], inputs)[0][0]
    assert action == pytest.approx(offbeat.load(run).act({"hint": hint[0]}), abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"critic_keys": "secrt"}, "Did you mean 'secret'"),
        ({"critic_keys": "bonus,hint,secret"}, "nothing to observe"),
        ({"critic_keys": "secret", "memory": "gru"}, "GRU"),
        ({"critic_keys": "secret", "algo": "dqn"}, "a setting of --algo ppo or sac"),
    ],
)
def test_bad_keys_are_refused(settings, message):
    with pytest.raises(offbeat.InputError, match=message):
        offbeat.train(Guess, **settings)
