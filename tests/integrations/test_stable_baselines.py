"""Stable-Baselines3's real vector environments and models."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import SMALL, assert_same_weights, metrics
from offpolicy_runs import tiny
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from toys import Counter, Levelled, Toy

import offbeat

VECTOR = spaces.Box(-500, 500, (3,))
NESTED = spaces.Dict(a=spaces.Discrete(3), b=VECTOR, c=spaces.MultiBinary(2), d=spaces.Box(0, 90, (2,)))
FORCE = spaces.Box(np.float32([-1, 0]), np.float32([3, 0.5]))


class Noise(Toy):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space

    def step(self, action):
        return self.observe(), float(np.sum(action)), False, self.np_random.random() < 0.2, {}

    def observe(self):
        return self.observation_space.sample()


@pytest.mark.parametrize("terminates", [False, True])
def test_a_vec_env_trains_exactly_as_the_plain_environments_do(terminates):
    make = partial(Counter, terminates=terminates)
    copying = lambda: gym.wrappers.TransformObservation(make(), np.copy, None)  # noqa: E731
    settings = {**SMALL, "steps": 128, "info_keys": "twice"}
    plain, theirs = offbeat.train(make, **settings), offbeat.train(DummyVecEnv([copying] * 2), **settings)
    assert_same_weights(offbeat.load(plain).weights, offbeat.load(theirs).weights)
    assert metrics(theirs)[-1].items() >= {"success_rate": 1, "final_info/twice": 10}.items()


def test_its_normaliser_gives_way_to_ours_and_a_callback_reaches_through_its_wrappers():
    venv = VecNormalize(make_vec_env(Levelled, 2))
    with pytest.warns(UserWarning, match="VecNormalize"):
        run = offbeat.train(venv, steps=320, callback=lambda row, run: run.set_attr("level", 7.0), **SMALL)
    assert metrics(run)[-1]["mean_return"] == 35
    assert offbeat.load(run).normaliser.mean == pytest.approx(2, abs=0.1)


def trained(algo, obs, action, normalise, **settings):
    venv = DummyVecEnv([partial(Noise, obs, action)])
    venv = venv if normalise is None else VecNormalize(venv, **normalise)
    settings = {"n_steps": 32, "batch_size": 32} | settings if algo is PPO else {"learning_starts": 60} | settings
    model = algo("MultiInputPolicy" if obs is NESTED else "MlpPolicy", venv, seed=0, **settings).learn(64)
    with torch.no_grad():  # far from the tiny initial outputs
        for parameter in model.policy.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model, (lambda obs: obs) if normalise is None else venv.normalize_obs


@pytest.mark.parametrize(
    ("algo", "obs", "action", "normalise"),
    [
        (PPO, VECTOR, FORCE, {}),
        (PPO, VECTOR, FORCE, {"clip_obs": 1.0}),
        (PPO, spaces.MultiDiscrete([3, 4]), spaces.Discrete(4), None),
        (PPO, NESTED, spaces.MultiDiscrete([2, 3]), {"norm_obs_keys": ["b"]}),
        (PPO, VECTOR, spaces.MultiBinary(3), {}),
        (SAC, VECTOR, FORCE, {}),
        (SAC, NESTED, FORCE, {"norm_obs_keys": ["b", "d"]}),
    ],
)
def test_a_converted_model_takes_the_same_actions(algo, obs, action, normalise):
    model, normalised = trained(algo, obs, action, normalise)
    policy = offbeat.load(offbeat.from_sb3(model, out="converted"))
    obs.seed(1)
    for observation in (obs.sample() for _ in range(30)):
        expected = model.predict(normalised(observation), deterministic=True)[0]
        assert policy.act(observation) == pytest.approx(expected, abs=1e-4)


def test_ppos_values_and_noise_come_too():
    model, normalised = trained(PPO, VECTOR, FORCE, {})
    policy, obs, action = offbeat.from_sb3(model), VECTOR.sample(), np.float32([1, 0.2])
    value, logp, _ = model.policy.evaluate_actions(torch.tensor(normalised(obs))[None], torch.tensor(action)[None])
    assert policy.value(obs) == pytest.approx(model.env.unnormalize_reward(value.item()), rel=1e-4)
    assert policy.log_prob(obs, action) == pytest.approx(logp.item() + np.log([2, 0.25]).sum(), abs=1e-4)


@pytest.mark.parametrize(("algo", "settings"), [(PPO, SMALL), (SAC, tiny("sac"))])
def test_it_can_be_trained_on_evaluated_and_exported(algo, settings):
    policy, env = (
        offbeat.from_sb3(trained(algo, VECTOR, FORCE, {})[0], out="p.safetensors"),
        partial(Noise, VECTOR, FORCE),
    )
    settings = {name: value for name, value in settings.items() if name != "hidden"}
    assert offbeat.train(env, init=policy, steps=64, **settings).details["start_comparison"]["episodes"] > 1
    assert offbeat.evaluate(policy, env=env, episodes=2).episodes == 2
    assert offbeat.export(policy).outputs["action"] == "float32 (n, 2)"


def test_what_cannot_be_converted_is_named():
    for model, message in [
        (DQN("MlpPolicy", "CartPole-v1"), "is a DQN"),
        (PPO("MlpPolicy", "Pendulum-v1", use_sde=True), "gSDE"),
        (PPO("MlpPolicy", "Pendulum-v1", policy_kwargs={"activation_fn": torch.nn.GELU}), "GELU"),
        ("model.zip", "live one"),
    ]:
        with pytest.raises(offbeat.InputError, match=message):
            offbeat.from_sb3(model)
