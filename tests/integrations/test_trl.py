"""`audit_trl`, inside the real trainer."""

import json
import subprocess
import sys

import pytest
from helpers import ROOT
from sealed import sealed

import offbeat

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
STEPS, BATCH, TOKENS = 2, 8, 12
TRAINING = f'''
import json
import sys
import warnings
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

import offbeat
from offbeat.integrations import audit_trl, auditor

sys.path.append({str(ROOT / "benchmarks")!r})
from tiny_models import save_model


def sampler_at(temperature):
    """Stands in for vLLM, and like it loses a log-probability now and then."""

    @torch.no_grad()
    def rollout(prompts, trainer):
        ids = prompt_ids = torch.tensor(trainer.processing_class(prompts)["input_ids"])
        token_logprobs = []
        for _ in range({TOKENS}):
            policy = torch.distributions.Categorical(logits=trainer.model(ids).logits[:, -1] / temperature)
            tokens = policy.sample()
            token_logprobs.append(policy.log_prob(tokens))
            ids = torch.cat([ids, tokens[:, None]], dim=1)
        logprobs, completions = torch.stack(token_logprobs, dim=1).tolist(), ids[:, -{TOKENS}:].tolist()
        logprobs[0][3] = None
        del logprobs[1][-2:], completions[1][-2:]
        return dict(prompt_ids=prompt_ids.tolist(), completion_ids=completions, logprobs=logprobs)

    return rollout


def train(name, rollout_func=None, hook=audit_trl, peft_config=None, **settings):
    settings = dict(use_cpu=True, max_steps={STEPS}, max_completion_length={TOKENS}, logging_steps=1) | settings
    trainer = GRPOTrainer(
        "tiny",
        lambda completions, **_: [float(sum(map(ord, text)) % 3) for text in completions],
        GRPOConfig(name, **settings),
        Dataset.from_dict(dict(prompt=["ab", "cd", "ef", "gh"])),
        rollout_func=rollout_func,
        peft_config=peft_config,
    )
    error = None
    with warnings.catch_warnings(record=True) as caught:
        try:
            hook(trainer).train()
        except (offbeat.RunError, offbeat.InputError) as raised:
            error = str(raised)
    result = dict(steps=trainer.state.global_step, logs=trainer.state.log_history, error=error)
    result["warnings"] = [str(warning.message) for warning in caught if "offbeat audit" in str(warning.message)]
    result["weights"] = sum(parameter.double().square().sum().item() for parameter in trainer.model.parameters())
    Path(name + ".json").write_text(json.dumps(result))


def without_internals(trainer):
    del trainer.num_iterations
    return audit_trl(trainer)


save_model(Path("tiny"), "llama")
auditor.TOKENS_PER_WINDOW = 150
quick = dict(bf16=False, learning_rate=0.01)
train("defaults")
train("generate", **quick, off_policy_mask_threshold=0.0, temperature=0.7)
train("unhooked", **quick, off_policy_mask_threshold=0.0, temperature=0.7, hook=lambda trainer: trainer)
train("top_k", **quick, top_k=5, max_steps=8, peft_config=LoraConfig())
train("on_policy", sampler_at(1.0), **quick)
train("reused", sampler_at(1.0), **quick, num_iterations=2, steps_per_generation=2, max_steps=4)
train("stopped", sampler_at(0.5), **quick, max_steps=20, hook=lambda trainer: audit_trl(trainer, on_bug="stop"))
train("moved", **quick, hook=without_internals)
'''


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One process for all the runs, since importing TRL takes longer than they do."""
    folder = tmp_path_factory.mktemp("trl")
    (folder / "train.py").write_text(TRAINING)
    with sealed([sys.executable, "train.py"]) as (command, env):
        process = subprocess.run(command, cwd=folder, env=env | OFFLINE, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    return folder


def test_the_hook(folder):
    runs = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}

    def audit(name, **settings):
        return offbeat.audit(folder / name / "logprobs", **settings)

    # At TRL's defaults, the sampler is transformers' `generate` in bfloat16.
    assert (runs["defaults"]["steps"], runs["defaults"]["warnings"]) == (STEPS, [])
    assert (audit("defaults").sequences, audit("defaults").is_bug) == (STEPS * BATCH, False)
    assert 0 <= runs["defaults"]["logs"][0]["offbeat/k3"] < 0.01

    assert audit("generate").cause == "match"
    assert runs["generate"]["weights"] == runs["unhooked"]["weights"]
    gaps = audit("generate", model=str(folder / "tiny"), sequences=BATCH + 1).details
    assert gaps["local_temperature"] == 0.7  # so the ids and the prompts are the right ones

    # The weights move at each step, so only the values from before the update match, and each is recorded once.
    for name, missing in (("on_policy", STEPS), ("reused", 1)):
        result = audit(name)
        assert (result.cause, result.sequences, result.missing_tokens) == ("match", STEPS * BATCH, missing)
        assert result.tokens == STEPS * BATCH * TOKENS - 2 * missing

    [warning] = runs["top_k"]["warnings"]
    assert "(truncation)" in warning and runs["top_k"]["steps"] == 8
    assert any(log.get("offbeat/is_bug") and "offbeat/cause/truncation" in log for log in runs["top_k"]["logs"])

    steps = runs["stopped"]["steps"]
    assert "(temperature)" in runs["stopped"]["error"] and steps < 20
    assert (folder / f"stopped/checkpoint-{steps}/model.safetensors").exists()
    assert "has no GRPOTrainer.num_iterations" in runs["moved"]["error"]
