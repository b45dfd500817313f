"""Each loss and its gradient, against TRL's own on the same batch."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from language_runs import make_config

from offbeat.grpo.learner import Batch, Learner
from offbeat.language.causal_lm import pad
from offbeat.language.generation import Completion

PROMPTS = [[5, 6, 7]] * 3 + [[8]] * 3
COMPLETIONS = [[3, 4, 2], [2], [7, 7, 7, 7], [4, 2], [5, 6, 7, 8], [9, 2]]
REWARDS = np.array([1, 0, 0.3, 0, 2, 2.5])
SIZES = {"group_size": 3, "max_new_tokens": 4, "max_grad_norm": 1e9, "temperature": 0.8}


@pytest.fixture(autouse=True)
def without_telemetry(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def flat_gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.trainable_parameters().values()])


def padded(rows):
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row, dtype=torch.float32) for row in rows], batch_first=True)


def trl_trainer(model, **settings):
    import datasets
    import trl

    sizes = {"per_device_train_batch_size": 6, "num_generations": 3, "max_completion_length": 4, "temperature": 0.8}
    arguments = trl.GRPOConfig(
        "out", use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none", **sizes, **settings
    )
    prompts = datasets.Dataset.from_dict({"prompt": ["a", "b"]})
    trainer = trl.GRPOTrainer(model.network, lambda **_: None, arguments, prompts, processing_class=model.tokenizer)
    trainer.use_vllm = True  # for its correction alone. No server is started.
    return trainer


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"loss_normalisation": "sequence"}, {"loss_type": "grpo"}),
        ({"clip_high": 0.28}, {"loss_type": "dapo", "epsilon_high": 0.28}),
        ({"loss_normalisation": "constant", "advantage_scaling": "none"}, {"loss_type": "dr_grpo"}),
        (
            {"loss": "gspo"},
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
        ),
        (
            {"loss": "gspo", "clip_low": 0.9, "clip_high": 9},
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.9, "epsilon_high": 9},
        ),
        ({"loss": "cispo", "clip_high": 0.2}, {"loss_type": "cispo", "epsilon_high": 1.2}),
        ({"off_policy_threshold": 0.0}, {"loss_type": "dapo", "off_policy_mask_threshold": 0.0}),
    ],
    ids=["grpo", "dapo", "dr-grpo", "gspo", "gspo-unclipped", "cispo", "off-policy-mask"],
)
def test_a_policy_loss(make_model, ours, theirs):
    """In a second update the ratios are not 1. TRL's mask moves with the weights, so it is compared in the first."""
    config, updates = make_config(learning_rate=1e-3, **SIZES, **ours), 1 if "off_policy_threshold" in ours else 2
    model, peer = make_model("llama", rank=None), make_model("llama", rank=None)
    rng, learner = np.random.default_rng(1), Learner(config, model)
    unscored = [Completion(ids, ids, None, False) for ids in COMPLETIONS]
    logp_sampler = [
        logp + rng.normal(0, 0.6, len(logp)).astype(np.float32) for logp in learner.score(PROMPTS, unscored)
    ]
    batch = Batch(
        PROMPTS, [x._replace(logp_sampler=logp) for x, logp in zip(unscored, logp_sampler, strict=True)], REWARDS
    )
    update = learner.update(batch, updates)
    Learner(replace(config, learning_rate=1e-3 * (updates - 1)), peer).update(batch)
    peer.network.zero_grad()

    correction = {"vllm_importance_sampling_mode": "token_truncate", "vllm_importance_sampling_clip_max": 2.0}
    trainer = trl_trainer(peer, **correction, **theirs)
    inputs = dict(zip(("prompt_ids", "prompt_mask"), pad(PROMPTS, "cpu", left=True), strict=True))
    inputs |= zip(("completion_ids", "completion_mask"), pad(COMPLETIONS, "cpu"), strict=True)
    inputs |= {"old_per_token_logps": padded(update.logp_train), "sampling_per_token_logps": padded(logp_sampler)}
    inputs |= {"advantages": torch.tensor(update.advantages).float(), "num_items_in_batch": torch.tensor(16.0)}
    peer.network.eval()
    loss = trainer._compute_loss(peer.network, inputs)
    loss.backward()

    assert update.metrics.get("rejected_share", update.metrics["clip_fraction"]) > 0 or config.clip_high == 9
    assert update.metrics["policy_loss"] == pytest.approx(loss.item(), rel=1e-3, abs=1e-5)
    torch.testing.assert_close(flat_gradient(model), flat_gradient(peer), atol=1e-4, rtol=1e-3)


def test_distillation(make_model):
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    model, peer, teacher = (make_model(name, rank=None) for name in ("llama", "llama", "qwen3"))
    completions = [Completion(ids, np.zeros(len(ids), np.float32), None, False) for ids in COMPLETIONS]
    update = Learner(make_config(**SIZES), model, teacher=teacher).update(Batch(PROMPTS, completions, REWARDS * np.nan))

    ids, mask = pad([prompt + ids for prompt, ids in zip(PROMPTS, COMPLETIONS, strict=True)], "cpu")
    is_predicted = mask[:, 1:] * (torch.arange(1, ids.shape[1]) >= torch.tensor([[len(prompt)] for prompt in PROMPTS]))
    hidden = [side.network.model(ids).last_hidden_state[:, :-1] for side in (peer, teacher)]
    heads = peer.network.lm_head.weight, teacher.network.lm_head.weight.detach()
    loss, *_ = _chunked_divergence_loss(hidden[0], hidden[1].detach(), *heads, is_predicted, beta=1.0, temperature=0.8)
    loss.backward()
    assert update.metrics["teacher_kl"] == pytest.approx(loss.item(), rel=1e-4)
    torch.testing.assert_close(flat_gradient(model), flat_gradient(peer), atol=1e-4, rtol=1e-3)
