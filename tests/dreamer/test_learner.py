import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats
from torch._subclasses import FakeTensorMode

from offbeat.dreamer import defaults
from offbeat.dreamer.actor import ActionDistribution
from offbeat.dreamer.actor_critic import ImaginedTrajectory
from offbeat.dreamer.codecs import Observed
from offbeat.dreamer.disagreement import Disagreement
from offbeat.dreamer.learner import Learner
from offbeat.dreamer.maths import mixed_softmax
from offbeat.dreamer.replay import blank_rows
from offbeat.envs.layout import make_layout

OBS, ACTION = make_layout(spaces.Box(-1, 1, (3,)), "observation"), make_layout(spaces.Discrete(3), "action")


def learner_of(**settings):
    usual = {"size": "nano", "horizon": 3, "compile": False, "warmup_updates": 0, "learning_rate": 3e-3}
    usual |= {"batch_length": 5, "imagine_every": 1, "paired_dreams": False}
    config = defaults.resolve(usual | settings, OBS, None, can_evaluate=True)
    return Learner(config, defaults.agent_spec(config, OBS, ACTION))


def rows_of(learner, seed=0, **given):
    rng, rows = np.random.default_rng(seed), blank_rows(learner.spec, 6, 4)
    for name, values in (
        {"obs.0": rng.normal(size=(6, 4, 3)), "action": rng.integers(3, size=(6, 4, 1))} | given
    ).items():
        rows[name][...] = values
    return rows


def changed_by_rewards(explore):
    states = []
    for scale in (1, -30):
        learner = learner_of(explore=explore)
        for seed in range(4):
            learner.update(rows_of(learner, seed, reward=scale * np.random.default_rng(seed).random((6, 4))))
        states.append(learner.networks.state_dict())
    names = [name for name in states[0] if not torch.equal(states[0][name], states[1][name])]
    return {".".join(name.split(".")[: 1 + name.startswith("world")]) for name in names}


def test_in_pure_exploration_rewards_reach_only_their_head_and_the_task_policy():
    assert changed_by_rewards("pure") == {"world.reward", "task"}
    assert changed_by_rewards("none") >= {"world.reward", "task", "world.rssm", "world.encoder"}


def test_the_ensemble_learns_from_the_action_taken_and_never_across_an_end(monkeypatch):
    learner, calls, forward = learner_of(explore="bonus"), [], Disagreement.forward

    def spy(ensemble, *inputs):
        reward, probs = forward(ensemble, *inputs)
        calls.append((*inputs, probs))
        return reward, probs

    monkeypatch.setattr(Disagreement, "forward", spy)
    rows = rows_of(learner, first=np.arange(6)[:, None] == 3)
    loss, _, fresh, _ = learner.losses(learner.batch_of(rows))
    (h, _, real, probs), (_, _, imagined, _) = calls
    assert torch.equal(h, fresh["h"]) and real.argmax(dim=-1).tolist() == rows["action"][1:, :, 0].tolist()
    assert all(own.shape[-1] == 3 and (own.sum(dim=-1) == 1).all() for own in (real, imagined))
    # Its pairs start at the sample's rows 1 to 5. Row 2 is followed by another episode, and row 5 by nothing.
    assert torch.autograd.grad(loss, probs)[0].transpose(0, 1).flatten(1).any(dim=1).tolist() == [1, 0, 1, 1, 0]


def test_the_bonus_is_centred_on_the_steps_that_a_dream_really_reaches(monkeypatch):
    learner = learner_of(explore="bonus")
    learner.networks.world.continues[-1].weight.data.zero_()  # every step goes on with a chance of a half
    monkeypatch.setattr("offbeat.dreamer.learner._bonus", lambda *_: torch.tensor([[0.0], [0.0], [7.0]]).repeat(1, 20))
    assert learner.update(rows_of(learner))[0]["intrinsic_reward"] == pytest.approx(7 * 0.125 / (0.5 + 0.25 + 0.125))


def test_the_frontiers_dreams_do_not_raise_the_mean_that_is_subtracted(monkeypatch):
    learner = learner_of(explore="bonus", batch_size=4, frontier_share=0.5)
    monkeypatch.setattr("offbeat.dreamer.learner._bonus", lambda *_: torch.tensor([1.0, 1.0, 9.0, 9.0]).repeat(3, 5))
    assert learner.update(rows_of(learner))[0]["intrinsic_reward"] == pytest.approx(1)


def test_annealing_scales_the_step():
    moves = []
    for learner, factor in ((learner_of(), 1.0), (learner_of(), 0.25)):
        before = learner.networks.world.continues[-1].bias.item()
        learner.update(rows_of(learner), factor)
        moves.append(abs(learner.networks.world.continues[-1].bias.item() - before))
    assert moves == pytest.approx([3e-3, 7.5e-4], rel=1e-3)  # LaProp's first step is its rate


def test_paired_dreams_are_fair_samples_with_the_same_latents_and_opposite_actions():
    learner = learner_of(imagine_every=3, paired_dreams=True, horizon=500)
    noise = learner.batch_of(rows_of(learner)).dream_noise[0]
    first, second = noise.chunk(2, dim=1)
    assert first.shape == (500, 8, 5) and torch.equal(first[..., :4], second[..., :4])
    law = ActionDistribution(torch.zeros(500, 8, 1), torch.ones(500, 8, 1), [])
    actions = [law.sample(own[..., 4:]) for own in (first, second)]
    torch.testing.assert_close(actions[0], -actions[1], atol=1e-2, rtol=0)
    assert stats.kstest(actions[1].flatten(), "norm").pvalue > 0.01


def test_the_replays_returns_lean_on_dreams_where_there_are_any():
    # Dreams begin at rows 1 and 3, and a fresh critic says 0 at row 2: the returns are 1 + 8, 1 + 0 and 1 + 5.
    task, ones, targets = learner_of().networks.task, torch.ones(3, 1), []
    task._critic_loss = lambda logits, states, returns: targets.extend(returns.flatten().tolist())
    task.replay_loss(torch.zeros(4, 1, 48), ones, ones, 0 * ones, torch.tensor([8.0, 5.0]), every=2)
    assert targets == [9, 1, 6]


def test_the_barrier_revives_an_action_that_the_entropy_has_lost():
    logits = torch.tensor([[0.0, -30.0]], requires_grad=True)
    law = ActionDistribution(torch.zeros(1, 0), torch.ones(1, 0), [mixed_softmax(logits, 0.01)], [logits])
    assert law.barrier().item() == pytest.approx(15)
    pulls = (torch.autograd.grad(own.sum(), logits)[0][0, 1].item() for own in (law.entropy(), -law.barrier()))
    assert list(pulls) == pytest.approx([0, 0.5], abs=1e-6)


def test_free_nats_floor_each_step_and_each_kl_trains_its_own_side():
    def gradients(name, free_nats):
        learner = learner_of(free_nats=free_nats)
        metrics, rssm = learner.losses(learner.batch_of(rows_of(learner, first=True)))[1], learner.networks.world.rssm
        sides = [rssm.prior_latent.linear.weight, rssm.posterior_latent.linear.weight]
        return [bool(own.any()) for own in torch.autograd.grad(metrics[name], sides, materialize_grads=True)]

    assert gradients("representation_loss", 0) == [False, True]
    assert gradients("dynamics_loss", 100) == gradients("representation_loss", 100) == [False, False]


def test_the_vector_weight_is_for_real_numbers_alone():
    obs = make_layout(spaces.Tuple([spaces.Box(-9, 9, (2,)), spaces.Discrete(4)]), "observation")
    config = defaults.resolve({"size": "nano"}, obs, None, can_evaluate=True)
    decoder = Learner(config, defaults.agent_spec(config, obs, ACTION)).networks.world.decoder
    torch.nn.init.zeros_(decoder.vector[-1].weight)
    # It now says 0 for the numbers, which are 1 and -2 in symlog units, and a quarter for each option.
    seen = Observed(torch.tensor([[np.e - 1, 1 - np.e**2]]), torch.tensor([[3]]), torch.empty(0))
    assert decoder.loss(torch.ones(1, 48), seen, 3.0).item() == pytest.approx(3 * (1 + 4) + np.log(4))


def test_a_worked_dream():
    # A fresh critic says 0, so the returns are 1 + 0.5 * 0.8 * 4 = 2.6 and 4; the steps are reached with 0.9 and 0.45.
    task, states = learner_of().networks.task, torch.zeros(3, 1, 48)
    dream = ImaginedTrajectory(
        states, torch.zeros(2, 1, 1), torch.tensor([[1.0], [4.0]]), torch.tensor([[0.9], [0.5], [0.7]])
    )
    judgement = task.judge(dream, trace=0.8, entropy_coef=0.1)
    assert judgement.first_returns.item() == pytest.approx(2.6)
    assert judgement.return_range.tolist() == pytest.approx([0.026, 0.04])
    expected = np.log(3) * (0.9 * (2.6 - 0.1) + 0.45 * (4 - 0.1)) / 2
    assert judgement.losses["actor_loss"].item() == pytest.approx(expected)
    assert judgement.losses["critic_loss"].item() == pytest.approx(2 * np.log(63) * (0.9 + 0.45) / 2)


@pytest.mark.parametrize(("terminal", "expected"), [(True, 1.0), (False, 2.0)])
def test_only_a_true_end_stops_the_value(terminal, expected):
    """Every step pays 1, at a discount of a half. After a time limit, more would have followed."""
    learner, length = learner_of(gamma=0.5, learning_rate=1e-2), 1 if terminal else 2
    age = np.arange(-1, 5)[:, None] % (length + 1)
    rows = rows_of(learner, first=age == 0, last=age == length, terminal=(age == length) & terminal, reward=age > 0)
    rows["obs.0"][...] = rows["terminal"][..., None]
    for _ in range(150):
        learner.update(rows)
    [(_, judgement)] = learner.losses(learner.batch_of(rows))[3]
    assert judgement.first_returns.view(5, 4)[0].mean().item() == pytest.approx(expected, abs=0.25)


@pytest.mark.parametrize(("explore", "has_masks"), [("none", False), ("bonus", False), ("pure", True)])
def test_an_update_reads_nothing_on_the_host(explore, has_masks):
    """Fake tensors have no values, so any read, or any shape that depends on one, raises."""
    learner = learner_of(explore=explore, imagine_every=2, paired_dreams=True)
    if has_masks:
        learner.start_predicting_masks()
    batch = learner.batch_of(rows_of(learner) | {"mask": np.ones((6, 4, 3), bool)})
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fakes = torch.utils._pytree.tree_map_only(torch.Tensor, mode.from_tensor, batch)
        assert learner.step(fakes)[1]["h"].shape == (5, 4, 32)


def test_bfloat16_gives_about_the_same_losses():
    half, full = (learner_of(precision=own, explore="pure") for own in ("bf16", "fp32"))
    half, full = (own.update(rows_of(own))[0] for own in (half, full))
    assert half != full and half["reconstruction_loss"] == pytest.approx(full["reconstruction_loss"], rel=0.1)


@pytest.mark.filterwarnings("error:torch.compile does not work")
def test_a_compiled_update_equals_an_eager_one():
    found = []
    for own in (learner_of(compile=True, explore="bonus"), learner_of(explore="bonus")):
        found.append([own.update(rows_of(own, seed, reward=seed))[0] for seed in range(2)][-1])
    assert found[0] == pytest.approx(found[1], rel=2e-3, abs=1e-4)
