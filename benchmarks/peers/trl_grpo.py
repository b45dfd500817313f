"""Seconds a step of TRL's GRPOTrainer, as one JSON object.

On a CPU it runs in float32 without gradient checkpointing, and on a GPU in bfloat16 with it, as by default.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

job = json.loads(sys.argv[1])
ends = []
is_on_gpu = job.get("device", "cpu") != "cpu"


class Clock(TrainerCallback):
    def on_step_end(self, *_, **__):
        ends.append(time.perf_counter())


def characters(completions, **_):
    return [float(len(completion[0]["content"])) for completion in completions]


with tempfile.TemporaryDirectory() as out:
    config = GRPOConfig(
        out,
        use_cpu=not is_on_gpu,
        bf16=is_on_gpu,
        gradient_checkpointing=is_on_gpu,
        model_init_kwargs={"dtype": "bfloat16" if is_on_gpu else "float32"},
        per_device_train_batch_size=job["batch_prompts"] * job["group_size"],
        num_generations=job["group_size"],
        max_completion_length=job["max_new_tokens"],
        max_steps=job["steps"],
        learning_rate=job["learning_rate"],
        save_strategy="no",
        report_to="none",
    )
    rows = Dataset.from_list([json.loads(line) for line in Path(job["prompts"]).read_text().splitlines()])
    lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    GRPOTrainer(job["model"], characters, config, rows, peft_config=lora, callbacks=[Clock()]).train()
print(json.dumps({"ends": ends, "gpu_bytes": torch.cuda.max_memory_reserved() if is_on_gpu else 0}))
