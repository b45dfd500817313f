"""Packed sequences, and rejection masks on top of a weight."""

import itertools
import math

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import offbeat
from offbeat.mismatch import MODES, bias, importance_weights

# Raw weights of (3, 1/3), (1/4, 1/4) and (4, 1): geometric means of 1, 1/4 and 2.
SAMPLER = np.full((3, 2), -2.0)
TRAIN = SAMPLER + np.log([[3, 1 / 3], [1 / 4, 1 / 4], [4, 1]])
TRUNCATED = np.array([[2, 1 / 3], [1 / 4, 1 / 4], [2, 1]])


@pytest.mark.parametrize(
    ("rejection", "kept"),
    [
        ({"geometric_bounds": (0.5, 1.5)}, [1, 0, 0]),
        ({"geometric_bounds": (0, 1.5)}, [1, 1, 0]),
        ({"off_policy_threshold": 1.0, "advantages": [-1, -1, -1]}, [1, 0, 1]),  # the second's KL is log 4
        ({"off_policy_threshold": 1.0, "advantages": [-1, 0, -1]}, [1, 1, 1]),
        ({"off_policy_threshold": 1.5, "advantages": [[-1, -1]] * 3}, [1, 1, 1]),
    ],
)
def test_a_rejection_mask_multiplies_the_truncated_weight(rejection, kept):
    weights = importance_weights(TRAIN, SAMPLER, "token_tis", **rejection)
    np.testing.assert_allclose(weights, TRUNCATED * np.array(kept)[:, None])


@pytest.mark.parametrize("array", [np.asarray, torch.tensor, jnp.asarray])
def test_packed_weights_equal_padded_ones(array):
    rng, lengths = np.random.default_rng(0), np.array([5, 1, 0, 17, 2, 8])
    is_real = np.arange(17) < lengths[:, None]
    train, sampler = np.float32(-3 + 0.5 * rng.standard_normal((2, 6, 17)))
    train[0, 2], mask = -np.inf, is_real & (rng.random((6, 17)) < 0.9)
    options = [{}, {"normalise": True}, {"veto": 0.3}, {"geometric_bounds": (0.8, 1.3)}]
    options.append({"off_policy_threshold": 0.0, "advantages": rng.standard_normal(6)})
    packings = itertools.cycle([{"lengths": lengths.tolist()}, {"cu_seqlens": array([0, *lengths.cumsum().tolist()])}])
    for mode, option in itertools.product(MODES, options):
        expected = importance_weights(train, sampler, mode, mask=mask, **option)[is_real]
        arrays = array(train[is_real]), array(sampler[is_real])
        packed = importance_weights(*arrays, mode, mask=mask[is_real], **option, **next(packings))
        np.testing.assert_allclose(packed, expected, rtol=1e-5)
    assert importance_weights(arrays[0][None], arrays[1][None], "seq", lengths=lengths).shape == (1, 33)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"geometric_bounds": 1.01}, r"must be \(low, high\)"),
        ({"geometric_bounds": (1.01, 0.99)}, r"must be \(low, high\)"),
        ({"off_policy_threshold": 0.5}, "go together"),
        ({"off_policy_threshold": 0.5, "advantages": [1, 2]}, "each of 3 sequences"),
        ({"lengths": [2, 2, 2]}, r"\(1, tokens\)"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(offbeat.InputError, match=message):
        importance_weights(TRAIN, SAMPLER, "token_tis", **options)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [({}, (1, 1)), ({"geometric_bound": 2}, (0, 1)), ({"off_policy_threshold": 0.4}, (1, 0))],
)
def test_the_calculator_with_rejection_against_a_worked_example(settings, kept):
    # One token: pi = (1/2, 1/2) and mu = (1/5, 4/5), so w = (5/2, 5/8). The advantages are 1/2 and -1/2.
    problem = {"vocabulary": 2, "length": 1, "baseline": 0.5, "logits_sampler": [[0, math.log(4)]]}
    mean = bias(logits_train=[[0, 0]], **problem, **settings).corrections["token_tis"].mean
    expected = kept[0] * 0.2 * 2 * 0.5 * 0.5 + kept[1] * 0.8 * (5 / 8) * -0.5 * -0.5
    np.testing.assert_allclose(mean, [[expected, -expected]])
