"""Lagged samplers: V-trace against its definition and enumeration, and the runs that use it."""

import itertools
import json
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL, assert_same_weights, metrics, settings_of, spec_of, wait_until
from toys import Counter, Faulty

import offbeat
from offbeat.envs.sources import make_env_source
from offbeat.ppo import gae, vtrace
from offbeat.ppo.defaults import resolve
from offbeat.ppo.learner import Learner
from offbeat.ppo.schedules import Stage
from offbeat.ppo.trainer import RolloutCollector
from offbeat.sampling.local import SamplerSpec

on_both_engines = pytest.mark.parametrize("engine", ["fused", "torch"])


def test_vtrace_is_the_papers_sum():
    rng, gamma, lam, length = np.random.default_rng(0), 0.9, 0.8, 40
    rewards, values, next_values, log_ratios = rng.normal(size=(4, length))
    terminated, truncated = rng.random((2, length)) < 0.1
    rho, done = np.minimum(1, np.exp(log_ratios)), terminated | truncated
    deltas = rewards + gamma * next_values * ~terminated - values

    def excess(s):
        last = next((t for t in range(s, length) if done[t]), length - 1)
        return sum(gamma ** (t - s) * np.prod(lam * rho[s:t]) * rho[t] * deltas[t] for t in range(s, last + 1))

    advantages, returns = vtrace(rewards, values, next_values, terminated, truncated, log_ratios, gamma, lam)
    assert returns == pytest.approx([values[s] + excess(s) for s in range(length)])
    assert advantages == pytest.approx([deltas[s] + gamma * lam * (not done[s]) * excess(s + 1) for s in range(length)])


def test_vtrace_settles_on_the_value_of_the_truncated_policy():
    """Theorem 1 of Espeholt et al., over every path of three steps. Action 1 pays 1."""
    sampler, learner = np.array([0.8, 0.2]), np.array([0.3, 0.7])
    truncated_policy = np.minimum(sampler, learner) / np.minimum(sampler, learner).sum()
    values, ends = np.zeros(4), np.arange(3) == 2
    for _ in range(100):
        values[:3] = sum(
            sampler[path].prod()
            * vtrace(path, values[:3], values[1:], ends, ends, np.log(learner / sampler)[path], 1.0, 0.9)[1]
            for path in map(np.array, itertools.product((0, 1), repeat=3))
        )
    assert values[:3] == pytest.approx(truncated_policy[1] * np.array([3, 2, 1]))


def update_with(gaps, **settings):
    """Update on 7 steps in episodes of 3, as if the sampler had given them `gaps` less log-probability."""
    source, spec = make_env_source(partial(Counter, length=3)), spec_of(Counter.observation_space, Counter.action_space)
    raw = {"normalise_advantages": False, "scale_rewards": False, "critic_gain": 0.0, "gamma": 1.0, "gae_lambda": 1.0}
    config = resolve({"envs": 1, "workers": 0, "rollout_steps": 7, "lag": 1, **raw, **settings}, source, spec)
    sampler = SamplerSpec(source, spec, 0, range(config.envs), config.envs)
    with closing(Learner(config, spec)) as learner, closing(RolloutCollector(config, sampler)) as collector:
        rollout = collector.collect(learner, 0)
        stale = replace(rollout, logp_sampler=rollout.logp_sampler - np.float32(gaps)[:, None])
        update = learner.update(stale, Stage())
    assert update.batch.logp_train == pytest.approx(rollout.logp_sampler[:, 0], abs=1e-6)
    return update


def batch_with(gaps, **settings):
    return update_with(gaps, **settings).batch


def test_a_critic_that_says_0_explains_nothing_under_vtrace():
    update = update_with(np.log([0.5, 0.5, 3, 1.5, 1, 1.2, 0.1]), vtrace=True)
    assert update.metrics["explained_variance"] == pytest.approx(0, abs=1e-9)


@on_both_engines
def test_the_correction_is_the_only_weight_and_stops_at_episodes_ends(engine):
    gaps = np.log([0.5, 0.5, 3, 1.5, 1, 1.2, 0.1])
    default = batch_with(gaps, engine=engine)
    assert default.importance_weights == pytest.approx([0.5, 0.5, 2, 1.5, 1, 1.2, 0.1], rel=1e-5)
    # The critic says 0, and the rewards are 1, 2, 3.
    assert default.advantages == pytest.approx([6, 5, 3, 6, 5, 3, 1]) and (default.returns == default.advantages).all()
    batch = batch_with(gaps, engine=engine, vtrace=True)
    assert (batch.importance_weights == default.importance_weights).all()
    assert batch.advantages == pytest.approx([1 + 0.5 * 5, 5, 3, 6, 5, 3, 1], rel=1e-5)
    assert batch.returns == pytest.approx([0.5 * 3.5, 2.5, 3, 6, 5, 3, 0.1], rel=1e-5)
    per_sequence = batch_with(gaps, engine=engine, correction="seq_tis", C=1.7)
    assert per_sequence.importance_weights == pytest.approx([0.75] * 3 + [1.7] * 3 + [0.1], rel=1e-5)

    plain, ends = batch_with(gaps, engine=engine, correction="none"), np.arange(7) % 3 == 2
    assert (plain.importance_weights == 1).all()
    assert plain.returns == pytest.approx(gae(np.arange(7) % 3 + 1, np.zeros(7), np.zeros(7), ends, ends, 1, 1)[1])


@on_both_engines
def test_with_no_lag_it_is_plain_ppo(engine):
    plain, corrected = (
        offbeat.load(offbeat.train("Pendulum-v1", steps=320, engine=engine, correction=correction, **SMALL)).weights
        for correction in (None, "token_tis")
    )
    for name, values in plain.items():
        np.testing.assert_allclose(corrected[name], values, atol=2e-5)


def test_none_is_a_correction_and_not_the_default(cli):
    for flags, expected in (([], "token_tis"), (["--correction", "none"], "none")):
        cli("train", "CartPole-v1", "--lag", 1, "--workers", 0, "--steps", 64, "--out", expected, *flags)
        assert settings_of(expected)["correction"] == expected


def test_a_lagged_run_is_reproducible_whoever_samples():
    runs = [offbeat.train("CartPole-v1", lag=3, steps=330, workers=workers, **SMALL) for workers in (0, 2)]
    assert_same_weights(*(offbeat.load(run).weights for run in runs))
    assert [row["lag"] for row in metrics(runs[1])] == [0, 1, 2, *[3] * 8]
    assert runs[1].steps == 330
    assert offbeat.resume(runs[1], steps=450, progress=False).steps == 450
    assert [row["lag"] for row in metrics(runs[1])[11:]] == [0, 1, 2, 3]


def test_workers_act_while_the_learner_works(tmp_path):
    class Logging(Counter):
        def reward(self, action):
            Path(tmp_path, f"step-{self.lifetime}").touch()
            return 0.0

    def block_the_learner(row):
        wait_until(Path(tmp_path, "step-48").exists)
        assert not Path(tmp_path, "step-49").exists()
        return False

    assert offbeat.train(Logging, lag=2, workers=1, callback=block_the_learner, **SMALL).steps == 32


def test_a_fault_ahead_of_the_learner_stops_the_run_when_it_gets_there():
    with pytest.raises(offbeat.RunError, match="the gearbox broke"):
        offbeat.train(partial(Faulty, "raise"), lag=4, workers=2, out="run", **SMALL)
    assert metrics("run")[-1]["steps"] == 128


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_the_mismatch_is_logged_plotted_and_audited(env, cli, visit):
    run = offbeat.train(env, lag=4, steps=2000, log_std=-3.0, learning_rate=1e-3, **SMALL).run
    rows = metrics(run)
    assert rows[0]["mismatch_k3"] < 1e-9 < 1e-6 < rows[10]["mismatch_k3"]
    assert rows[2]["normaliser_shift"] > rows[-1]["normaliser_shift"] > 0
    assert "Mean importance weight" in visit(run / "report.html").inner_text("body")
    lines = [json.loads(line) for file in (run / "logprobs").iterdir() for line in file.read_text().splitlines()]
    sampled = np.concatenate([line["logdensity_sampler"] for line in lines])
    if env == "CartPole-v1":  # two actions, which begin equally likely
        assert sampled.max() < 0 and np.median(sampled) == pytest.approx(np.log(0.5), abs=0.3)
    else:  # a narrow Gaussian's density is over 1, which is no fault
        assert np.median(sampled) > 0
    verdict = json.loads(cli("audit", run, "--json", "--strict", "--out", "audit.html").out)
    assert (verdict["cause"], verdict["tokens"]) == ("drift", 2000)


def test_a_lagged_run_learns():
    run = offbeat.train("CartPole-v1", lag=4, steps=100_000, stop_at_return=300, workers=0, progress=False)
    assert run.mean_return >= 300
