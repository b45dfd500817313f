"""Running any causal model in two halves: tokens to the final hidden states, and those to logits.

Logits are the largest tensor by far, so callers make them for a few tokens at a time.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from offbeat.language.architectures import longest_sequence

Ids = Sequence[int]

# These have no attention. They multiply their input by the mask, so it must cover the new tokens alone.
_STATE_SPACE_MODELS = ("mamba", "falcon_mamba", "mamba2")


@dataclass
class Past:
    """What a batch of sequences has read so far."""

    cache: Any
    mask: Tensor
    """(B, L), 0 at padding."""

    def select(self, rows: Tensor) -> None:
        """Keep these rows. One may be named many times, and its gradient is then their sum."""
        if self.cache is None:
            raise NotImplementedError("it returns no cache whose rows can be selected")
        self.cache.reorder_cache(rows)
        self.mask = self.mask[rows]


class CausalLM:
    def __init__(self, network: Any) -> None:
        self.network, self.device = network, network.device
        self._head = network.get_output_embeddings()
        self.positions = longest_sequence(network.config)
        keywords = inspect.signature(network.forward).parameters
        self._cache_keyword = next((name for name in ("cache", "cache_params") if name in keywords), "past_key_values")
        self._is_state_space = network.config.model_type in _STATE_SPACE_MODELS
        self._token = torch.ones(1, 1, dtype=torch.long, device=self.device)
        with torch.no_grad():
            hidden, past = self.start([[1]])
            # Some models scale or cap their logits after the head.
            self._is_plain = torch.equal(self._head(hidden[None])[0], self._through_the_model(hidden))
        kinds = {type(layer).__name__ for layer in getattr(past.cache, "layers", [None])}
        self.has_differentiable_cache = kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"}

    def hidden(self, **inputs: Any) -> Tensor:
        """(B, L, width), with no cache. Without a mask, padding must come last."""
        return self._run(use_cache=False, **inputs)[0]

    def start(self, prompts: Sequence[Ids]) -> tuple[Tensor, Past]:
        """(B, width): each prompt's last hidden state. Positions count from its own first token, not the padding's."""
        ids, mask = padded(prompts, self.device, left=True)
        hidden, cache = self._run(
            input_ids=ids, attention_mask=mask, position_ids=(mask.cumsum(dim=1) - 1).clamp(min=0), use_cache=True
        )
        return hidden[:, -1], Past(cache, mask)

    def extend(self, past: Past, ids: Tensor, mask: Tensor) -> Tensor:
        """(B, T, width), after reading `ids`, which `past` then includes."""
        past.mask = torch.cat([past.mask, mask], dim=1)
        positions = past.mask.cumsum(dim=1)[:, -ids.shape[1] :] - 1
        inputs = {"input_ids": ids, "attention_mask": mask if self._is_state_space else past.mask}
        inputs |= {"position_ids": positions, self._cache_keyword: past.cache}
        hidden, past.cache = self._run(**inputs, use_cache=True)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """(n, width) to (n, vocabulary), in float32."""
        return (self._head(hidden) if self._is_plain else self._through_the_model(hidden)).float()

    def first_logits(self, prompts: Sequence[Ids]) -> tuple[Tensor, Past]:
        hidden, past = self.start(prompts)
        return self.logits(hidden), past

    def next_logits(self, past: Past, tokens: Tensor) -> Tensor:
        return self.logits(self.extend(past, tokens[:, None], torch.ones_like(tokens[:, None]))[:, 0])

    def _run(self, **inputs: Any) -> tuple[Tensor, Any]:
        caught = []

        def catch(_: Any, arguments: tuple[Tensor, ...]) -> Tensor:
            caught.append(arguments[0])
            return arguments[0][:, :0]

        with self._head.register_forward_pre_hook(catch):
            outputs = self.network(**inputs)
        return caught[0], getattr(outputs, self._cache_keyword, None)

    def _through_the_model(self, hidden: Tensor) -> Tensor:
        with self._head.register_forward_pre_hook(lambda *_: hidden[None]):
            return self.network(input_ids=self._token, use_cache=False).logits[0]


def padded(rows: Sequence[Ids], device: torch.device, *, left: bool = False) -> tuple[Tensor, Tensor]:
    """(B, L) ids, and a mask that is 0 at padding."""
    lengths = torch.tensor([len(row) for row in rows])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    mask = mask.flip(1) if left else mask
    ids = torch.zeros(mask.shape, dtype=torch.long)
    ids[mask] = torch.tensor([token for row in rows for token in row], dtype=torch.long)
    return ids.to(device), mask.long().to(device)
