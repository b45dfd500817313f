"""The public categorical latent layer, and the decoder's convolution."""

import numpy as np
import pytest
import torch

from offbeat.dreamer import CategoricalLatent
from offbeat.dreamer.layers import UpsamplingConvolution


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def latent_with_logits(logits):
    layer = CategoricalLatent(1, 1, len(logits))
    layer.linear.weight.data.zero_()
    layer.linear.bias.data = torch.tensor(logits)
    return layer


@pytest.mark.parametrize("leading", [(), (3,), (2, 5), (0,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_sample_is_exactly_one_hot_in_the_compute_dtype(leading, dtype):
    sample, probs = CategoricalLatent(7, 4, 6).to(dtype)(10 * torch.randn(*leading, 7, dtype=dtype))
    assert sample.shape == probs.shape == (*leading, 4, 6)
    assert (sample.dtype, probs.dtype) == (dtype, torch.float32)
    assert ((sample == 0) | (sample == 1)).all() and (sample.sum(dim=-1) == 1).all()


def test_probabilities_have_unimix_and_samples_follow_them():
    sample, probs = latent_with_logits([np.log(3).item(), 0.0, -1e4, -1e4])(torch.zeros(100_000, 1))
    expected = [0.99 * 0.75 + 0.0025, 0.99 * 0.25 + 0.0025, 0.0025, 0.0025]
    assert probs[0, 0].tolist() == pytest.approx(expected)
    assert sample.mean(dim=0)[0].tolist() == pytest.approx(expected, rel=0.02, abs=6e-4)


def test_the_sample_carries_the_gradient_of_the_probabilities():
    layer = latent_with_logits([0.0, 0.0])
    sample, _ = layer(torch.zeros(1))
    sample[0, 0].backward()
    assert layer.linear.bias.grad.tolist() == pytest.approx([0.99 / 4, -0.99 / 4])


def test_an_upsampling_convolution_equals_upsampling_and_then_convolving():
    layer, x = UpsamplingConvolution(3, 5), torch.randn(2, 4, 6, 3)
    layer.bias.data.normal_()
    upsampled = x.permute(0, 3, 1, 2).repeat_interleave(2, dim=2).repeat_interleave(2, dim=3)
    expected = torch.nn.functional.conv2d(upsampled, layer.weight, layer.bias, padding=2).permute(0, 2, 3, 1)
    torch.testing.assert_close(layer(x), expected, atol=1e-5, rtol=0)
