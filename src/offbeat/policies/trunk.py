"""What the actor and the critic share: convolutions or the user's encoder, and then the memory."""

import copy
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offbeat.envs.layout import Leaf
from offbeat.errors import InputError
from offbeat.policies.inputs import NetworkInputs, spans
from offbeat.policies.seeding import seeded_torch
from offbeat.policies.spec import TRUNK, PolicySpec, cnn_plan
from offbeat.policies.tensors import copy_into, to_numpy
from offbeat.storage import Tensors

# Keeps a convolution's activations in the cache.
IMAGES_A_PASS = 64


class CNN(nn.Module):
    """Bytes, as (n, frames, height, width, channels), to (n, width)."""

    def __init__(self, frames: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        (layers, outputs), (height, width, channels) = cnn_plan(shape), shape
        self.convolutions, channels = nn.ModuleList(), frames * channels
        for filters, kernel, stride in layers:
            self.convolutions.append(nn.Conv2d(channels, filters, kernel, stride))
            height, width, channels = (height - kernel) // stride + 1, (width - kernel) // stride + 1, filters
        self.linear = nn.Linear(height * width * channels, outputs)

    def forward(self, pixels: Tensor) -> Tensor:
        first: Any = self.convolutions[0]
        x = torch.cat(pixels.unbind(1), dim=3).float().permute(0, 3, 1, 2)  # far faster than transposing the bytes
        x = nn.functional.conv2d(x, first.weight / 255, first.bias, first.stride).relu_()
        for convolution in self.convolutions[1:]:
            x = convolution(x).relu_()
        return self.linear(x.permute(0, 2, 3, 1).flatten(1)).relu_()


class Trunk(nn.Module):
    """It is always in evaluation mode: dropout or batch statistics would make the learner differ from the sampler."""

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        self._spec, preprocessor = spec, spec.preprocessor
        self.encoder = copy.deepcopy(spec.encoder)
        image_fields = preprocessor.image_fields if spec.encoder is None else []
        self.cnns = nn.ModuleList(CNN(preprocessor.frames, own.shape) for own in image_fields)
        self.gru = nn.GRU(spec.encoded_width, spec.memory, batch_first=True) if spec.memory else None
        self.train()

    def train(self, mode: bool = True) -> "Trunk":
        super().train(False)
        if self.gru is not None:
            self.gru.train()  # it has no dropout, and cuDNN refuses a backward pass otherwise
        return self

    def forward(self, inputs: NetworkInputs, device: torch.device) -> Tensor:
        features, *images = (torch.from_numpy(own).to(device) for own in (inputs.features, *inputs.images))
        x = self.encode(features, images)
        if self.gru is None:
            return x
        assert inputs.lengths is not None and inputs.memory is not None
        chunks, longest = len(inputs.lengths), int(inputs.lengths.max())
        # Padding comes after a piece's rows, and so never reaches them.
        places = torch.from_numpy(spans(longest * np.arange(chunks), inputs.lengths)).to(device)
        padded = x.new_zeros(chunks * longest, x.shape[1]).index_copy(0, places, x).view(chunks, longest, -1)
        states = self.gru(padded, torch.from_numpy(np.ascontiguousarray(inputs.memory)).to(device)[None])[0]
        return torch.cat([x, states.flatten(0, 1)[places]], dim=1)

    def encode(self, features: Tensor, images: list[Tensor]) -> Tensor:
        if self.encoder is None:
            return torch.cat([features, *(cnn(own) for cnn, own in zip(self.cnns, images, strict=True))], dim=1)
        return self.encoder(observation_tree(self._spec, features, images)).flatten(1)


class Embedder:
    """A trunk with given weights, from arrays to arrays."""

    def __init__(self, spec: PolicySpec, weights: Tensors | None = None, device: str = "cpu") -> None:
        self._device = torch.device(device)
        self.trunk = new_trunk(spec).to(self._device)
        if weights is not None:
            self.load(weights)

    def load(self, weights: Tensors) -> None:
        copy_into(self.trunk.state_dict(prefix=TRUNK), weights)

    def __call__(self, inputs: NetworkInputs) -> np.ndarray:
        return embed_in_batches(self.trunk, inputs, self._device)


@torch.no_grad()
def embed_in_batches(trunk: Trunk, inputs: NetworkInputs, device: torch.device) -> np.ndarray:
    parts = [inputs]
    if inputs.images and len(inputs) > IMAGES_A_PASS:
        count = min(inputs.units, math.ceil(len(inputs) / IMAGES_A_PASS))
        parts = [inputs.take(units)[0] for units in np.array_split(np.arange(inputs.units), count)]
    return torch.cat([trunk(part, device) for part in parts]).cpu().numpy()


def new_trunk(spec: PolicySpec) -> Trunk:
    """For weights to be loaded into. The caller's generator is left alone."""
    with seeded_torch(0):
        return Trunk(spec)


def first_weights(spec: PolicySpec, seed: int) -> Tensors:
    with seeded_torch(seed):
        trunk = Trunk(spec)
        for weight in trunk.cnns.parameters():
            nn.init.orthogonal_(weight, math.sqrt(2)) if weight.ndim > 1 else nn.init.zeros_(weight)
    return to_numpy(trunk.state_dict(prefix=TRUNK), copy=True)


def observation_tree(spec: PolicySpec, features: Tensor, images: list[Tensor]) -> Any:
    """What an encoder is given: the observation's own tree, with a batch of float32 at each leaf."""
    preprocessor, layout = spec.preprocessor, spec.preprocessor.vectors
    features = features.clone()  # an encoder may work in place

    def vector(leaf: Leaf) -> Tensor:
        if leaf.is_continuous:
            return features[:, leaf.columns].reshape(-1, *leaf.shape or (1,))
        first, last = layout.choice_offsets[[leaf.columns.start, leaf.columns.stop]].tolist()
        one_hot = features[:, first:last]
        return one_hot.unflatten(1, (preprocessor.frames, -1)) if preprocessor.frames > 1 else one_hot

    seen = [*map(vector, layout.leaves), *(own.permute(0, 1, 4, 2, 3).flatten(1, 2).float() / 255 for own in images)]
    return spec.obs.join([seen[preprocessor.order.index(index)] for index in range(len(seen))])


def check_encoder_weights(spec: PolicySpec, weights: Tensors) -> None:
    prefix = f"{TRUNK}encoder."
    given = {name: tuple(own.shape) for name, own in spec.encoder.state_dict().items()}
    saved = {name.removeprefix(prefix): own.shape for name, own in weights.items() if name.startswith(prefix)}
    for name in sorted(given.keys() | saved.keys()):
        ours, theirs = (shapes.get(name, "absent") for shapes in (saved, given))
        if ours != theirs:
            raise InputError(
                f"This is not the encoder that the policy was trained with: its {name!r} is {theirs}, where the "
                f"policy's is {ours}."
            )
