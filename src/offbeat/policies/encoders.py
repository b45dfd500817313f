"""Loading and checking the user's observation encoder."""

import copy
import inspect
import math
import os
from dataclasses import replace
from typing import Any

import torch
from gymnasium import spaces
from torch import nn

from offbeat.envs.user_files import is_file_reference, load_callable
from offbeat.errors import InputError
from offbeat.policies.seeding import seeded_torch
from offbeat.policies.spec import PolicySpec
from offbeat.policies.trunk import observation_tree

_TRIAL_BATCH_SIZE = 2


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
