"""What the tests of `tune` share."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

from offbeat.grpo.config import GRPOConfig
from offbeat.grpo.defaults import automatic_settings
from offbeat.settings import resolve_config
from offbeat.storage import load_tensors

LETTERS = "abcdu:"
ROWS = [
    {"prompt": f"{n:03b}".replace("0", "c").replace("1", "d") + letter, "letter": letter}
    for n in range(20)
    for letter in "ab"
]
QUICK = {"max_new_tokens": 3, "batch_prompts": 4, "lora_rank": 4, "learning_rate": 0.01, "progress": False}


def echoes(completions, letter):
    return [text.count(wanted) / 3 for text, wanted in zip(completions, letter, strict=True)]


def make_config(**given):
    return resolve_config(GRPOConfig, automatic_settings(given), given, {"model": "tiny"})


def weights(run):
    tensors, _ = load_tensors(Path(run, "policy.safetensors"))
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])


def logged_completions(run):
    return [json.loads(line) for line in Path(run, "completions.jsonl").read_bytes().splitlines()]


@contextlib.contextmanager
def serving(answer, authorisations=None):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if authorisations is not None:
                authorisations.append(self.headers["Authorization"])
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
