"""`offbeat bias`, against worked values, finite differences and Monte Carlo estimates."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import log_softmax, softmax

from offbeat.mismatch import MODES, bias, importance_weights, pg_estimate

for_every_problem = pytest.mark.parametrize(
    ("policy", "reward"), list(itertools.product(["position", "prefix"], ["additive", "all_or_nothing"]))
)


def compute_rewards(tokens, reward):
    return (
        np.mean(np.equal(tokens, 0), axis=-1) if reward == "additive" else np.where(np.any(tokens, axis=-1), 0.0, 1.0)
    )


def test_worked_values_for_one_binary_token():
    # pi = (1/2, 1/2) and mu = (1/5, 4/5). Only token 0 is rewarded. Its score is (1/2, -1/2), of squared norm 1/2.
    logits = {"logits_train": [[0, 0]], "logits_sampler": np.log([[0.2, 0.8]])}
    result = bias(vocabulary=2, length=1, batch=10, **logits)
    assert result.gradient[0] == pytest.approx([0.25, -0.25])
    for mode, weight in {"none": 1, "token": 2.5, "token_tis": 2, "token_mask": 0}.items():
        stats = result.corrections[mode]
        assert stats.bias == pytest.approx(abs(0.2 * weight - 0.5) * 0.5**0.5)
        assert stats.variance == pytest.approx(0.2 * 0.8 * weight**2 * 0.5 / 10)
        assert stats.mse == pytest.approx(stats.bias**2 + stats.variance)


@for_every_problem
def test_the_true_gradient_matches_finite_differences(policy, reward):
    prefixes = [prefix for length in range(3) for prefix in itertools.product(range(3), repeat=length)]

    def expected_reward(logits):
        pi, total = softmax(logits, axis=1), 0
        for tokens in itertools.product(range(3), repeat=3):
            rows = range(3) if policy == "position" else [prefixes.index(tokens[:t]) for t in range(3)]
            total += pi[rows, tokens].prod() * compute_rewards(tokens, reward)
        return total

    result = bias(vocabulary=3, length=3, policy=policy, reward=reward)
    for index in np.ndindex(result.gradient.shape):
        perturbation = np.zeros_like(result.gradient)
        perturbation[index] = 1e-5
        slope = (
            expected_reward(result.logits_train + perturbation) - expected_reward(result.logits_train - perturbation)
        ) / 2e-5
        assert result.gradient[index] == pytest.approx(slope, abs=1e-9)


@for_every_problem
@pytest.mark.parametrize("seed", range(3))
def test_which_corrections_are_unbiased(policy, reward, seed):
    result = bias(vocabulary=3, length=3, policy=policy, reward=reward, mismatch=0.7, seed=seed)
    assert result.corrections["seq"].bias < 1e-12
    for mode in ("token", "prefix"):
        if (policy, reward) == ("position", "additive"):
            assert result.corrections[mode].bias < 1e-12
        else:
            assert result.corrections[mode].bias > 0.01 * result.gradient_norm


def test_a_baseline_changes_the_variance_of_seq_but_not_its_mean():
    plain, centred = (bias(baseline=baseline).corrections["seq"] for baseline in (0, 0.3))
    assert centred.bias < 1e-12
    assert centred.variance < plain.variance / 2


def test_without_a_mismatch_every_mode_is_exact():
    assert max(stats.bias for stats in bias(mismatch=0).corrections.values()) < 1e-12


@pytest.mark.parametrize("reward", ["additive", "all_or_nothing"])
def test_monte_carlo_converges_to_the_exact_mean_and_variance(reward):
    sample_size, rng = 200_000, np.random.default_rng(0)
    result = bias(vocabulary=3, length=3, policy="position", reward=reward, mismatch=0.6, baseline=0.1, batch=1)
    log_pi, log_mu = log_softmax(result.logits_train, axis=1), log_softmax(result.logits_sampler, axis=1)
    tokens = (log_mu + rng.gumbel(size=(sample_size, 3, 3))).argmax(axis=2)
    for mode in MODES:
        weights = importance_weights(log_pi[range(3), tokens], log_mu[range(3), tokens], mode)
        samples = pg_estimate(
            compute_rewards(tokens, reward), np.eye(3)[tokens] - np.exp(log_pi), weights, baseline=0.1
        )
        exact = result.corrections[mode]
        assert (np.abs(samples.mean(axis=0) - exact.mean) < 4 * samples.std(axis=0) / sample_size**0.5).all()
        assert samples.var(axis=0).sum() == pytest.approx(exact.variance, rel=0.05)


@pytest.mark.parametrize(("vocabulary", "length"), [(10, 10), (50_000, 10**12)])
def test_a_problem_too_large_is_refused(cli, vocabulary, length):
    result = cli("bias", "--vocabulary", vocabulary, "--length", length)
    assert result.status == 2
    assert "too many to enumerate" in result.err


def test_the_command_prints_a_table_and_plots_three_sweeps(cli, visit):
    printed = cli("bias", "--length", "3", "--out", "bias.html").out
    assert [line.split()[:2] for line in printed.splitlines() if line.startswith("  seq ")] == [["seq", "0"]]
    assert json.loads(cli("bias", "--json").out)["corrections"].keys() == set(MODES)
    page = visit(Path("bias.html"))
    assert page.locator("h2").all_inner_texts() == ["By mismatch", "By length", "By C"]
    assert page.locator("polyline").count() == 9 * len(MODES)


def test_logits_may_be_a_tensor_that_requires_grad_but_not_ragged():
    logits, problem = np.arange(6.0).reshape(2, 3), {"policy": "position", "length": 2}
    from_tensor = bias(logits_train=torch.tensor(logits, requires_grad=True), **problem)
    np.testing.assert_array_equal(from_tensor.gradient, bias(logits_train=logits, **problem).gradient)
    with pytest.raises(ValueError, match="logits_train is not a rectangular array"):
        bias(logits_train=[[0.0], [0.0, 1.0]], **problem)
