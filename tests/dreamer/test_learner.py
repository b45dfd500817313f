"""One update of all the networks, on made-up sequences."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats
from torch._subclasses import FakeTensorMode

from offbeat.dreamer import Disagreement, defaults
from offbeat.dreamer.actor_critic import ActionDistribution
from offbeat.dreamer.learner import Learner
from offbeat.dreamer.replay import zero_steps
from offbeat.envs.layout import make_layout

OBS, ACTION = make_layout(spaces.Box(-1, 1, (3,)), "observation"), make_layout(spaces.Discrete(3), "action")
SETTINGS = {
    "size": "nano",
    "horizon": 3,
    "engine": "torch",
    "compile": False,
    "ensemble": "latent",
    "warmup_updates": 0,
    "learning_rate": 3e-3,
}
SETTINGS |= {"batch_length": 5, "imagine_every": 1, "paired_dreams": False}


def make_learner(**settings):
    config = defaults.resolve(SETTINGS | settings, OBS, None, can_evaluate=True)
    return Learner(config, defaults.agent_spec(config, OBS, ACTION))


def make_sequences(learner, seed=0, **fields):
    """Four sequences of six steps, with random observations and actions."""
    rng = np.random.default_rng(seed)
    sequences = zero_steps(learner.spec, 6, 4)
    fields = {"obs.0": rng.normal(size=(6, 4, 3)), "action": rng.integers(3, size=(6, 4, 1))} | fields
    for name, values in fields.items():
        sequences[name][...] = values
    return sequences


def update_metrics(learner, seed=0, **fields):
    metrics, _ = learner.update(make_sequences(learner, seed, **fields))
    return metrics


def networks_changed_by_rewards(explore):
    weights = []
    for scale in (1, -30):
        learner = make_learner(explore=explore)
        for seed in range(4):
            learner.update(make_sequences(learner, seed, reward=scale * np.random.default_rng(seed).random((6, 4))))
        weights.append(learner.networks.state_dict())
    paths = [name.split(".") for name in weights[0] if not torch.equal(weights[0][name], weights[1][name])]
    return {f"world.{path[1]}" if path[0] == "world" else path[0] for path in paths}


def test_in_pure_exploration_rewards_reach_only_their_head_and_the_task_policy():
    assert networks_changed_by_rewards("pure") == {"world.reward", "task"}
    assert networks_changed_by_rewards("none") >= {"world.reward", "task", "world.rssm", "world.encoder"}


def test_the_ensemble_learns_from_the_action_taken_and_never_across_episodes(monkeypatch):
    learner, calls, forward = make_learner(explore="bonus"), [], Disagreement.forward

    def spy(ensemble, *inputs):
        reward, probs = forward(ensemble, *inputs)
        calls.append((*inputs, probs))
        return reward, probs

    monkeypatch.setattr(Disagreement, "forward", spy)
    sequences = make_sequences(learner, first=np.arange(6)[:, None] == 3)
    losses = learner.losses(learner.make_batch(sequences))

    (h, _, real_actions, probs), (_, _, imagined_actions, _) = calls
    assert torch.equal(h, losses.replay_updates["h"])
    assert real_actions.argmax(dim=-1).tolist() == sequences["action"][1:, :, 0].tolist()
    for actions in (real_actions, imagined_actions):
        assert actions.shape[-1] == 3 and (actions.sum(dim=-1) == 1).all()
    # It predicts from the sample's steps 1 to 5. Step 2 is followed by another episode, and step 5 by nothing.
    [gradient] = torch.autograd.grad(sum(losses.terms), probs)
    assert gradient.transpose(0, 1).flatten(1).any(dim=1).tolist() == [1, 0, 1, 1, 0]


def test_the_mean_intrinsic_reward_weighs_steps_by_the_probability_of_reaching_them(monkeypatch):
    learner = make_learner(explore="bonus")
    learner.networks.world.continues[-1].weight.data.zero_()  # every step continues with a probability of a half
    disagreement = torch.tensor([[0.0], [0.0], [0.7]]).repeat(1, 20)
    monkeypatch.setattr("offbeat.dreamer.learner._imagined_disagreement", lambda *_: disagreement)
    assert update_metrics(learner)["intrinsic_reward"] == pytest.approx(0.7 * 0.125 / (0.5 + 0.25 + 0.125))


def test_an_untried_action_has_its_whole_value_at_once_whatever_the_model_says_follows(monkeypatch):
    """30 a step for ever, at a discount of 0.9."""
    monkeypatch.setattr("offbeat.dreamer.learner._imagined_disagreement", lambda *_: torch.ones(3, 20))
    for continue_logit in (-20, 20):
        learner = make_learner(explore="pure", ensemble="states", explorer_gamma=0.9)
        learner.networks.world.continues[-1].bias.data.fill_(continue_logit)
        assert update_metrics(learner)["explorer_imagined_return"] == pytest.approx(300, rel=1e-4)


def test_the_bonus_never_reaches_the_task_policy():
    first, second = (make_learner(explore="bonus", intrinsic_scale=scale) for scale in (1, 1000))
    for seed in range(3):
        for learner in (first, second):
            update_metrics(learner, seed, reward=1)
    for network, is_same in (("task", True), ("world", True), ("explorer", False)):
        pairs = zip(*(getattr(learner.networks, network).parameters() for learner in (first, second)), strict=True)
        assert all(torch.equal(*pair) for pair in pairs) == is_same


@pytest.mark.parametrize(("factor", "learning_rate"), [(1.0, 3e-3), (0.25, 7.5e-4)])
def test_annealing_scales_the_step(factor, learning_rate):
    """The size of LaProp's first step is its learning rate."""
    learner = make_learner()
    bias = learner.networks.world.continues[-1].bias
    before = bias.item()
    learner.update(make_sequences(learner), factor)
    assert abs(bias.item() - before) == pytest.approx(learning_rate, rel=1e-3)


def test_paired_rollouts_are_unbiased_with_the_same_latent_noise_and_opposite_actions():
    learner = make_learner(imagine_every=3, paired_dreams=True, horizon=500)
    first, second = learner.make_batch(make_sequences(learner)).imagination_noise[0].chunk(2, dim=1)
    assert first.shape == (500, 8, 5) and torch.equal(first[..., :4], second[..., :4])

    distribution = ActionDistribution(torch.zeros(500, 8, 1), torch.ones(500, 8, 1), [])
    first_actions, second_actions = distribution.sample(first[..., 4:]), distribution.sample(second[..., 4:])
    torch.testing.assert_close(first_actions, -second_actions, atol=1e-2, rtol=0)
    assert stats.kstest(second_actions.flatten(), "norm").pvalue > 0.01


def test_free_nats_clip_each_step_and_the_representation_loss_trains_only_the_posterior():
    def trains_prior_and_posterior(loss_name, free_nats):
        learner = make_learner(free_nats=free_nats)
        loss = learner.losses(learner.make_batch(make_sequences(learner, first=True))).metrics[loss_name]
        rssm = learner.networks.world.rssm
        weights = [rssm.prior_latent.linear.weight, rssm.posterior_latent.linear.weight]
        return [bool(gradient.any()) for gradient in torch.autograd.grad(loss, weights, materialize_grads=True)]

    assert trains_prior_and_posterior("representation_loss", 0) == [False, True]
    assert trains_prior_and_posterior("representation_loss", 100) == [False, False]
    assert trains_prior_and_posterior("dynamics_loss", 100) == [False, False]


@pytest.mark.parametrize(("terminates", "expected"), [(True, 1.0), (False, 2.0)])
def test_the_value_bootstraps_through_truncation_but_not_termination(terminates, expected):
    """Every transition pays 1, at a discount of a half."""
    learner = make_learner(gamma=0.5, learning_rate=1e-2)
    length = 1 if terminates else 2
    t = np.arange(-1, 5)[:, None] % (length + 1)
    sequences = make_sequences(
        learner, first=t == 0, last=t == length, terminal=(t == length) & terminates, reward=t > 0
    )
    sequences["obs.0"][...] = sequences["terminal"][..., None]
    for _ in range(150):
        learner.update(sequences)

    [imagination] = learner.losses(learner.make_batch(sequences)).imagination
    assert imagination.start_returns.view(5, 4)[0].mean().item() == pytest.approx(expected, abs=0.25)


@pytest.mark.parametrize(
    ("explore", "ensemble", "has_masks"),
    [("none", "latent", False), ("bonus", "latent", False), ("bonus", "states", False), ("pure", "latent", True)],
)
def test_an_update_reads_nothing_on_the_host(explore, ensemble, has_masks):
    """Fake tensors have no values, so any read, or any shape that depends on one, raises."""
    learner = make_learner(explore=explore, ensemble=ensemble, imagine_every=2, paired_dreams=True)
    if has_masks:
        learner.enable_masks()
    labels = {"mask": np.ones((6, 4, 3), bool), "disagreement": np.ones((6, 4, 3), np.float32)}
    batch = learner.make_batch(make_sequences(learner) | labels)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        _, replay_updates = learner.step(torch.utils._pytree.tree_map_only(torch.Tensor, mode.from_tensor, batch))
        assert replay_updates["h"].shape == (5, 4, 32)


def test_bfloat16_gives_about_the_same_losses():
    half = update_metrics(make_learner(precision="bf16", explore="pure"))
    full = update_metrics(make_learner(precision="fp32", explore="pure"))
    assert half != full and half["reconstruction_loss"] == pytest.approx(full["reconstruction_loss"], rel=0.1)


@pytest.mark.filterwarnings("error:torch.compile does not work")
def test_a_compiled_update_equals_an_eager_one():
    def second_update(learner):
        update_metrics(learner, seed=0, reward=0)
        return update_metrics(learner, seed=1, reward=1)

    compiled = second_update(make_learner(compile=True, explore="bonus"))
    eager = second_update(make_learner(explore="bonus"))
    assert compiled == pytest.approx(eager, rel=2e-3, abs=1e-4)
