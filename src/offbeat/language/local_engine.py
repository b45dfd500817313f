"""The sampler's own copy of a network: one fused graph, or the same modules with other linear layers.

An adapter stays beside its layer instead of being merged in. The large matrix is then prepared only once,
and a small update is not lost in its rounding.
"""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offbeat.errors import notify
from offbeat.language.causal_lm import CausalLM
from offbeat.language.config import Precision
from offbeat.language.linear import adapter_of, base_of, linear_layers, matrix_of
from offbeat.language.onnx_decoder import OnnxDecoder, can_be_fused
from offbeat.language.products import Product, Quantisation, products_of
from offbeat.language.sampler import Reader

# Above this, a second float32 copy costs more memory than its speed is worth.
MOST_WEIGHTS_TO_PACK = 500_000_000


class Linear(nn.Module):
    """Stands in for the trainer's `source`, which is a linear layer with or without an adapter."""

    def __init__(self, source: Any, product: Product | None, dtype: torch.dtype) -> None:
        super().__init__()
        base, matrix = base_of(source), matrix_of(source)
        self._product, self._dtype, self._source = product, dtype, [source]  # listed, so as to be no submodule
        self._matrix = matrix if product else matrix.to(dtype)
        self.weight = self._matrix.T if isinstance(base, nn.Linear) else self._matrix
        self.bias = None if base.bias is None else base.bias.detach().to(dtype)
        self.take_adapter()

    def take_adapter(self) -> None:
        self._adapter = [own.to(self._dtype) for own in adapter_of(self._source[0]) or ()]

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        y = torch.from_numpy(self._product(rows.numpy())) if self._product and len(rows) else rows @ self._matrix
        if self._adapter:
            y.addmm_(rows @ self._adapter[0], self._adapter[1])
        return (y if self.bias is None else y.add_(self.bias)).view(*x.shape[:-1], y.shape[1])


class LocalEngine:
    """int8 needs `input_sizes`, from `calibrated`."""

    def __init__(self, network: Any, precision: Precision, bits: int, input_sizes: Sequence[Tensor] = ()) -> None:
        self._trainer, self._precision, self._layers = network, precision, list(linear_layers(network))
        self._is_frozen = not any(base_of(own).weight.requires_grad for own in self._layers)
        is_worth_packing = self._is_frozen and network.num_parameters() <= MOST_WEIGHTS_TO_PACK
        self._has_products = precision == "int8" or (
            precision == "fp32" and network.device.type == "cpu" and is_worth_packing
        )
        self._quantisation = None
        if precision == "int8":
            self._quantisation = Quantisation(bits, dict(zip(self._layers, input_sizes, strict=True)))
            if (share := sum(matrix_of(own).numel() for own in self._layers) / network.num_parameters()) < 0.5:
                notify(f"Only {share:.0%} of this model's weights are in plain linear layers. The rest are not int8.")
        self._build()

    def take_weights(self) -> None:
        if not self._is_frozen or self._has_stale_copies:
            self._build()
        for take in self._adapter_takers:
            take()

    @contextlib.contextmanager
    def running(self) -> Iterator[Reader]:
        """While onnxruntime's threads have the cores, torch's must not spin on them too."""
        threads = torch.get_num_threads()
        try:
            torch.set_num_threads(1 if self._has_products else threads)
            with torch.inference_mode():
                yield self._reader
        finally:
            torch.set_num_threads(threads)

    def _build(self) -> None:
        self._has_stale_copies, threads = False, torch.get_num_threads()
        self._reader: Reader
        if self._has_products and can_be_fused(self._trainer):
            self._reader = fused = OnnxDecoder(self._trainer, self._quantisation, threads)
            self._adapter_takers = [fused.take_adapters]
            return
        dtype = torch.bfloat16 if self._precision == "bf16" else torch.float32
        products: Sequence[Product | None] = [None] * len(self._layers)
        if self._has_products:
            products = products_of(self._layers, self._quantisation, threads)
        stand_ins = [Linear(*pair, dtype) for pair in zip(self._layers, products, strict=True)]
        # What the memo holds is taken as already copied. Buffers keep their dtype, as rotary angles must.
        memo: dict[int, Any] = dict(zip(map(id, self._layers), stand_ins, strict=True))
        replaced = {id(own) for layer in self._layers for own in layer.modules()}
        for module in self._trainer.modules():
            for own in module.parameters(recurse=False) if id(module) not in replaced else ():
                memo[id(own)] = nn.Parameter(own.detach().to(dtype), requires_grad=False)
                self._has_stale_copies |= own.requires_grad and own.dtype != dtype
        self._reader = CausalLM(copy.deepcopy(self._trainer, memo))
        self._adapter_takers = [own.take_adapter for own in stand_ins]
