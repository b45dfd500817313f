"""A network's plain linear layers, with or without an adapter, and the sizes of what they are given."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from offbeat.language.causal_lm import Ids


def linear_layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if type(base_of(child)) in (nn.Linear, Conv1D):
            yield child
        elif not isinstance(child, BaseTunerLayer):  # an adapter on some other kind of layer is left whole
            yield from linear_layers(child)


def base_of(layer: Any) -> Any:
    return layer.base_layer if isinstance(layer, LoraLinear) else layer


def matrix_of(layer: Any) -> Tensor:
    """(inputs, outputs), a view."""
    base = base_of(layer)
    return base.weight.detach() if isinstance(base, Conv1D) else base.weight.detach().T


def adapter_of(layer: Any) -> tuple[Tensor, Tensor] | None:
    """Copies, of (inputs, rank) and (rank, outputs), whose product is added to the matrix."""
    if not isinstance(layer, LoraLinear):
        return None
    down, up = layer.lora_A.default.weight.detach(), layer.lora_B.default.weight.detach()
    return down.T.clone(), up.T * layer.scaling["default"]


@torch.no_grad()
def calibrated(network: Any, texts: Sequence[Ids]) -> list[Tensor]:
    """The largest value that each layer meets in each input channel, relative to its token's largest."""
    layers = list(linear_layers(network))
    sizes = [torch.zeros(len(matrix_of(own))) for own in layers]

    def note(largest: Tensor, _: Any, arguments: tuple[Tensor, ...]) -> None:
        rows = arguments[0].abs().flatten(0, -2)
        if len(rows):
            torch.maximum(largest, (rows / rows.amax(dim=1, keepdim=True).clamp(min=1e-20)).amax(dim=0), out=largest)

    with contextlib.ExitStack() as stack:
        for layer, largest in zip(layers, sizes, strict=True):
            stack.enter_context(layer.register_forward_pre_hook(partial(note, largest)))
        for text in texts:
            network(input_ids=torch.tensor([text]), use_cache=False)
    return sizes
