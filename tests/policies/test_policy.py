"""A policy's initial weights, normaliser, action distribution and methods."""

import itertools
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import random_weights, spec_of
from scipy import stats
from toys import Mimic

import offbeat
from offbeat.policies.compiled import CompiledActor
from offbeat.policies.networks import ActorCritic
from offbeat.policies.policy import Policy
from offbeat.policies.preprocessing import RunningMeanStd, encode_features
from offbeat.policies.spec import initial_weights
from offbeat.sampling.rollout import draw_noise

POINT = spaces.Box(-1, 1, (2,))


def random_policy(action_space, observation_space=POINT):
    spec = spec_of(observation_space, action_space)
    return Policy(spec, random_weights(spec, np.random.default_rng(0)), None, seed=0)


def test_initial_weights_are_orthogonal_with_the_given_gains():
    spec = spec_of(spaces.Box(-1, 1, (5,)), spaces.Box(-1, 1, (3,)), hidden=(16, 8))
    weights = initial_weights(spec, np.random.default_rng(0), actor_gain=0.01, critic_gain=1, log_std=-0.5)
    gains = {"actor.layers.0": 2**0.5, "actor.layers.1": 2**0.5, "actor.layers.2": 0.01, "critic.layers.2": 1}
    for layer, gain in gains.items():
        np.testing.assert_allclose(np.linalg.svd(weights[f"{layer}.weight"], compute_uv=False), gain, rtol=1e-5)
    assert weights["actor.log_std"].tolist() == [-0.5] * 3


def test_running_statistics_equal_those_of_all_the_data():
    data = np.random.default_rng(0).normal([1e9, 0, 5], [1, 1e-4, 0], (100, 3))
    normaliser = RunningMeanStd.identity(3)
    for chunk in np.split(data, [1, 8, 60]):
        normaliser = normaliser.combine(chunk)
    np.testing.assert_allclose([normaliser.mean, normaliser.var], [data.mean(0), data.var(0)], rtol=1e-6, atol=1e-20)
    scaled = encode_features(spec_of(spaces.Box(0, 1, (3,)), POINT).obs, normaliser, data, np.empty((100, 0), int))
    assert scaled.std(axis=0) == pytest.approx([1, 1, 0], abs=1e-3)


def test_discrete_actions_are_sampled_with_their_stated_probabilities():
    policy, obs, draws = random_policy(spaces.MultiDiscrete([2, 3])), np.float32([0.3, -0.8]), 20_000
    options = list(itertools.product(range(2), range(3)))
    probabilities = np.exp([policy.log_prob(obs, action) for action in options])
    assert probabilities.sum() == pytest.approx(1)
    assert tuple(policy.act(obs)) == options[probabilities.argmax()]

    actor, batch = CompiledActor(policy.spec, draws), np.tile(obs, (draws, 1))
    actor.load(policy.weights, None)
    noise = draw_noise(policy.spec.action, 1, draws, np.random.default_rng(0))
    compiled = np.zeros_like(noise)
    assert actor.sample([batch], np.empty((0, 0), bool), noise, compiled, np.zeros((1, draws), np.float32), 0)
    for actions in (policy.act_batch(batch, deterministic=False)[0], compiled[0].astype(int)):
        counts = np.bincount(actions @ [3, 1], minlength=6)
        assert stats.chisquare(counts, draws * probabilities / probabilities.sum()).pvalue > 0.001


def test_a_box_action_follows_its_stated_gaussian():
    policy, obs = random_policy(spaces.Box(-np.inf, np.inf, (1,))), np.float32([0.3, -0.8])
    gaussian = stats.norm(policy.act(obs)[0], np.exp(policy.weights["actor.log_std"][0]))
    assert policy.log_prob(obs, [0.7]) == pytest.approx(gaussian.logpdf(0.7), abs=1e-5)
    samples, _ = policy.act_batch(np.tile(obs, (5000, 1)), deterministic=False)
    assert stats.kstest(samples[:, 0], gaussian.cdf).pvalue > 0.001


def test_one_observation_and_a_batch_of_trees_agree():
    policy = random_policy(Mimic.action_space, Mimic.observation_space)
    envs = gym.vector.SyncVectorEnv([Mimic] * 3)
    batch, _ = envs.reset(seed=0)
    actions, state = policy.act_batch(batch, first=np.ones(3, bool))
    assert state is None
    assert envs.action_space.contains(actions)
    singles = gym.vector.utils.iterate(envs.observation_space, batch)
    for row, obs in enumerate(singles):
        action = policy.act(obs)
        assert Mimic.action_space.contains(action)
        assert policy.log_prob(obs, action) == pytest.approx(policy.log_prob(batch, actions)[row], abs=1e-4)
        assert policy.value(obs) == pytest.approx(policy.value(batch)[row], abs=1e-5)


def test_masks_are_obeyed():
    policy, obs = random_policy(spaces.Discrete(1400, start=1)), np.zeros(2)
    mask = np.isin(np.arange(1400), [5, 900])
    assert {policy.act(obs, deterministic=False, mask=mask) for _ in range(200)} == {6, 901}
    assert sum(np.exp(policy.log_prob(obs, action, mask=mask)) for action in (6, 901)) == pytest.approx(1)
    assert random_policy(spaces.MultiDiscrete([2, 3])).act(obs, mask=([0, 1], [0, 0, 1])).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("obs", "mask", "message"),
    [
        ([0, 0, 0], None, r"shape \(3,\), but its space says \(2,\)"),
        ([0, np.nan], None, r"observation\[1\] is nan"),
        ((np.zeros(2), {}), None, "does not have the form"),
        ([0, 0], [1, 1, 1], "has 2 options"),
        ([0, 0], [0, 0], "no legal action"),
    ],
)
def test_bad_arguments_are_named(obs, mask, message):
    with pytest.raises(offbeat.InputError, match=message):
        random_policy(spaces.Discrete(2)).act(obs, mask=mask)


def test_the_file_alone_acts_with_a_frozen_normaliser(run):
    policy = offbeat.load(shutil.copy(run / "policy.safetensors", "alone.safetensors"))
    obs = np.float32([0.1] * 4)
    assert policy.normaliser.count == 640
    before = policy.value(obs), policy.log_prob(obs, 1)
    policy.act_batch(np.full((1000, 4), 50.0))
    assert (policy.value(obs), policy.log_prob(obs, 1)) == before

    standardised = torch.tensor((obs - policy.normaliser.mean) / np.sqrt(policy.normaliser.var), dtype=torch.float32)
    logits = ActorCritic(policy.spec, policy.weights).actor(standardised)
    assert logits.log_softmax(0)[1].item() == pytest.approx(before[1], abs=1e-6)


def test_the_seed_of_load_fixes_sampled_actions(run):
    def sample(seed):
        return offbeat.load(run, seed=seed).act_batch(np.zeros((50, 4)), deterministic=False)[0].tolist()

    assert sample(1) == sample(1) != sample(2)
