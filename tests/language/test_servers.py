import contextlib
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
import urllib3

import offbeat
from offbeat.language import servers

SMALL = {"max_new_tokens": 32, "sequences": 24}


def free_port():
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        return own.getsockname()[1]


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
def llama(folder_of, tmp_path_factory):
    installed = Path(__file__).parents[2] / ".tools" / "llama" / "bin"
    program = shutil.which("llama-server", path=installed) or shutil.which("llama-server")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs llama-server, which .ci/run installs")
    file, port = tmp_path_factory.mktemp("gguf") / "model.gguf", free_port()
    write_gguf(folder_of("llama"), file)
    flags = f"--host 127.0.0.1 --port {port} --offline -t 1 -np 1 -ctk f32 -ctv f32 -fa off".split()
    with subprocess.Popen([program, "-m", file, *flags], stderr=subprocess.DEVNULL) as process:
        try:
            patience = urllib3.Retry(300, backoff_factor=0.05, backoff_max=0.2, status_forcelist=[503])
            urllib3.request("GET", f"http://127.0.0.1:{port}/health", retries=patience)
            yield {"server": f"http://127.0.0.1:{port}", "model": folder_of("llama"), **SMALL}
        finally:
            process.kill()


def test_a_real_llama_server_matches_and_samples_as_it_reports(llama, cli):
    done = cli("audit", "--server", llama["server"], "--model", llama["model"], "--strict", "--json", "--out", "a.html")
    found = json.loads(done.out)
    assert (done.status, found["cause"], found["details"]["samples_as_reported"]) == (0, "match", True)
    assert found["tokens"] > 500


def test_its_raw_log_probabilities_ignore_the_temperature_and_its_final_ones_do_not(llama):
    raw = offbeat.audit(**llama, temperature=0.6)
    assert (raw.cause, raw.details["samples_as_reported"]) == ("temperature", False)
    final = offbeat.audit(**llama, temperature=0.6, request={"post_sampling_probs": True})
    assert (final.cause, final.details["samples_as_reported"]) == ("match", True)


def test_truncation_that_paired_log_probabilities_cannot_show_is_found(llama):
    found = offbeat.audit(**llama, request={"top_k": 20})
    assert (found.cause, found.is_bug) == ("misreported", True)
    assert found.estimates["k3"].value < 1e-8


def test_another_model_or_no_log_probabilities_is_named(llama, folder_of):
    assert "unrelated" in offbeat.audit(**llama | {"model": folder_of("gpt2")}).summary
    with pytest.raises(offbeat.InputError, match="without log-probabilities"):
        offbeat.audit(**llama, request={"n_probs": 0})


def test_entries_that_are_missing_in_mid_character_are_matched_by_id():
    entries = [{"id": own, "logprob": -own} for own in (5, 7, 5)]
    tokens = servers._llama_tokens({"tokens": [5, 6, 7, 6, 5], "completion_probabilities": entries})
    assert [token.logp for token in tokens] == [-5, None, -7, None, -5]


@contextlib.contextmanager
def serving(answer):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, content = answer(self.path, json.loads(body or "null"))
            with contextlib.suppress(OSError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(content).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_vllms_contract_as_its_documentation_gives_it(folder_of):
    network, busy = transformers.AutoModelForCausalLM.from_pretrained(folder_of("gpt2")), [503, 503]

    @torch.no_grad()
    def answer(path, body):
        if path != "/v1/completions":
            return (200, {"data": [{"id": "served"}]}) if path == "/v1/models" else (404, {})
        if busy:
            return busy.pop(), {}
        assert (body["model"], body["top_k"], body["top_p"], body["return_token_ids"]) == ("served", 0, 1, True)
        rng, ids, scores, tops = np.random.default_rng(body["seed"]), [], [], []
        for _ in range(body["max_tokens"]):
            logp = network(torch.tensor([body["prompt"] + ids])).logits[0, -1].double().log_softmax(dim=0)
            ids.append(int(rng.choice(len(logp), p=logp.exp().numpy())))
            scores.append(logp[ids[-1]].item())
            tops.append({f"token_id:{n}": logp[n].item() for n in [ids[-1], *logp.topk(20).indices.tolist()]})
        return 200, {"choices": [{"token_ids": ids, "logprobs": {"token_logprobs": scores, "top_logprobs": tops}}]}

    with serving(answer) as url:
        found = offbeat.audit(server=f"{url}/v1", model=folder_of("gpt2"), sequences=12, max_new_tokens=16)
    assert (found.cause, found.tokens, found.details["samples_as_reported"]) == ("match", 192, True)


def test_a_refused_connection_and_a_silent_server_are_named(folder_of):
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
