"""Reading action masks from an observation, from `info` or from an `action_masks()` method.

A mask is a boolean vector that is true where an option is legal, with the options of all the action's choices
concatenated. Gymnasium's *MultiBinary mask*, as in `MultiBinary.sample(mask=...)`, is converted to one. That has one
entry for each bit: 0 forces 0, 1 forces 1, and 2 leaves the bit free.
"""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from offbeat.envs.layout import Layout, Leaf, Leaves
from offbeat.envs.vec_env import MASK_KEY, EpisodeEnd, VecEnv
from offbeat.errors import InputError, notify

MASK_PLACES = "obs['action_mask'], info['action_mask'] or an action_masks() method"

MaskReader = Callable[[Leaves], np.ndarray | None]
"""Maps the current observations to their masks, (envs, options), or to None until an environment first gives one.

An environment that is about to reset, and so will ignore its action, allows every action.
"""

_FREE_BIT = 2
_MASK_LIKE_NAME = re.compile("mask|legal|valid|avail|allowed|feasible", re.IGNORECASE)


def mask_leaves(obs: Layout, action: Layout) -> list[int]:
    """The indices of the observation's leaves that hold the mask: `action_mask`, or Tianshou's `mask` beside `obs`."""
    keys = [leaf.path[0] if leaf.path else None for leaf in obs.leaves]
    if MASK_KEY in keys:
        return [index for index, key in enumerate(keys) if key == MASK_KEY]
    if "mask" in keys and {"obs", "observation"} & set(keys):
        index = keys.index("mask")
        return [index] if _has_one_flag_per_option(obs.leaves[index], action) else []
    return []


def mask_from_obs(obs: Layout, leaves: Leaves, action: Layout) -> np.ndarray | None:
    """The masks in a batch of observations, (batch, options), or None if the observation has no mask."""
    parts = [leaves[index].reshape(len(leaves[index]), -1) for index in mask_leaves(obs, action)]
    if not parts:
        return None
    masks = np.concatenate(parts, axis=1)
    if has_multibinary_mask(obs, action):
        masks = _expand_if_multibinary_mask(action, masks)
    return masks != 0


def has_multibinary_mask(obs: Layout, action: Layout) -> bool:
    """Whether the size and bounds of the observation's mask are those of a MultiBinary mask."""
    leaves = [obs.leaves[index] for index in mask_leaves(obs, action)]
    size = sum(math.prod(leaf.shape) for leaf in leaves)
    if size == action.options:
        return False
    columns, _ = multibinary_mask_columns(action)
    upper_bounds = [np.max(leaf.space.high if leaf.is_continuous else leaf.sizes - 1) for leaf in leaves]
    return size == columns[-1] + 1 and max(upper_bounds, default=0) >= _FREE_BIT


def multibinary_mask_columns(action: Layout) -> tuple[np.ndarray, np.ndarray]:
    """For each option, its column in a MultiBinary mask and the value there that forbids it. Both are (options,)."""
    options_per_column: list[int] = []
    forbidding_values: list[int] = []
    for leaf in action.leaves:
        if isinstance(leaf.space, spaces.MultiBinary):
            options_per_column += [2] * len(leaf.sizes)
            forbidding_values += [1, 0] * len(leaf.sizes)
        else:
            options_per_column += [1] * int(leaf.sizes.sum())
            forbidding_values += [0] * int(leaf.sizes.sum())
    columns = np.repeat(np.arange(len(options_per_column)), options_per_column)
    return columns, np.array(forbidding_values)


def provides_masks(envs: VecEnv) -> bool:
    """Whether environments that have just been reset give an action mask."""
    if not envs.action_layout.options:
        return False
    if mask_leaves(envs.obs_layout, envs.action_layout):
        return True
    return _has_any_mask(envs.masks_from_info()) or _has_any_mask(envs.masks_from_method())


def warn_of_unused_masks(envs: VecEnv, env_name: str) -> None:
    """Point out observation fields that look like a mask. They may mean something else, so they are not applied."""
    for leaf in envs.obs_layout.leaves:
        if _MASK_LIKE_NAME.search(leaf.name) and _has_one_flag_per_option(leaf, envs.action_layout):
            notify(
                f"{leaf.name} of {env_name} looks like an action mask, but is only observed. "
                f"If it flags the legal actions, call it {MASK_KEY!r}."
            )


def mask_reader(envs: VecEnv, env_name: str) -> MaskReader | None:
    """Make a reader for environments that have just been reset, or return None if the action has no discrete part.

    If that reset gave a mask, every later state must have one. Otherwise a state without one allows every action.
    """
    action = envs.action_layout
    if not action.options:
        return None
    is_in_obs = bool(mask_leaves(envs.obs_layout, action))
    has_method = envs.masks_from_method() is not None
    is_required = provides_masks(envs)
    has_given_a_mask = is_required

    def raw_masks(obs: Leaves) -> Any:
        if is_in_obs:
            return mask_from_obs(envs.obs_layout, obs, action)
        from_info = envs.masks_from_info()
        return envs.masks_from_method() if has_method and not _has_any_mask(from_info) else from_info

    def read(obs: Leaves) -> np.ndarray | None:
        nonlocal has_given_a_mask
        raw = raw_masks(obs)
        has_given_a_mask = has_given_a_mask or _has_any_mask(raw)
        if not has_given_a_mask:
            return None

        masks = np.ones((envs.count, action.options), bool)
        for env, mask in enumerate(raw):
            if env not in envs.pending_resets() and (is_required or mask is not None):
                masks[env] = _parse_mask(mask, action, env_name)
        return masks

    return read


def final_mask(envs: VecEnv, end: EpisodeEnd, env_name: str) -> np.ndarray | None:
    """The mask of an episode's final observation, (options,), or None if it has none or allows no action."""
    action = envs.action_layout
    observed = mask_from_obs(envs.obs_layout, end.final_obs, action)
    raw = end.final_mask if observed is None else observed[0]
    if raw is None:
        return None
    mask = _parse_mask(raw, action, env_name).astype(bool)
    return mask if first_row_without_legal_action(action, mask[None]) is None else None


def flat_mask(action: Layout, mask: Any) -> np.ndarray:
    """A mask or a batch of them as (..., options). It may be nested like the action, as Gymnasium's masks are."""
    try:
        if isinstance(mask, Mapping):
            discrete_leaves = tuple(leaf for leaf in action.leaves if not leaf.is_continuous)
            mask = tuple(replace(action, leaves=discrete_leaves).split(mask))
        flat = np.concatenate([np.atleast_1d(array) for array in _mask_arrays(mask, action.options)], axis=-1)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"The action mask {mask!r:.120} does not have the form of {action.space}: {error}.") from None

    if isinstance(action.space, spaces.MultiBinary) and flat.shape == action.space.shape:
        flat = flat.ravel()
    return _expand_if_multibinary_mask(action, flat)


def first_row_without_legal_action(action: Layout, masks: np.ndarray) -> int | None:
    """The first row of `masks`, (batch, options), in which some choice has no legal option."""
    choice_ranges = itertools.pairwise(action.choice_offsets - action.n_continuous)
    has_legal_action = np.all([masks[:, start:stop].any(axis=1) for start, stop in choice_ranges], axis=0)
    return None if has_legal_action.all() else int(has_legal_action.argmin())


def _mask_arrays(mask: Any, n_options: int) -> list[Any]:
    """The arrays in a nested mask, in order. None stands for a Box, and a list of whole masks is one batch."""
    if mask is None:
        return []
    is_nested = isinstance(mask, tuple | list) and any(part is None or not np.isscalar(part) for part in mask)
    is_batch = is_nested and isinstance(mask, list) and all(np.shape(part) == (n_options,) for part in mask)
    if not is_nested or is_batch:
        return [mask]
    return [array for part in mask for array in _mask_arrays(part, n_options)]


def _expand_if_multibinary_mask(action: Layout, mask: np.ndarray) -> np.ndarray:
    """Convert a MultiBinary mask, known by its length, to one flag for each option. Return any other mask as it is."""
    # A boolean array is never one, since it cannot leave a bit free.
    if mask.shape[-1] == action.options or not action.options or mask.dtype.kind not in "iuf":
        return mask
    columns, forbidding_values = multibinary_mask_columns(action)
    if mask.shape[-1] != columns[-1] + 1 or not np.isin(mask, (0, 1, _FREE_BIT)).all():
        return mask
    return mask[..., columns] != forbidding_values


def _has_one_flag_per_option(leaf: Leaf, action: Layout) -> bool:
    if leaf.is_continuous:
        is_binary = bool((leaf.space.low == 0).all() and (leaf.space.high == 1).all())
    else:
        is_binary = bool((leaf.sizes == 2).all())
    return is_binary and math.prod(leaf.shape) == action.options


def _has_any_mask(masks: Sequence[Any] | None) -> bool:
    if masks is None:
        return False
    for mask in masks:  # noqa: SIM110 (runs at every step)
        if mask is not None:
            return True
    return False


def _parse_mask(mask: Any, action: Layout, env_name: str) -> np.ndarray:
    """One environment's mask as (options,), or InputError."""
    if mask is None:
        raise InputError(f"{env_name} gives an action mask in some states only. Give one always, or use --no-masks.")
    if isinstance(mask, np.ndarray):
        flags = _expand_if_multibinary_mask(action, mask.ravel())
    else:
        flags = flat_mask(action, mask).ravel()

    if flags.shape != (action.options,) or flags.dtype.kind not in "biuf" or not ((flags == 0) | (flags == 1)).all():
        raise InputError(
            f"{env_name} gave the action mask {mask!r:.120}, but {action.space} needs {action.options} flags, true "
            "where an option is legal. Correct it, or use --no-masks."
        )
    return flags
