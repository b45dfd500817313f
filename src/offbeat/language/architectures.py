"""What sets some architectures apart: how long a sequence may be, and which layers take no adapter."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_NAMES_OF_THE_LIMIT = ("max_position_embeddings", "max_seq_len", "max_target_positions")
# They can read the matrices of `out_proj` and `dt_proj` without calling the layers, which would skip an adapter.
_WITH_FUSED_PROJECTIONS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


def longest_sequence(config: Any) -> int | None:
    """The most tokens for which a token's logits depend only on the tokens before it, or None for any number.

    That can be fewer than the model has positions. Past its original length, LongRoPE changes its factors for every
    token of the batch, and past `floor_scale` Llama 4 scales attention by a position that counts padding.
    """
    config = config.get_text_config()
    limits = [getattr(config, name, None) for name in _NAMES_OF_THE_LIMIT]
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(inner for inner in rope.values() if isinstance(inner, Mapping))):  # by type of layer
        if any(parameters.get(f"long_{name}") != parameters.get(f"short_{name}") for name in ("factor", "mscale")):
            original = "original_max_position_embeddings"
            limits.append(parameters.get(original) or getattr(config, original, None))
    if getattr(config, "attn_temperature_tuning", False):
        limits.append(config.floor_scale)
    if config.model_type == "moshi":  # its cache forgets what lies outside the window, but its uncached pass does not
        limits.append(config.sliding_window)
    return min((limit for limit in limits if limit is not None and limit > 0), default=None)


@torch.no_grad()
def unadaptable_layers(network: Any) -> list[str]:
    """The names of linear layers to keep out of a LoRA adapter, such as a router that also picks the experts."""
    names: set[str] = set()

    def note(name: str, layer: nn.Linear, inputs: tuple[Tensor, ...], output: Any) -> None:
        if not isinstance(output, Tensor) or output.shape != (*inputs[0].shape[:-1], layer.out_features):
            names.add(name)

    layers = {name: layer for name, layer in network.named_modules() if isinstance(layer, nn.Linear)}
    subclassed = {name: layer for name, layer in layers.items() if type(layer) is not nn.Linear}
    if subclassed:
        hooks = [layer.register_forward_hook(partial(note, name)) for name, layer in subclassed.items()]
        network(input_ids=torch.ones(1, 2, dtype=torch.long, device=network.device), use_cache=False)
        for hook in hooks:
            hook.remove()
    if network.config.model_type in _WITH_FUSED_PROJECTIONS:
        names.update(name for name in layers if name.endswith((".out_proj", ".dt_proj")))
    return sorted(names)
