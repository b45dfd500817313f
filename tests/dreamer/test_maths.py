"""DreamerV3's formulas and optimiser, against independent oracles."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from offbeat.dreamer import maths
from offbeat.dreamer.optimiser import LaProp


def test_two_hot_predicts_exactly_zero_at_first():
    assert maths.two_hot_mean(torch.zeros(255), maths.two_hot_bins(255)) == 0


@given(st.floats(-1e9, 1e9, width=32))
def test_two_hot_weights_are_two_neighbours_that_average_to_the_target(target):
    bins, logits = maths.two_hot_bins(255), torch.zeros(255, requires_grad=True)
    maths.two_hot_loss(logits, torch.tensor([target]), bins).backward()
    weights = (1 / 255 - logits.grad.double()).round(decimals=6)

    used = weights.nonzero().ravel()
    assert len(used) <= 2 and used.max() - used.min() <= 1
    assert weights.sum().item() == pytest.approx(1, abs=1e-5)
    expected = pytest.approx(np.clip(target, -np.expm1(20), np.expm1(20)), rel=1e-4, abs=1e-5)
    assert (weights @ bins.double()).item() == expected
    assert maths.two_hot_mean(weights.log(), bins).item() == expected


@given(st.integers(1, 8), st.floats(0, 1), st.integers(0, 99))
def test_lambda_returns_mix_the_n_step_returns(length, lambda_, seed):
    rewards, discounts, values = np.random.default_rng(seed).random((3, length))

    def n_step_return(n):
        weights = np.cumprod([1, *discounts[:n]])
        return weights[:-1] @ rewards[:n] + weights[-1] * values[n - 1]

    expected = sum((1 - lambda_) * lambda_ ** (n - 1) * n_step_return(n) for n in range(1, length))
    expected += lambda_ ** (length - 1) * n_step_return(length)
    columns = [torch.tensor(x)[:, None] for x in (rewards, discounts, values, np.full(length, lambda_))]
    assert maths.lambda_returns(*columns)[0].item() == pytest.approx(expected)


def test_laprop_on_a_worked_example():
    """Two steps on two tensors. The warm-up makes the learning rates 0 and 0.05.

    (3, 4) has the norm 5, so its gradients are clipped to the norm 1.5: (6, 8) becomes (0.9, 1.2), and (0.3, -0.4)
    stays. The first is normalised to (1, 1). The second is a third of its size, so it is normalised to
    (1, -1) / sqrt((0.999 * 9 + 1) / 1.999) = (0.447303, -0.447303). The momentum is (0.9 * first + second) / 1.9 =
    (0.709107, 0.238262).

    (0) counts as having the norm 0.001, so both -2 and -7 are clipped to -0.0003, and its momentum is -1.
    """
    parameters = [torch.tensor(start, requires_grad=True) for start in ([3.0, 4.0], [0.0])]
    optimiser = LaProp(parameters, learning_rate=0.1, warmup_steps=2)
    assert optimiser.step((torch.tensor([6.0, 8.0]), torch.tensor([-2.0]))).item() == pytest.approx(104**0.5)
    assert torch.cat(parameters).tolist() == [3, 4, 0]
    optimiser.step((torch.tensor([0.3, -0.4]), torch.tensor([-7.0])))
    assert torch.cat(parameters).tolist() == pytest.approx([2.964545, 3.988087, 0.05], abs=3e-6)
