"""The action masks of demonstrations: columns of their own, or a field of the observation."""

import numpy as np

from offbeat.data.demos.file_table import FileTable
from offbeat.envs.layout import Layout, Leaves
from offbeat.envs.masks import mask_from_obs
from offbeat.errors import InputError


def masks_of(sheet: FileTable, obs_layout: Layout, obs: Leaves, layout: Layout, actions: Leaves) -> np.ndarray | None:
    """A row whose own action is illegal is rejected."""
    masks = mask_from_obs(obs_layout, obs, layout)
    if masks is None and sheet.roles.mask:
        masks = np.concatenate([sheet.columns[name].reshape(len(sheet), -1) != 0 for name in sheet.roles.mask], axis=1)
    if masks is None or not layout.options:
        return None
    if masks.shape[1] != layout.options:
        raise InputError(
            f"{sheet.where(0)}: the action mask has {masks.shape[1]} flags, but {layout.space} has {layout.options} "
            "options. Check --env, or use --no-masks."
        )
    choices = layout.flatten([np.nan_to_num(leaf) for leaf in actions])[1].clip(0, layout.choice_sizes - 1)
    is_legal = np.take_along_axis(masks, choices + layout.choice_offsets[:-1] - layout.n_continuous, axis=1)
    is_ruled_out = np.asarray(~is_legal.all(axis=1))
    sheet.reject(is_ruled_out, lambda _: "its action mask rules its action out. --no-masks ignores masks.")
    return masks
