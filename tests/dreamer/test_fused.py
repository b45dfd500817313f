"""The fused engine, against NumPy in float64 and against autograd."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from offbeat import InputError
from offbeat.dreamer import defaults
from offbeat.dreamer.fused import kernels
from offbeat.dreamer.fused.layers import TwoHotLossFunction, two_hot_mean
from offbeat.dreamer.layers import TwoHot
from offbeat.dreamer.learner import Learner
from offbeat.dreamer.maths import symexp
from offbeat.dreamer.policy import Noise
from offbeat.dreamer.replay import obs_leaves, zero_steps
from offbeat.envs.layout import make_layout
from offbeat.policies import matmul

VECTOR = spaces.Box(-1, 1, (3,))
MIXED_OBS = spaces.Dict(eye=spaces.Box(0, 255, (16, 16, 1), np.uint8), room=spaces.Discrete(5), speed=VECTOR)
MIXED_ACTION = spaces.Dict(gears=spaces.MultiDiscrete([3, 2]), thrust=spaces.Box(-1, 1, (2,)))


def test_products_of_any_shape_are_right_and_write_nothing_beyond_their_result():
    rng = np.random.default_rng(0)
    for _ in range(200):
        rows, blocks, inputs, outputs = rng.integers(1, [300, 4, 150, 150])
        x, delta = (rng.standard_normal((rows, blocks, width), np.float32) for width in (inputs, outputs))
        weight = rng.standard_normal((blocks, inputs, outputs), np.float32)
        bias = rng.standard_normal(blocks * outputs, np.float32)

        out = np.full((rows + 1, blocks * outputs), 7, np.float32)
        matmul.affine(x.reshape(rows, -1), weight, bias, out[:-1])
        expected = (x.swapaxes(0, 1).astype(float) @ weight).swapaxes(0, 1).reshape(rows, -1) + bias
        np.testing.assert_allclose(out[:-1], expected, atol=2e-4)

        gradient = np.full((blocks + 1, inputs, outputs), 7, np.float32)
        matmul.add_outer_products(x.reshape(rows, -1), delta.reshape(rows, -1), gradient[:-1])
        expected = 7 + x.transpose(1, 2, 0).astype(float) @ delta.swapaxes(0, 1)
        np.testing.assert_allclose(gradient[:-1], expected, atol=2e-4)
        assert (out[-1] == 7).all() and (gradient[-1] == 7).all()


def test_the_softmax_keeps_its_relative_precision_in_the_tails_and_passes_a_nan_on():
    logits = np.stack([np.zeros(1001), np.linspace(-80, 80, 1001)], axis=1).astype(np.float32)
    probs = np.empty_like(logits)
    kernels.softmax(logits, 0.0, probs)
    np.testing.assert_allclose(probs, torch.tensor(logits).double().softmax(dim=1), rtol=1e-5)
    kernels.softmax(np.float32([[0, np.nan]]), 0.0, probs[:1])
    assert np.isnan(probs[0]).all()


def make_learner(obs, action, has_masks=False, **settings):
    obs, action = make_layout(obs, "observation"), make_layout(action, "action")
    settings = {"size": "nano", "horizon": 4, "batch_length": 5, "imagine_every": 2, "warmup_updates": 0} | settings
    config = defaults.resolve(settings | {"steps": 100}, obs, None, can_evaluate=True)
    learner = Learner(config, defaults.agent_spec(config, obs, action))
    if has_masks:
        learner.enable_masks()
    generator = torch.Generator().manual_seed(0)
    for parameter in learner.networks.parameters():  # many start at 0 or 1, which would hide a mistake
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    for head in (learner.networks.world.reward, learner.networks.task.critic, learner.networks.task.slow_critic):
        head[-1].bias.data -= 2 * torch.arange(-31, 32).abs()  # or the outer bins would swamp every value
    return learner


def random_sequences(learner, seed):
    rng, layout = np.random.default_rng(seed), learner.spec.action
    sequences = zero_steps(learner.spec, 6, 3)
    for values in sequences.values():
        if values.dtype == bool:
            values[...] = rng.random(values.shape) < 0.2
        else:
            values[...] = (
                rng.normal(size=values.shape) if values.dtype.kind == "f" else rng.integers(4, size=values.shape)
            )
    sequences["action"][..., layout.n_continuous :] = rng.integers(2, size=(6, 3, len(layout.choice_sizes)))
    sequences["disagreement"] = rng.random((6, 3, max(1, layout.options)), np.float32)
    return sequences | {"mask": rng.random((6, 3, layout.options)) < 0.7}


@pytest.mark.parametrize(
    ("obs", "action", "settings"),
    [
        (VECTOR, spaces.Box(-1, 1, (1,)), {"size": "mini"}),
        (VECTOR, spaces.Discrete(3), {"explore": "bonus", "free_nats": 0, "classes": 5}),
        (MIXED_OBS, MIXED_ACTION, {"explore": "pure", "has_masks": True, "free_nats": 0}),
    ],
)
def test_fused_updates_equal_autograds(obs, action, settings):
    fused, reference = (make_learner(obs, action, engine=engine, **settings) for engine in ("fused", "torch"))
    for seed in range(2):
        sequences = random_sequences(fused, seed)
        (metrics, states), (expected_metrics, expected_states) = fused.update(sequences), reference.update(sequences)
        assert metrics == pytest.approx(expected_metrics, rel=1e-3, abs=1e-5)
        np.testing.assert_allclose(states["h"], expected_states["h"], atol=1e-4)
        np.testing.assert_array_equal(states["z"], expected_states["z"])

        # The optimiser's mean squares hold each gradient's size, and the weights its sign.
        sizes = [parameter.numel() for parameter in fused.optimiser.trainable]
        magnitudes = (learner.optimiser.squares.sqrt().split(sizes) for learner in (fused, reference))
        for actual, expected in zip(*magnitudes, strict=True):
            assert (actual - expected).norm() <= 2e-3 * expected.norm()
        for (name, actual), expected in zip(
            fused.networks.named_parameters(), reference.networks.parameters(), strict=True
        ):
            assert (actual - expected).abs().mean() < 1e-5, name
        fused.networks.load_state_dict(reference.networks.state_dict())


def test_fused_acting_equals_torchs_before_and_after_an_update():
    learner, rng = (
        make_learner(MIXED_OBS, MIXED_ACTION, has_masks=True, explore="bonus", action_repeat=2),
        np.random.default_rng(0),
    )
    fused, reference, state = learner.make_collecting_agent(), learner.make_collecting_agent(), None
    reference.fast_step = None
    for seed in range(4):
        steps = random_sequences(learner, seed)
        mask = steps["mask"][0] | np.array([1, 0, 0, 0, 1], bool)
        obs, noise = [leaf[0] for leaf in obs_leaves(steps)], Noise.draw(learner.spec, 3, rng)
        inputs = obs, state, steps["first"][0], noise, mask, np.array([True, False, True])
        state, expected = fused(*inputs), reference(*inputs)
        torch.testing.assert_close(state[:3], expected[:3], atol=1e-4, rtol=0)
        learner.update(steps)


def test_two_hot_values_and_losses_equal_torchs_even_past_the_last_bin():
    two_hot, generator = TwoHot(63), torch.Generator().manual_seed(0)
    logits = (5 * torch.randn(200, 63, generator=generator) - 2 * torch.arange(-31, 32).abs()).requires_grad_()
    targets = symexp(12 * torch.randn(200, 2, generator=generator))
    losses, expected = TwoHotLossFunction.apply(two_hot.bins.numpy(), logits, targets), two_hot.loss(logits, targets)
    torch.testing.assert_close(losses, expected, rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), logits) for loss in (losses, expected)))
    torch.testing.assert_close(
        two_hot_mean(two_hot.bins.numpy(), logits), two_hot.mean(logits).detach(), rtol=1e-4, atol=1e-4
    )
    assert two_hot_mean(two_hot.bins.numpy(), torch.zeros(1, 63)).item() == 0


@pytest.mark.parametrize(
    ("settings", "engine"),
    [({}, "fused"), ({"preset": "paper"}, "fused"), ({"size": "12m"}, "torch"), ({"compile": True}, "torch")],
)
def test_small_networks_on_the_cpu_are_fused_and_never_wait_for_a_cpp_compiler(settings, engine):
    config = defaults.resolve(settings, make_layout(VECTOR, "observation"), can_evaluate=True)
    assert (config.engine, config.compile) == (engine, engine == "torch")


@pytest.mark.parametrize("settings", [{"device": "cuda"}, {"precision": "bf16"}, {"compile": True}])
def test_the_fused_engine_is_refused_where_it_cannot_run(settings):
    with pytest.raises(InputError, match=f"but {next(iter(settings))} is"):
        defaults.resolve(settings | {"engine": "fused"}, make_layout(VECTOR, "observation"), can_evaluate=True)
