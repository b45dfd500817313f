"""`tune --server` against a real vLLM, which it starts and stops. Run it with no route out, as `sealed.py` does.

`--python` is an interpreter that has vLLM. The model is tiny, so the server may run on a CPU.
"""

import argparse
import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import urllib3
from harness import metrics, print_table
from tiny_models import save_model

import offbeat

URL = "http://127.0.0.1:8123"
_ENVIRONMENT = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_HOST_IP": "127.0.0.1"}
_ENVIRONMENT |= dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1")
PROMPTS = [f"{n:05b}".replace("0", "c").replace("1", "d") + letter for n in range(32) for letter in "ab"]


def repeats_last_letter(prompts: list[str], completions: list[str]) -> list[float]:
    return [text.count(prompt[-1]) / 3 for prompt, text in zip(prompts, completions, strict=True)]


@contextlib.contextmanager
def serving(python: str, model: Path) -> Iterator[subprocess.Popen]:
    flags = "--host 127.0.0.1 --port 8123 --dtype bfloat16 --max-model-len 64 --enforce-eager --enable-lora"
    command = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", model, *flags.split()]
    with model.with_suffix(".log").open("a") as log:
        command += ["--logprobs-mode", "processed_logprobs"]
        with subprocess.Popen(command, env=os.environ | _ENVIRONMENT, stdout=log, stderr=log) as server:
            try:
                while not is_ready():
                    if server.poll() is not None:
                        raise RuntimeError(f"vLLM exited:\n{Path(log.name).read_text()[-3000:]}")
                    time.sleep(1)
                yield server
            finally:
                server.terminate()


def is_ready() -> bool:
    with contextlib.suppress(urllib3.exceptions.HTTPError):
        return urllib3.request("GET", f"{URL}/health", retries=False).status == 200
    return False


def result_rows(python: str, folder: Path) -> Iterator[list[Any]]:
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "initializer_range": 0.1}
    model = save_model(folder / "model", "llama", "abcdefghijklm", **sizes)
    settings = {"prompts": PROMPTS, "reward": repeats_last_letter, "server": URL, "progress": False, "steps": 30}
    settings |= {"max_new_tokens": 3, "temperature": 2, "learning_rate": 1e-3, "retry_seconds": 2}

    def row(name: str, run: Path) -> list[Any]:
        rewards = [f"{row['eval_return']:.2f}" for row in metrics(run) if "eval_return" in row]
        k3 = np.median([row["mismatch_k3"] for row in metrics(run)[1:]])
        return [name, metrics(run)[-1]["steps"], rewards[0], rewards[-1], f"{k3:.2g}", offbeat.audit(run).cause]

    with serving(python, model) as server:
        for lag in (0, 2):
            yield row(f"lag {lag}", offbeat.tune(model, lag=lag, out=folder / f"lag-{lag}", **settings).run)

        def stop_server(metrics: dict[str, Any]) -> None:
            if metrics["steps"] == 10:
                server.terminate()
                server.wait()

        with contextlib.suppress(offbeat.RunError):
            offbeat.tune(model, out=folder / "stopped", callback=stop_server, **settings)
        yield row("the server stops at step 10", folder / "stopped")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True)
    with tempfile.TemporaryDirectory() as scratch:
        rows = result_rows(parser.parse_args().python, Path(scratch))
        print_table(["Run", "Steps", "Held-out reward before", "After", "Median k3", "Audit"], rows)
