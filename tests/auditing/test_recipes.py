"""The class that docs/audit.md gives for TRL, inside the real trainer."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT
from sealed import sealed

import offbeat

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
STEPS, BATCH, TOKENS = 2, 8, 12
TRAINING = f'''
import json
import shutil
import sys
from pathlib import Path

import torch
from datasets import Dataset
from trl import GRPOConfig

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


def train(name, rollout_func=None, **settings):
    settings = dict(use_cpu=True, max_steps={STEPS}, max_completion_length={TOKENS}) | settings
    trainer = RecordingTrainer(
        "tiny",
        lambda completions, **_: [float(text.count("a")) for text in completions],
        GRPOConfig(name + "-run", **settings),
        Dataset.from_dict(dict(prompt=["ab", "cd", "ef", "gh"])),
        rollout_func=rollout_func,
    )
    with warnings.catch_warnings(record=True) as caught:
        trainer.train()
    shutil.move("logprobs", name)
    Path("logprobs").mkdir()
    messages = [str(warning.message) for warning in caught]
    Path(name + ".json").write_text(json.dumps([trainer.state.global_step, messages]))


save_model(Path("tiny"), "llama")
train("defaults")
train("on_policy", sampler_at(1.0), bf16=False, learning_rate=0.01)
train("tempered", sampler_at(0.5), bf16=False)
train("reused", sampler_at(1.0), bf16=False, learning_rate=0.01, num_iterations=2, steps_per_generation=2, max_steps=4)
'''


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One process for all the runs, since importing TRL takes longer than they do."""
    snippets = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/audit.md").read_text(), re.DOTALL | re.MULTILINE)
    recipe = next(snippet for snippet in snippets if "GRPOTrainer" in snippet)
    folder = tmp_path_factory.mktemp("trl")
    (folder / "train.py").write_text(recipe + TRAINING)
    with sealed([sys.executable, "train.py"]) as (command, env):
        process = subprocess.run(command, cwd=folder, env=env | OFFLINE, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    return folder


def test_the_trl_recipe(folder):
    steps, warnings = json.loads((folder / "defaults.json").read_text())
    assert steps == STEPS
    assert any("no log-probabilities to record" in message for message in warnings)
    assert not list(Path(folder, "defaults").iterdir())

    # The weights move at each step, so only the values from before the update match, and each is recorded once.
    for name, missing in (("on_policy", STEPS), ("reused", 1)):
        result = offbeat.audit(folder / name)
        assert (result.cause, result.sequences, result.missing_tokens) == ("match", STEPS * BATCH, missing)
        assert result.tokens == STEPS * BATCH * TOKENS - 2 * missing

    result = offbeat.audit(folder / "tempered")
    assert (result.cause, result.details["sharper"]) == ("temperature", "sampler")
