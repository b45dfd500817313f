"""Real language models for `planted_rollouts.py`, each beside sound samplers that differ from it numerically."""

import copy
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from planted_rollouts import NextLogits, to_bfloat16
from real_banks import PROMPTS
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache
from transformers.pytorch_utils import Conv1D

PROMPT_TOKENS = 6
_UPDATE_SIZE = 0.004  # of each weight matrix's standard deviation
_REROUTED_FRACTION = 0.02


class RealModel:
    """A `planted_rollouts.Model` from the Hugging Face Hub."""

    def __init__(self, name: str) -> None:
        tokenizer = AutoTokenizer.from_pretrained(name)
        self._network = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False)
        self._prompts = np.array(
            [ids[:PROMPT_TOKENS] for ids in tokenizer([f"{x} The first" for x in PROMPTS]).input_ids]
        )
        self._variant = cache(self._make_variant)
        self.counts = np.ones(self._network.config.vocab_size, np.float32)
        self.common_tokens = [tokenizer.encode(text)[0] for text in (" the", ",", ".", " and", " of", " to")]
        self.end_token = tokenizer.eos_token_id

    def start(self, noise: str, updates_behind: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, NextLogits]:
        torch.manual_seed(int(rng.integers(2**31)))
        prompts = self._prompts[rng.integers(len(self._prompts), size=len(updates_behind))]
        base = _decoder(self._network, prompts)
        noisy = None if noise == "bfloat16 head" else _decoder(self._variant(noise), prompts)
        updated = _decoder(self._variant("updated"), prompts) if updates_behind.any() else None

        def next_logits(tokens: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
            train = sampler = base(tokens)
            if noisy is not None:
                sampler = noisy(tokens)
            if updated is not None:  # to first order, each update changes the logits alike
                train = train + updates_behind[:, None].astype(np.float32) * (updated(tokens) - train)
            # GPT-2's logits lie near -100, where bfloat16 is far coarser than for today's models.
            offset = np.minimum(sampler.max(axis=1, keepdims=True) - 20, 0) * (sampler.max(axis=1, keepdims=True) < 0)
            return train, to_bfloat16(sampler - offset) + offset

        return prompts, next_logits

    def _make_variant(self, name: str) -> torch.nn.Module:
        network = copy.deepcopy(self._network)
        layers = [
            x for key, x in network.named_modules() if isinstance(x, torch.nn.Linear | Conv1D) and "head" not in key
        ]
        for layer in layers:
            if name == "updated":
                layer.weight += _UPDATE_SIZE * layer.weight.std() * torch.randn_like(layer.weight)
                continue
            layer.weight.copy_(_to_fp8(layer.weight) if name == "fp8" else layer.weight.bfloat16())
            layer.register_forward_hook(lambda _layer, _inputs, output: output.bfloat16().float())
        if name == "expert routing":  # now and then, a token's MLP gives another token's output in one layer
            mlps = [module for key, module in network.named_modules() if key.endswith(".mlp")]
            mlps[len(mlps) * 2 // 3].register_forward_hook(
                lambda _mlp, _inputs, y: torch.where(torch.rand(*y.shape[:2], 1) < _REROUTED_FRACTION, y.roll(1, 0), y)
            )
        return network


def _to_fp8(weight: torch.Tensor) -> torch.Tensor:
    scale = weight.abs().max() / torch.finfo(torch.float8_e4m3fn).max
    return (weight / scale).to(torch.float8_e4m3fn).float() * scale


def _decoder(network: torch.nn.Module, prompts: np.ndarray) -> Callable[[np.ndarray | None], np.ndarray]:
    """From each row's latest token, or None at first, to the next logits. Past its positions, it starts again."""
    history, kv_cache = torch.tensor(prompts), DynamicCache()

    def next_logits(tokens: np.ndarray | None) -> np.ndarray:
        nonlocal history, kv_cache
        ids = history if tokens is None else torch.tensor(tokens)[:, None]
        history = history if tokens is None else torch.cat([history, ids], dim=1)
        if kv_cache.get_seq_length() >= network.config.max_position_embeddings:
            ids, kv_cache = history[:, -64:], DynamicCache()
        return network(ids, cache=kv_cache, logits_to_keep=1).logits[:, -1].numpy()

    return next_logits
