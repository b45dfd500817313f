"""Banks of next-token distributions from real language models, each with bug-free samplers that differ numerically."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from harness import HERE
from planted import LogitBank
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

PROMPTS = (
    "The best way to learn a new language is",
    "def fibonacci(n):",
    "In 1969, after years of preparation,",
    "What is 17 times 4? Work it out step by step.",
    "List the days of the week: Monday, Tuesday,",
    "Write a short story about a lighthouse.",
    "Scientists have discovered that",
    "Explain why the sky is blue.",
)
SAMPLES_PER_PROMPT, NEW_TOKENS = 4, 64
EXACT_ENTRIES, TAIL_ENTRIES = 256, 256


def real_bank(name: str) -> LogitBank:
    """The bank of a model on the Hub. It is built once, and then read from a cache."""
    path = HERE / ".peers" / f"{name.replace('/', '-')}.npz"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        partial_path = path.with_suffix(".partial.npz")  # an interrupted build must not leave half a bank
        np.savez(partial_path, **_build_bank(name))
        partial_path.replace(path)
    arrays = dict(np.load(path))
    return LogitBank(arrays.pop("logits"), arrays.pop("counts"), arrays)


def _build_bank(name: str) -> dict[str, Any]:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    sequences = _sample_sequences(model, tokenizer)

    # Keep the likeliest tokens exactly, and the middle token of each of the tail's geometrically wider bins.
    edges = np.geomspace(EXACT_ENTRIES, model.config.vocab_size, TAIL_ENTRIES + 1).round().astype(int)
    edges = np.concatenate([np.arange(EXACT_ENTRIES), edges])
    ranks = torch.tensor((edges[:-1] + edges[1:]) // 2)
    logits = [_logits(model, ids) for ids in sequences]
    entries = [rows.argsort(dim=1, descending=True)[:, ranks] for rows in logits]

    def gather_entries(all_logits: Any) -> np.ndarray:
        return torch.cat([rows.gather(1, indices) for rows, indices in zip(all_logits, entries, strict=True)]).numpy()

    sampler_logits = {
        variant: gather_entries(_logits(sampler, ids) for ids in sequences)
        for variant, sampler in _sampler_variants(model, sequences)
    }
    sampler_logits["bfloat16"] = gather_entries(
        (rows - rows.mean(dim=1, keepdim=True)).bfloat16().float() for rows in logits
    )
    return {"logits": gather_entries(logits), "counts": np.diff(edges).astype(float), **sampler_logits}


def _sample_sequences(model: Any, tokenizer: Any) -> list[torch.Tensor]:
    """For each prompt, (samples, length) token ids: the prompt, followed by each sampled completion."""
    prompts = list(PROMPTS)
    if tokenizer.chat_template:
        turns = [[{"role": "user", "content": prompt}] for prompt in prompts]
        prompts = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "num_return_sequences": SAMPLES_PER_PROMPT}
    ids = model.generate(**inputs, do_sample=True, top_k=0, top_p=1.0, temperature=0.9, pad_token_id=0, **lengths)
    paddings = (inputs.attention_mask == 0).sum(dim=1)
    return [group[:, padding:] for group, padding in zip(ids.split(SAMPLES_PER_PROMPT), paddings, strict=True)]


@torch.no_grad()
def _logits(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return model(ids[:, :-1], logits_to_keep=NEW_TOKENS).logits.flatten(0, 1).float()


def _sampler_variants(model: Any, sequences: list[torch.Tensor]) -> Iterator[tuple[str, Any]]:
    """Copies of the model that differ from it as a sampler may: in kernels, in precision, or by stale weights."""
    other_kernel = copy.deepcopy(model)
    other_kernel.set_attn_implementation("eager")
    yield "float32", other_kernel
    yield "bfloat16 model", _to_bfloat16(model)
    yield "int8 weights", _map_weights(model, lambda weight: _quantise(weight, 127))
    yield "int5 weights", _map_weights(model, lambda weight: _quantise(weight, 15))
    yield (
        "perturbed weights",
        _map_weights(model, lambda weight: weight + 0.03 * weight.std() * torch.randn_like(weight)),
    )

    # Stale weights: a policy gradient with random rewards moves a copy away.
    stale = copy.deepcopy(model)
    optimiser = torch.optim.Adam(stale.parameters(), lr=1e-5)
    for step, ids in enumerate(sequences[:6], start=1):
        logits = stale(ids[:, :-1], logits_to_keep=NEW_TOKENS).logits
        logp = logits.log_softmax(2).gather(2, ids[:, -NEW_TOKENS:, None])
        rewards = torch.randn(len(ids))
        optimiser.zero_grad()
        (-(rewards - rewards.mean()) @ logp.sum(dim=(1, 2))).backward()
        optimiser.step()
        if step in (1, 6):
            yield f"{step} updates apart", stale


def _to_bfloat16(model: Any) -> Any:
    converted = copy.deepcopy(model).bfloat16()
    for module in converted.modules():
        if isinstance(module, Conv1D):  # GPT-2's layout misses the fast bfloat16 product on most CPUs
            module.weight.data = module.weight.data.T.contiguous().T
    return converted


def _map_weights(model: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A copy of the model with `change` applied to each matrix of its attention and MLP layers."""
    changed = copy.deepcopy(model)
    for name, weight in changed.named_parameters():
        if weight.ndim == 2 and ("attn" in name or "mlp" in name):
            weight.data = change(weight.data)
    return changed


def _quantise(weight: torch.Tensor, levels: int) -> torch.Tensor:
    """Round symmetrically to `levels` steps on each side of 0, with a scale for each group of 32 weights."""
    groups = weight.reshape(-1, 32)
    scale = groups.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / levels
    return ((groups / scale).round() * scale).reshape(weight.shape)
