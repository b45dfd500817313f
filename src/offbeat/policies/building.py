"""Building a `PolicySpec` from settings and spaces, and reading the settings back from one."""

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

DEFAULT_IMAGE_SIZE = 84
MAX_UNSCALED_IMAGE_SIZE = 128
ATARI_FRAMES = 4


def new_spec(given: Mapping[str, Any], obs: Layout, action: Layout, *, is_atari: bool) -> PolicySpec:
    """Build a spec from the `NetworkConfig` settings that the user has `given`. The spaces decide the rest."""
    reads_images = given.get("images", NetworkConfig.images)
    images = [leaf for leaf in obs.leaves if reads_images and is_image(leaf)]
    longest_side = max((max(image_shape(leaf)[:2]) for leaf in images), default=0)
    if reads_images:
        for leaf in obs.leaves:
            _warn_if_misread(leaf)
    if not images and (given.get("atari") or given.get("image_size")):
        raise InputError(
            f"{'atari' if given.get('atari') else 'image_size'} is for images, but {obs.space} holds none. An image is "
            "a Box of 16 by 16 or more, from 0 to 255 or to 1."
        )

    atari = given.get("atari", is_atari and bool(images))
    if atari and not is_atari:
        notify("This is no id of ale_py's, so atari changes what the policy sees, but skips no frames.")
    frames = given.get("frames", ATARI_FRAMES if atari else 1)
    image_size = given.get("image_size", DEFAULT_IMAGE_SIZE if longest_side > MAX_UNSCALED_IMAGE_SIZE else None)
    return PolicySpec(
        obs=obs,
        action=action,
        hidden=given.get("hidden", NetworkConfig.hidden),
        activation=given.get("activation", NetworkConfig.activation),
        preprocessing=Preprocessing(frames=frames, images=reads_images, image_size=image_size, atari=atari),
        memory=given.get("memory_size", NetworkConfig.memory_size) if given.get("memory") == "gru" else 0,
    )


def _warn_if_misread(leaf: Leaf) -> None:
    """Warn if a field is read as an image but may not be one, or the other way round."""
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


def with_masks(spec: PolicySpec, masks: bool | None, has_masks: bool, source_name: str) -> PolicySpec:
    """Apply the `masks` setting. `has_masks` says whether the environment or dataset gives any at the start."""
    if masks and not has_masks:
        raise InputError(
            f"masks is on, but {source_name} gives no action mask in {MASK_PLACES} at the start. Leave --masks "
            "out: a mask "
            "that comes later is obeyed without it."
        )
    return replace(spec, obeys_masks=masks is not False, uses_masks=has_masks, has_late_masks=False)


def with_custom_encoder(spec: PolicySpec, encoder: Any, seed: int) -> PolicySpec:
    """Add the user's encoder, if there is one. Only then is torch imported."""
    if encoder is None:
        return spec
    from offbeat.policies.encoders import with_encoder

    return with_encoder(spec, encoder, seed)


def network_settings(spec: PolicySpec) -> dict[str, Any]:
    """The settings that a policy's weights fix, and that a run which starts from it cannot change."""
    fixed = {"hidden": spec.hidden, "activation": spec.activation, **vars(spec.preprocessing)}
    return fixed | ({"memory": "gru", "memory_size": spec.memory} if spec.memory else {"memory": "none"})


def resolved_network_settings(spec: PolicySpec) -> dict[str, Any]:
    """The settings that a run records for its spec. Without masks at the start, `masks` stays open for later ones."""
    return network_settings(spec) | ({"masks": True} if spec.needs_masks else {})
