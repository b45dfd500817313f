"""Warm-starting PPO from a policy: what it keeps, and that it then improves on it."""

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
    """Pays for action 1, and never shows the large observations that the demonstrations also cover."""

    def reward(self, action):
        return float(action)


def actor_weights(run, exclude=()):
    return {
        name: w for name, w in offbeat.load(run).weights.items() if name.startswith("actor") and name not in exclude
    }


@pytest.fixture(scope="module")
def pendulum_clone(tmp_path_factory):
    data = {"obs": STATES, "action": np.tanh(STATES[:, 2:])}
    return offbeat.clone(data, env="Pendulum-v1", steps=600, out=tmp_path_factory.mktemp("clone"), progress=False)


@pytest.fixture(scope="module")
def confident_clone(tmp_path_factory):
    """A clone that is sure of action 0, everywhere."""
    folder = tmp_path_factory.mktemp("stubborn")
    np.savez(folder / "demos.npz", obs=np.arange(100.0)[:, None] * 7 % 100, actions=np.zeros(100, int))
    return offbeat.clone(folder / "demos.npz", env=Detour, steps=500, out=folder / "run", progress=False)


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_the_warm_up_trains_only_the_critic(pendulum_clone, engine):
    with pytest.warns(UserWarning, match="the actor will not change"):
        run = offbeat.train("Pendulum-v1", init=pendulum_clone, steps=2560, warmup_steps=2560, engine=engine, **SMALL)
    assert_same_weights(actor_weights(pendulum_clone, ["actor.log_std"]), actor_weights(run, ["actor.log_std"]))
    assert_same_weights(*(offbeat.load(path).normaliser.tensors() for path in (pendulum_clone, run)))
    assert np.exp(actor_weights(pendulum_clone)["actor.log_std"]) < 0.1
    assert [row["action_std"] for row in metrics(run)] == pytest.approx([0.3] * 20)
    assert offbeat.load(run).value(STATES).mean() < -50


def test_the_learning_rate_ramps_up_and_the_kl_penalty_decays(pendulum_clone):
    run = offbeat.train(
        "Pendulum-v1", init=pendulum_clone, steps=1280, warmup_steps=256, hold_steps=512, anneal=False, **SMALL
    )
    learning_rates = np.array([row["learning_rate"] for row in metrics(run)])
    assert (learning_rates / learning_rates[-1]).tolist() == [0, 0, 0.5] + [1] * 7
    assert ["reference_kl" in row for row in metrics(run)[2:]] == [True] * 4 + [False] * 4


def test_the_saved_actor_is_a_moving_average(pendulum_clone):
    settings = {"init": pendulum_clone, "steps": 128, "warmup_steps": 0, **SMALL}
    last, mean = (actor_weights(offbeat.train("Pendulum-v1", averaged_updates=n, **settings)) for n in (1, 4))
    start, name = actor_weights(pendulum_clone), "actor.layers.0.weight"
    assert np.abs(last[name] - start[name]).max() > 1e-4
    np.testing.assert_allclose(mean[name], 0.75 * start[name] + 0.25 * last[name], atol=1e-6)


def test_the_kl_penalty_keeps_the_actor_near_its_start(pendulum_clone):
    def drift(kl_coef):
        run = offbeat.train("Pendulum-v1", init=pendulum_clone, steps=5000, kl_coef=kl_coef, hold_steps=10**9, **SMALL)
        return np.abs(offbeat.load(run).act_batch(STATES)[0] - offbeat.load(pendulum_clone).act_batch(STATES)[0]).mean()

    assert drift(30) < 0.2 * drift(0)


def test_a_clone_that_is_sure_of_the_wrong_action_still_explores(confident_clone):
    settings = {"init": confident_clone, "steps": 8000, "warmup_steps": 256, **SMALL}
    run, control = offbeat.train(Detour, **settings), offbeat.train(Detour, min_noise=0, **settings)
    assert metrics(run)[1]["entropy"] < 0.02 and metrics(control)[3]["entropy"] < 0.02
    assert metrics(run)[3]["entropy"] == pytest.approx(0.35 * np.log(2), rel=0.25)
    assert offbeat.evaluate(run, env=Detour).mean_return == 5


def test_demonstrations_protect_states_that_training_never_visits(confident_clone):
    def probability_in_unvisited_states(**settings):
        run = offbeat.train(
            Detour, init=confident_clone, steps=12_000, hold_steps=10**9, kl_coef=0, **SMALL, **settings
        )
        assert offbeat.evaluate(run, env=Detour).mean_return == 5
        return np.exp(offbeat.load(run).log_prob(np.arange(20.0, 50)[:, None], np.zeros(30, int))).mean()

    assert (
        probability_in_unvisited_states(demos=confident_clone, demo_coef=0.3) > 0.8
        and probability_in_unvisited_states() < 0.3
    )


def test_resuming_needs_neither_the_clone_nor_its_data(confident_clone):
    clone, data = shutil.copytree(confident_clone, "clone"), shutil.copy(confident_clone.run.parent / "demos.npz", ".")
    settings = {"steps": 1280, "warmup_steps": 256, "hold_steps": 2000, "demos": data, **SMALL}
    run = offbeat.train(Detour, init=clone, callback=lambda row: row["steps"] < 128, **settings)
    shutil.rmtree(clone)
    shutil.move(data, "elsewhere.npz")
    offbeat.resume(run, env=Detour, progress=False)
    assert [row["learning_rate"] > 0 for row in metrics(run)] == [False] * 2 + [True] * 8
    assert metrics(run)[-1].keys() >= {"reference_kl", "clone_loss"}


@pytest.mark.parametrize("scale_rewards", [True, False])
def test_another_ppo_policys_critic_keeps_its_scale(scale_rewards):
    first = offbeat.train("Pendulum-v1", steps=2560, **SMALL)
    frozen = {"critic_learning_rate": 0.0, "scale_rewards": scale_rewards}
    again = offbeat.train("Pendulum-v1", init=first, steps=256, **frozen, **SMALL)
    offbeat.resume(again, steps=512, progress=False)
    values = offbeat.load(first).value(STATES)
    assert values.mean() < -20
    np.testing.assert_allclose(offbeat.load(again).value(STATES), values, rtol=1e-6)
    assert metrics(again)[-1]["kl"] > 0  # the actor has gone on


def test_the_actors_learning_rate_from_a_policy_is_not_the_critics(pendulum_clone):
    def learning_rates(**settings):
        run = offbeat.train(
            "Pendulum-v1", init=pendulum_clone, steps=10**6, callback=lambda _: False, **SMALL, **settings
        )
        return [settings_of(run)[name] for name in ("learning_rate", "critic_learning_rate")]

    assert learning_rates(workers=0) == [6e-4, 3e-4]
    assert learning_rates(workers=0, learning_rate=1e-3) == [1e-3, 1e-3]


def test_other_spaces_are_refused_with_both_shown(pendulum_clone, cli):
    result = cli("train", "MountainCarContinuous-v0", "--init", pendulum_clone.run)
    assert result.status == 2 and "(3,), float32), but MountainCarContinuous-v0 has Box(" in result.err
    with pytest.raises(InputError, match="Add --init"):
        offbeat.train("Pendulum-v1", kl_coef=1)
