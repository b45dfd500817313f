"""The estimates of a mismatch, their confidence intervals and their breakdowns."""

import math

import numpy as np
import pytest
from scipy import stats

import offbeat


def audit_weights(weights, **keywords):
    sampler = [np.full(len(row), -8.0) for row in weights]
    return offbeat.audit([base + np.log(row) for base, row in zip(sampler, weights, strict=True)], sampler, **keywords)


def test_worked_estimates():
    values = {name: estimate.value for name, estimate in audit_weights([[4, 0.5, 1], [0.5]]).estimates.items()}
    assert values == pytest.approx(
        {
            "k1": 0,
            "k2": 6 * math.log(2) ** 2 / 8,
            "k3": 0.5,
            "mean_weight": 1.5,  # raw: the 4 is not clipped
            "mean_gap": math.log(2),
            "chi_square": 17.5 / 4 - 1,
            "token_ess": 36 / (4 * 17.5),
            "sequence_chi_square": (4 + 0.25) / 2 - 1,  # products of 2 and 1/2, not sums
            "sequence_ess": 2.5**2 / (2 * 4.25),
        }
    )


def test_gaussian_log_ratios_give_the_closed_form_values():
    # Log-ratios of N(-s^2 / 2, s^2) are those of a bug-free sampler with KL = s^2 / 2.
    std, length = 0.1, 30
    log_ratios = np.random.default_rng(0).normal(-(std**2) / 2, std, (5000, length))
    expected = {"k1": 0.005, "k3": 0.005, "mean_weight": 1, "chi_square": math.expm1(0.01)}
    expected |= {"token_ess": math.exp(-0.01), "sequence_ess": math.exp(-length * 0.01)}
    estimates = offbeat.audit(log_ratios - 8, np.full_like(log_ratios, -8)).estimates
    for name, value in expected.items():
        low, high = estimates[name].ci95
        assert abs(estimates[name].value - value) < high - low < 0.04


@pytest.mark.parametrize("sequences", [5, 300])
def test_intervals_count_sequences_rather_than_tokens(sequences):
    levels = np.random.default_rng(0).normal(0, 0.1, sequences)
    interval = audit_weights(np.exp(np.tile(-levels[:, None], 50))).estimates["k1"].ci95
    assert interval == pytest.approx(tuple(stats.ttest_1samp(levels, 0).confidence_interval()), abs=1e-6)
    assert audit_weights([[1, 2]]).estimates["k1"].ci95 is None


def test_the_breakdowns():
    sampler = np.log([[0.9, 0.9, 0.01, 0.01], [0.9, 0.9, 0.01, 0.01]])
    log_ratios = np.array([[0.01, 0.02, 0.3, 0.3], [-0.01, 0.02, 0.1, -0.3]])
    result = offbeat.audit(sampler + log_ratios, sampler, step=[7, 3])

    def table(bins):
        return np.array([(bin_.low, bin_.high, bin_.tokens, bin_.mean_log_ratio, bin_.mean_gap) for bin_ in bins])

    np.testing.assert_allclose(
        table(result.by_position), [(0, 0, 2, 0, 0.01), (1, 1, 2, 0.02, 0.02), (2, 3, 4, 0.1, 0.25)], atol=1e-12
    )
    np.testing.assert_allclose(table(result.by_step), [(3, 3, 4, -0.0475, 0.1075), (7, 7, 4, 0.1575, 0.1575)])
    rare, likely = result.by_probability
    assert rare.low < 0.01 < rare.high < likely.low < 0.9 < likely.high
    assert (rare.mean_gap, likely.mean_gap) == pytest.approx((0.25, 0.015))
    assert [(worst.sequence, worst.position) for worst in result.worst] == [(0, 2), (1, 3)]


def test_clip_fractions_show_that_a_sequence_mask_drops_long_sequences():
    short, long = audit_weights([[3, 0.3], [0.9] * 2, [0.9] * 20, [1.1] * 20]).corrections
    assert (short.longest, short.token_tis, short.token_mask, short.seq_tis, short.seq_mask) == (2, 0.25, 0.5, 0, 0)
    assert (long.longest, long.token_tis, long.token_mask, long.seq_tis, long.seq_mask) == (20, 0, 0, 0.5, 1)


def test_many_chunks_add_up():
    rng = np.random.default_rng(0)
    weights = [rng.lognormal(0, 0.2, length) for length in (5, 70_000, *rng.integers(1, 900, 200))]
    result, flat = audit_weights(weights, step=range(202)), np.concatenate(weights)
    assert result.estimates["mean_weight"].value == pytest.approx(flat.mean())
    for bins in (result.by_position, result.by_probability, result.by_step):
        assert sum(bin_.tokens for bin_ in bins) == len(flat)
