"""From settings and spaces to a policy's spec, and back."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from offbeat.envs.images import image_shape, is_image
from offbeat.envs.layout import Layout, Leaf
from offbeat.envs.masks import MASK_PLACES
from offbeat.errors import InputError, notify
from offbeat.policies.config import NetworkConfig
from offbeat.policies.preprocessing import Preprocessing
from offbeat.policies.spec import PolicySpec

USUAL_IMAGE_SIZE, LARGEST_UNSCALED = 84, 128
ATARI_FRAMES = 4


def new_spec(given: Mapping[str, Any], obs: Layout, action: Layout, *, is_atari: bool) -> PolicySpec:
    """From those of `NetworkConfig`'s settings that the user has `given`. The spaces decide the automatic ones."""
    reads_images = given.get("images", NetworkConfig.images)
    images = [leaf for leaf in obs.leaves if reads_images and is_image(leaf)]
    longest_side = max((max(image_shape(leaf)[:2]) for leaf in images), default=0)
    if reads_images:
        for leaf in obs.leaves:
            _mention_surprises(leaf)
    if not images and (given.get("atari") or given.get("image_size")):
        raise InputError(
            f"{'atari' if given.get('atari') else 'image_size'} is for images, but {obs.space} holds none. An image is "
            "a Box of 16 by 16 or more, from 0 to 255 or to 1."
        )
    atari = given.get("atari", is_atari and bool(images))
    if atari and not is_atari:
        notify("This is no id of ale_py's, so atari changes what the policy sees, but skips no frames.")
    frames = given.get("frames", ATARI_FRAMES if atari else 1)
    image_size = given.get("image_size", USUAL_IMAGE_SIZE if longest_side > LARGEST_UNSCALED else None)
    return PolicySpec(
        obs,
        action,
        given.get("hidden", NetworkConfig.hidden),
        given.get("activation", NetworkConfig.activation),
        preprocessing=Preprocessing(frames, reads_images, image_size, atari),
        memory=given.get("memory_size", NetworkConfig.memory_size) if given.get("memory") == "gru" else 0,
    )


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


def with_masks(spec: PolicySpec, masks: bool | None, has_masks: bool, where: str) -> PolicySpec:
    """`masks` is the setting, and `has_masks` says whether `where`, an environment or a dataset, gives any."""
    if masks and not has_masks:
        raise InputError(
            f"masks is on, but {where} gives no action mask in {MASK_PLACES} at the start. Leave --masks out: a mask "
            "that comes later is obeyed without it."
        )
    return replace(spec, obeys_masks=masks is not False, uses_masks=has_masks, has_late_masks=False)


def with_custom_encoder(spec: PolicySpec, encoder: Any, seed: int) -> PolicySpec:
    if encoder is None:
        return spec
    from offbeat.policies.encoders import with_encoder

    return with_encoder(spec, encoder, seed)


def network_settings(spec: PolicySpec) -> dict[str, Any]:
    """Those that a policy's weights fix."""
    own = {"hidden": spec.hidden, "activation": spec.activation, **vars(spec.preprocessing)}
    return own | ({"memory": "gru", "memory_size": spec.memory} if spec.memory else {"memory": "none"})


def resolved_network_settings(spec: PolicySpec) -> dict[str, Any]:
    """What a run's config records of its spec. Without masks at the start, `masks` stays open for a later one."""
    return network_settings(spec) | ({"masks": True} if spec.needs_masks else {})
