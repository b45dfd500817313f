"""A Llama-shaped network as one onnxruntime graph, with a cache that is written in place.

A small model that goes module by module spends half of each token outside its products, on one thread.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.language.causal_lm import Ids
from offbeat.language.linear import adapter_of, base_of, linear_layers
from offbeat.language.products import Quantisation, times
from offbeat.language.runtime import OWN_OPERATORS, Graph

_CLASSES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
_LINEARS_A_BLOCK, _ROOM = 7, 32
_FIXED_ANGLES = ("default", "linear", "llama3", "yarn")
_INPUTS = {"x": np.float32, "shape": np.int64, "last": np.int64, "ends": np.int32, "longest": np.int32}
_INPUTS |= {"cos": np.float32, "sin": np.float32}


def can_be_fused(network: Any) -> bool:
    if type(network).__name__ not in _CLASSES or not type(network).__module__.startswith("transformers.models."):
        return False
    config, body = network.config, network.model
    return (
        config.hidden_act == "silu"
        and getattr(config, "is_causal", True)
        and len(list(linear_layers(network))) == _LINEARS_A_BLOCK * len(body.layers) + 1  # none is of another kind
        and getattr(config, "sliding_window", None) is None
        and body.rotary_emb.rope_type in _FIXED_ANGLES
        and 2 * len(body.rotary_emb.inv_freq) == body.layers[0].self_attn.head_dim
        and body.layers[0].self_attn.head_dim % 16 == 0  # which the attention operator asks for
    )


@dataclass
class KVCache:
    """Each row's tokens start at 0, and its padding comes last."""

    caches: list[np.ndarray]
    """(B, heads, capacity, head width): each layer's keys, then its values."""
    lengths: np.ndarray
    angles: dict[str, np.ndarray] = field(default_factory=dict)

    def select(self, rows: Tensor) -> None:
        for index, own in enumerate(self.caches):
            self.caches[index] = own[rows.numpy()]
        self.lengths = self.lengths[rows.numpy()]


class OnnxDecoder:
    """Adapters are inputs of the graph, so new ones need no packing."""

    device = torch.device("cpu")

    def __init__(self, network: Any, quantisation: Quantisation | None, threads: int) -> None:
        self._body, self._quantisation = network.model, quantisation
        self._adapted: list[Sequence[nn.Module]] = []
        self._caches: dict[str, str] = {}  # each input's name, and the output that is written over it
        graph, x = Graph(), "x"
        for block in self._body.layers:
            x = graph("Add", x, self._attention(graph, _normed(graph, x, block.input_layernorm), block.self_attn))
            x = graph("Add", x, self._mlp(graph, _normed(graph, x, block.post_attention_layernorm), block.mlp))
        self._logits = self._linear(graph, _normed(graph, graph("Gather", x, "last"), self._body.norm), network.lm_head)
        self.take_adapters()
        inputs = _INPUTS | dict.fromkeys([*self._caches, *self._adapters], np.float32)
        self._session = graph.opened(inputs, [self._logits, *self._caches.values()], threads)

    def take_adapters(self) -> None:
        self._adapters = {}
        for number, layers in enumerate(self._adapted):
            downs, ups = zip(*map(adapter_of, layers), strict=True)
            self._adapters[f"down{number}"] = torch.cat(downs, dim=1).contiguous().numpy()
            self._adapters[f"up{number}"] = torch.block_diag(*ups).contiguous().numpy()

    def first_logits(self, prompts: Sequence[Ids]) -> tuple[Tensor, KVCache]:
        lengths, attention = np.array([len(own) for own in prompts], np.int32), self._body.layers[0].self_attn
        ids = np.zeros((len(prompts), lengths.max()), np.int64)
        ids[np.arange(ids.shape[1]) < lengths[:, None]] = np.concatenate(prompts)
        empty = np.zeros((len(prompts), attention.config.num_key_value_heads, 0, attention.head_dim), np.float32)
        past = KVCache([empty] * len(self._caches), lengths)
        return self._run(past, ids, np.arange(len(ids)) * ids.shape[1] + lengths - 1), past

    def next_logits(self, past: KVCache, tokens: Tensor) -> Tensor:
        past.lengths += 1
        return self._run(past, tokens.numpy()[:, None], np.arange(len(tokens)))

    def _make_room(self, past: KVCache) -> None:
        """A little at a time, since most completions end long before their limit."""
        (_, _, had, width), capacity = past.caches[0].shape, int(past.lengths.max()) + _ROOM
        for index, own in enumerate(past.caches):
            past.caches[index] = np.pad(own, [(0, 0), (0, 0), (0, capacity - had), (0, 0)])
        doubled = self._body.rotary_emb(torch.zeros(1), torch.arange(capacity)[None])
        past.angles["cos"], past.angles["sin"] = (own[0, :, : width // 2].numpy().copy() for own in doubled)

    def _run(self, past: KVCache, ids: np.ndarray, last: np.ndarray) -> Tensor:
        if past.lengths.max() > past.caches[0].shape[2]:
            self._make_room(past)
        embedding = self._body.embed_tokens.weight.detach().numpy()
        inputs = {"x": embedding[ids.ravel()], "shape": np.array([*ids.shape, -1]), "last": last}
        inputs |= {"ends": past.lengths - 1, "longest": np.array(past.lengths.max())} | past.angles | self._adapters
        logits, binding = np.empty((len(last), len(embedding)), np.float32), self._session.io_binding()
        for name, own in (*inputs.items(), *zip(self._caches, past.caches, strict=True)):
            binding.bind_cpu_input(name, own)
        for name, own in ((self._logits, logits), *zip(self._caches.values(), past.caches, strict=True)):
            binding.bind_output(name, "cpu", 0, np.float32, own.shape, own.ctypes.data)
        self._session.run_with_iobinding(binding)
        return torch.from_numpy(logits)

    def _attention(self, graph: Graph, x: str, attention: Any) -> str:
        heads, shared = attention.config.num_attention_heads, attention.config.num_key_value_heads
        packed = self._linear(graph, x, attention.q_proj, attention.k_proj, attention.v_proj)
        if hasattr(attention, "q_norm"):
            by_head = graph("Reshape", packed, [0, -1, attention.head_dim])
            q, k, v = graph.several(3, "Split", by_head, [heads, shared, shared], axis=1)
            q, k = _normed(graph, q, attention.q_norm), _normed(graph, k, attention.k_norm)
            packed = graph("Concat", q, k, v, axis=1)
        names = [f"cache{len(self._caches) + index}" for index in range(2)]
        mixed, *written = graph.several(
            3,
            "GroupQueryAttention",
            *(graph("Reshape", packed, "shape"), "", "", *names, "ends", "longest", "cos", "sin"),
            num_heads=heads,
            kv_num_heads=shared,
            scale=attention.scaling,
            do_rotary=1,
            domain=OWN_OPERATORS,
        )
        self._caches |= zip(names, written, strict=True)
        return self._linear(graph, graph("Reshape", mixed, [-1, heads * attention.head_dim]), attention.o_proj)

    def _mlp(self, graph: Graph, x: str, mlp: Any) -> str:
        gate, up = graph.several(2, "Split", self._linear(graph, x, mlp.gate_proj, mlp.up_proj), axis=1, num_outputs=2)
        silu = graph("QuickGelu", gate, alpha=1.0, domain=OWN_OPERATORS)
        return self._linear(graph, graph("Mul", silu, up), mlp.down_proj)

    def _linear(self, graph: Graph, x: str, *layers: nn.Module) -> str:
        y = times(graph, x, layers, self._quantisation)
        if base_of(layers[0]).bias is not None:
            y = graph("Add", y, torch.cat([base_of(own).bias.detach() for own in layers]))
        if adapter_of(layers[0]) is not None:
            number = len(self._adapted)
            self._adapted.append(layers)
            y = graph("Gemm", graph("MatMul", x, f"down{number}"), f"up{number}", y)
        return y


def _normed(graph: Graph, x: str, norm: Any) -> str:
    return graph("SimplifiedLayerNormalization", x, norm.weight.detach(), epsilon=norm.variance_epsilon)
