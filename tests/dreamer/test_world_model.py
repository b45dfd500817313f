"""The world model's networks, against independent oracles."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from offbeat.dreamer.actor_critic import ActorCritic
from offbeat.dreamer.spec import SIZES, AgentSpec
from offbeat.dreamer.world_model import RSSM, MaskHead, ObsTensors, WorldModel
from offbeat.envs.layout import make_layout


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def make_spec(obs, action, size="nano"):
    return AgentSpec(make_layout(obs, "observation"), make_layout(action, "action"), SIZES[size])


def test_the_1m_agent_has_the_published_parameter_counts():
    spec = make_spec(spaces.Box(-1, 1, (24,)), spaces.Box(-1, 1, (6,)), "1m")
    world = WorldModel(spec)
    counts = [
        sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad)
        for network in (*world.children(), *ActorCritic(spec).children())
    ]
    assert [count for count in counts if count] == [10_112, 364_416, 51_096, 57_663, 41_153, 50_316, 66_111]
    assert sum(counts) == 640_867
    assert world.rssm.gates.weight.std().item() == pytest.approx(512**-0.5, rel=0.01)


def test_the_block_gru_against_a_loop_over_blocks():
    rssm = RSSM(SIZES["nano"], 3, 5).double()
    for parameter in rssm.parameters():
        parameter.data.normal_(0, 0.5)
    weights = {name: tensor.numpy() for name, tensor in rssm.state_dict().items()}
    h, z, action = (np.random.default_rng(0).normal(size=width) for width in (32, 16, 3))

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    def norm_silu(x, gain):
        x = weights[gain] * x / np.sqrt(np.mean(x**2) + 1e-4)
        return x * sigmoid(x)

    def input_layer(name, x):
        return norm_silu(weights[f"{name}.0.weight"] @ x + weights[f"{name}.0.bias"], f"{name}.1.gain")

    inputs = np.hstack([input_layer("read_h", h), input_layer("read_z", z), input_layer("read_action", action)])
    blocks = [slice(4 * k, 4 * k + 4) for k in range(8)]
    hidden = []
    for k, block in enumerate(blocks):
        matrix = np.vstack([weights["from_own.weight"][k], weights["from_inputs.weight"][block].T])
        hidden.append(np.hstack([h[block], inputs]) @ matrix)
    hidden = norm_silu(np.hstack(hidden) + weights["from_inputs.bias"], "activation.gain")

    expected = []
    for k, block in enumerate(blocks):
        reset, candidate, update = np.split(hidden[block] @ weights["gates.weight"][k] + weights["gates.bias"][k], 3)
        update = sigmoid(update - 1)
        expected.extend(update * np.tanh(sigmoid(reset) * candidate) + (1 - update) * h[block])
    next_h = rssm.recurrent_step(*(torch.tensor(x)[None] for x in (h, z, action)))
    assert next_h[0].tolist() == pytest.approx(expected, abs=1e-5)


def test_the_first_step_of_an_episode_forgets_the_state_and_the_action():
    rssm, embedding = RSSM(SIZES["nano"], 3, 5), torch.randn(1, 5).expand(3, 5)
    h, z, action = (torch.randn(3, width) * torch.tensor([[1], [0], [1]]) for width in (32, 16, 3))
    next_h, _, _ = rssm.observe(h, z, action, embedding, torch.tensor([True, False, False]), None)
    assert torch.allclose(next_h[0], next_h[1]) and not torch.allclose(next_h[0], next_h[2])


def test_the_vector_weight_is_for_real_numbers_alone():
    obs_space = spaces.Tuple([spaces.Box(-9, 9, (2,)), spaces.Discrete(4)])
    decoder = WorldModel(make_spec(obs_space, spaces.Discrete(3))).decoder
    torch.nn.init.zeros_(decoder.vector[-1].weight)
    # It now predicts 0 for the numbers, which are 1 and -2 in symlog units, and a quarter for each class.
    obs = ObsTensors(torch.tensor([[np.e - 1, 1 - np.e**2]]), torch.tensor([[3]]), torch.empty(0))
    assert decoder.loss(torch.ones(1, 48), obs, 3.0).item() == pytest.approx(3 * (1 + 4) + np.log(4))


def test_imagined_masks_follow_the_probabilities_and_leave_each_dimension_a_legal_action():
    head = MaskHead(make_spec(spaces.Discrete(2), spaces.MultiDiscrete([3, 2])))
    head.layers[-1].bias.data = torch.tensor([30, -np.log(3), -30, -30, -90], dtype=torch.float32)
    masks = head.sample(torch.zeros(20_000, 48), torch.rand(20_000, 5, generator=torch.Generator().manual_seed(0)))
    assert masks.float().mean(dim=0).tolist() == pytest.approx([1, 0.25, 0, 1, 0], abs=0.02)
    losses = head.loss(torch.zeros(2, 48), torch.tensor([[1, 1, 0, 1, 0], [0, 0, 0, 0, 0]], dtype=torch.bool))
    assert losses.tolist() == pytest.approx([np.log(4) + 30, 0])
