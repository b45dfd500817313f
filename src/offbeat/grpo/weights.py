"""The weights that the learner trains: whole on every rank, or sharded among them with FSDP2."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.grpo.config import GRPOConfig
from offbeat.language.causal_lm import CausalLM, blocks
from offbeat.language.checks import make_checked_causal_lm
from offbeat.language.generation import SamplingParams
from offbeat.language.logprobs import compute_logprobs
from offbeat.language.models import DTYPES, LanguageModel
from offbeat.policies.torch_utils import sum_gradients, swapped_parameters, to_numpy, usable_device
from offbeat.ranks import Ranks
from offbeat.storage import Tensors

Output = TypeVar("Output")


class WholeWeights:
    """The model's own trainable parameters. Each rank has them all, and the ranks sum their gradients."""

    def __init__(self, config: GRPOConfig, model: LanguageModel, ranks: Ranks) -> None:
        self._ranks = ranks
        self.parameters: Mapping[str, Tensor] = model.trainable_parameters()
        self.model = model
        """With the current weights, for one rank to run alone."""
        self._causal_lm = make_checked_causal_lm(
            model, autocast=config.precision == "bf16", gradient_checkpointing=config.gradient_checkpointing
        )

    def forward(self, function: Callable[[CausalLM], Output]) -> Output:
        return function(self._causal_lm)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def passes(self, _count: int) -> contextlib.AbstractContextManager[None]:
        """For a block with so many calls of `forward`, each with its `backward` if gradients are enabled."""
        return contextlib.nullcontext()

    def swapped(self, values: Mapping[str, Tensor]) -> contextlib.AbstractContextManager[None]:
        return swapped_parameters(self.parameters, values)

    def clip_gradient(self, max_norm: float) -> float:
        """Clip the gradient of all ranks' losses, and return its norm before."""
        sum_gradients(self.parameters.values(), self._ranks)
        return nn.utils.clip_grad_norm_(self.parameters.values(), max_norm).item()

    def refresh_model(self) -> None:
        """After an update."""

    def to_arrays(self, tensors: Mapping[str, Tensor]) -> Tensors:
        return to_numpy(tensors)

    def to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.model.device)


class ShardedWeights:
    """`WholeWeights` for full fine-tuning on several ranks, each with a part of the weights, gradients and moments.

    Every rank must make the same calls. So that sampling and evaluation need not, `model` is a whole copy in the
    trainer's precision: in bfloat16, an eighth of what is sharded. The given model stays on the CPU.
    """

    def __init__(self, config: GRPOConfig, model: LanguageModel, ranks: Ranks) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        self._ranks, device, dtype = ranks, usable_device(config.device), DTYPES[config.precision]
        self._mesh = ranks.device_mesh(device)
        self.model = model
        if (device.type, dtype) != ("cpu", torch.float32):
            # deepcopy takes what its memo holds as already copied. Buffers keep their dtype.
            memo = {id(x): nn.Parameter(x.detach().to(device, dtype)) for x in model.network.parameters()}
            network = copy.deepcopy(model.network, memo).to(device)
            self.model = replace(model, network=network, spec=replace(model.spec, precision=config.precision))
        causal_lm = make_checked_causal_lm(self.model, gradient_checkpointing=config.gradient_checkpointing)

        # The head and the embeddings belong to the root, whose forward pass therefore includes the logits.
        self._root = _Root(copy.deepcopy(model.network))
        precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in (*blocks(self._root.network), self._root):
            fully_shard(module, mesh=self._mesh, mp_policy=precision, reshard_after_forward=True)
        self._causal_lm = causal_lm.with_sharded_network(self._root.network)
        self.parameters: Mapping[str, Tensor] = dict(self._root.network.named_parameters())

    def forward(self, function: Callable[[CausalLM], Output]) -> Output:
        return self._root(lambda: function(self._causal_lm))

    def backward(self, loss: Tensor) -> None:
        (loss * self._ranks.count).backward()  # FSDP averages over the ranks

    @contextlib.contextmanager
    def passes(self, count: int) -> Iterator[None]:
        """Each pass is collective, so a rank with fewer than another adds some that change nothing."""
        missing = max(self._ranks.gather(count)) - count
        yield
        for _ in range(missing):
            logp = self.forward(lambda causal_lm: compute_logprobs(causal_lm, [[1]], [[1]], SamplingParams())).logp
            if torch.is_grad_enabled():
                self.backward(0 * logp.sum())

    @contextlib.contextmanager
    def swapped(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        """By copying, since FSDP keeps views of the shards."""
        originals = {name: parameter.detach().clone() for name, parameter in self.parameters.items()}
        self._load(values)
        yield
        self._load(originals)

    def clip_gradient(self, max_norm: float) -> float:
        return _whole(nn.utils.clip_grad_norm_(self.parameters.values(), max_norm)).item()

    @torch.no_grad()
    def refresh_model(self) -> None:
        for name, parameter in self.model.network.named_parameters():
            parameter.copy_(_whole(self.parameters[name].to(parameter.dtype)))

    def to_arrays(self, tensors: Mapping[str, Tensor]) -> Tensors:
        """Whole arrays on the first rank, and nothing on the others. One tensor at a time is whole on the device."""
        arrays: Tensors = {}
        for name, tensor in sorted(tensors.items()):
            whole = _whole(tensor.detach())
            if self._ranks.is_first:
                arrays |= to_numpy({name: whole}, copy=True)
        return arrays

    def to_tensor(self, array: np.ndarray) -> Tensor:
        from torch.distributed.tensor import Shard, distribute_tensor

        return distribute_tensor(torch.tensor(array), self._mesh, [Shard(0)])

    @torch.no_grad()
    def _load(self, values: Mapping[str, Tensor]) -> None:
        for name, parameter in self.parameters.items():
            parameter.copy_(values[name])


class _Root(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


def _whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
