"""The sampler's own copy of a network: the same modules, with other arithmetic in the linear layers.

An adapter stays beside its layer instead of being merged in. The large matrix is then prepared only once,
and a small update is not lost in its rounding.
"""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from offbeat.errors import notify
from offbeat.language.config import Precision
from offbeat.language.forward import Halves, Ids
from offbeat.language.products import Product, as_float32, as_int8, products_of

# Above this, a second float32 copy costs more memory than its speed is worth.
MOST_WEIGHTS_TO_PACK = 500_000_000


class Linear(nn.Module):
    """Stands in for the trainer's `source`, which is a linear layer with or without an adapter."""

    def __init__(self, source: Any, product: Product | None, dtype: torch.dtype) -> None:
        super().__init__()
        base = _base(source)
        self._product, self._dtype, self._source = product, dtype, [source]  # listed, so as to be no submodule
        self.weight = base.weight.detach() if product else base.weight.detach().to(dtype)
        self._matrix = self.weight if isinstance(base, Conv1D) else self.weight.T
        self.bias = None if base.bias is None else base.bias.detach().to(dtype)
        self.take_adapter()

    def take_adapter(self) -> None:
        source, self._adapter = self._source[0], None
        if isinstance(source, LoraLinear):
            down, up = source.lora_A.default.weight.detach(), source.lora_B.default.weight.detach()
            self._adapter = down.T.to(self._dtype, copy=True), (up.T * source.scaling["default"]).to(self._dtype)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        y = torch.from_numpy(self._product(rows.numpy())) if self._product and len(rows) else rows @ self._matrix
        if self._adapter is not None:
            y.addmm_(rows @ self._adapter[0], self._adapter[1])
        return (y if self.bias is None else y.add_(self.bias)).view(*x.shape[:-1], y.shape[1])


class Twin:
    """int8 needs `input_sizes`, from `calibrated`."""

    def __init__(self, network: Any, precision: Precision, bits: int, input_sizes: Sequence[Tensor] = ()) -> None:
        self._trainer, self._precision, self._bits, self._input_sizes = network, precision, bits, input_sizes
        self._layers = list(_linear_layers(network))
        self._is_frozen = not any(_base(own).weight.requires_grad for own in self._layers)
        is_worth_packing = self._is_frozen and network.num_parameters() <= MOST_WEIGHTS_TO_PACK
        self._has_products = precision == "int8" or (
            precision == "fp32" and network.device.type == "cpu" and is_worth_packing
        )
        share = sum(_base(own).weight.numel() for own in self._layers) / network.num_parameters()
        if precision == "int8" and share < 0.5:
            notify(f"Only {share:.0%} of this model's weights are in plain linear layers. The rest stay in float32.")
        self._build()

    def take_weights(self) -> None:
        if not self._is_frozen or self._has_stale_copies:
            self._build()
        for own in self._stand_ins:
            own.take_adapter()

    @contextlib.contextmanager
    def running(self) -> Iterator[Halves]:
        """While onnxruntime's threads have the cores, torch's must not spin on them too."""
        threads = torch.get_num_threads()
        try:
            torch.set_num_threads(1 if self._has_products else threads)
            with torch.inference_mode():
                yield self._halves
        finally:
            torch.set_num_threads(threads)

    def _build(self) -> None:
        dtype = torch.bfloat16 if self._precision == "bf16" else torch.float32
        matrices = [own.weight if isinstance(own, Conv1D) else own.weight.T for own in map(_base, self._layers)]
        products: Sequence[Product | None] = [None] * len(matrices)
        if self._precision == "int8":
            prepared = map(partial(as_int8, bits=self._bits), matrices, self._input_sizes)
            products = products_of(prepared, torch.get_num_threads())
        elif self._has_products:
            products = products_of(map(as_float32, matrices), torch.get_num_threads())
        self._stand_ins = [Linear(*pair, dtype) for pair in zip(self._layers, products, strict=True)]
        # What the memo holds is taken as already copied. Buffers keep their dtype, as rotary angles must.
        memo: dict[int, Any] = dict(zip(map(id, self._layers), self._stand_ins, strict=True))
        replaced = {id(own) for layer in self._layers for own in layer.modules()}
        self._has_stale_copies = False
        for module in self._trainer.modules():
            for own in module.parameters(recurse=False) if id(module) not in replaced else ():
                memo[id(own)] = nn.Parameter(own.detach().to(dtype), requires_grad=False)
                self._has_stale_copies |= own.requires_grad and own.dtype != dtype
        self._halves = Halves(copy.deepcopy(self._trainer, memo))


def _base(layer: Any) -> Any:
    return layer.base_layer if isinstance(layer, LoraLinear) else layer


def _linear_layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if type(_base(child)) in (nn.Linear, Conv1D):
            yield child
        elif not isinstance(child, BaseTunerLayer):  # an adapter on some other kind of layer is left whole
            yield from _linear_layers(child)


@torch.no_grad()
def calibrated(network: Any, texts: Sequence[Ids]) -> list[Tensor]:
    """The largest value that each layer meets in each input channel, relative to its token's largest."""
    layers = list(_linear_layers(network))
    sizes = [torch.zeros(own.weight.shape[not isinstance(own, Conv1D)]) for own in map(_base, layers)]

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
