"""Action masks, from wherever an environment keeps them.

A mask is boolean and true where an option is legal, with the options of all the action's choices side by side.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from offbeat.envs.layout import Layout, Leaves
from offbeat.envs.stepping import MASK_KEY, Envs
from offbeat.errors import InputError

MASK_PLACES = "obs['action_mask'], info['action_mask'] or an action_masks() method"

MaskReader = Callable[[Leaves], np.ndarray]
"""From the observations to act on, to (N, options). An environment that will ignore its action allows any."""


def mask_leaves(obs: Layout) -> list[int]:
    return [index for index, leaf in enumerate(obs.leaves) if leaf.path[:1] == (MASK_KEY,)]


def mask_in(obs: Layout, leaves: Leaves) -> np.ndarray | None:
    """The masks that a batch of observations holds, if it does."""
    parts = [leaves[index].reshape(len(leaves[index]), -1) for index in mask_leaves(obs)]
    return np.concatenate(parts, axis=1) != 0 if parts else None


def mask_reader(envs: Envs, env_name: str) -> MaskReader | None:
    """For environments that have just been reset. None if they give no mask."""
    action, is_observed = envs.action_layout, bool(mask_leaves(envs.obs_layout))
    if not action.options:
        return None
    fetch = next((own for own in (envs.masks_in_info, envs.masks_by_method) if own()[0] is not None), None)
    if fetch is None and not is_observed:
        return None

    def read(obs: Leaves) -> np.ndarray:
        given: Any = mask_in(envs.obs_layout, obs) if is_observed or fetch is None else fetch()
        masks = np.ones((envs.count, action.options), bool)
        for env, mask in enumerate(given):
            if env not in envs.resetting():
                masks[env] = _row(mask, action, env_name)
        return masks

    return read


def flat_mask(action: Layout, mask: Any) -> np.ndarray:
    """(..., options), also from Gymnasium's form: the action's own tree, with an array for each choice."""

    def arrays(own: Any) -> list[Any]:
        is_in_parts = isinstance(own, tuple | list) and any(part is None or not np.isscalar(part) for part in own)
        is_batch = isinstance(own, list) and is_in_parts and all(np.shape(row) == (action.options,) for row in own)
        return (
            [] if own is None else [x for part in own for x in arrays(part)] if is_in_parts and not is_batch else [own]
        )

    try:
        if isinstance(mask, Mapping):
            choices = replace(action, leaves=tuple(leaf for leaf in action.leaves if not leaf.is_continuous))
            mask = tuple(choices.split(mask))
        return np.concatenate([np.atleast_1d(own) for own in arrays(mask)], axis=-1)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"The action mask {mask!r:.120} does not have the form of {action.space}: {error}.") from None


def first_dead_end(action: Layout, masks: np.ndarray) -> int | None:
    """The first row in which some choice has no legal option."""
    bounds = itertools.pairwise(action.choice_offsets - action.n_continuous)
    is_open = np.all([masks[:, first:last].any(axis=1) for first, last in bounds], axis=0)
    return None if is_open.all() else int(is_open.argmin())


def _row(mask: Any, action: Layout, env_name: str) -> np.ndarray:
    if mask is None:
        raise InputError(f"{env_name} gives an action mask in some states only. Give one always, or use --no-masks.")
    row = (mask if isinstance(mask, np.ndarray) else flat_mask(action, mask)).ravel()
    if row.shape != (action.options,) or row.dtype.kind not in "biuf" or (row < 0).any():
        raise InputError(
            f"{env_name} gave the action mask {mask!r:.120}, but {action.space} needs {action.options} flags, true "
            "where an option is legal. Mend it, or use --no-masks."
        )
    return row
