"""Sampling on a GPU: a token's whole step, from the draw to the next logits, is one replay of a CUDA graph.

Every tensor keeps its shape and address, so a sequence that has ended goes on, and its tokens are dropped afterwards.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from offbeat.cuda.graphs import Graphed
from offbeat.language.causal_lm import CausalLM, KVCache, TokenIds
from offbeat.language.generation import (
    Completion,
    SamplingParams,
    index_distinct,
    non_finite_logits_error,
    pack_mask,
    sample_tokens,
)

TOKENS_BETWEEN_READS = 16
"""How often the host waits for the device, to learn whether every sequence has ended."""
_CAPACITY_MULTIPLE = 128


class StaticDecoder:
    """A `Sampler` for a model whose layers all have full attention. Its buffers grow to fit the largest batch."""

    def __init__(
        self, causal_lm: CausalLM, max_new_tokens: int, stop_token_ids: Sequence[int], sampling: SamplingParams
    ) -> None:
        self._causal_lm, self._max_new_tokens, self._sampling = causal_lm, max_new_tokens, sampling
        self._stop_token_ids = list(stop_token_ids)
        self._rows = self._capacity = 0

    @torch.no_grad()
    def __call__(self, prompts: Sequence[TokenIds], uniforms: np.ndarray | None) -> list[Completion]:
        count = len(prompts)
        distinct, indices = index_distinct(prompts, self._causal_lm.device)
        logits, prefilled = self._causal_lm.prefill(distinct)
        length = prefilled.attention_mask.shape[1] + self._max_new_tokens
        if count > self._rows or length > self._capacity:
            self._allocate(count, length, logits, prefilled)
        self._begin(logits, prefilled, indices)
        if uniforms is not None:
            self._uniforms[:, :count] = torch.from_numpy(uniforms)

        for steps in range(1, self._max_new_tokens + 1):
            self._graphed_step(uniforms is None)
            if steps % TOKENS_BETWEEN_READS == 0 and self._has_ended.all():
                break
        return self._read_completions(count, steps)

    def _allocate(self, count: int, length: int, logits: Tensor, prefilled: KVCache) -> None:
        self._rows = rows = max(count, self._rows)
        self._capacity = capacity = max(math.ceil(length / _CAPACITY_MULTIPLE) * _CAPACITY_MULTIPLE, self._capacity)
        device, steps, vocab_size = logits.device, self._max_new_tokens, logits.shape[1]

        def zeros(*shape: int, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self._cache = _StaticCache(prefilled, rows, capacity)
        self._attention_bias = zeros(rows, 1, 1, capacity, dtype=self._cache.buffers[0][0].dtype)
        self._logits = zeros(rows, vocab_size, dtype=logits.dtype)
        self._step_index, self._positions = zeros(1), zeros(rows, 1)
        self._has_ended = zeros(rows, dtype=torch.bool)
        self._stop_tokens = torch.tensor(self._stop_token_ids, dtype=torch.long, device=device)

        self._uniforms = zeros(steps, rows, dtype=torch.float64)
        self._token_ids, self._logp = zeros(steps, rows), zeros(steps, rows, dtype=logits.dtype)
        mask_bytes = math.ceil(vocab_size / 8) if self._sampling.uses_top_k_or_p else 0
        self._packed_masks = zeros(steps, rows, mask_bytes, dtype=torch.uint8)
        self._graphed_step = Graphed(self._step, device)

    def _begin(self, logits: Tensor, prefilled: KVCache, indices: Tensor) -> None:
        """Copy each row's prompt into the buffers. Spare rows repeat the first, and count as ended."""
        count = len(indices)
        indices = torch.nn.functional.pad(indices, (0, self._rows - count))
        mask = prefilled.attention_mask[indices]
        self._cache.load(prefilled, indices)
        self._attention_bias.fill_(torch.finfo(self._attention_bias.dtype).min)
        self._attention_bias[:, 0, 0, : mask.shape[1]].masked_fill_(mask.bool(), 0)
        self._logits.copy_(logits[indices])
        self._positions.copy_(mask.sum(dim=1, keepdim=True))
        self._step_index.zero_()
        self._has_ended[:count], self._has_ended[count:] = False, True

    def _step(self, is_greedy: bool) -> None:
        index, mask = self._step_index, self._sampling.sampling_mask(self._logits)
        log_probs = self._sampling.log_probs(self._logits, mask)
        if is_greedy:
            tokens = log_probs.argmax(dim=1)
        else:  # after a NaN, which is reported later, the search would run off the end
            tokens = sample_tokens(log_probs, self._uniforms.index_select(0, index)[0])
            tokens = tokens.clamp(max=log_probs.shape[1] - 1)

        self._token_ids.index_copy_(0, index, tokens[None])
        self._logp.index_copy_(0, index, log_probs.gather(1, tokens[:, None]).T)
        if mask is not None:
            self._packed_masks.index_copy_(0, index, pack_mask(mask)[None])
        self._has_ended |= (tokens[:, None] == self._stop_tokens).any(dim=1)

        self._attention_bias.index_fill_(3, self._cache.slot, 0)
        hidden, _ = self._causal_lm.forward_with_cache(
            self._cache, tokens[:, None], attention_mask=self._attention_bias, position_ids=self._positions
        )
        self._logits.copy_(self._causal_lm.logits(hidden[:, 0]))
        for counter in (index, self._positions, self._cache.slot):
            counter.add_(1)

    def _read_completions(self, count: int, steps: int) -> list[Completion]:
        token_ids, logp, packed_masks = (
            values[:steps, :count].transpose(0, 1).cpu().numpy().copy()
            for values in (self._token_ids, self._logp, self._packed_masks)
        )
        completions = []
        for row, is_stop in enumerate(np.isin(token_ids, self._stop_token_ids)):
            length = is_stop.argmax() + 1 if is_stop.any() else steps
            if np.isnan(logp[row, :length]).any():
                raise non_finite_logits_error()
            masks = packed_masks[row, :length] if packed_masks.size else None
            completions.append(
                Completion(token_ids[row, :length].tolist(), logp[row, :length], masks, not is_stop.any())
            )
        return completions


class _StaticCache(DynamicCache):  # type: ignore[misc]
    """Keys and values of a fixed shape. A step writes at `slot`, and the attention bias hides the slots after it."""

    def __init__(self, prefilled: KVCache, rows: int, capacity: int) -> None:
        super().__init__()
        self.buffers = [
            tuple(x.new_zeros(rows, x.shape[1], capacity, x.shape[3]) for x in (layer.keys, layer.values))
            for layer in prefilled.cache.layers
        ]
        self.slot = prefilled.attention_mask.new_zeros(1)

    def load(self, prefilled: KVCache, indices: Tensor) -> None:
        length = prefilled.attention_mask.shape[1]
        for (keys, values), layer in zip(self.buffers, prefilled.cache.layers, strict=True):
            keys[:, :, :length], values[:, :, :length] = layer.keys[indices], layer.values[indices]
        self.slot.fill_(length)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = self.buffers[layer_idx]
        return keys.index_copy_(2, self.slot, key_states), values.index_copy_(2, self.slot, value_states)
