"""`tune --server`, against a stand-in that follows vLLM's protocol with transformers and peft."""

import json
import threading
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from helpers import metrics
from language_runs import LETTERS, QUICK, ROWS, echoes, serving

import offbeat
from offbeat.grpo.learner import Learner
from offbeat.mismatch import weight_sync


class StandIn:
    """`on_load` gets the number of adapters that have been loaded, and may change the stand-in."""

    def __init__(self, folder, on_load=lambda server, count: None):
        self.folder, self.on_load = folder, on_load
        self.networks, self.loads, self.requests, self.lock = {}, 0, 0, threading.Lock()
        self.is_down = self.is_stuck = self.applies_temperature = False
        self.latest, self.cache = transformers.AutoModelForCausalLM.from_pretrained(folder), {}

    def __call__(self, path, body):
        with self.lock:
            if self.is_down:
                return 503, {}
            if path == "/v1/models":
                return 200, {"data": [{"id": "base", "max_model_len": 20}]}
            if path == "/v1/unload_lora_adapter":
                return (200, "Success") if self.networks.pop(body["lora_name"], None) else (404, {})
            return self.load(**body) if path == "/v1/load_lora_adapter" else self.complete(**body)

    def load(self, lora_name, lora_path):
        if lora_name in self.networks:
            return 400, {"error": f"The lora adapter '{lora_name}' has already been loaded."}
        if not self.is_stuck:
            base = transformers.AutoModelForCausalLM.from_pretrained(self.folder)
            self.latest = peft.PeftModel.from_pretrained(base, lora_path).merge_and_unload()
        self.networks[lora_name], self.loads = self.latest, self.loads + 1
        self.on_load(self, self.loads)
        return 200, "Success"

    @torch.no_grad()
    def complete(self, model, prompt, max_tokens, temperature, stop_token_ids, seed, **fields):
        if model not in self.networks:
            return 404, {"error": f"The model `{model}` does not exist."}
        assert (fields["top_p"], fields["top_k"], fields["repetition_penalty"], fields["return_token_ids"]) == (
            1,
            0,
            1,
            1,
        )
        network, rng, ids, logprobs = self.networks[model], np.random.default_rng(seed), [], []
        while len(ids) < max_tokens and not set(ids) & set(stop_token_ids):
            if (key := (network, *prompt, *ids)) not in self.cache:
                self.cache[key] = network(torch.tensor([prompt + ids])).logits[0, -1].double()
            processed, raw = (self.cache[key] / temperature).log_softmax(0), self.cache[key].log_softmax(0)
            ids.append(int(rng.choice(len(raw), p=processed.exp().numpy())))
            logprobs.append((processed if self.applies_temperature else raw)[ids[-1]].item())
        self.requests += 1
        return 200, {"choices": [{"token_ids": ids, "logprobs": {"token_logprobs": logprobs}}]}


@pytest.fixture
def folder(model_folder):
    return model_folder("llama", LETTERS)


@pytest.fixture
def tune(folder):
    def run(url, **changes):
        defaults = {"prompts": ROWS, "reward": echoes, "steps": 4, "out": "run", "concurrency": 4, "eval_every": 0}
        return offbeat.tune(folder, server=url, **QUICK | defaults | {"group_size": 4, "learning_rate": 3e-3} | changes)

    return run


def test_the_server_gets_each_adapter_and_keeps_none(tune, folder):
    server = StandIn(folder)
    server.applies_temperature = True
    with serving(server) as url:
        tune(url, temperature=2, steps=8, batch_prompts=8)
    assert (server.loads, server.networks, Path("run/adapters").exists()) == (8, {}, False)
    assert min(row["gradient_norm"] for row in metrics("run")) > 0
    assert offbeat.audit("run").cause == "match"


def test_under_lag_it_samples_during_the_update_and_audits_the_weights_that_sampled(tune, folder, monkeypatch):
    server, update, has_sampled = StandIn(folder), Learner.update, threading.Event()

    def waits_for_a_request(*arguments):
        assert threading.current_thread() is threading.main_thread() or has_sampled.wait(30)
        overlaps.append(threading.current_thread() is not threading.main_thread())
        return update(*arguments)

    def reward(completions, letter):
        if len(batches) == 1:
            has_sampled.set()
        batches.append(1)
        return echoes(completions, letter)

    overlaps, batches = [], []
    monkeypatch.setattr(Learner, "update", waits_for_a_request)
    with serving(server) as url:
        tune(url, lag=2, steps=8, batch_prompts=16, reward=reward, group_size=2, max_new_tokens=6)
    assert overlaps == [True] * 6 + [False] * 2 and len(batches) == 8
    assert [row["lag"] for row in metrics("run")] == [0, 1, 2, 2, 2, 2, 2, 2]
    assert metrics("run")[0]["mismatch_k3"] < 1e-8 < 1e-4 < metrics("run")[-1]["mismatch_k3"]
    assert offbeat.audit("run").cause == "match"


@pytest.mark.parametrize(("stuck_after", "lag"), [(1, 0), (4, 1)])
def test_a_sync_that_fails_silently_stops_the_run(tune, folder, stuck_after, lag):
    server = StandIn(folder, lambda server, count: setattr(server, "is_stuck", count >= stuck_after))
    with serving(server) as url, pytest.raises(offbeat.RunError, match=r"weight sync has failed.* stale"):
        tune(url, steps=40, lag=lag, batch_prompts=16, group_size=2, max_new_tokens=6)
    assert stuck_after < metrics("run")[-1]["steps"] < stuck_after + 10


@pytest.mark.parametrize("noise", [0, 0.02, 0.3])
def test_noise_on_every_side_is_never_taken_for_a_failed_sync(noise):
    rng = np.random.default_rng(0)

    def verdicts(update, is_stuck):
        found = set()
        for _ in range(200):
            earlier = rng.normal(-2, 1, 100)
            sent = earlier + rng.normal(0, update, 100)
            values = (x + rng.normal(0, noise, 100) for x in (earlier if is_stuck else sent, sent, earlier))
            found.add(weight_sync.weights_in_use(weight_sync.distinguishing_tokens(*values)))
        return found

    assert all("earlier" not in verdicts(update, is_stuck=False) for update in (1e-3, 0.02, 0.3))
    assert (verdicts(3, is_stuck=False), verdicts(3, is_stuck=True)) == ({"sent"}, {"earlier"})


def test_a_server_that_restarts_is_sent_the_adapter_again(tune, folder):
    def restart(server, count):
        if count == 2:
            server.is_down, server.networks = True, {}
            threading.Timer(1.0, setattr, [server, "is_down", False]).start()

    server = StandIn(folder, restart)
    with serving(server) as url:
        assert tune(url).steps == 4
    assert server.loads == 5


def test_a_server_that_hangs_is_given_one_timeout(tune, folder):
    server, hung, may_answer = StandIn(folder), [], threading.Event()

    def hangs_after_a_step(path, body):
        if server.loads == 2 and path == "/v1/completions":
            hung.append(body["seed"])
            may_answer.wait(60)
        return server(path, body)

    with serving(hangs_after_a_step) as url:
        with pytest.raises(offbeat.RunError, match="timed out"):
            tune(url, timeout=3)
        may_answer.set()
    assert len(hung) == len(set(hung)) and metrics("run")[-1]["steps"] == 1


@pytest.mark.parametrize("lag", [0, 1])
def test_a_server_that_stays_away_leaves_a_run_that_resumes_elsewhere(folder, cli, lag, monkeypatch):
    Path("rewards.py").write_text("def length(completions):\n    return list(map(len, completions))")
    Path("prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    flags = ["--prompts", "prompts.jsonl", "--reward", "rewards.py:length", "--steps", 5, "--lag", lag, "--out", "run"]
    flags += ["--max-new-tokens", 3, "--batch-prompts", 1, "--retry-seconds", 0, "--eval-every", 0]
    with serving(StandIn(folder, lambda server, count: setattr(server, "is_down", count == 3))) as url:
        result = cli("tune", folder, "--server", url.replace("//", "//me:hunter2@"), *flags)
    assert result.status == 1 and "has not come back" in result.err and "offbeat resume" in result.err
    assert "hunter2" not in result.err + Path("run/report.html").read_text()
    assert metrics("run")[-1]["steps"] == 2 + lag

    with monkeypatch.context() as patch:  # someone else's run could name their server, to be sent this user's key
        patch.setenv("XDG_DATA_HOME", str(Path("another-user").resolve()))
        assert "any API key of yours" in cli("resume", "run", "--reward", "rewards.py:length").err
    assert cli("resume", "run", "--server", "none").status == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"temperature": 0.5}, "--logprobs-mode processed_logprobs"),
        ({"model": "another"}, "serves another model"),
        ({"route": "/v1/load_lora_adapter"}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ({"prompts": [{"prompt": "a" * 13, "letter": "a"}]}, "do not fit in the model's 20"),
        ({"top_p": 0.9}, "could not renormalise"),
        ({"full_weights": True}, "sent LoRA adapters"),
    ],
)
def test_a_server_that_would_give_wrong_gradients_is_refused_before_training(
    tune, folder, model_folder, changes, message
):
    server = StandIn(model_folder("llama", LETTERS, initializer_range=0.6) if "model" in changes else folder)
    settings = {name: value for name, value in changes.items() if name not in ("model", "route")}
    with (
        serving(lambda path, body: (404, {}) if path == changes.get("route") else server(path, body)) as url,
        pytest.raises(offbeat.InputError, match=message),
    ):
        tune(url, max_new_tokens=8, **settings)
    assert not list(Path("run").glob("*"))
