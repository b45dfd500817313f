"""The action distribution, and the actor's and critic's losses on worked examples."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from offbeat.dreamer.actor_critic import ActionDistribution, Actor, ActorCritic, ImaginedTrajectory
from offbeat.dreamer.maths import unimix_softmax
from offbeat.dreamer.spec import SIZES, AgentSpec
from offbeat.envs.layout import make_layout


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def make_spec(action):
    return AgentSpec(make_layout(spaces.Discrete(2), "observation"), make_layout(action, "action"), SIZES["nano"])


def test_the_action_distribution_against_torchs():
    actor = Actor(make_spec(spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(3)])))
    actor.layers[-1].weight.data *= 100
    distribution = actor(torch.randn(48).expand(50_000, 48))
    actions = distribution.sample(torch.rand(50_000, 3))
    log_probs, entropy = distribution.log_prob(actions), distribution.entropy()

    normal = torch.distributions.Normal(distribution.mean, distribution.std)
    categorical = torch.distributions.Categorical(distribution.probs[0])
    expected_log_probs = normal.log_prob(actions[:, :2]).sum(dim=1) + categorical.log_prob(actions[:, 2])
    assert torch.allclose(log_probs, expected_log_probs, atol=1e-5)
    assert torch.allclose(entropy, normal.entropy().sum(dim=1) + categorical.entropy())
    assert -log_probs.mean().item() == pytest.approx(entropy[0].item(), abs=0.02)
    assert actor.encode(torch.tensor([2.0, -0.5, 1])).tolist() == [1, -0.5, 0, 1, 0]


def test_the_masked_distribution_is_over_the_legal_actions_alone():
    actor = Actor(make_spec(spaces.Discrete(4)))
    actor.is_trained_with_masks = True
    actor.layers[-1].weight.data.zero_()
    actor.layers[-1].bias.data = torch.tensor([np.log(3).item(), 50, 0, 0])  # the likeliest action is illegal
    distribution = actor(torch.zeros(3, 48), torch.tensor([[True, False, True, False]] * 3))

    legal = torch.distributions.Categorical(torch.tensor([0.7475, 0.2525]))
    assert distribution.probs[0][0].tolist() == pytest.approx([0.7475, 0, 0.2525, 0])
    assert distribution.entropy()[0].item() == pytest.approx(legal.entropy().item())
    assert distribution.log_barrier()[0].item() == pytest.approx(-np.log(0.75 * 0.25) / 2)
    assert distribution.sample(torch.tensor([[0.0], [0.75], [1.0]])).ravel().tolist() == [0, 2, 0]

    regularisers = distribution.entropy() + distribution.log_barrier()
    [gradient] = torch.autograd.grad(regularisers.sum(), actor.layers[-1].bias)
    assert gradient.isfinite().all() and gradient.ne(0).tolist() == [True, False, True, False]


def test_the_log_barrier_has_a_gradient_where_the_entropys_has_vanished():
    logits = torch.tensor([[0.0, -30.0]], requires_grad=True)
    distribution = ActionDistribution(torch.zeros(1, 0), torch.ones(1, 0), [unimix_softmax(logits, 0.01)], [logits])
    assert distribution.log_barrier().item() == pytest.approx(15)
    [entropy_gradient] = torch.autograd.grad(distribution.entropy().sum(), logits)
    [barrier_gradient] = torch.autograd.grad(distribution.log_barrier().sum(), logits)
    assert entropy_gradient[0, 1].item() == pytest.approx(0, abs=1e-6)
    assert barrier_gradient[0, 1].item() == pytest.approx(-0.5, abs=1e-6)


def test_the_imagination_losses_on_a_worked_example():
    # A fresh critic predicts 0, so the returns are 1 + 0.5 * 0.8 * 4 = 2.6 and 4. The steps weigh 0.9 and 0.45.
    trajectory = ImaginedTrajectory(
        states=torch.zeros(3, 1, 48),
        actions=torch.zeros(2, 1, 1),
        rewards=torch.tensor([[1.0], [4.0]]),
        discounts=torch.tensor([[0.9], [0.5], [0.7]]),
    )
    losses = ActorCritic(make_spec(spaces.Discrete(3))).imagination_losses(
        trajectory, return_lambda=0.8, entropy_coef=0.1
    )
    assert losses.start_returns.item() == pytest.approx(2.6)
    assert losses.return_percentiles.tolist() == pytest.approx([0.026, 0.04])
    expected_actor_loss = np.log(3) * (0.9 * (2.6 - 0.1) + 0.45 * (4 - 0.1)) / 2
    assert losses.metrics["actor_loss"].item() == pytest.approx(expected_actor_loss)
    assert losses.metrics["critic_loss"].item() == pytest.approx(2 * np.log(63) * (0.9 + 0.45) / 2)


def test_replayed_returns_bootstrap_from_imagined_ones_where_there_are_any():
    # Rollouts start at steps 1 and 3, and a fresh critic predicts 0 at step 2: the returns are 1 + 8, 1 + 0 and 1 + 5.
    actor_critic, targets = ActorCritic(make_spec(spaces.Discrete(3))), []
    actor_critic._critic_loss = lambda logits, states, returns: targets.extend(returns.flatten().tolist())
    actor_critic.replay_critic_loss(
        torch.zeros(4, 1, 48),
        rewards=torch.ones(3, 1),
        discounts=torch.ones(3, 1),
        lambdas=torch.zeros(3, 1),
        imagined_returns=torch.tensor([8.0, 5.0]),
        imagine_every=2,
    )
    assert targets == [9, 1, 6]
