"""Plan2Explore's ensemble."""

import itertools

import numpy as np
import pytest
import torch

from offbeat.dreamer import Disagreement
from offbeat.dreamer.maths import one_hot


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def test_the_reward_is_the_population_standard_deviation_of_independent_members():
    ensemble = Disagreement(5, 2, 3, 4, members=3, scale=7)
    h, z, action = (torch.randn(2, 6, *shape, requires_grad=True) for shape in ((5,), (3, 4), (2,)))
    reward, probs = ensemble(h, z, action)
    assert probs.shape == (3, 2, 6, 3, 4) and not reward.requires_grad
    np.testing.assert_allclose(reward, 7 * probs.detach().numpy().std(axis=0).mean(axis=(2, 3)), rtol=1e-5)
    assert all(not torch.allclose(one, other, atol=0.01) for one, other in itertools.combinations(probs, 2))

    probs[1].log().sum().backward()
    assert all(tensor.grad is None for tensor in (h, z, action))
    assert all(parameter.grad[1].any() and not parameter.grad[[0, 2]].any() for parameter in ensemble.parameters())

    assert torch.allclose(ensemble(h[1, 2], z[1, 2].flatten(), action[1, 2])[0], reward[1, 2])
    ensemble.subtract_mean = True
    assert torch.allclose(ensemble(h, z, action)[0], reward - reward.mean())


def test_disagreement_fades_in_visited_states_even_if_they_are_noisy():
    ensemble = Disagreement(3, 1, 1, 4, hidden=16)
    h, z, action = torch.eye(3), torch.zeros(64, 4), torch.zeros(64, 1)
    optimiser = torch.optim.Adam(ensemble.parameters(), 3e-3)
    for _ in range(300):  # state 0 always leads to class 0, state 1 to any class, and state 2 is never visited
        outcomes = torch.cat([torch.zeros(32, dtype=torch.long), torch.randint(4, (32,))])
        _, probs = ensemble(h[:2].repeat_interleave(32, dim=0), z, action)
        optimiser.zero_grad()
        ensemble.loss(probs, one_hot(outcomes, 4)[:, None]).mean().backward()
        optimiser.step()

    deterministic, noisy, unvisited = ensemble(h, z[:3], action[:3])[0]
    assert max(deterministic, noisy) < 0.1 * unvisited
