"""From settings and spaces to a policy's spec, and back."""

import math
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from offbeat.envs.images import image_shape, is_image
from offbeat.envs.layout import Layout, Leaf
from offbeat.envs.masks import MASK_PLACES
from offbeat.errors import InputError, notify
from offbeat.policies.config import NetworkConfig
from offbeat.policies.preprocessing import Preprocessing
from offbeat.policies.spec import PolicySpec

Config = TypeVar("Config", bound=NetworkConfig)

USUAL_IMAGE_SIZE, LARGEST_UNSCALED = 84, 128
ATARI_FRAMES = 4


def new_spec(config: NetworkConfig, obs: Layout, action: Layout, *, is_atari: bool) -> PolicySpec:
    images = [leaf for leaf in obs.leaves if config.images and is_image(leaf)]
    longest = max((max(image_shape(leaf)[:2]) for leaf in images), default=0)
    for leaf in obs.leaves if config.images else ():
        _mention_surprises(leaf)
    if not longest and (config.atari or config.image_size):
        raise InputError(
            f"{'atari' if config.atari else 'image_size'} is for images, but {obs.space} holds none. An image is a "
            "Box of 16 by 16 or more, from 0 to 255 or to 1."
        )
    atari = is_atari and longest > 0 if config.atari is None else config.atari
    if atari and not is_atari:
        notify("This is no id of ale_py's, so atari changes what the policy sees, but skips no frames.")
    image_size = config.image_size or (USUAL_IMAGE_SIZE if longest > LARGEST_UNSCALED else None)
    preprocessing = Preprocessing(config.frames or (ATARI_FRAMES if atari else 1), config.images, image_size, atari)
    memory = config.memory_size if config.memory == "gru" else 0
    return PolicySpec(obs, action, config.hidden, config.activation, preprocessing=preprocessing, memory=memory)


def _mention_surprises(leaf: Leaf) -> None:
    if is_image(leaf) and leaf.dtype.kind == "f":
        notify(
            f"{leaf.name} is read as an image, so it is clipped to its bounds and kept in 256 levels. "
            "--no-images keeps its numbers."
        )
    elif not is_image(leaf) and leaf.dtype == np.uint8 and len(leaf.shape) > 2 and math.prod(leaf.shape) > 10_000:
        notify(
            f"{leaf.name}, of shape {leaf.shape}, is read as one long vector. If it is a stack of images, "
            "give single ones, and --frames."
        )


def with_masks(spec: PolicySpec, config: NetworkConfig, has_masks: bool, where: str) -> PolicySpec:
    if config.masks and not has_masks:
        raise InputError(
            f"masks is on, but {where} gives no action mask in {MASK_PLACES} at the start. Leave --masks out: a mask "
            "that comes later is obeyed without it."
        )
    return replace(spec, obeys_masks=config.masks is not False, uses_masks=has_masks, has_late_masks=False)


def with_custom_encoder(spec: PolicySpec, encoder: Any, seed: int) -> PolicySpec:
    if encoder is None:
        return spec
    from offbeat.policies.encoders import with_encoder

    return with_encoder(spec, encoder, seed)


def network_settings(spec: PolicySpec) -> dict[str, Any]:
    """Those that a policy's weights fix."""
    own = {"hidden": spec.hidden, "activation": spec.activation, **vars(spec.preprocessing)}
    return own | ({"memory": "gru", "memory_size": spec.memory} if spec.memory else {"memory": "none"})


def resolved_by(config: Config, spec: PolicySpec, sequence_length: int) -> Config:
    length = (config.sequence_length or sequence_length) if spec.memory else config.sequence_length
    masks = True if spec.needs_masks else config.masks  # left open where one could still turn up
    return replace(config, **network_settings(spec), masks=masks, sequence_length=length)
