"""GRPO's objective and update, against worked values and a plain per-sequence REINFORCE."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from language_runs import make_config
from torch.distributions import Categorical

from offbeat.grpo import objective
from offbeat.grpo.learner import Batch, Learner
from offbeat.grpo.microbatches import split_by_tokens
from offbeat.language.generation import Completion

CONFIG = make_config(group_size=3, learning_rate=0.0, max_grad_norm=1e9, max_new_tokens=4)
PROMPTS = [[5, 6, 7]] * 3 + [[8]] * 3 + [[9, 9]] * 3
COMPLETIONS = [[3, 4, 2], [2], [7, 7, 7, 7], [4, 2], [5, 6, 7, 8], [9, 2], [2], [3, 2], [4, 4, 2]]
REWARDS = np.array([1, 0, 0.5, 0, 2, 2, 0.1, 0.1, 0.1])


def log_probs(model, prompt, ids):
    logits = model.network(input_ids=torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(dim=1)[range(len(ids)), ids]


def make_batch(model, rewards=REWARDS):
    """A batch whose sampler log-probabilities are the model's, plus noise."""
    rng = np.random.default_rng(0)
    completions = []
    for prompt, ids in zip(PROMPTS, COMPLETIONS, strict=True):
        logp_sampler = log_probs(model, prompt, ids).detach().numpy() + rng.normal(0, 0.6, len(ids))
        completions.append(Completion(ids, logp_sampler.astype(np.float32), None, ids[-1] != 2))
    return Batch(PROMPTS, completions, rewards)


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def stored_gradient(model):
    return flat(parameter.grad for parameter in model.trainable_parameters().values())


def gradient(model, batch, **changes):
    Learner(replace(CONFIG, **changes), model).update(batch)
    return stored_gradient(model)


def test_advantages_match_worked_values():
    rewards = np.array([[1.0, 2, 6], [0.1, 0.1, 0.1], [np.nan, 1, 3], [np.nan] * 3, [np.nan, np.nan, 5]])
    assert objective.group_advantages(rewards, "none").tolist() == [
        [-2, -1, 3],
        [0, 0, 0],
        [0, -1, 1],
        [0] * 3,
        [0] * 3,
    ]
    scaled = objective.group_advantages(rewards, "group")
    np.testing.assert_allclose(scaled[[0, 2]], [np.array([-2, -1, 3]) / 7**0.5, np.array([0, -1, 1]) / 2**0.5], 1e-3)
    assert not scaled[[1, 3, 4]].any()
    whole = objective.group_advantages(np.array([[0.0, 2], [4, 6]]), "batch")
    np.testing.assert_allclose(whole, np.array([[-1, 1], [-1, 1]]) / (20 / 3) ** 0.5, 1e-3)


def test_asymmetric_bounds_are_on_the_ratio_and_not_its_inverse():
    logp = torch.tensor([[0.85, 0.95, 1.3, 1.6]] * 2).log().requires_grad_()
    losses, is_clipped = objective.policy_losses(
        "grpo", logp, torch.zeros(2, 4), torch.ones(2, 4), torch.tensor([1.0, -1.0]), clip_low=0.1, clip_high=0.5
    )
    torch.testing.assert_close(losses, torch.tensor([[-0.85, -0.95, -1.3, -1.5], [0.9, 0.95, 1.3, 1.6]]))
    assert torch.equal(torch.autograd.grad(losses.sum(), logp)[0] == 0, is_clipped)


@pytest.mark.parametrize(
    ("correction", "normalisation", "mask_cut_off"),
    [("none", "token", False), ("token_tis", "sequence", True), ("seq_tis", "constant", False), ("seq", "token", True)],
)
def test_the_gradient_is_weighted_reinforce(make_model, correction, normalisation, mask_cut_off):
    model = make_model("llama")
    batch, loss = make_batch(model), 0
    counted = [row for row, ids in enumerate(COMPLETIONS) if ids[-1] == 2 or not mask_cut_off]
    for row in counted:
        logp = log_probs(model, PROMPTS[row], COMPLETIONS[row])
        ratio = (logp.detach() - torch.tensor(batch.completions[row].logp_sampler)).exp()
        weight = {"none": 1, "token_tis": ratio.clamp(max=2), "seq_tis": min(ratio.prod(), 2), "seq": ratio.prod()}
        tokens = sum(len(COMPLETIONS[index]) for index in counted)
        divisor = {"token": tokens, "sequence": len(counted) * len(logp), "constant": len(counted) * 4}[normalisation]
        advantage = REWARDS[row] - REWARDS[row // 3 * 3 :][:3].mean()
        loss = loss - (weight[correction] * logp).sum() * advantage / divisor
    expected = flat(torch.autograd.grad(loss, list(model.trainable_parameters().values())))
    changes = {
        "correction": correction,
        "loss_normalisation": normalisation,
        "mask_cut_off": mask_cut_off,
        "advantage_scaling": "none",
    }
    torch.testing.assert_close(gradient(model, batch, **changes), expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("architecture", "loss", "normalisation"),
    [
        ("llama", "grpo", "token"),
        ("gpt2", "grpo", "sequence"),
        ("llama", "gspo", "sequence"),
        ("gpt2", "cispo", "token"),
    ],
)
def test_updates_do_not_depend_on_the_microbatch_or_on_checkpointing(make_model, architecture, loss, normalisation):
    teacher = make_model("gpt2" if architecture == "llama" else "llama", rank=None)
    changes = {"learning_rate": 3e-3, "kl_coef": 0.3, "correction": "seq_tis", "loss_normalisation": normalisation}
    config = replace(CONFIG, loss=loss, geometric_bounds=(0.7, 1.4), **changes)

    def update_twice(memory):
        model = make_model(architecture)
        metrics, *_ = Learner(replace(config, **memory), model, teacher=teacher).update(make_batch(model), 2)
        return metrics, stored_gradient(model)

    ways = [{}, {"microbatch": 1}, {"microbatch_tokens": 20}, {"gradient_checkpointing": True}]
    (whole, expected), *others = map(update_twice, ways)
    assert min(whole[name] for name in ("clip_fraction", "reference_kl", "teacher_kl", "rejected_share")) > 0
    for metrics, actual in others:
        assert metrics == pytest.approx(whole, rel=1e-2)
        torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-2)


def test_microbatches_keep_within_their_tokens_with_padding():
    completions = [Completion(ids, None, None, False) for ids in COMPLETIONS]

    def split(**limits):
        return split_by_tokens(range(9), PROMPTS, completions, replace(CONFIG, **limits))

    assert split(microbatch_tokens=15) == [[0, 1], [2], [3, 4, 5], [6, 7, 8]]
    assert split(microbatch_tokens=1) == [[row] for row in range(9)]
    assert split(microbatch=7) == [[0, 1, 2, 3, 4, 5], [6, 7, 8]]


def test_checkpointing_keeps_few_activations(make_model):
    def saved_numbers(**changes):
        model, sizes = make_model("llama", num_hidden_layers=6), []
        learner, batch = Learner(replace(CONFIG, **changes), model), make_batch(model)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            learner.update(batch)
        return sum(sizes)

    assert saved_numbers(gradient_checkpointing=True) < saved_numbers() / 10


@pytest.mark.parametrize("rank", [4, None])
def test_bfloat16_gives_nearly_the_gradient_with_float32_moments_and_log_probabilities(make_model, rank):
    exact, rounded = (
        make_model("llama", rank=rank),
        make_model("llama", rank=rank, precision="bf16" if rank else "fp32"),
    )
    learner = Learner(replace(CONFIG, precision="bf16"), rounded)
    logp = np.concatenate(learner.update(make_batch(exact)).logp_train)
    assert (
        0.99 < torch.cosine_similarity(stored_gradient(rounded), gradient(exact, make_batch(exact)), dim=0) < 0.999999
    )
    assert {array.dtype for array in learner.state().values()} == {np.dtype(np.float32)}
    assert (torch.tensor(logp).bfloat16().float().numpy() != logp).mean() > 0.9


def test_tokens_that_the_model_did_not_choose_carry_no_loss_and_no_weight(make_model):
    model, loss, completions = make_model("llama"), 0, []
    flags = [np.arange(len(ids)) != 1 for ids in COMPLETIONS]
    for row, completion in enumerate(make_batch(model).completions):
        logp_sampler = completion.logp_sampler[flags[row]]
        completions.append(completion._replace(logp_sampler=logp_sampler, is_sampled=flags[row]))
        logp = log_probs(model, PROMPTS[row], COMPLETIONS[row])[flags[row]]
        weight = (logp.detach().sum() - logp_sampler.sum()).exp()
        loss -= weight * logp.sum() * (REWARDS[row] - REWARDS[row // 3 * 3 :][:3].mean()) / sum(map(sum, flags))
    expected = flat(torch.autograd.grad(loss, list(model.trainable_parameters().values())))
    actual = gradient(model, Batch(PROMPTS, completions, REWARDS), correction="seq", advantage_scaling="none")
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)


def test_distillation_descends_the_reverse_kl_over_the_shared_vocabulary(make_model):
    model, teacher, kl = make_model("llama"), make_model("gpt2", rank=None, vocab_size=128), []
    for prompt, ids in zip(PROMPTS, COMPLETIONS, strict=True):
        sides = (
            side.network(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] for side in (model, teacher)
        )
        kl.append(torch.distributions.kl_divergence(*(Categorical(logits=x[:, :99] / 0.7) for x in sides)))
    expected = flat(torch.autograd.grad(2 * torch.cat(kl).mean(), list(model.trainable_parameters().values())))
    learner = Learner(replace(CONFIG, temperature=0.7, teacher_coef=2), model, teacher=teacher)
    update = learner.update(make_batch(model, np.full(9, np.nan)))
    assert update.metrics["teacher_kl"] == pytest.approx(torch.cat(kl).mean().item(), rel=1e-4)
    torch.testing.assert_close(stored_gradient(model), expected, atol=1e-4, rtol=1e-3)


def test_the_kl_is_to_the_starting_weights(make_model):
    model, start = make_model("llama"), make_model("llama")
    learner = Learner(replace(CONFIG, kl_coef=1.0), model)
    for parameter in model.trainable_parameters().values():
        parameter.data *= 0.5
    metrics, *_ = learner.update(make_batch(model, np.zeros(9)))
    log_ratios = torch.cat(
        [log_probs(start, *pair) - log_probs(model, *pair) for pair in zip(PROMPTS, COMPLETIONS, strict=True)]
    )
    kl = (log_ratios.exp() - log_ratios - 1).mean()
    assert metrics["reference_kl"] == pytest.approx(kl.item(), rel=1e-3)
    expected = flat(torch.autograd.grad(kl, list(model.trainable_parameters().values())))
    torch.testing.assert_close(stored_gradient(model), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("case", ["equal rewards", "no rewards", "all masked"])
def test_a_batch_with_no_gradient_changes_nothing(make_model, case):
    model = make_model("gpt2")
    learner = Learner(replace(CONFIG, learning_rate=0.01, mask_cut_off=True), model)
    learner.update(make_batch(model))  # so that Adam has momentum
    before = flat(model.trainable_parameters().values()).detach()
    batch = make_batch(model, {"equal rewards": np.full(9, 0.1), "no rewards": np.full(9, np.nan)}.get(case, REWARDS))
    if case == "all masked":
        batch = replace(batch, completions=[completion._replace(is_truncated=True) for completion in batch.completions])
    metrics, logp_train, _ = learner.update(batch)
    assert np.isfinite([*metrics.values(), *np.concatenate(logp_train)]).all()
    assert torch.equal(flat(model.trainable_parameters().values()), before)
