"""Action masks, from wherever an environment keeps them.

A mask is boolean and true where an option is legal, with the options of all the action's choices side by side.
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
from offbeat.envs.stepping import MASK_KEY, VecEnv
from offbeat.errors import InputError, notify

MASK_PLACES = "obs['action_mask'], info['action_mask'] or an action_masks() method"

MaskReader = Callable[[Leaves], np.ndarray | None]
"""From the observations to act on, to (N, options), or to None for as long as no mask has ever been given.

An environment that will ignore its action allows any.
"""

_FREE_BIT = 2
_MASK_WORDS = re.compile("mask|legal|valid|avail|allowed|feasible", re.IGNORECASE)


def mask_leaves(obs: Layout, action: Layout) -> list[int]:
    """The observation's leaves that hold the mask: `action_mask`, or Tianshou's `mask` beside `obs`."""
    keys = [leaf.path[0] if leaf.path else None for leaf in obs.leaves]
    if MASK_KEY in keys:
        return [index for index, key in enumerate(keys) if key == MASK_KEY]
    if "mask" in keys and {"obs", "observation"} & set(keys):
        index = keys.index("mask")
        return [index] if _has_a_flag_for_each_option(obs.leaves[index], action) else []
    return []


def mask_from_obs(obs: Layout, leaves: Leaves, action: Layout) -> np.ndarray | None:
    """The masks that a batch of observations holds, if it does."""
    parts = [leaves[index].reshape(len(leaves[index]), -1) for index in mask_leaves(obs, action)]
    if not parts:
        return None
    masks = np.concatenate(parts, axis=1)
    if can_free_bits(obs, action):
        masks = _with_bits_as_flags(action, masks)
    return masks != 0


def can_free_bits(obs: Layout, action: Layout) -> bool:
    """Whether the observation's mask has the form of `MultiBinary.sample(mask=...)`, by its size and its bounds."""
    leaves = [obs.leaves[index] for index in mask_leaves(obs, action)]
    size = sum(math.prod(leaf.shape) for leaf in leaves)
    highest = max((np.max(leaf.space.high if leaf.is_continuous else leaf.sizes - 1) for leaf in leaves), default=0)
    return size != action.options and size == bit_form(action)[0][-1] + 1 and highest >= _FREE_BIT


def bit_form(action: Layout) -> tuple[np.ndarray, np.ndarray]:
    """For each option: its column in a mask of Gymnasium's form, and the value there that rules it out.

    That form has one entry for each bit of a MultiBinary: 0 forces 0, 1 forces 1, and 2 leaves the bit free.
    """
    options_a_column: list[int] = []
    ruled_out_by: list[int] = []
    for leaf in action.leaves:
        if isinstance(leaf.space, spaces.MultiBinary):
            options_a_column += [2] * len(leaf.sizes)
            ruled_out_by += [1, 0] * len(leaf.sizes)
        else:
            options_a_column += [1] * int(leaf.sizes.sum())
            ruled_out_by += [0] * int(leaf.sizes.sum())
    return np.repeat(np.arange(len(options_a_column)), options_a_column), np.array(ruled_out_by)


def provides_masks(envs: VecEnv) -> bool:
    """Whether environments that have just been reset have a mask."""
    if not envs.action_layout.options:
        return False
    if mask_leaves(envs.obs_layout, envs.action_layout):
        return True
    return _has_any(envs.masks_in_info()) or _has_any(envs.masks_by_method())


def mention_unused_masks(envs: VecEnv, env_name: str) -> None:
    """An observation field with a mask's name and size may mean something else, so it is not obeyed unasked."""
    for leaf in envs.obs_layout.leaves:
        if _MASK_WORDS.search(leaf.name) and _has_a_flag_for_each_option(leaf, envs.action_layout):
            notify(
                f"{leaf.name} of {env_name} looks like an action mask, but is only observed. "
                f"If it flags the legal actions, call it {MASK_KEY!r}."
            )


def mask_reader(envs: VecEnv, env_name: str) -> MaskReader | None:
    """For environments that have just been reset. None if the action has no discrete part.

    Where that reset gave a mask, every state needs one. Where it did not, a state without one allows any action.
    """
    action = envs.action_layout
    if not action.options:
        return None
    is_observed = bool(mask_leaves(envs.obs_layout, action))
    has_method = envs.masks_by_method() is not None
    has_seen_one = provides_masks(envs)
    is_required = has_seen_one

    def given_masks(obs: Leaves) -> Any:
        if is_observed:
            return mask_from_obs(envs.obs_layout, obs, action)
        in_info = envs.masks_in_info()
        return envs.masks_by_method() if has_method and not _has_any(in_info) else in_info

    def read(obs: Leaves) -> np.ndarray | None:
        nonlocal has_seen_one
        given = given_masks(obs)
        has_seen_one = has_seen_one or _has_any(given)
        if not has_seen_one:
            return None
        masks = np.ones((envs.count, action.options), bool)
        for env, mask in enumerate(given):
            if env not in envs.resetting() and (is_required or mask is not None):
                masks[env] = _row(mask, action, env_name)
        return masks

    return read


def flat_mask(action: Layout, mask: Any) -> np.ndarray:
    """(..., options), also from Gymnasium's form: the action's own tree, with an array for each choice."""

    def arrays(part: Any) -> list[Any]:
        if part is None:
            return []
        is_nested = isinstance(part, tuple | list) and any(inner is None or not np.isscalar(inner) for inner in part)
        is_batch = isinstance(part, list) and is_nested and all(np.shape(row) == (action.options,) for row in part)
        return [array for inner in part for array in arrays(inner)] if is_nested and not is_batch else [part]

    try:
        if isinstance(mask, Mapping):
            choices = replace(action, leaves=tuple(leaf for leaf in action.leaves if not leaf.is_continuous))
            mask = tuple(choices.split(mask))
        flat = np.concatenate([np.atleast_1d(array) for array in arrays(mask)], axis=-1)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"The action mask {mask!r:.120} does not have the form of {action.space}: {error}.") from None
    if isinstance(action.space, spaces.MultiBinary) and flat.shape == action.space.shape:
        flat = flat.ravel()
    return _with_bits_as_flags(action, flat)


def first_row_without_legal_action(action: Layout, masks: np.ndarray) -> int | None:
    """The first row in which some choice has no legal option."""
    bounds = itertools.pairwise(action.choice_offsets - action.n_continuous)
    is_open = np.all([masks[:, first:last].any(axis=1) for first, last in bounds], axis=0)
    return None if is_open.all() else int(is_open.argmin())


def _with_bits_as_flags(action: Layout, mask: np.ndarray) -> np.ndarray:
    """Its length tells Gymnasium's form from flags. Booleans cannot leave a bit free, so they are never that form."""
    if mask.shape[-1] == action.options or not action.options or mask.dtype.kind not in "iuf":
        return mask
    columns, ruled_out_by = bit_form(action)
    if mask.shape[-1] != columns[-1] + 1 or not np.isin(mask, (0, 1, _FREE_BIT)).all():
        return mask
    return mask[..., columns] != ruled_out_by


def _has_a_flag_for_each_option(leaf: Leaf, action: Layout) -> bool:
    if leaf.is_continuous:
        holds_flags = bool((leaf.space.low == 0).all() and (leaf.space.high == 1).all())
    else:
        holds_flags = bool((leaf.sizes == 2).all())
    return holds_flags and math.prod(leaf.shape) == action.options


def _has_any(masks: Sequence[Any] | None) -> bool:
    for mask in () if masks is None else masks:  # noqa: SIM110 (runs at every step)
        if mask is not None:
            return True
    return False


def _row(mask: Any, action: Layout, env_name: str) -> np.ndarray:
    if mask is None:
        raise InputError(f"{env_name} gives an action mask in some states only. Give one always, or use --no-masks.")
    is_array = isinstance(mask, np.ndarray)
    row = _with_bits_as_flags(action, mask.ravel()) if is_array else flat_mask(action, mask).ravel()
    if row.shape != (action.options,) or row.dtype.kind not in "biuf" or not ((row == 0) | (row == 1)).all():
        raise InputError(
            f"{env_name} gave the action mask {mask!r:.120}, but {action.space} needs {action.options} flags, true "
            "where an option is legal. Mend it, or use --no-masks."
        )
    return row
