"""Small random language models with a tokenizer of single characters, for tests and for cheap experiments."""

import string
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

SPECIAL = ["<unk>", "<s>", "</s>"]
CHAT = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
_LLAMA_LIKE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 96}
_LLAMA_LIKE |= {"num_attention_heads": 4, "num_key_value_heads": 2}
SHAPES: dict[str, dict[str, Any]] = {
    "llama": _LLAMA_LIKE,
    # Heads wide enough for the fused sampler, each with a norm.
    "qwen3": _LLAMA_LIKE | {"head_dim": 16},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 96},
    # A sliding window, and logits that are capped after the head.
    "gemma2": _LLAMA_LIKE | {"head_dim": 8, "sliding_window": 4, "final_logit_softcapping": 3.0},
    # Experts, whose weights are in no linear layer.
    "mixtral": _LLAMA_LIKE | {"num_local_experts": 4},
    # Convolutions, whose cache is not keys and values.
    "lfm2": _LLAMA_LIKE | {"layer_types": ["conv", "full_attention"]},
    # No attention at all, and a mask that multiplies the input.
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    # A router that is a linear layer, but returns a tuple.
    "llama4_text": _LLAMA_LIKE | {"head_dim": 8, "num_local_experts": 4, "intermediate_size_mlp": 32},
}


def save_model(folder: Path, shape: str, characters: str = string.printable[:95] + "\n", **changes: Any) -> Path:
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *characters])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    core.decoder = tokenizers.decoders.Fuse()
    special = dict(zip(("unk_token", "bos_token", "eos_token"), SPECIAL, strict=True))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT, **special).save_pretrained(folder)
    usual = {"vocab_size": len(vocabulary), "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(shape, **usual | SHAPES.get(shape, _LLAMA_LIKE) | changes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder
