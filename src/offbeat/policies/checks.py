"""What every kind of policy checks: its spaces against an environment's, and its caller's arguments."""

from typing import Any

import numpy as np

from offbeat.envs.images import image_scales
from offbeat.envs.layout import Layout, Leaves
from offbeat.envs.masks import first_row_without_legal_action, flat_mask
from offbeat.errors import InputError


def check_spaces(
    own: tuple[Layout, Layout], given: tuple[Layout, Layout], env_name: str, is_inferred: bool = False
) -> None:
    """Each pair is an observation's layout and an action's. `is_inferred` says that `own` was guessed from data."""
    for ours, theirs in zip(own, given, strict=True):
        if ours.signature != theirs.signature or not (is_inferred or _same_bounds(ours, theirs)):
            fix = "Clone it again with --env." if is_inferred else "Give an environment with the same spaces."
            raise InputError(
                f"The policy's {ours.role} space is {ours.space}, but {env_name} has {theirs.space}. {fix}"
            )


def checked(layout: Layout, tree: Any, *, batched: bool) -> Leaves:
    leaves = layout.split_checked(tree, batched=batched)
    if fault := layout.first_invalid(leaves):
        raise InputError(f"{fault[1]}, in row {fault[0]}." if batched else f"{fault[1]}.")
    return leaves


def checked_mask(layout: Layout, mask: Any, rows: int) -> np.ndarray | None:
    """(rows, options), true where legal."""
    if mask is None:
        return None
    options = layout.options
    flags = flat_mask(layout, mask)
    if flags.dtype.kind not in "biuf" or not ((flags == 0) | (flags == 1)).all():
        raise InputError(f"The mask is {mask!r:.120}, but must hold a flag for each option, true where it is legal.")
    legal = flags.astype(bool)
    if not options or legal.shape not in ((options,), (rows, options)):
        raise InputError(f"The mask has shape {legal.shape}, but {layout.space} has {options} options.")
    legal = np.broadcast_to(legal, (rows, options))
    if (row := first_row_without_legal_action(layout, legal)) is not None:
        raise InputError(f"The mask leaves no legal action in row {row}.")
    return legal


def checked_first(first: Any, rows: int) -> np.ndarray:
    starts = np.zeros(rows, bool) if first is None else np.asarray(first, bool)
    if starts.shape != (rows,):
        raise InputError(f"There are {rows} observations, but first has shape {starts.shape}.")
    return starts


def _same_bounds(first: Layout, second: Layout) -> bool:
    """An action's decide what the outputs mean. An observation's only say what is an image, and how bright."""
    if first.role == "observation":
        return image_scales(first) == image_scales(second)
    boxes = [(a.space, b.space) for a, b in zip(first.leaves, second.leaves, strict=True) if a.is_continuous]
    return all(np.allclose([a.low, a.high], [b.low, b.high], rtol=1e-6, atol=0) for a, b in boxes)
