"""The share of a step of TRL's GRPOTrainer that `audit_trl` takes, timed inside its own functions in the same run."""

import argparse
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from datasets import Dataset
from harness import print_machine, print_table
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer
from tuning_speed import MODEL, TOPICS, characters, chat

from offbeat.integrations import trl as hook

PARTS = {
    "the sampler's log-probabilities": (hook._TokenScorer, "__call__"),
    "recording": (hook._Hook, "_record"),
    "metrics and diagnosis": (hook._Hook, "on_step_end"),
}
seconds: Counter[str] = Counter()


def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = function(*args, **kwargs)
        seconds[name] += time.perf_counter() - start
        return result

    return wrapper


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4)
    arguments = parser.parse_args()
    for name, (owner, method) in PARTS.items():
        setattr(owner, method, timed(name, getattr(owner, method)))

    with tempfile.TemporaryDirectory() as out:
        precision = {"bf16": False, "gradient_checkpointing": False, "model_init_kwargs": {"dtype": "float32"}}
        config = GRPOConfig(out, use_cpu=True, max_completion_length=64, max_steps=arguments.steps, **precision)
        prompts = Dataset.from_dict({"prompt": [chat(topic) for topic in TOPICS]})
        trainer = GRPOTrainer(MODEL, characters, config, prompts, peft_config=LoraConfig(task_type="CAUSAL_LM"))
        total = hook.audit_trl(trainer).train().metrics["train_runtime"]
    print_machine()
    rows = [*seconds.items(), ("the whole hook", seconds.total()), ("the whole step", total)]
    print_table(
        ["Part", "Seconds a step", "Share"], ([x, f"{t / arguments.steps:.3f}", f"{t / total:.2%}"] for x, t in rows)
    )
