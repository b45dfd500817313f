"""What reaches the losses, whichever way environments reset."""

from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import SMALL, metrics, random_weights, spec_of
from toys import Counter, Mimic, Timeless

import offbeat
from offbeat.envs.sources import make_env_source
from offbeat.policies.compiled import CompiledActor
from offbeat.ppo.defaults import resolve
from offbeat.ppo.learner import Learner
from offbeat.ppo.schedules import Stage
from offbeat.sampling.local import LocalSampler, SamplerSpec
from offbeat.sampling.rollout import RolloutRequest, draw_noise

in_every_mode = pytest.mark.parametrize("mode", [None, *AutoresetMode])


def in_mode(factory, mode):
    return factory if mode is None else SyncVectorEnv([factory] * 2, copy=False, autoreset_mode=mode)


def learner_and_rollouts(env, probe, **settings):
    source, spec = make_env_source(env), spec_of(probe.observation_space, probe.action_space)
    config = resolve({"envs": 2, "workers": 0, **settings}, source, spec)
    with (
        closing(Learner(config, spec)) as learner,
        closing(LocalSampler(SamplerSpec(source, spec, 0, range(2), 2))) as sampler,
    ):
        for seed in range(3):
            noise = draw_noise(spec.action, 23, 2, np.random.default_rng(seed))
            sampler.submit(RolloutRequest(learner.weights, learner.normaliser, learner.updates, noise, 0))
            yield learner, sampler.collect()


@in_every_mode
@pytest.mark.parametrize("terminates", [False, True])
def test_a_time_limit_bootstraps_from_the_true_final_observation(mode, terminates):
    env = in_mode(partial(Counter, length=3, terminates=terminates), mode)
    raw = {"normalise_obs": False, "scale_rewards": False, "gamma": 0.5, "gae_lambda": 1.0}
    for learner, rollout in learner_and_rollouts(env, Counter(), **raw):
        batch = learner.update(rollout, Stage(learning_rate_factor=0)).batch
        final_value = 0 if terminates else learner.policy().value([3.0])
        assert terminates or abs(final_value - learner.policy().value([0.0])) > 0.1
        expected = {0: 1 + 2 / 2 + 3 / 4 + final_value / 8, 1: 2 + 3 / 2 + final_value / 4, 2: 3 + final_value / 2}
        for (t,), target in zip(batch.inputs.features[:-6], batch.returns, strict=False):  # whole episodes only
            assert target == pytest.approx(expected[t], abs=1e-5)


@pytest.mark.parametrize(("terminates", "value"), [(False, 10), (True, 1)])
def test_the_critic_learns_the_known_value(terminates, value):
    env = partial(Timeless, length=1, terminates=terminates)
    run = offbeat.train(env, steps=16_000, gamma=0.9, learning_rate=0.01, scale_rewards=False, **SMALL)
    assert offbeat.load(run).value([0.0]) == pytest.approx(value, rel=0.02)


def test_values_come_back_in_the_units_of_the_reward():
    run = offbeat.train(partial(Counter, length=3, terminates=True), steps=16_000, gamma=1, learning_rate=0.01, **SMALL)
    assert offbeat.load(run).value([[0], [1], [2]]) == pytest.approx([6, 5, 3], rel=0.03)


@in_every_mode
def test_a_reset_step_enters_no_statistic(mode):
    run = offbeat.train(in_mode(partial(Counter, length=3), mode), steps=600, info_keys=["twice"], **SMALL)
    normaliser, rows = offbeat.load(run).normaliser, metrics(run)
    assert run.steps == normaliser.count == 600
    assert (normaliser.mean[0], normaliser.var[0]) == pytest.approx((1, 2 / 3))  # of 0, 1, 2, and never 3
    assert rows[-1]["episodes"] == 200
    logged = {(row["mean_return"], row["mean_length"], row["success_rate"], row["final_info/twice"]) for row in rows}
    assert logged == {(6, 3, 1, 6)}
    steps = np.diff([0, *(row["steps"] for row in rows)])
    assert np.average([row["info/twice"] for row in rows], weights=steps) == pytest.approx(4)


@pytest.mark.parametrize("engine", ["fused", "torch"])
@pytest.mark.parametrize("factory", [Mimic, partial(gym.make, "Pendulum-v1")])
def test_on_policy_the_first_ratio_is_one(engine, factory):
    for learner, rollout in learner_and_rollouts(factory, factory(), engine=engine, actor_gain=1.0):
        assert rollout.version == learner.updates
        batch = learner.update(rollout, Stage()).batch
        np.testing.assert_allclose(batch.logp_train, rollout.logp_sampler.ravel(), atol=2e-5)
        assert (batch.advantages.mean(), batch.advantages.std()) == pytest.approx((0, 1), abs=1e-5)


def test_the_raw_sample_is_kept_for_its_log_probability():
    _, rollout = next(learner_and_rollouts(Mimic, Mimic(), log_std=1.0))  # Mimic refuses an illegal action
    assert np.abs(rollout.actions[..., :2]).max() > 3


@pytest.mark.parametrize("sizes", [(1, 1, 64), (3, 5, 64), (1, 65, 64)])
def test_odd_sizes_train(sizes):
    settings = dict(zip(("envs", "rollout_steps", "minibatch_size"), sizes, strict=True))
    run = offbeat.train(Counter, steps=131, progress=False, **settings)
    assert 131 <= run.steps < 131 + settings["envs"]
    assert np.isfinite(offbeat.load(run).value([1.0]))


def test_a_last_rollout_of_one_transition_gets_a_smaller_learning_rate():
    run = offbeat.train(Counter, steps=65, envs=1, rollout_steps=64, anneal=False, learning_rate=0.064, progress=False)
    assert [row["learning_rate"] for row in metrics(run)] == pytest.approx([0.064, 0.001])


def test_an_update_that_diverges_is_named_and_never_saved():
    with pytest.raises(offbeat.RunError, match=r"Update \d+ made \S+ non-finite"):
        offbeat.train("Pendulum-v1", out="run", learning_rate=1e30, target_kl=None, checkpoint_seconds=0, **SMALL)
    assert not Path("run/policy.safetensors").exists()


def test_scaling_keeps_close_rewards_apart():
    class Generous(Timeless):
        def reward(self, action):
            return 200.0 + action

    run = offbeat.train(partial(Generous, length=1, terminates=True), steps=4000, learning_rate=0.01, **SMALL)
    assert run.mean_return > 200.9
    assert offbeat.load(run).value([0.0]) == pytest.approx(201, rel=0.02)


class Tides(Timeless):
    """Each step's reward is its time, which is not observed. The copy with seed 0 ends after `first_length` steps."""

    def __init__(self, first_length):
        super().__init__(length=1000)
        self.lengths = {0: first_length}

    def reset(self, *, seed=None, options=None):
        self.time, self.ends_at = 0, self.lengths.get(seed, getattr(self, "ends_at", 5))
        return super().reset(seed=seed)

    def step(self, action):
        self.time += 1
        return super().step(action)[0], float(self.time), self.time == self.ends_at, False, {}


@pytest.mark.parametrize(("first_length", "cancels"), [(5, True), (3, False)])
def test_the_time_baseline_cancels_what_all_copies_share_until_an_episode_ends_early(first_length, cancels):
    settings = {"time_baseline": True, "normalise_advantages": False, "scale_rewards": False}
    for learner, rollout in learner_and_rollouts(partial(Tides, first_length), Tides(5), **settings):
        by_time = learner.update(rollout, Stage()).batch.advantages.reshape(23, 2).mean(axis=1)
        assert (by_time.std() < 1e-4) == cancels


def test_sampling_by_blas_equals_sampling_one_by_one():
    rng, spec = np.random.default_rng(0), spec_of(Mimic().observation_space, Mimic().action_space, (20, 9), "elu")
    weights, noise = random_weights(spec, rng), draw_noise(spec.action, 1, 300, rng)
    obs = [np.array([leaf.space.sample() for _ in range(300)]) for leaf in spec.obs.leaves]
    results = []
    for uses_blas in (False, True):
        actor, actions, logp = CompiledActor(spec, 300, uses_blas=uses_blas), noise * 0, np.zeros((1, 300), np.float32)
        actor.load(weights, None)
        assert actor.sample(obs, np.empty((0, 0), bool), noise, actions, logp, 0)
        results.append(np.dstack([actions, logp]))
    np.testing.assert_allclose(*results, rtol=1e-3, atol=1e-3)
