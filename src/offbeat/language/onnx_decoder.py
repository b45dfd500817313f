"""A Llama-style network as one onnxruntime graph, with a key-value cache that is written in place.

Run module by module, a small model spends half of each token's time outside its matmuls, on one thread.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.language.causal_lm import TokenIds
from offbeat.language.linear import Quantisation, add_matmul, base_layer, find_linear_layers, lora_matrices
from offbeat.language.onnx_graph import CONTRIB_DOMAIN, GraphBuilder

_SUPPORTED_CLASSES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
_STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_LINEAR_LAYERS_PER_BLOCK = 7
_CACHE_GROWTH_TOKENS = 32
_INPUT_DTYPES: dict[str, type] = {
    "embeddings": np.float32,  # (B * T, hidden)
    "batch_shape": np.int64,  # [B, T, -1]
    "last_token_indices": np.int64,  # (B,), into B * T
    "seqlens_k": np.int32,  # (B,): each sequence's length, less 1
    "total_sequence_length": np.int32,  # the longest sequence's length
    "cos": np.float32,  # (capacity, head_dim / 2)
    "sin": np.float32,
}


def supports_onnx_decoder(network: Any) -> bool:
    """Whether `OnnxDecoder` computes exactly what this network does."""
    network_class = type(network)
    if network_class.__name__ not in _SUPPORTED_CLASSES:
        return False
    if not network_class.__module__.startswith("transformers.models."):  # remote code under the same name
        return False

    config, body = network.config, network.model
    has_only_plain_linear_layers = (
        len(list(find_linear_layers(network))) == _LINEAR_LAYERS_PER_BLOCK * len(body.layers) + 1
    )
    return (
        config.hidden_act == "silu"
        and getattr(config, "is_causal", True)
        and has_only_plain_linear_layers
        and getattr(config, "sliding_window", None) is None
        and body.rotary_emb.rope_type in _STATIC_ROPE_TYPES
        and 2 * len(body.rotary_emb.inv_freq) == body.layers[0].self_attn.head_dim
        and body.layers[0].self_attn.head_dim % 16 == 0  # GroupQueryAttention requires it
    )


@dataclass
class OnnxKVCache:
    """The key-value cache of an `OnnxDecoder`. Sequences are padded on the right."""

    buffers: list[np.ndarray]
    """(B, key-value heads, capacity, head_dim): each layer's keys, then its values."""
    lengths: np.ndarray
    rotary_tables: dict[str, np.ndarray] = field(default_factory=dict)
    """The graph's inputs `cos` and `sin`, up to the capacity."""

    def select(self, indices: Tensor) -> None:
        """Keep these sequences. An index may repeat."""
        for index, buffer in enumerate(self.buffers):  # one at a time, so that only one is ever held twice
            self.buffers[index] = buffer[indices.numpy()]
        self.lengths = self.lengths[indices.numpy()]


class OnnxDecoder:
    """A `Decoder` in onnxruntime. LoRA matrices are inputs of its graph, so updating them rebuilds nothing."""

    device = torch.device("cpu")

    def __init__(self, network: Any, quantisation: Quantisation | None, threads: int) -> None:
        self._body = network.model
        self._quantisation = quantisation
        self._lora_groups: list[Sequence[nn.Module]] = []
        """The layers of each fused matmul that has adapters."""
        self._cache_outputs: dict[str, str] = {}
        """From the name of each cache input to that of the output which overwrites it."""

        graph, x = GraphBuilder(), "embeddings"
        for block in self._body.layers:
            normed = _rms_norm(graph, x, block.input_layernorm)
            x = graph.op("Add", x, self._attention(graph, normed, block.self_attn))
            normed = _rms_norm(graph, x, block.post_attention_layernorm)
            x = graph.op("Add", x, self._mlp(graph, normed, block.mlp))
        last_hidden = _rms_norm(graph, graph.op("Gather", x, "last_token_indices"), self._body.norm)
        self._logits_output = self._linear(graph, last_hidden, network.lm_head)

        self.sync_adapters()
        input_dtypes = _INPUT_DTYPES | dict.fromkeys([*self._cache_outputs, *self._lora_inputs], np.float32)
        self._session = graph.make_session(input_dtypes, [self._logits_output, *self._cache_outputs.values()], threads)

    def sync_adapters(self) -> None:
        """Copy the network's current LoRA matrices."""
        self._lora_inputs = {}
        for index, layers in enumerate(self._lora_groups):
            a_matrices, b_matrices = zip(*map(lora_matrices, layers), strict=True)
            self._lora_inputs[f"lora_a{index}"] = torch.cat(a_matrices, dim=1).contiguous().numpy()
            self._lora_inputs[f"lora_b{index}"] = torch.block_diag(*b_matrices).contiguous().numpy()

    def prefill(self, prompts: Sequence[TokenIds]) -> tuple[Tensor, OnnxKVCache]:
        lengths = np.array([len(prompt) for prompt in prompts], np.int32)
        batch_size, max_length = len(prompts), int(lengths.max())
        input_ids = np.zeros((batch_size, max_length), np.int64)
        input_ids[np.arange(max_length) < lengths[:, None]] = np.concatenate(prompts)

        attention = self._body.layers[0].self_attn
        empty = np.zeros((batch_size, attention.config.num_key_value_heads, 0, attention.head_dim), np.float32)
        kv_cache = OnnxKVCache([empty] * len(self._cache_outputs), lengths)
        last_token_indices = np.arange(batch_size) * max_length + lengths - 1
        return self._forward(kv_cache, input_ids, last_token_indices), kv_cache

    def decode(self, kv_cache: OnnxKVCache, tokens: Tensor) -> Tensor:
        kv_cache.lengths += 1
        return self._forward(kv_cache, tokens.numpy()[:, None], np.arange(len(tokens)))

    def _forward(self, kv_cache: OnnxKVCache, input_ids: np.ndarray, last_token_indices: np.ndarray) -> Tensor:
        """The logits after each sequence's last token. `kv_cache.lengths` already counts `input_ids`."""
        if kv_cache.lengths.max() > kv_cache.buffers[0].shape[2]:
            self._grow(kv_cache)

        embedding_table = self._body.embed_tokens.weight.detach().numpy()
        inputs = {
            "embeddings": embedding_table[input_ids.ravel()],
            "batch_shape": np.array([*input_ids.shape, -1]),
            "last_token_indices": last_token_indices,
            "seqlens_k": kv_cache.lengths - 1,
            "total_sequence_length": np.array(kv_cache.lengths.max()),
            **kv_cache.rotary_tables,
            **self._lora_inputs,
        }
        logits = np.empty((len(last_token_indices), len(embedding_table)), np.float32)
        outputs = {self._logits_output: logits}
        for (input_name, output_name), buffer in zip(self._cache_outputs.items(), kv_cache.buffers, strict=True):
            inputs[input_name] = outputs[output_name] = buffer

        binding = self._session.io_binding()
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        for name, array in outputs.items():
            binding.bind_output(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
        self._session.run_with_iobinding(binding)
        return torch.from_numpy(logits)

    def _grow(self, kv_cache: OnnxKVCache) -> None:
        """Enlarge the cache by only a few tokens, since most completions end long before their limit."""
        _, _, old_capacity, head_dim = kv_cache.buffers[0].shape
        capacity = int(kv_cache.lengths.max()) + _CACHE_GROWTH_TOKENS
        for index, buffer in enumerate(kv_cache.buffers):
            kv_cache.buffers[index] = np.pad(buffer, [(0, 0), (0, 0), (0, capacity - old_capacity), (0, 0)])

        cos, sin = self._body.rotary_emb(torch.zeros(1), torch.arange(capacity)[None])
        for name, table in (("cos", cos), ("sin", sin)):  # transformers holds each angle twice
            kv_cache.rotary_tables[name] = table[0, :, : head_dim // 2].numpy().copy()

    def _attention(self, graph: GraphBuilder, x: str, attention: Any) -> str:
        heads, kv_heads = attention.config.num_attention_heads, attention.config.num_key_value_heads
        qkv = self._linear(graph, x, attention.q_proj, attention.k_proj, attention.v_proj)
        if hasattr(attention, "q_norm"):
            by_head = graph.op("Reshape", qkv, [0, -1, attention.head_dim])
            q, k, v = graph.multi_output_op(3, "Split", by_head, [heads, kv_heads, kv_heads], axis=1)
            q, k = _rms_norm(graph, q, attention.q_norm), _rms_norm(graph, k, attention.k_norm)
            qkv = graph.op("Concat", q, k, v, axis=1)

        layer_index = len(self._cache_outputs) // 2
        past_key, past_value = f"past_key{layer_index}", f"past_value{layer_index}"
        packed_qkv = (graph.op("Reshape", qkv, "batch_shape"), "", "")  # in the query's place, with no key or value
        output, present_key, present_value = graph.multi_output_op(
            3,
            "GroupQueryAttention",
            *(*packed_qkv, past_key, past_value, "seqlens_k", "total_sequence_length", "cos", "sin"),
            num_heads=heads,
            kv_num_heads=kv_heads,
            scale=attention.scaling,
            do_rotary=1,
            domain=CONTRIB_DOMAIN,
        )
        self._cache_outputs |= {past_key: present_key, past_value: present_value}
        return self._linear(graph, graph.op("Reshape", output, [-1, heads * attention.head_dim]), attention.o_proj)

    def _mlp(self, graph: GraphBuilder, x: str, mlp: Any) -> str:
        """down(silu(gate(x)) * up(x))."""
        gate_and_up = self._linear(graph, x, mlp.gate_proj, mlp.up_proj)
        gate, up = graph.multi_output_op(2, "Split", gate_and_up, axis=1, num_outputs=2)
        silu = graph.op("QuickGelu", gate, alpha=1.0, domain=CONTRIB_DOMAIN)
        return self._linear(graph, graph.op("Mul", silu, up), mlp.down_proj)

    def _linear(self, graph: GraphBuilder, x: str, *layers: nn.Module) -> str:
        """x @ W + bias + (x @ A) @ B, with the outputs of several layers side by side."""
        y = add_matmul(graph, x, layers, self._quantisation)
        if base_layer(layers[0]).bias is not None:
            y = graph.op("Add", y, torch.cat([base_layer(layer).bias.detach() for layer in layers]))
        if lora_matrices(layers[0]) is not None:
            index = len(self._lora_groups)
            self._lora_groups.append(layers)
            y = graph.op("Gemm", graph.op("MatMul", x, f"lora_a{index}"), f"lora_b{index}", y)
        return y


def _rms_norm(graph: GraphBuilder, x: str, norm: Any) -> str:
    return graph.op("SimplifiedLayerNormalization", x, norm.weight.detach(), epsilon=norm.variance_epsilon)
