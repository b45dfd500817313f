"""PPO from a policy: what it keeps, and that it then improves on it."""

import shutil

import numpy as np
import pytest
from helpers import assert_same_weights, metrics, settings_of
from toys import Toy

import offbeat
from offbeat import InputError

SMALL = {"envs": 2, "rollout_steps": 64, "progress": False}
STATES = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)


class Detour(Toy):
    """Pays for action 1, and never shows the observations above 50 on which a teacher also has views."""

    def reward(self, action):
        return float(action)


def actor_of(run, but=()):
    return {name: w for name, w in offbeat.load(run).weights.items() if name.startswith("actor") and name not in but}


@pytest.fixture(scope="module")
def swinger(tmp_path_factory):
    data = {"obs": STATES, "action": np.tanh(STATES[:, 2:])}
    return offbeat.clone(data, env="Pendulum-v1", steps=600, out=tmp_path_factory.mktemp("clone"), progress=False)


@pytest.fixture(scope="module")
def stubborn(tmp_path_factory):
    """Sure of action 0, everywhere."""
    folder = tmp_path_factory.mktemp("stubborn")
    np.savez(folder / "demos.npz", obs=np.arange(100.0)[:, None] * 7 % 100, actions=np.zeros(100, int))
    return offbeat.clone(folder / "demos.npz", env=Detour, steps=500, out=folder / "run", progress=False)


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_the_warm_up_trains_only_the_critic(swinger, engine):
    with pytest.warns(UserWarning, match="the actor will not change"):
        run = offbeat.train("Pendulum-v1", init=swinger, steps=2560, warmup_steps=2560, engine=engine, **SMALL)
    assert_same_weights(actor_of(swinger, ["actor.log_std"]), actor_of(run, ["actor.log_std"]))
    assert_same_weights(*(offbeat.load(own).normaliser.tensors() for own in (swinger, run)))
    assert np.exp(actor_of(swinger)["actor.log_std"]) < 0.1
    assert [row["action_std"] for row in metrics(run)] == pytest.approx([0.3] * 20)
    assert offbeat.load(run).value(STATES).mean() < -50


def test_the_rate_ramps_and_the_hold_fades(swinger):
    run = offbeat.train(
        "Pendulum-v1", init=swinger, steps=1280, warmup_steps=256, hold_steps=512, anneal=False, **SMALL
    )
    rates = np.array([row["learning_rate"] for row in metrics(run)])
    assert (rates / rates[-1]).tolist() == [0, 0, 0.5] + [1] * 7
    assert ["reference_kl" in row for row in metrics(run)[2:]] == [True] * 4 + [False] * 4


def test_the_saved_actor_is_a_running_mean(swinger):
    settings = {"init": swinger, "steps": 128, "warmup_steps": 0, **SMALL}
    last, mean = (actor_of(offbeat.train("Pendulum-v1", averaged_updates=n, **settings)) for n in (1, 4))
    start, name = actor_of(swinger), "actor.layers.0.weight"
    assert np.abs(last[name] - start[name]).max() > 1e-4
    np.testing.assert_allclose(mean[name], 0.75 * start[name] + 0.25 * last[name], atol=1e-6)


def test_the_kl_holds_the_actor(swinger):
    def drift(kl_coef):
        run = offbeat.train("Pendulum-v1", init=swinger, steps=5000, kl_coef=kl_coef, hold_steps=10**9, **SMALL)
        return np.abs(offbeat.load(run).act_batch(STATES)[0] - offbeat.load(swinger).act_batch(STATES)[0]).mean()

    assert drift(30) < 0.2 * drift(0)


def test_a_clone_that_is_sure_of_the_wrong_action_still_explores(stubborn):
    settings = {"init": stubborn, "steps": 8000, "warmup_steps": 256, **SMALL}
    run, control = offbeat.train(Detour, **settings), offbeat.train(Detour, min_noise=0, **settings)
    assert metrics(run)[1]["entropy"] < 0.02 and metrics(control)[3]["entropy"] < 0.02
    assert metrics(run)[3]["entropy"] == pytest.approx(0.35 * np.log(2), rel=0.25)
    assert offbeat.evaluate(run, env=Detour).mean_return == 5


def test_demonstrations_protect_states_that_training_never_visits(stubborn):
    def faraway(**settings):
        run = offbeat.train(Detour, init=stubborn, steps=12_000, hold_steps=10**9, kl_coef=0, **SMALL, **settings)
        assert offbeat.evaluate(run, env=Detour).mean_return == 5
        return np.exp(offbeat.load(run).log_prob(np.arange(20.0, 50)[:, None], np.zeros(30, int))).mean()

    assert faraway(demos=stubborn, demo_coef=0.3) > 0.8 and faraway() < 0.3


def test_resuming_needs_neither_the_clone_nor_its_data(stubborn):
    clone, data = shutil.copytree(stubborn, "clone"), shutil.copy(stubborn.run.parent / "demos.npz", ".")
    settings = {"steps": 1280, "warmup_steps": 256, "hold_steps": 2000, "demos": data, **SMALL}
    run = offbeat.train(Detour, init=clone, callback=lambda row: row["steps"] < 128, **settings)
    shutil.rmtree(clone)
    shutil.move(data, "elsewhere.npz")
    offbeat.resume(run, env=Detour, progress=False)
    assert [row["learning_rate"] > 0 for row in metrics(run)] == [False] * 2 + [True] * 8
    assert metrics(run)[-1].keys() >= {"reference_kl", "clone_loss"}


@pytest.mark.parametrize("scale_rewards", [True, False])
def test_another_ppo_policys_critic_keeps_its_unit(scale_rewards):
    first = offbeat.train("Pendulum-v1", steps=2560, **SMALL)
    frozen = {"critic_learning_rate": 0.0, "scale_rewards": scale_rewards}
    again = offbeat.train("Pendulum-v1", init=first, steps=256, **frozen, **SMALL)
    offbeat.resume(again, steps=512, progress=False)
    values = offbeat.load(first).value(STATES)
    assert values.mean() < -20
    np.testing.assert_allclose(offbeat.load(again).value(STATES), values, rtol=1e-6)
    assert metrics(again)[-1]["kl"] > 0  # the actor has gone on


def test_the_actors_learning_rate_from_a_policy_is_not_the_critics(swinger):
    def rates(**settings):
        run = offbeat.train("Pendulum-v1", init=swinger, steps=10**6, callback=lambda _: False, **SMALL, **settings)
        return [settings_of(run)[name] for name in ("learning_rate", "critic_learning_rate")]

    assert rates(workers=0) == [6e-4, 3e-4]
    assert rates(workers=0, learning_rate=1e-3) == [1e-3, 1e-3]


def test_other_spaces_are_refused_with_both_shown(swinger, cli):
    done = cli("train", "MountainCarContinuous-v0", "--init", swinger.run)
    assert done.status == 2 and "(3,), float32), but MountainCarContinuous-v0 has Box(" in done.err
    with pytest.raises(InputError, match="Add --init"):
        offbeat.train("Pendulum-v1", kl_coef=1)
