"""The samplers beside transformers' `generate`, and a whole GRPO step beside TRL's GRPOTrainer."""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import HERE, measure, metrics, offbeat, peer_python, print_machine, print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ("tides", "volcanoes", "bread", "bicycles", "glaciers", "bees", "lighthouses", "chess")
GROUP_SIZE = 8
NEW_TOKENS = 32
REPEATS = 3


def chat(topic: str) -> list[dict[str, str]]:
    request = f"Write a paragraph about {topic} for a curious ten-year-old, with one surprising fact and one example."
    return [{"role": "user", "content": request}]


def characters(completions: list[Any], **_: Any) -> list[float]:
    """A reward that differs within every group, so that no backward pass is skipped."""
    return [float(len(completion[0]["content"])) for completion in completions]


def sampling(precisions: list[str]) -> Iterator[list[str]]:
    """Each sampler's tokens per second. No sequence may stop early, and int8 is calibrated on other prompts."""
    import torch

    from offbeat.language.causal_lm import CausalLM, pad
    from offbeat.language.generation import Completion, SamplingParams, generate, sample
    from offbeat.language.linear import calibrate
    from offbeat.language.local_engine import LocalEngine
    from offbeat.language.logprobs import compute_logprobs
    from offbeat.language.models import ModelSpec, load_model
    from offbeat.language.prompts import encode_prompt

    model = load_model(ModelSpec(MODEL, lora_rank=16), "cpu")
    model_without_lora = load_model(ModelSpec(MODEL), "cpu")
    rng = np.random.default_rng(0)
    prompts = [encode_prompt(model, chat(topic), NEW_TOKENS) for topic in TOPICS[:4]]
    repeated_prompts = [prompt for prompt in prompts for _ in range(GROUP_SIZE)]

    calibration_prompts = [encode_prompt(model, chat(topic), NEW_TOKENS) for topic in TOPICS[4:]]
    pairs = zip(calibration_prompts, generate(model, calibration_prompts, 16, SamplingParams(), rng), strict=True)
    input_maxima = calibrate(model.network, [[*prompt, *completion.token_ids] for prompt, completion in pairs])

    def run_engine(engine: LocalEngine) -> list[Completion]:
        engine.sync_weights()
        with engine.inference() as decoder:
            return sample(
                decoder,
                repeated_prompts,
                max_new_tokens=NEW_TOKENS,
                stop_token_ids=[],
                sampling=SamplingParams(),
                rng=rng,
            )

    @torch.no_grad()
    def k3_to_float32(completions: list[Completion]) -> float:
        completion_ids = [completion.token_ids for completion in completions]
        logp = compute_logprobs(CausalLM(model.network), repeated_prompts, completion_ids, SamplingParams()).logp
        log_ratio = logp.double().numpy() - np.stack([completion.logp_sampler for completion in completions])
        return np.mean(np.expm1(log_ratio) - log_ratio)

    input_ids, mask = pad(repeated_prompts, model.device, left=True)
    options = {"do_sample": True, "top_k": 0, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    samplers: dict[str, Callable[[], Any]] = {
        "generate": partial(model_without_lora.network.generate, input_ids, attention_mask=mask, **options)
    }
    for precision in precisions:
        samplers[precision] = partial(run_engine, LocalEngine(model.network, precision, 7, input_maxima))

    speeds, outputs = {name: [] for name in samplers}, {}
    for _ in range(REPEATS):
        for name, sampler in samplers.items():
            start = time.perf_counter()
            outputs[name] = sampler()
            speeds[name].append(len(repeated_prompts) * NEW_TOKENS / (time.perf_counter() - start))

    for name, output in outputs.items():
        speed = statistics.median(speeds[name])
        k3 = "" if name == "generate" else f"{k3_to_float32(output):.2g}"
        yield [name, f"{speed:.0f}", f"{speed / statistics.median(speeds['generate']):.1f}x", k3]


def steps() -> Iterator[list[str]]:
    """Each trainer's seconds per GRPO step: the median of four steps, after the first."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "prompts.jsonl")
        file.write_text("".join(json.dumps({"prompt": chat(topic)}) + "\n" for topic in TOPICS))
        job = {
            "prompts": str(file),
            "batch_prompts": 2,
            "group_size": GROUP_SIZE,
            "max_new_tokens": 16,
            "steps": 5,
            "learning_rate": 1e-5,
        }

        trl = measure([peer_python("trl"), HERE / "peers" / "trl_grpo.py", json.dumps(job | {"model": MODEL})])
        trl_seconds = np.median(np.diff(trl.output["ends"]))
        yield ["TRL", f"{trl_seconds:.1f}", "1.0x", f"{trl.peak_megabytes:,.0f}"]

        for precision in ("fp32", "int8"):
            out = Path(scratch, precision)
            process = offbeat(
                "tune", MODEL, reward=f"{__file__}:characters", sampler=precision, validation=0, out=out, **job
            )
            seconds = np.median(np.diff([row["seconds"] for row in metrics(out)]))
            speedup = trl_seconds / seconds
            yield [f"offbeat, `{precision}`", f"{seconds:.1f}", f"{speedup:.1f}x", f"{process.peak_megabytes:,.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["steps", "sampling"], metavar="steps|sampling")
    parser.add_argument("--samplers", default="fp32,int8,bf16")
    arguments = parser.parse_args()
    print_machine()
    if "steps" in arguments.parts:  # first, since a child's peak memory starts from its parent's
        print_table(["Trainer", "Seconds a step", "Times faster", "Peak MB"], steps())
    if "sampling" in arguments.parts:
        print_table(["Sampler", "Tokens/s", "Over generate", "k3 to float32"], sampling(arguments.samplers.split(",")))
