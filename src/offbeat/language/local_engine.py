"""The in-process rollout engine: a copy of the trainer's network that is made for sampling.

The copy is one onnxruntime graph, or else the same modules with their linear layers replaced. A LoRA adapter is never
merged in, so the base weights are packed or quantised only once, and a small update is not lost in their rounding.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from offbeat.errors import notify
from offbeat.language.causal_lm import CausalLM
from offbeat.language.config import SamplerPrecision
from offbeat.language.generation import Decoder
from offbeat.language.linear import (
    Matmul,
    Quantisation,
    base_layer,
    find_linear_layers,
    lora_matrices,
    make_matmuls,
    weight_matrix,
)
from offbeat.language.onnx_decoder import OnnxDecoder, supports_onnx_decoder

# Above this, a second float32 copy costs more memory than its speed is worth.
MAX_PARAMETERS_TO_PACK = 500_000_000


class LocalEngine:
    """Holds the sampler's copy of `network`, in `precision`. int8 needs `input_maxima`, from `calibrate`."""

    def __init__(
        self, network: Any, precision: SamplerPrecision, weight_bits: int, input_maxima: Sequence[Tensor] = ()
    ) -> None:
        self._network = network
        self._dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self._layers = list(find_linear_layers(network))
        self._is_base_frozen = not any(base_layer(layer).weight.requires_grad for layer in self._layers)

        parameter_count = network.num_parameters()
        is_on_cpu = network.device.type == "cpu"
        is_worth_packing = is_on_cpu and self._is_base_frozen and parameter_count <= MAX_PARAMETERS_TO_PACK
        self._uses_onnxruntime = precision == "int8" or (precision == "fp32" and is_worth_packing)

        self._quantisation = None
        if precision == "int8":
            self._quantisation = Quantisation(weight_bits, dict(zip(self._layers, input_maxima, strict=True)))
            share = sum(weight_matrix(layer).numel() for layer in self._layers) / parameter_count
            if share < 0.5:
                notify(f"Only {share:.0%} of this model's weights are in plain linear layers. The rest are not int8.")
        self._build()

    def sync_weights(self) -> None:
        """Bring the copy up to date with the trainer's weights. In torch that is in place, as a CUDA graph needs."""
        if self._uses_onnxruntime and not self._is_base_frozen:
            self._build()
        for sync in self._syncs:
            sync()

    @contextlib.contextmanager
    def inference(self) -> Iterator[Decoder]:
        """Lend the decoder. While onnxruntime's threads have the cores, torch's must not spin on them too."""
        threads = torch.get_num_threads()
        try:
            torch.set_num_threads(1 if self._uses_onnxruntime else threads)
            with torch.inference_mode():
                yield self.decoder
        finally:
            torch.set_num_threads(threads)

    def _build(self) -> None:
        threads = torch.get_num_threads()
        self._syncs: list[Callable[[], None]] = []
        self.decoder: Decoder
        if self._uses_onnxruntime and supports_onnx_decoder(self._network):
            self.decoder = onnx_decoder = OnnxDecoder(self._network, self._quantisation, threads)
            self._syncs.append(onnx_decoder.sync_adapters)
            return

        matmuls: Sequence[Matmul | None] = [None] * len(self._layers)
        if self._uses_onnxruntime:
            matmuls = make_matmuls(self._layers, self._quantisation, threads)
        replacements = [
            InferenceLinear(layer, matmul, self._dtype) for layer, matmul in zip(self._layers, matmuls, strict=True)
        ]
        self.decoder = CausalLM(self._copy_network(replacements))
        self._syncs += [replacement.sync for replacement in replacements]

    def _copy_network(self, replacements: Sequence[nn.Module]) -> Any:
        """The network with these linear layers. Its other parameters share the trainer's memory, unless cast."""
        # deepcopy takes what its memo holds as already copied. Buffers keep their dtype, as rotary frequencies must.
        memo: dict[int, Any] = dict(zip(map(id, self._layers), replacements, strict=True))
        replaced_ids = {id(module) for layer in self._layers for module in layer.modules()}
        for module in self._network.modules():
            if id(module) in replaced_ids:
                continue
            for parameter in module.parameters(recurse=False):
                memo[id(parameter)] = own = nn.Parameter(parameter.detach().to(self._dtype), requires_grad=False)
                if parameter.requires_grad:
                    self._syncs.append(partial(_copy_unless_shared, own, parameter))
        return copy.deepcopy(self._network, memo)


class InferenceLinear(nn.Module):
    """The sampler's stand-in for the trainer's linear layer `source`: x @ W + (x @ A) @ B + bias.

    x @ W runs in `matmul` if there is one, and otherwise in torch.
    """

    def __init__(self, source: nn.Module, matmul: Matmul | None, dtype: torch.dtype) -> None:
        super().__init__()
        self._source = [source]  # in a list, so that it does not become a submodule
        self._matmul = matmul

        base = base_layer(source)
        self._matrix = weight_matrix(source) if matmul else weight_matrix(source).to(dtype)
        self.weight = self._matrix.T if isinstance(base, nn.Linear) else self._matrix
        self.bias = None if base.bias is None else base.bias.detach().to(dtype)
        self._lora = [matrix.to(dtype) for matrix in lora_matrices(source) or ()]

    def sync(self) -> None:
        """Copy whichever of the source's weights are trained."""
        source = self._source[0]
        for own, matrix in zip(self._lora, lora_matrices(source) or (), strict=True):
            own.copy_(matrix)
        if (base := base_layer(source)).weight.requires_grad:
            _copy_unless_shared(self._matrix, weight_matrix(source))
            if self.bias is not None:
                _copy_unless_shared(self.bias, base.bias)

    def forward(self, x: Tensor) -> Tensor:
        flat = x.reshape(-1, x.shape[-1])
        y = torch.from_numpy(self._matmul(flat.numpy())) if self._matmul and len(flat) else flat @ self._matrix
        if self._lora:
            lora_a, lora_b = self._lora
            y.addmm_(flat @ lora_a, lora_b)
        if self.bias is not None:
            y.add_(self.bias)
        return y.view(*x.shape[:-1], y.shape[1])


def _copy_unless_shared(target: Tensor, source: Tensor) -> None:
    if target.data_ptr() != source.data_ptr():
        target.data.copy_(source.detach())
