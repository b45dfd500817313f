"""The user's own encoder: from what they gave to a module that is known to read the observations."""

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

_TRIAL_ROWS = 2


def with_encoder(spec: PolicySpec, encoder: Any, seed: int = 0) -> PolicySpec:
    """`encoder` is a module, a class or function that makes one, or `file.py:name`. The user's own is not changed."""
    preprocessor = spec.preprocessor
    features = torch.zeros(_TRIAL_ROWS, preprocessor.vectors.width)
    images = [
        torch.zeros(_TRIAL_ROWS, preprocessor.frames, *own.shape, dtype=torch.uint8)
        for own in preprocessor.image_fields
    ]
    tree = observation_tree(spec, features, images)
    with seeded_torch(seed), torch.no_grad():
        module = copy.deepcopy(_made(encoder, _space_of(tree))).to("cpu").float().eval()
        try:
            output = module(tree)  # which also gives lazy layers their sizes
        except Exception as error:
            shapes = spec.obs.join([tuple(own.shape) for own in spec.obs.split(tree)])
            error.add_note(f"offbeat called the encoder with float32 tensors of the shapes {shapes}.")
            raise
    if not isinstance(output, torch.Tensor) or output.ndim < 2 or len(output) != _TRIAL_ROWS:
        found = f"shape {tuple(output.shape)}" if isinstance(output, torch.Tensor) else f"a {type(output).__name__}"
        raise InputError(f"The encoder returned {found} for {_TRIAL_ROWS} observations. Return (rows, features).")
    width = output[0].numel()
    if spec.encoder_width not in (0, width):
        raise InputError(f"The encoder gives {width} features, but the policy's gave {spec.encoder_width}.")
    return replace(spec, encoder=module, encoder_width=width)


def _space_of(tree: Any) -> spaces.Space:
    if isinstance(tree, dict):
        return spaces.Dict([(key, _space_of(own)) for key, own in tree.items()])
    if isinstance(tree, tuple):
        return spaces.Tuple(map(_space_of, tree))
    return spaces.Text(1) if isinstance(tree, str) else spaces.Box(-math.inf, math.inf, tuple(tree.shape[1:]))


def _made(encoder: Any, space: spaces.Space) -> nn.Module:
    given = os.fspath(encoder) if isinstance(encoder, os.PathLike) else encoder
    made = load_callable(given) if isinstance(given, str) and is_file_reference(given) else given
    if callable(made) and not isinstance(made, nn.Module):
        parameters = inspect.signature(made).parameters.values()
        needed = [own for own in parameters if own.default is own.empty and own.kind <= own.POSITIONAL_OR_KEYWORD]
        made = made(*[space][: len(needed)])
    if not isinstance(made, nn.Module):
        raise InputError(
            f"encoder (--encoder) is {encoder!r:.80}, but must be a torch.nn.Module, a class or function that "
            "makes one, or path/file.py:name for such."
        )
    return made
