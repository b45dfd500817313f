"""On a GPU: a GRPO step beside TRL's in bfloat16, and the memory that a 7B model needs with LoRA.

The models have the shapes of Qwen2.5's, with random weights, so every completion runs to its full length.
`--device cpu --toy` tries the script out.
"""

import argparse
import json
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from harness import HERE, measure, metrics, peer_python, print_machine, print_table

_SIZE_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "0.5B": dict(zip(_SIZE_NAMES, (896, 4864, 24, 14, 2), strict=True), vocab_size=151_936, tie_word_embeddings=True),
    "7B": dict(zip(_SIZE_NAMES, (3584, 18944, 28, 28, 4), strict=True), vocab_size=152_064),
}
JOB = {"batch_prompts": 8, "group_size": 8, "max_new_tokens": 128, "steps": 6, "learning_rate": 1e-5}
PROMPT_TOKENS = 64


def id_sums(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that differs within every group, so that no backward pass is skipped."""
    return [float(sum(ids)) for ids in completion_ids]


def run_job(job: dict[str, Any]) -> None:
    """Train in this process, and print what `peers/trl_grpo.py` does."""
    import torch

    import offbeat

    with tempfile.TemporaryDirectory() as out:
        offbeat.tune(**job, reward=id_sums, precision="bf16", validation=0, checkpoint_seconds=3600, out=out)
        ends = [row["seconds"] for row in metrics(out)]
    print(json.dumps({"ends": ends, "gpu_bytes": torch.cuda.max_memory_reserved() if job["device"] != "cpu" else 0}))


def result_rows(folder: Path, arguments: argparse.Namespace) -> Iterator[list[str]]:
    from tiny_models import save_model

    rng, prompts = random.Random(0), folder / "prompts.jsonl"
    texts = ("".join(rng.choices("abcdefgh ", k=PROMPT_TOKENS)) for _ in range(64))
    prompts.write_text("".join(json.dumps({"prompt": [{"role": "user", "content": x}]}) + "\n" for x in texts))
    commands = {"offbeat": [sys.executable, __file__, "--job"]}
    peer = {"TRL": [arguments.peer_python or peer_python("trl"), HERE / "peers" / "trl_grpo.py"]}

    for name in arguments.shapes:
        shape = {"vocab_size": 128} if arguments.toy else SHAPES[name]
        model = save_model(folder / name, "qwen2", max_position_embeddings=512, initializer_range=0.02, **shape)
        job = JOB | {"model": str(model), "prompts": str(prompts), "device": arguments.device}
        job |= {"max_new_tokens": 4, "steps": 3} if arguments.toy else {}
        for trainer, command in (commands if name == "7B" else peer | commands).items():
            output = measure([*command, json.dumps(job)], env={"HF_HUB_DISABLE_TELEMETRY": "1"}).output
            yield [name, trainer, f"{np.median(np.diff(output['ends'])):.2f}", f"{output['gpu_bytes'] / 1e9:.1f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), metavar="|".join(SHAPES))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--toy", action="store_true", help="use a tiny model and short completions")
    parser.add_argument("--peer-python", help="an interpreter that has TRL, in place of an environment of its own")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.job:
        run_job(given.job)
    else:
        print_machine()
        with tempfile.TemporaryDirectory() as scratch:
            print_table(["Shape", "Trainer", "Seconds a step", "Peak GB on the GPU"], result_rows(Path(scratch), given))
