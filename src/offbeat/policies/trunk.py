"""The trunk that the actor and the critic share: CNNs or the user's encoder, and then any GRU."""

import copy
import inspect
import math
import os
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from offbeat.cuda.graphs import Graphed, tf32
from offbeat.cuda.transfers import to_device
from offbeat.envs.layout import Leaf
from offbeat.envs.user_code import is_file_reference, load_callable
from offbeat.errors import InputError
from offbeat.policies.inputs import NetworkInputs, concatenate_ranges
from offbeat.policies.spec import TRUNK, PolicySpec, cnn_architecture
from offbeat.policies.torch_utils import copy_into, seeded_torch, to_numpy
from offbeat.storage import Tensors

_TRIAL_BATCH_SIZE = 2


class CNN(nn.Module):
    """Encodes uint8 images, (batch size, frames, height, width, channels), as (batch size, features)."""

    def __init__(self, frames: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        architecture = cnn_architecture(shape)
        height, width, channels = shape
        channels *= frames
        self.convolutions = nn.ModuleList()
        for filters, kernel, stride in architecture.convolutions:
            self.convolutions.append(nn.Conv2d(channels, filters, kernel, stride))
            height, width, channels = (height - kernel) // stride + 1, (width - kernel) // stride + 1, filters
        self.linear = nn.Linear(height * width * channels, architecture.n_outputs)

    def forward(self, pixels: Tensor) -> Tensor:
        first = cast(nn.Conv2d, self.convolutions[0])
        x = torch.cat(pixels.unbind(1), dim=3).float().permute(0, 3, 1, 2)  # far faster than transposing the bytes
        # Scaling the first layer's weights is cheaper than scaling the pixels.
        x = nn.functional.conv2d(x, first.weight / 255, first.bias, first.stride).relu_()
        for convolution in self.convolutions[1:]:
            x = convolution(x).relu_()
        return self.linear(x.permute(0, 2, 3, 1).flatten(1)).relu_()


class Trunk(nn.Module):
    """Maps `NetworkInputs` to the embedding that both MLPs read: the encoded observation, then any GRU's state.

    It is always in evaluation mode, since dropout or batch statistics would make the learner differ from the sampler.
    """

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        self._spec, preprocessor = spec, spec.preprocessor
        self.encoder = copy.deepcopy(spec.encoder)
        image_fields = preprocessor.image_fields if spec.encoder is None else []
        self.cnns = nn.ModuleList(CNN(preprocessor.frames, image.shape) for image in image_fields)
        self.gru = nn.GRU(spec.encoded_width, spec.memory, batch_first=True) if spec.memory else None
        self.train()

    def train(self, mode: bool = True) -> "Trunk":
        super().train(False)
        if self.gru is not None:
            self.gru.train()  # it has no dropout, and cuDNN refuses a backward pass otherwise
        return self

    def forward(self, inputs: NetworkInputs, device: torch.device) -> Tensor:
        features, *images = to_device((inputs.features, *inputs.images), device)
        x = self.encode(features, images)
        if self.gru is None:
            return x

        # Pad the chunks to one length. The padding comes after a chunk's steps, and so never affects them.
        assert inputs.lengths is not None and inputs.memory is not None
        n_chunks, max_length = len(inputs.lengths), int(inputs.lengths.max())
        positions = to_device(concatenate_ranges(max_length * np.arange(n_chunks), inputs.lengths), device)
        padded = x.new_zeros(n_chunks * max_length, x.shape[1]).index_copy(0, positions, x)

        initial_state = to_device(np.ascontiguousarray(inputs.memory), device)[None]
        states, _ = self.gru(padded.view(n_chunks, max_length, -1), initial_state)
        return torch.cat([x, states.flatten(0, 1)[positions]], dim=1)

    def encode(self, features: Tensor, images: list[Tensor]) -> Tensor:
        """The part before the GRU: the user's encoder, or the features beside each CNN's output."""
        if self.encoder is None:
            return torch.cat([features, *(cnn(image) for cnn, image in zip(self.cnns, images, strict=True))], dim=1)
        return self.encoder(observation_tree(self._spec, features, images)).flatten(1)


class Embedder:
    """An `Embed` that runs a trunk with given weights, from arrays to arrays."""

    def __init__(self, spec: PolicySpec, weights: Tensors | None = None, device: str = "cpu") -> None:
        self._device = torch.device(device)
        self.trunk = new_trunk(spec).to(self._device)
        self._encode = Graphed(lambda features, *images: self.trunk.encode(features, list(images)), self._device)
        if weights is not None:
            self.load(weights)

    def load(self, weights: Tensors) -> None:
        copy_into(self.trunk.state_dict(prefix=TRUNK), weights)

    @torch.no_grad()
    def __call__(self, inputs: NetworkInputs) -> np.ndarray:
        if self.trunk.gru is not None or len(inputs) > _images_per_pass(self._device):
            return embed_in_batches(self.trunk, inputs, self._device)
        return self._encode(*to_device((inputs.features, *inputs.images), self._device)).cpu().numpy()


@torch.no_grad()
def embed_in_batches(trunk: Trunk, inputs: NetworkInputs, device: torch.device) -> np.ndarray:
    """Run the trunk without gradients, on a few images at a time."""
    parts = [inputs]
    if inputs.images and len(inputs) > _images_per_pass(device):
        n_parts = min(inputs.n_sequences, math.ceil(len(inputs) / _images_per_pass(device)))
        groups = np.array_split(np.arange(inputs.n_sequences), n_parts)
        parts = [inputs.take_sequences(sequences)[0] for sequences in groups]
    with tf32(device):
        return torch.cat([trunk(part, device) for part in parts]).cpu().numpy()


def _images_per_pass(device: torch.device) -> int:
    """On a CPU, few enough to keep a convolution's activations in the cache."""
    return 64 if device.type == "cpu" else 1024


def new_trunk(spec: PolicySpec) -> Trunk:
    """A trunk to load weights into. Making it leaves the caller's generator alone."""
    with seeded_torch(0):
        return Trunk(spec)


def initial_trunk_weights(spec: PolicySpec, seed: int) -> Tensors:
    """Orthogonal weights for the CNNs, torch's default for the GRU, and the encoder's as they are."""
    with seeded_torch(seed):
        trunk = Trunk(spec)
        for parameter in trunk.cnns.parameters():
            if parameter.ndim > 1:
                nn.init.orthogonal_(parameter, math.sqrt(2))
            else:
                nn.init.zeros_(parameter)
    return to_numpy(trunk.state_dict(prefix=TRUNK), copy=True)


def observation_tree(spec: PolicySpec, features: Tensor, images: list[Tensor]) -> Any:
    """The input of the user's encoder: the observation's structure, with a float32 batch at each leaf."""
    preprocessor, layout = spec.preprocessor, spec.preprocessor.vectors
    features = features.clone()  # an encoder may work in place

    def vector(leaf: Leaf) -> Tensor:
        if leaf.is_continuous:
            return features[:, leaf.columns].reshape(-1, *leaf.shape or (1,))
        first, last = layout.choice_offsets[[leaf.columns.start, leaf.columns.stop]].tolist()
        one_hot = features[:, first:last]
        return one_hot.unflatten(1, (preprocessor.frames, -1)) if preprocessor.frames > 1 else one_hot

    leaves = [vector(leaf) for leaf in layout.leaves]
    leaves += [image.permute(0, 1, 4, 2, 3).flatten(1, 2).float() / 255 for image in images]
    return spec.obs.join([leaves[preprocessor.order.index(index)] for index in range(len(leaves))])


def check_encoder_weights(spec: PolicySpec, weights: Tensors) -> None:
    """Raise InputError unless the spec's encoder has the same tensors, by name and shape, as the saved one."""
    prefix = f"{TRUNK}encoder."
    given = {name: tuple(tensor.shape) for name, tensor in spec.encoder.state_dict().items()}
    saved = {name.removeprefix(prefix): array.shape for name, array in weights.items() if name.startswith(prefix)}
    for name in sorted(given.keys() | saved.keys()):
        given_shape, saved_shape = given.get(name, "absent"), saved.get(name, "absent")
        if given_shape != saved_shape:
            raise InputError(
                f"This is not the encoder that the policy was trained with: its {name!r} is {given_shape}, where the "
                f"policy's is {saved_shape}."
            )


def with_encoder(spec: PolicySpec, encoder: Any, seed: int = 0) -> PolicySpec:
    """Add a copy of the user's encoder to `spec`, after a trial call that checks it and measures its output.

    `encoder` is a module, a class or function that makes one, or `file.py:name`.
    """
    preprocessor = spec.preprocessor
    features = torch.zeros(_TRIAL_BATCH_SIZE, preprocessor.vectors.width)
    images = [
        torch.zeros(_TRIAL_BATCH_SIZE, preprocessor.frames, *image.shape, dtype=torch.uint8)
        for image in preprocessor.image_fields
    ]
    obs = observation_tree(spec, features, images)

    with seeded_torch(seed), torch.no_grad():
        module = copy.deepcopy(_instantiate_encoder(encoder, _infer_space(obs))).to("cpu").float().eval()
        try:
            output = module(obs)  # which also gives lazy layers their sizes
        except Exception as error:
            shapes = spec.obs.join([tuple(leaf.shape) for leaf in spec.obs.split(obs)])
            error.add_note(f"offbeat called the encoder with float32 tensors of the shapes {shapes}.")
            raise

    if not isinstance(output, torch.Tensor) or output.ndim < 2 or len(output) != _TRIAL_BATCH_SIZE:
        returned = f"shape {tuple(output.shape)}" if isinstance(output, torch.Tensor) else f"a {type(output).__name__}"
        raise InputError(
            f"The encoder returned {returned} for {_TRIAL_BATCH_SIZE} observations. Return (batch size, features)."
        )
    width = output[0].numel()
    if spec.encoder_width not in (0, width):
        raise InputError(f"The encoder gives {width} features, but the policy's gave {spec.encoder_width}.")
    return replace(spec, encoder=module, encoder_width=width)


def _infer_space(obs: Any) -> spaces.Space:
    """A space with the structure and shapes of a batch of observations, less the batch axis."""
    if isinstance(obs, dict):
        return spaces.Dict([(key, _infer_space(child)) for key, child in obs.items()])
    if isinstance(obs, tuple):
        return spaces.Tuple(map(_infer_space, obs))
    if isinstance(obs, str):
        return spaces.Text(1)
    return spaces.Box(-math.inf, math.inf, tuple(obs.shape[1:]))


def _instantiate_encoder(encoder: Any, space: spaces.Space) -> nn.Module:
    """Resolve what the user gave to a module. A factory with a required argument is passed `space`."""
    resolved = os.fspath(encoder) if isinstance(encoder, os.PathLike) else encoder
    if isinstance(resolved, str) and is_file_reference(resolved):
        resolved = load_callable(resolved)
    if callable(resolved) and not isinstance(resolved, nn.Module):
        takes_space = any(
            parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
            for parameter in inspect.signature(resolved).parameters.values()
        )
        resolved = resolved(space) if takes_space else resolved()
    if not isinstance(resolved, nn.Module):
        raise InputError(
            f"encoder (--encoder) is {encoder!r:.80}, but must be a torch.nn.Module, a class or function that "
            "makes one, or path/file.py:name for such."
        )
    return resolved
