"""`--explore bonus` for SAC and DQN."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from helpers import ROOT, assert_same_weights, metrics
from offpolicy_runs import Corridor, tiny
from toys import Spaces

import offbeat
from offbeat import InputError
from offbeat.offpolicy.explorer import is_explorers_turn
from offbeat.storage import load_tensors, without_prefix


def checkpoint(run):
    return load_tensors(run.run / "checkpoint.safetensors")[0]


def test_dqn_finds_a_reward_behind_a_cost_and_the_saved_policy_takes_it():
    env, settings = f"{ROOT}/examples/deep_sea.py:DeepSea", {"hidden": (64, 64), "update_ratio": 1, "progress": False}
    run = offbeat.train(env, algo="dqn", env_kwargs={"size": 8}, steps=8000, explore="bonus", workers=0, **settings)
    assert offbeat.evaluate(run, episodes=2).mean_return == pytest.approx(0.99)


@pytest.mark.parametrize(("algo", "env"), [("sac", "Pendulum-v1"), ("dqn", "CartPole-v1")])
def test_the_explorer_is_saved_and_goes_on_and_stays_out_of_the_policy(algo, env):
    run = offbeat.train(env, **tiny(algo, steps=160, explore="bonus", frames=2))
    saved = checkpoint(run)
    offbeat.resume(run, progress=False)
    assert_same_weights(without_prefix("explorer.", saved), without_prefix("explorer.", checkpoint(run)))
    offbeat.resume(run, steps=320, progress=False)
    assert checkpoint(run)["explorer.updates"] == checkpoint(run)["updates"] > saved["updates"]
    assert 0 < metrics(run)[-1]["intrinsic_reward"] < 1

    policy = load_tensors(run.run / "policy.safetensors")[0]
    for name, weights in without_prefix("engine.weights.actor.", checkpoint(run)).items():
        np.testing.assert_array_equal(policy[f"actor.{name}"], weights)


def test_the_training_return_is_of_the_task_policys_episodes_alone():
    """A rollout is 4 steps, and an episode 3."""
    run = offbeat.train(Corridor, **tiny("dqn", steps=4000, explore="bonus", envs=1, update_ratio=0.01))
    is_explorers = np.array([is_explorers_turn(step, 4000) for step in range(0, 4000, 4)]).repeat(4)
    assert metrics(run)[-1]["episodes"] == (~is_explorers[:3999].reshape(-1, 3).any(axis=1)).sum()


def test_a_simulator_in_torch_keeps_its_explorer():
    env, settings = f"{ROOT}/examples/quadrotor.py:Quadrotors", tiny("sac", steps=64, explore="bonus", engine="torch")
    del settings["envs"]
    assert "intrinsic_reward" in metrics(offbeat.train(env, env_kwargs={"num_envs": 4}, **settings))[-1]


def test_the_explorer_collects_less_and_less_and_never_last():
    turns = np.array([is_explorers_turn(step, 10_000) for step in range(10_000)])
    assert turns.reshape(5, -1).mean(axis=1) == pytest.approx([0.8, 0.725, 0.525, 0.325, 0.1375], abs=0.01)
    assert not turns[-400:].any()


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (partial(Spaces, spaces.Box(0, 255, (36, 36, 1), np.uint8)), {"explore": "bonus"}, "no images"),
        ("CartPole-v1", {"explore": "bonus", "stop_at_return": 9}, "stop-at-return"),
        ("CartPole-v1", {"intrinsic_scale": 2}, "applies only with"),
    ],
)
def test_what_cannot_work_is_refused(env, settings, message):
    with pytest.raises(InputError, match=message):
        offbeat.train(env, **tiny("dqn", steps=160, **settings))
