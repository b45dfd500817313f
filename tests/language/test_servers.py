"""`offbeat audit --server`, against a real llama-server and against local mocks of vLLM."""

import base64
import json
import os
import shutil
import socket
import subprocess
import threading
import time
import traceback
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
import urllib3
from language_runs import serving

import offbeat
from offbeat.language import servers
from offbeat.language.config import ProbeConfig
from offbeat.language.probing import RepetitionTest

KEY = "k3y-of-the-test"
SMALL = {"max_new_tokens": 32, "sequences": 24}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def write_gguf(folder, path):
    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    config, writer = network.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", "<0x0A>", *(f"t{n}" for n in range(4, config.vocab_size))])
    writer.add_token_scores([0.0] * config.vocab_size)
    writer.add_token_types([2, 3, 3, 6] + [1] * (config.vocab_size - 4))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, values in network.state_dict().items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers halves
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def llama_server(model_folder, tmp_path_factory):
    """It wants a key, and by default it penalises and truncates, which the audit has to switch off."""
    installed = Path(__file__).parents[2] / ".tools" / "llama" / "bin"
    program = shutil.which("llama-server", path=installed) or shutil.which("llama-server")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs llama-server, which .ci/run installs")
    file, port = tmp_path_factory.mktemp("gguf") / "model.gguf", free_port()
    write_gguf(model_folder("llama"), file)
    flags = f"--host 127.0.0.1 --port {port} --offline -t 1 -np 1 -ctk f32 -ctv f32 -fa off".split()
    flags += f"--api-key {KEY} --repeat-penalty 3 --typical 0.5 --xtc-probability 1 --dynatemp-range 0.9".split()
    with subprocess.Popen([program, "-m", file, *flags], stderr=subprocess.DEVNULL) as process:
        try:
            retries = urllib3.Retry(300, backoff_factor=0.05, backoff_max=0.2, status_forcelist=[503])
            urllib3.request("GET", f"http://127.0.0.1:{port}/health", retries=retries)
            yield {"server": f"http://127.0.0.1:{port}", "model": model_folder("llama"), **SMALL}
        finally:
            process.kill()


@pytest.fixture
def llama(llama_server, monkeypatch):
    monkeypatch.setenv("OFFBEAT_API_KEY", KEY)
    return llama_server


def test_a_real_llama_server_matches_and_samples_as_it_reports(llama, cli):
    result = cli(
        "audit", "--server", llama["server"], "--model", llama["model"], "--strict", "--json", "--out", "a.html"
    )
    audit = json.loads(result.out)
    assert (result.status, audit["cause"], audit["details"]["samples_as_reported"]) == (0, "match", True)
    assert audit["tokens"] > 500
    assert KEY not in result.out + result.err + Path("a.html").read_text()


@pytest.mark.parametrize(("key", "message"), [("", "wants an API key"), ("wr0ng", "refuses the API key")])
@pytest.mark.parametrize("api", [None, "llama"])
def test_a_missing_or_wrong_key_is_named(llama, monkeypatch, key, message, api):
    monkeypatch.setenv("OFFBEAT_API_KEY", key)
    with pytest.raises(offbeat.InputError, match=f"answered 401: it {message}.*OFFBEAT_API_KEY") as caught:
        offbeat.audit(**llama, api=api)
    assert "wr0ng" not in str(caught.value)


@pytest.mark.parametrize(
    "fields",
    [
        {"repeat_penalty": 5.0},
        {"presence_penalty": 5.0},
        {"frequency_penalty": 5.0},
        {"dry_multiplier": 10.0, "dry_allowed_length": 0},
        {"typical_p": 0.2},
        {"xtc_probability": 1.0, "xtc_threshold": 0.01},
        {"top_n_sigma": 1.0},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_every_sampler_in_the_request_changes_what_is_drawn(llama, fields):
    def draws(request):
        server = servers.Server(ProbeConfig(server=llama["server"], request=request, max_new_tokens=64))
        return [[token.id for token in server.complete([5, 6, 5, 6, 5], seed)] for seed in range(4)]

    assert draws({}) == draws({}) != draws(fields)


@pytest.mark.parametrize("penalty", [-3.0, 3.0])
def test_a_penalty_that_the_reported_probabilities_leave_out_is_found(llama, penalty):
    assert offbeat.audit(**llama, request={"presence_penalty": penalty}).cause == "misreported"


def test_repeats_are_counted_against_their_reported_probabilities():
    repetition_test = RepetitionTest()
    top_logprobs = {1: np.log(0.5), 2: np.log(0.25)}
    for _ in range(100):
        repetition_test.add(
            [1], [servers.SampledToken(2, top_logprobs[2], top_logprobs), servers.SampledToken(3, -3.0, top_logprobs)]
        )
    p_value, finding = next(repetition_test.results())
    assert "repeats a token 0 times, where its reported probabilities give 125" in finding  # 0.5, and then 0.75
    assert p_value >= (0.5 * 0.25) ** 100  # the exact chance of no repeat
    assert p_value < 1e-30


def test_its_raw_log_probabilities_ignore_the_temperature_and_its_final_ones_do_not(llama):
    raw = offbeat.audit(**llama, temperature=0.6)
    assert (raw.cause, raw.details["samples_as_reported"]) == ("temperature", False)
    final = offbeat.audit(**llama, temperature=0.6, request={"post_sampling_probs": True})
    assert (final.cause, final.details["samples_as_reported"]) == ("match", True)


@pytest.mark.parametrize("fields", [{"top_k": 20}, {"top_p": 0.96}])
def test_truncation_that_paired_log_probabilities_cannot_show_is_found(llama, fields):
    audit = offbeat.audit(**llama, request=fields)
    assert (audit.cause, audit.is_bug) == ("misreported", True)
    assert audit.estimates["k3"].value < 1e-8


def test_another_model_or_no_log_probabilities_is_named(llama, model_folder):
    assert "unrelated" in offbeat.audit(**llama | {"model": model_folder("gpt2")}).summary
    with pytest.raises(offbeat.InputError, match="without log-probabilities"):
        offbeat.audit(**llama, request={"n_probs": 0})


def test_entries_that_are_missing_in_mid_character_are_matched_by_id():
    entries = [{"id": token, "logprob": -token} for token in (5, 7, 5)]
    tokens = servers.parse_llama_response({"tokens": [5, 6, 7, 6, 5], "completion_probabilities": entries})
    assert [token.logp for token in tokens] == [-5, None, -7, None, -5]


def test_vllms_contract_as_its_documentation_gives_it(model_folder):
    network = transformers.AutoModelForCausalLM.from_pretrained(model_folder("gpt2"))
    busy = [503, 503]

    @torch.no_grad()
    def answer(path, body):
        if path != "/v1/completions":
            return (200, {"data": [{"id": "served"}]}) if path == "/v1/models" else (404, {})
        if busy:
            return busy.pop(), {}
        assert (body["model"], body["top_k"], body["top_p"], body["return_token_ids"]) == ("served", 0, 1, True)
        rng, ids, logprobs, tops = np.random.default_rng(body["seed"]), [], [], []
        for _ in range(body["max_tokens"]):
            logp = network(torch.tensor([body["prompt"] + ids])).logits[0, -1].double().log_softmax(dim=0)
            ids.append(int(rng.choice(len(logp), p=logp.exp().numpy())))
            logprobs.append(logp[ids[-1]].item())
            tops.append({f"token_id:{n}": logp[n].item() for n in [ids[-1], *logp.topk(20).indices.tolist()]})
        return 200, {"choices": [{"token_ids": ids, "logprobs": {"token_logprobs": logprobs, "top_logprobs": tops}}]}

    with serving(answer) as url:
        audit = offbeat.audit(server=f"{url}/v1", model=model_folder("gpt2"), sequences=12, max_new_tokens=16)
    assert (audit.cause, audit.tokens, audit.details["samples_as_reported"]) == ("match", 192, True)


def test_a_refused_connection_and_a_silent_server_are_named(model_folder):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(offbeat.InputError, match="connection was refused"):
            offbeat.audit(server=f"127.0.0.1:{closed.getsockname()[1]}", model="any")
    calls = []
    with (
        serving(lambda path, _: calls.append(path) or time.sleep(1) or (200, {})) as url,
        pytest.raises(offbeat.RunError, match="timed out"),
    ):
        offbeat.audit(server=url, model="any", timeout=0.3)
    assert calls == ["/props"] * 3


def fixed_vllm(path, body):
    """Every completion is the same 60 tokens. The second has a NaN, and the third a null, as its log-probability."""
    if path != "/v1/completions":
        return (200, {"data": [{"id": "served"}]}) if path == "/v1/models" else (404, {})
    logprobs = [-1.0, float("nan"), None] + [-2.0] * 57
    tops = [{"token_id:5": logprob} for logprob in logprobs]
    return 200, {"choices": [{"token_ids": [5] * 60, "logprobs": {"token_logprobs": logprobs, "top_logprobs": tops}}]}


def test_requests_overlap_up_to_the_bound_and_keep_their_order():
    three_at_once, in_flight, most = threading.Barrier(3, timeout=20), [], []

    def answer(_, body):
        in_flight.append(body)
        most.append(len(in_flight))
        three_at_once.wait()
        in_flight.remove(body)
        return 200, {"choices": [{"token_ids": [body["seed"]], "logprobs": {"token_logprobs": [-1.0]}}]}

    with serving(answer) as url:
        server = servers.Server(ProbeConfig(server=url, api="vllm", served_model="any", concurrency=3))
        assert [completion[0].id for completion in server.complete_all([[1]] * 9, range(9))] == [*range(9)]
    assert max(most) == 3


@pytest.mark.parametrize(("written", "password"), [("s3cret", "s3cret"), ("s3c%2Fr@et", "s3c/r@et")])
def test_a_urls_password_is_sent_as_basic_authentication_and_never_shown(model_folder, cli, written, password):
    sent = []
    with serving(fixed_vllm, sent) as url:
        flags = ["--server", url.replace("://", f"://me:{written}@"), "--model", model_folder("gpt2"), "--sequences", 3]
        runs = [cli("audit", *flags, "--out", "a.html"), cli("audit", *flags, "--json")]
    assert set(sent) == {f"Basic {base64.b64encode(f'me:{password}'.encode()).decode()}"}
    assert [result.status for result in runs] == [0, 0]
    assert json.loads(runs[1].out)["source"] == url
    assert "s3c" not in "".join(result.out + result.err for result in runs) + Path("a.html").read_text()


@pytest.mark.parametrize("status", [200, 400, 401, 403, 500])
def test_a_server_that_quotes_the_secrets_does_not_get_them_shown(model_folder, status):
    password, token, sent = "s3cret", "t0ken", []
    with serving(lambda _, body: (status, [password, sent[-1], body["api_key"]]), sent) as url:
        common = {"model": model_folder("gpt2"), "api": "llama", "sequences": 1, "request": {"api_key": token}}
        with pytest.raises((offbeat.InputError, offbeat.RunError)) as caught:
            offbeat.audit(server=url.replace("://", f"://me:{password}@"), **common)
    shown = "".join(traceback.format_exception(caught.value))
    assert url in shown
    assert not any(secret in shown for secret in (password, token, sent[-1].split()[1]))


@pytest.mark.parametrize(
    "url",
    [
        "ftp://me:s3cret@127.0.0.1",
        "http://me:s3cret@",
        "http://me:s3cret",
        "http://me:s3c/ret@127.0.0.1",
        "http://me:1#s3cret@127.0.0.1",
        "me:s3cret@127.0.0.1:port",
        "http://127.0.0.1/?api_key=s3cret",
    ],
)
def test_a_malformed_url_is_refused_without_its_secret(url):
    with pytest.raises(offbeat.InputError, match="--server") as caught:
        offbeat.audit(server=url, model="any")
    assert "s3c" not in "".join(traceback.format_exception(caught.value))


def test_a_key_that_no_header_can_hold_is_refused_unseen(monkeypatch):
    monkeypatch.setenv("OFFBEAT_API_KEY", "s3c\nret")
    with serving(fixed_vllm) as url, pytest.raises(offbeat.InputError, match=r"^OFFBEAT_API_KEY has a line break"):
        offbeat.audit(server=url, model="any")
