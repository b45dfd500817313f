"""A wrapper that runs any causal language model in two stages: tokens to hidden states, and those to logits.

Logits are the largest tensor by far, so callers compute them for a few tokens at a time.
"""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

TokenIds = Sequence[int]

# These have no attention. They multiply their input by the mask, so it must cover the new tokens alone.
_STATE_SPACE_MODELS = ("mamba", "falcon_mamba", "mamba2")
_DIFFERENTIABLE_CACHE_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer"}
_MAX_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


@dataclass
class KVCache:
    """transformers' cache for a batch of sequences, with the attention mask of the tokens in it."""

    cache: Any
    attention_mask: Tensor
    """(B, L), 0 at padding."""

    def select(self, indices: Tensor) -> None:
        """Keep these sequences. An index may repeat, and the gradient is then summed over its copies."""
        if self.cache is None:
            raise NotImplementedError("it returns no cache whose rows can be selected")
        self.cache.reorder_cache(indices)
        self.attention_mask = self.attention_mask[indices]


class CausalLM:
    """A transformers model whose body and LM head can be called apart. It is also a `Decoder`.

    With `autocast`, its matrix products run in bfloat16. With `gradient_checkpointing`, the backward pass computes
    each block's activations again.
    """

    def __init__(self, network: Any, *, autocast: bool = False, gradient_checkpointing: bool = False) -> None:
        self.network = self._unsharded_network = network
        self._autocast, self._gradient_checkpointing = autocast, gradient_checkpointing
        self.device = network.device
        self.max_length = max_sequence_length(network.config)
        self._lm_head = network.get_output_embeddings()
        self._is_state_space = network.config.model_type in _STATE_SPACE_MODELS
        self._dummy_token = torch.ones(1, 1, dtype=torch.long, device=self.device)

        keywords = inspect.signature(network.forward).parameters
        self._cache_keyword = next((name for name in ("cache", "cache_params") if name in keywords), "past_key_values")

        with torch.no_grad(), self._precision():
            hidden, kv_cache = self.prefill_hidden([[1]])
            # Some models scale or cap their logits after the head.
            self._head_gives_logits = torch.equal(self._lm_head(hidden[None])[0], self._logits_via_forward(hidden))
        layer_types = {type(layer).__name__ for layer in getattr(kv_cache.cache, "layers", [None])}
        self.has_only_full_attention = layer_types == {"DynamicLayer"}
        # A block that runs twice would append to the cache twice.
        self.has_differentiable_cache = layer_types <= _DIFFERENTIABLE_CACHE_LAYERS and not gradient_checkpointing

    def with_sharded_network(self, network: Any) -> "CausalLM":
        """The same model on FSDP's copy of its network, in which each batch runs every block exactly once."""
        sharded = copy.copy(self)
        sharded.network, sharded._lm_head = network, network.get_output_embeddings()
        sharded.has_differentiable_cache = False
        return sharded

    def hidden_states(self, input_ids: Tensor) -> Tensor:
        """The final hidden states, (B, L, hidden), without a cache or a mask. Padding must be on the right."""
        with _checkpointed(blocks(self.network) if self._gradient_checkpointing and torch.is_grad_enabled() else []):
            return self._forward(input_ids=input_ids, use_cache=False)[0]

    def prefill_hidden(self, prompts: Sequence[TokenIds]) -> tuple[Tensor, KVCache]:
        """Each prompt's last hidden state, (B, hidden), and the cache. Positions do not count the left padding."""
        input_ids, mask = pad(prompts, self.device, left=True)
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
        hidden, cache = self._forward(input_ids=input_ids, attention_mask=mask, position_ids=positions, use_cache=True)
        return hidden[:, -1], KVCache(cache, mask)

    def extend_hidden(self, kv_cache: KVCache, input_ids: Tensor, mask: Tensor) -> Tensor:
        """Append (B, T) tokens to the cache, and return their hidden states, (B, T, hidden)."""
        kv_cache.attention_mask = torch.cat([kv_cache.attention_mask, mask], dim=1)
        hidden, kv_cache.cache = self.forward_with_cache(
            kv_cache.cache,
            input_ids,
            attention_mask=mask if self._is_state_space else kv_cache.attention_mask,
            position_ids=kv_cache.attention_mask.cumsum(dim=1)[:, -input_ids.shape[1] :] - 1,
        )
        return hidden

    def forward_with_cache(self, cache: Any, input_ids: Tensor, **inputs: Tensor) -> tuple[Tensor, Any]:
        """The hidden states of tokens that follow those in a transformers cache, and the cache with them."""
        return self._forward(input_ids=input_ids, use_cache=True, **inputs, **{self._cache_keyword: cache})

    def logits(self, hidden: Tensor) -> Tensor:
        """(N, hidden) to (N, vocab), in float32."""
        with self._precision():
            return (self._lm_head(hidden) if self._head_gives_logits else self._logits_via_forward(hidden)).float()

    def prefill(self, prompts: Sequence[TokenIds]) -> tuple[Tensor, KVCache]:
        hidden, kv_cache = self.prefill_hidden(prompts)
        return self.logits(hidden), kv_cache

    def decode(self, kv_cache: KVCache, tokens: Tensor) -> Tensor:
        input_ids = tokens[:, None]
        return self.logits(self.extend_hidden(kv_cache, input_ids, torch.ones_like(input_ids))[:, 0])

    def _forward(self, **inputs: Any) -> tuple[Tensor, Any]:
        """The LM head's input, and the new cache. The head is handed no tokens, so no logits are computed."""
        head_inputs = []

        def intercept(_: Any, arguments: tuple[Tensor, ...]) -> Tensor:
            head_inputs.append(arguments[0])
            return arguments[0][:, :0]

        with self._lm_head.register_forward_pre_hook(intercept), self._precision():
            outputs = self.network(**inputs)
        return head_inputs[0], getattr(outputs, self._cache_keyword, None)

    def _logits_via_forward(self, hidden: Tensor) -> Tensor:
        """Run the model on a dummy token with the head's output replaced, to apply whatever follows the head."""
        network, head_output = self._unsharded_network, self._lm_head(hidden[None])
        with network.get_output_embeddings().register_forward_hook(lambda *_: head_output):
            return network(input_ids=self._dummy_token, use_cache=False).logits[0]

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16) if self._autocast else contextlib.nullcontext()


def blocks(network: Any) -> list[nn.Module]:
    """The network's repeated layers, which are the units of sharding and of gradient checkpointing."""
    stacks = [module for module in network.modules() if isinstance(module, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: sum(weights.numel() for weights in stack.parameters()), default=[]))


@contextlib.contextmanager
def _checkpointed(modules: Sequence[nn.Module]) -> Iterator[None]:
    """transformers' own checkpointing works only in training mode, which would turn dropout on."""
    for module in modules:
        module.forward = partial(checkpoint, module.forward, use_reentrant=False)
    try:
        yield
    finally:
        for module in modules:
            del module.forward


def pad(sequences: Sequence[TokenIds], device: torch.device, *, left: bool = False) -> tuple[Tensor, Tensor]:
    """Token ids padded to (B, L), and an attention mask that is 0 at padding."""
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    if left:
        mask = mask.flip(1)
    input_ids = torch.zeros(mask.shape, dtype=torch.long)
    input_ids[mask] = torch.tensor([token for sequence in sequences for token in sequence], dtype=torch.long)
    return input_ids.to(device), mask.long().to(device)


def max_sequence_length(config: Any) -> int | None:
    """The longest sequence in which a token's logits depend only on the tokens before it, or None for no limit.

    That can be fewer tokens than the model has positions. Past its original length, LongRoPE changes its factors for
    every token of the batch, and past `floor_scale` Llama 4 scales attention by a position that counts padding.
    """
    config = config.get_text_config()
    limits = [getattr(config, key, None) for key in _MAX_LENGTH_KEYS]

    rope = getattr(config, "rope_parameters", None) or {}
    rope_by_layer_type = [value for value in rope.values() if isinstance(value, Mapping)]
    for parameters in (rope, *rope_by_layer_type):
        if any(parameters.get(f"long_{name}") != parameters.get(f"short_{name}") for name in ("factor", "mscale")):
            key = "original_max_position_embeddings"
            limits.append(parameters.get(key) or getattr(config, key, None))

    if getattr(config, "attn_temperature_tuning", False):
        limits.append(config.floor_scale)
    if config.model_type == "moshi":  # its cache forgets what lies outside the window, but its uncached pass does not
        limits.append(config.sliding_window)
    return min((limit for limit in limits if limit is not None and limit > 0), default=None)
