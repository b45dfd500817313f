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
PREFILL_TOKENS = 16_384
_CAPACITY_MULTIPLE = 128


class StaticDecoder:
    """A `Sampler` for a model whose layers all have full attention. Its buffers grow to fit the largest batch."""

    def __init__(
        self,
        causal_lm: CausalLM,
        max_new_tokens: int,
        stop_token_ids: Sequence[int],
        sampling: SamplingParams,
        min_capacity: int = 0,
    ) -> None:
        self._causal_lm, self._max_new_tokens, self._sampling = causal_lm, max_new_tokens, sampling
        self._stop_token_ids = list(stop_token_ids)
        self._rows, self._capacity, self._min_capacity = 0, 0, min_capacity
        self._cache: _StaticCache

    @torch.no_grad()
    def __call__(self, prompts: Sequence[TokenIds], uniforms: np.ndarray | None) -> list[Completion]:
        count, longest = len(prompts), max(map(len, prompts))
        self._prefill(prompts, longest)
        self._has_ended[:count], self._has_ended[count:] = False, True
        self._step_index.zero_()
        self._cache.slot.fill_(longest)
        if uniforms is not None:
            self._uniforms[:, :count] = torch.from_numpy(uniforms)

        for steps in range(1, self._max_new_tokens + 1):
            self._graphed_step(uniforms is None)
            if steps % TOKENS_BETWEEN_READS == 0 and self._has_ended.all():
                break
        return self._read_completions(count, steps)

    def _prefill(self, prompts: Sequence[TokenIds], longest: int) -> None:
        """Put each row's prompt into the buffers, so that all end at one slot. Spare rows repeat the first."""
        spare_rows = [prompts[0]] * (self._rows - len(prompts))
        distinct, indices = index_distinct([*prompts, *spare_rows], self._causal_lm.device)
        chunk_size = max(1, PREFILL_TOKENS // longest)
        for start in range(0, len(distinct), chunk_size):
            logits, prefilled = self._causal_lm.prefill(distinct[start : start + chunk_size])
            if len(indices) > self._rows or longest + self._max_new_tokens > self._capacity:
                self._allocate(len(indices), longest + self._max_new_tokens, logits, prefilled)

            rows = ((start <= indices) & (indices < start + chunk_size)).nonzero()[:, 0]
            sources = indices[rows] - start
            mask = prefilled.attention_mask[sources]
            slots = slice(longest - mask.shape[1], longest)
            is_visible = torch.nn.functional.pad(mask, (slots.start, self._capacity - longest)).bool()
            bias = self._attention_bias.new_full(is_visible.shape, torch.finfo(self._attention_bias.dtype).min)
            self._attention_bias[rows, 0, 0] = bias.masked_fill(is_visible, 0)
            self._logits[rows], self._positions[rows] = logits[sources], mask.sum(dim=1, keepdim=True)
            for (keys, values), layer in zip(self._cache.buffers, prefilled.cache.layers, strict=True):
                keys[rows, :, slots], values[rows, :, slots] = layer.keys[sources], layer.values[sources]

    def _allocate(self, rows: int, length: int, logits: Tensor, prefilled: KVCache) -> None:
        if self._rows:
            self._cache.buffers.clear()  # before the larger ones are made
        rounded = math.ceil(max(length, self._min_capacity) / _CAPACITY_MULTIPLE) * _CAPACITY_MULTIPLE
        capacity = max(min(rounded, self._causal_lm.max_length or rounded), length, self._capacity)
        self._rows, self._capacity = rows, capacity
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

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = self.buffers[layer_idx]
        return keys.index_copy_(2, self.slot, key_states), values.index_copy_(2, self.slot, value_states)
