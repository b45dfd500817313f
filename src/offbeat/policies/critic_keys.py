"""Observations that only the critic sees (Pinto et al., 2018): checking their keys, and the actor without them."""

from dataclasses import replace

import numpy as np
from gymnasium import spaces

from offbeat.envs.layout import make_layout
from offbeat.envs.masks import mask_leaves
from offbeat.errors import InputError, did_you_mean
from offbeat.policies.preprocessing import RunningMeanStd
from offbeat.policies.spec import PolicySpec
from offbeat.storage import Tensors


def with_critic_keys(spec: PolicySpec, keys: tuple[str, ...]) -> PolicySpec:
    """Raises InputError unless the actor can do without the observation's `keys`."""
    present = {leaf.path[0] for leaf in spec.obs.leaves} if isinstance(spec.obs.space, spaces.Dict) else set()
    images = {field.leaf.path[0] for field in spec.preprocessor.image_fields if field.leaf.path}
    masks = {spec.obs.leaves[index].path[0] for index in mask_leaves(spec.obs, spec.action)}
    for key in keys:
        start = f"critic_keys (--critic-keys) has {key!r}, but"
        if key not in present:
            hint = did_you_mean(key, map(str, present)) or " Make it a Dict with that key."
            raise InputError(f"{start} the observation has no such key: it is {spec.obs.space}.{hint}")
        if key in images:
            raise InputError(f"{start} that is an image, whose CNN the actor shares. Leave it out, or use --no-images.")
        if key in masks:
            raise InputError(f"{start} the actor needs that action mask. Leave it out.")
    if keys and present <= set(keys):
        raise InputError("critic_keys (--critic-keys) leaves the actor nothing to observe. Leave a key out.")
    if keys and (spec.memory or spec.encoder_width):
        raise InputError(
            "The actor shares the critic's GRU or encoder, so --critic-keys cannot go with one. Try --frames."
        )
    return replace(spec, critic_keys=keys)


def without_critic_keys(
    spec: PolicySpec, weights: Tensors, normaliser: RunningMeanStd | None
) -> tuple[PolicySpec, Tensors, RunningMeanStd | None]:
    """The same actor, for an observation that lacks those keys. Its critics no longer mean anything."""
    assert isinstance(spec.obs.space, spaces.Dict)
    kept = [(key, space) for key, space in spec.obs.space.items() if key not in spec.critic_keys]
    reduced = replace(spec, obs=make_layout(spaces.Dict(kept), "observation"), critic_keys=())
    hidden_columns = (~spec.is_actor_input).nonzero()[0]
    first_layers = (f"{network}.layers.0.weight" for network in spec.networks)
    weights = weights | {name: np.delete(weights[name], hidden_columns, axis=1) for name in first_layers}
    if normaliser is not None:
        is_kept = spec.is_actor_input[: len(normaliser.mean)]
        mean, var, scale = normaliser.mean[is_kept], normaliser.var[is_kept], normaliser.scale[is_kept]
        normaliser = RunningMeanStd(mean, var, normaliser.count, scale)
    return reduced, weights, normaliser
