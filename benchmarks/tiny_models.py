"""Small random language models with a tokenizer of single characters, for tests and for cheap experiments."""

import string
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
_LLAMA_LIKE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 96}
_LLAMA_LIKE |= {"num_attention_heads": 4, "num_key_value_heads": 2}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "llama": _LLAMA_LIKE,
    # Heads wide enough for the ONNX decoder, each with a norm.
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


def save_model(folder: Path, architecture: str, characters: str = string.printable[:95] + "\n", **changes: Any) -> Path:
    """Save a seeded model and its tokenizer. `architecture` is a `model_type`, and `changes` override its config."""
    vocabulary = {token: index for index, token in enumerate([*SPECIAL_TOKENS, *characters])}
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    bpe.decoder = tokenizers.decoders.Fuse()
    special_tokens = dict(zip(("unk_token", "bos_token", "eos_token"), SPECIAL_TOKENS, strict=True))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, chat_template=CHAT_TEMPLATE, **special_tokens
    )
    tokenizer.save_pretrained(folder)

    defaults = {"vocab_size": len(vocabulary), "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
    settings = defaults | ARCHITECTURES.get(architecture, _LLAMA_LIKE) | changes
    config = transformers.AutoConfig.for_model(architecture, **settings)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder
