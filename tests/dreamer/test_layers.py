"""The two public layers, and the formulas, against independent oracles."""

import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from offbeat.dreamer import CategoricalLatent, Disagreement, maths
from offbeat.dreamer.actor import Actor
from offbeat.dreamer.actor_critic import ActorCritic
from offbeat.dreamer.optimiser import LaProp
from offbeat.dreamer.rssm import RSSM
from offbeat.dreamer.spec import SIZES, AgentSpec
from offbeat.dreamer.world import WorldModel
from offbeat.envs.layout import make_layout


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def spec_of(obs, action, size="nano"):
    return AgentSpec(make_layout(obs, "observation"), make_layout(action, "action"), SIZES[size])


def with_logits(logits):
    layer = CategoricalLatent(1, 1, len(logits))
    layer.linear.weight.data.zero_()
    layer.linear.bias.data = torch.tensor(logits)
    return layer


@pytest.mark.parametrize("leading", [(), (3,), (2, 5), (0,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_sample_is_exactly_one_hot_in_the_compute_dtype(leading, dtype):
    sample, probs = CategoricalLatent(7, 4, 6).to(dtype)(10 * torch.randn(*leading, 7, dtype=dtype))
    assert sample.shape == probs.shape == (*leading, 4, 6) and (sample.dtype, probs.dtype) == (dtype, torch.float32)
    assert ((sample == 0) | (sample == 1)).all() and (sample.sum(dim=-1) == 1).all()


def test_probabilities_are_mixed_and_samples_follow_them():
    sample, probs = with_logits([np.log(3).item(), 0.0, -1e4, -1e4])(torch.zeros(100_000, 1))
    expected = [0.99 * 0.75 + 0.0025, 0.99 * 0.25 + 0.0025, 0.0025, 0.0025]
    assert probs[0, 0].tolist() == pytest.approx(expected)
    assert sample.mean(dim=0)[0].tolist() == pytest.approx(expected, rel=0.02, abs=6e-4)


def test_the_sample_carries_the_gradient_of_the_probabilities():
    layer = with_logits([0.0, 0.0])
    layer(torch.zeros(1))[0][0, 0].backward()
    assert layer.linear.bias.grad.tolist() == pytest.approx([0.99 / 4, -0.99 / 4])


def test_the_1m_agent_has_the_published_parameter_counts():
    spec = spec_of(spaces.Box(-1, 1, (24,)), spaces.Box(-1, 1, (6,)), "1m")
    parts = dict(WorldModel(spec).named_children()) | dict(ActorCritic(spec).named_children())
    counts = {name: sum(own.numel() for own in part.parameters() if own.requires_grad) for name, part in parts.items()}
    assert list(counts.values()) == [10_112, 364_416, 51_096, 57_663, 41_153, 50_316, 66_111, 0]
    assert sum(counts.values()) == 640_867
    assert parts["rssm"].gates.weight.std().item() == pytest.approx(512**-0.5, rel=0.01)


def test_the_block_gru_against_a_loop_over_blocks():
    rssm = RSSM(SIZES["nano"], 3, 5).double()
    for parameter in rssm.parameters():
        parameter.data.normal_(0, 0.5)
    weights = {name: own.numpy() for name, own in rssm.state_dict().items()}
    h, z, action = (np.random.default_rng(0).normal(size=width) for width in (32, 16, 3))

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    def activated(x, gain):
        x = weights[gain] * x / np.sqrt(np.mean(x**2) + 1e-4)
        return x * sigmoid(x)

    reads = {"read_h": h, "read_z": z, "read_action": action}
    u = np.hstack(
        [activated(weights[f"{n}.0.weight"] @ x + weights[f"{n}.0.bias"], f"{n}.1.gain") for n, x in reads.items()]
    )
    blocks = [slice(4 * k, 4 * k + 4) for k in range(8)]
    matrices = [
        np.vstack([weights["from_own.weight"][k], weights["from_inputs.weight"][own].T]) for k, own in enumerate(blocks)
    ]
    mixed = np.hstack([np.hstack([h[own], u]) @ matrix for own, matrix in zip(blocks, matrices, strict=True)])
    mixed, expected = activated(mixed + weights["from_inputs.bias"], "activation.gain"), []
    for k, own in enumerate(blocks):
        reset, candidate, update = np.split(mixed[own] @ weights["gates.weight"][k] + weights["gates.bias"][k], 3)
        expected += list(sigmoid(update - 1) * np.tanh(sigmoid(reset) * candidate) + (1 - sigmoid(update - 1)) * h[own])
    found = rssm.advance(*(torch.tensor(x)[None] for x in (h, z, action)))
    assert found[0].tolist() == pytest.approx(expected, abs=1e-5)


def test_the_first_row_of_an_episode_forgets_the_state_and_the_action():
    rssm, embedding = RSSM(SIZES["nano"], 3, 5), torch.randn(1, 5).expand(3, 5)
    before = [torch.randn(3, width) * torch.tensor([[1], [0], [1]]) for width in (32, 16, 3)]
    h, _, _ = rssm.observe(*before, embedding, torch.tensor([True, False, False]), None)
    assert torch.allclose(h[0], h[1]) and not torch.allclose(h[0], h[2])


def test_two_hot_predicts_exactly_zero_at_first():
    assert maths.two_hot_mean(torch.zeros(255), maths.two_hot_bins(255)) == 0


@given(st.floats(-1e9, 1e9, width=32))
def test_two_hot_weights_are_two_neighbours_that_average_to_the_target(target):
    bins, logits = maths.two_hot_bins(255), torch.zeros(255, requires_grad=True)
    maths.two_hot_loss(logits, torch.tensor([target]), bins).backward()
    weights = (1 / 255 - logits.grad.double()).round(decimals=6)
    used = weights.nonzero().ravel()
    assert len(used) <= 2 and used.max() - used.min() <= 1 and weights.sum().item() == pytest.approx(1, abs=1e-5)
    edge = np.expm1(20)
    assert (weights @ bins.double()).item() == pytest.approx(np.clip(target, -edge, edge), rel=1e-4, abs=1e-5)
    assert maths.two_hot_mean(weights.log(), bins).item() == pytest.approx(
        np.clip(target, -edge, edge), rel=1e-4, abs=1e-5
    )


@given(st.integers(1, 8), st.floats(0, 1), st.integers(0, 99))
def test_lambda_returns_mix_the_n_step_returns(length, trace, seed):
    rewards, discounts, values = np.random.default_rng(seed).random((3, length))

    def n_step(n):
        reach = np.cumprod([1, *discounts[:n]])
        return reach[:-1] @ rewards[:n] + reach[-1] * values[n - 1]

    expected = sum((1 - trace) * trace ** (n - 1) * n_step(n) for n in range(1, length)) + trace ** (
        length - 1
    ) * n_step(length)
    found = maths.lambda_returns(
        *(torch.tensor(x)[:, None] for x in (rewards, discounts, values, np.full(length, trace)))
    )
    assert found[0].item() == pytest.approx(expected)


def test_the_actors_law_against_torchs_distributions():
    actor = Actor(spec_of(spaces.Discrete(2), spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(3)])))
    actor.layers[-1].weight.data *= 100
    law = actor(torch.randn(48).expand(50_000, 48))
    raw = law.sample(torch.rand(50_000, 3))
    normal, choice = torch.distributions.Normal(law.mean, law.std), torch.distributions.Categorical(law.choices[0])
    assert torch.allclose(
        law.log_prob(raw), normal.log_prob(raw[:, :2]).sum(dim=1) + choice.log_prob(raw[:, 2]), atol=1e-5
    )
    assert torch.allclose(law.entropy(), normal.entropy().sum(dim=1) + choice.entropy())
    assert -law.log_prob(raw).mean().item() == pytest.approx(law.entropy()[0].item(), abs=0.02)
    assert actor.encode(torch.tensor([2.0, -0.5, 1])).tolist() == [1, -0.5, 0, 1, 0]


def test_laprop_on_a_worked_example():
    """Worked by hand, for two tensors. The warm-up makes the rates 0 and 0.05.

    (3, 4) has the norm 5, so its gradients are clipped to the norm 1.5: (6, 8) becomes (0.9, 1.2), and (0.3, -0.4)
    stays. The first is normalised to (1, 1). The second is a third of its size, so it is normalised to
    (1, -1) / sqrt((0.999 * 9 + 1) / 1.999) = (0.447303, -0.447303). The momentum is (0.9 * first + second) / 1.9 =
    (0.709107, 0.238262).

    (0) counts as having the norm 0.001, so both -2 and -7 are clipped to -0.0003, and its momentum is -1.
    """
    parameters = [torch.tensor(start, requires_grad=True) for start in ([3.0, 4.0], [0.0])]
    optimiser = LaProp(parameters, rate=0.1, warmup=2)
    assert optimiser.step((torch.tensor([6.0, 8.0]), torch.tensor([-2.0]))).item() == pytest.approx(104**0.5)
    assert torch.cat(parameters).tolist() == [3, 4, 0]
    optimiser.step((torch.tensor([0.3, -0.4]), torch.tensor([-7.0])))
    assert torch.cat(parameters).tolist() == pytest.approx([2.964545, 3.988087, 0.05], abs=3e-6)


def test_the_masked_distribution_is_over_the_legal_options_alone():
    actor = Actor(spec_of(spaces.Discrete(2), spaces.Discrete(4)))
    actor.is_trained_with_masks = True
    actor.layers[-1].weight.data.zero_()
    actor.layers[-1].bias.data = torch.tensor([np.log(3).item(), 50, 0, 0])  # the favourite is illegal
    law = actor(torch.zeros(3, 48), torch.tensor([[True, False, True, False]] * 3))
    legal = torch.distributions.Categorical(torch.tensor([0.7475, 0.2525]))
    assert law.choices[0][0].tolist() == pytest.approx([0.7475, 0, 0.2525, 0])
    assert law.entropy()[0].item() == pytest.approx(legal.entropy().item())
    assert law.barrier()[0].item() == pytest.approx(-np.log(0.75 * 0.25) / 2)
    assert law.sample(torch.tensor([[0.0], [0.75], [1.0]])).ravel().tolist() == [0, 2, 0]
    [gradient] = torch.autograd.grad((law.entropy() + law.barrier()).sum(), actor.layers[-1].bias)
    assert gradient.isfinite().all() and gradient.ne(0).tolist() == [True, False, True, False]


def test_the_reward_is_the_population_deviation_of_independent_members():
    ensemble = Disagreement(5, 2, 3, 4, members=3, scale=7)
    inputs = [torch.randn(2, 6, *shape, requires_grad=True) for shape in ((5,), (3, 4), (2,))]
    reward, probs = ensemble(*inputs)
    assert probs.shape == (3, 2, 6, 3, 4) and not reward.requires_grad
    np.testing.assert_allclose(reward, 7 * probs.detach().numpy().std(axis=0).mean(axis=(2, 3)), rtol=1e-5)
    assert all(not torch.allclose(one, other, atol=0.01) for one, other in itertools.combinations(probs, 2))
    probs[1].log().sum().backward()
    assert all(own.grad is None for own in inputs)
    assert all(own.grad[1].any() and not own.grad[[0, 2]].any() for own in ensemble.parameters())

    assert torch.allclose(ensemble(inputs[0][1, 2], inputs[1][1, 2].flatten(), inputs[2][1, 2])[0], reward[1, 2])
    ensemble.subtract_mean = True
    assert torch.allclose(ensemble(*inputs)[0], reward - reward.mean())


def test_disagreement_fades_on_what_was_seen_even_if_that_is_noise():
    ensemble, h, z, action = Disagreement(3, 1, 1, 4, hidden=16), torch.eye(3), torch.zeros(64, 4), torch.zeros(64, 1)
    optimiser = torch.optim.Adam(ensemble.parameters(), 3e-3)
    for _ in range(300):  # place 0 always leads to class 0, place 1 to any class, and place 2 is never visited
        outcomes = torch.cat([torch.zeros(32, dtype=torch.long), torch.randint(4, (32,))])
        _, probs = ensemble(h[:2].repeat_interleave(32, dim=0), z, action)
        optimiser.zero_grad()
        ensemble.loss(probs, maths.one_hot(outcomes, 4)[:, None]).mean().backward()
        optimiser.step()
    sure, noisy, unseen = ensemble(h, z[:3], action[:3])[0]
    assert max(sure, noisy) < 0.1 * unseen
