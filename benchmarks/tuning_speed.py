"""The samplers beside transformers' `generate`, and a whole tuning step beside TRL's GRPOTrainer."""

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
GROUP, NEW_TOKENS = 8, 32


def chat(topic: str) -> list[dict[str, str]]:
    request = f"Write a paragraph about {topic} for a curious ten-year-old, with one surprising fact and one example."
    return [{"role": "user", "content": request}]


def characters(completions: list[Any], **_: Any) -> list[float]:
    """It differs within every group, so that no backward pass is skipped."""
    return [float(len(own[0]["content"])) for own in completions]


def sampling(precisions: list[str]) -> Iterator[list[str]]:
    """No sequence may stop early, on either side. int8 is calibrated on other prompts."""
    import torch

    from offbeat.language.causal_lm import CausalLM, padded
    from offbeat.language.generation import complete
    from offbeat.language.linear import calibrated
    from offbeat.language.local_engine import LocalEngine
    from offbeat.language.models import Recipe, open_model
    from offbeat.language.records import prompt_ids
    from offbeat.language.sampler import sample
    from offbeat.language.sampling_params import SamplingParams
    from offbeat.language.scoring import score_completions

    model, plain = (open_model(Recipe(MODEL, lora_rank=rank), "cpu") for rank in (16, None))
    prompts, others = ([prompt_ids(model, chat(own), NEW_TOKENS) for own in part] for part in (TOPICS[:4], TOPICS[4:]))
    rng, owners = np.random.default_rng(0), [own for own in prompts for _ in range(GROUP)]
    texts = [[*a, *b.ids] for a, b in zip(others, complete(model, others, 16, SamplingParams(), rng), strict=True)]
    ids, mask = padded(owners, model.device, left=True)

    def own(engine: LocalEngine) -> Any:
        engine.take_weights()
        with engine.running() as reader:
            return sample(reader, prompts, GROUP, NEW_TOKENS, [], SamplingParams(), rng)

    options = {"do_sample": True, "top_k": 0, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    engines: dict[str, Callable[[], Any]] = {
        "generate": partial(plain.network.generate, ids, attention_mask=mask, **options)
    }
    engines |= {
        name: partial(own, LocalEngine(model.network, name, 7, calibrated(model.network, texts))) for name in precisions
    }
    rates, last = {name: [] for name in engines}, {}
    for _ in range(3):
        for name, engine in engines.items():
            start, last[name] = time.perf_counter(), engine()
            rates[name].append(len(owners) * NEW_TOKENS / (time.perf_counter() - start))
    for name, done in last.items():
        rate, k3 = statistics.median(rates[name]), ""
        if name != "generate":
            with torch.no_grad():
                logp = (
                    score_completions(CausalLM(model.network), owners, [it.ids for it in done], SamplingParams())
                    .logp.double()
                    .numpy()
                )
            gap = logp - np.stack([it.logp_sampler for it in done])
            k3 = f"{np.mean(np.expm1(gap) - gap):.2g}"
        yield [name, f"{rate:.0f}", f"{rate / statistics.median(rates['generate']):.1f}x", k3]


def steps() -> Iterator[list[str]]:
    """The median of four steps, after the first."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "prompts.jsonl")
        file.write_text("".join(json.dumps({"prompt": chat(topic)}) + "\n" for topic in TOPICS))
        job = {"prompts": str(file), "batch_prompts": 2, "group_size": GROUP, "max_new_tokens": 16, "steps": 5}
        job["learning_rate"] = 1e-5
        peer = measure([peer_python("trl"), HERE / "peers" / "trl_grpo.py", json.dumps(job | {"model": MODEL})])
        slowest = np.median(np.diff(peer.output["ends"]))
        yield ["TRL", f"{slowest:.1f}", "1.0x", f"{peer.peak_megabytes:,.0f}"]
        for name in ("fp32", "int8"):
            out, reward = Path(scratch, name), f"{__file__}:characters"
            done = offbeat("tune", MODEL, reward=reward, sampler=name, validation=0, out=out, **job)
            seconds = np.median(np.diff([row["seconds"] for row in metrics(out)]))
            yield [f"offbeat, `{name}`", f"{seconds:.1f}", f"{slowest / seconds:.1f}x", f"{done.peak_megabytes:,.0f}"]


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
