"""A sheet's columns, fitted to a space: one that was declared, or one inferred from them."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from gymnasium import Space, spaces

from offbeat.data.blocks import canonical_name
from offbeat.data.demos.config import ActionType
from offbeat.data.demos.file_table import FileTable
from offbeat.data.demos.roles import stem
from offbeat.envs.images import is_image
from offbeat.envs.layout import Layout, Leaf, Leaves, make_layout
from offbeat.envs.stepping import MASK_KEY
from offbeat.errors import InputError, notify

MOST_INFERRED_OPTIONS, MOST_OPTIONS = 256, 10_000
_FEW_OPTIONS = 10
_ROUNDING = 1e-4  # of a bound's size: how far outside it a number saved with few digits may fall


def infer_observation_space(sheet: FileTable) -> Space:
    if sheet.source.observation_space is not None:
        return sheet.source.observation_space
    boxes = {sheet.spelled(name): _observed_box(sheet.columns[name]) for name in sheet.roles.obs}
    keys = [re.sub(r"(?i)^(obs|observations?)[./]", "", name) for name in boxes]
    if not set(keys) & set(boxes):  # the fields of an object, or a group of arrays
        fields = defaultdict(list)
        for key, box in zip(keys, boxes.values(), strict=True):  # a table spreads a field over numbered columns
            fields[key if box.shape else re.sub(r"_\d+$", "", key)].append((key, box))
        return spaces.Dict(
            [(key, own[0][1] if own[0][0] == key else _unbounded((len(own),))) for key, own in fields.items()]
        )
    if len(boxes) == 1 and (box := next(iter(boxes.values()))).shape:
        return box
    if any(box.dtype == np.uint8 for box in boxes.values()):
        return spaces.Dict(list(boxes.items()))
    return _unbounded((sum(math.prod(box.shape) for box in boxes.values()),))


def _observed_box(column: np.ndarray) -> spaces.Box:
    """Only bytes are taken for an image."""
    pixels = spaces.Box(0, 255, column.shape[1:], np.uint8)
    is_picture = column.dtype == np.uint8 and column.size and is_image(make_layout(pixels, "observation").leaves[0])
    return pixels if is_picture else _unbounded(column.shape[1:])


def infer_action_space(sheets: Sequence[FileTable], known: Space | None, action_type: ActionType) -> Space:
    """Whole numbers in a small range are choices. Others get the range seen, widened to a `known` Box's."""
    declared = known or sheets[0].source.action_space
    if declared is not None and not (known and isinstance(known, spaces.Box)):
        return declared
    parts = [flat(sheet, sheet.roles.action)[~sheet.is_bad] for sheet in sheets]
    width = math.prod(known.shape or ()) if known else parts[0].shape[1]
    values = np.concatenate([np.empty((0, width)), *(part for part in parts if part.shape[1] == width)])
    if not len(values):
        return known or _unbounded((width,))  # what is wrong is told when the rows are fitted to it
    low, high = values.min(axis=0), values.max(axis=0)
    if isinstance(known, spaces.Box):
        return _box(np.minimum(low.reshape(known.shape), known.low), np.maximum(high.reshape(known.shape), known.high))
    start = np.minimum(low, 0)
    masks = sheets[0].roles.mask or [name for name in sheets[0].roles.obs if stem(name).startswith(MASK_KEY)]
    if _are_choices(values, sheets[0], action_type, has_masks=bool(masks)):
        sizes, start = (high - start + 1).astype(np.int64), start.astype(np.int64)
        flags = sum(math.prod(sheets[0].columns[name].shape[1:]) for name in masks)  # some may never have been taken
        return (
            spaces.Discrete(max(sizes[0], flags), start=start[0])
            if width == 1
            else spaces.MultiDiscrete(sizes, start=start)
        )
    return _box(low - (low == high), high + (low == high))


def _are_choices(actions: np.ndarray, sheet: FileTable, action_type: ActionType, *, has_masks: bool) -> bool:
    """Options are often saved as 0.0, 1.0 and 2.0, but set-points such as 14.0 and 26.0 are amounts."""
    if action_type == "auto" and sheet.source.has_discrete_actions is not None:
        action_type = "discrete" if sheet.source.has_discrete_actions else "continuous"
    low, high = actions.min(axis=0), actions.max(axis=0)
    options, is_whole = (high - np.minimum(low, 0) + 1).max(), bool((actions == np.rint(actions)).all())
    if action_type == "discrete" and not (is_whole and options <= MOST_OPTIONS):
        raise InputError(
            f"The actions of {sheet.source.name} are to be discrete, but they are not whole numbers within a range of "
            f"{MOST_OPTIONS:,}. Number the options from 0, or use --action-type continuous."
        )
    if action_type != "auto":
        return action_type == "discrete"
    if not is_whole or options > MOST_INFERRED_OPTIONS:
        return False
    if options <= _FEW_OPTIONS or has_masks:
        return True
    is_spaced = len(np.unique(actions)) > 2 and np.gcd.reduce(np.diff(np.unique(actions)).astype(np.int64)) > 1
    is_numbered_from_0 = 0 <= low.min() <= low.max() <= 3 and not is_spaced
    if is_numbered_from_0 and not sheet.has_float_actions:
        return True
    are_choices = not sheet.has_float_actions or (is_numbered_from_0 and actions.shape[1] == 1)
    taken, other = ("choices", "continuous") if are_choices else ("amounts", "discrete")
    notify(
        f"{sheet.source.name}: the actions are whole numbers from {low.min():g} to {high.max():g}, and are taken as "
        f"{taken}. If they are not, use --action-type {other} or give --env."
    )
    return are_choices


def ordered(sheet: FileTable, names: list[str], layout: Layout) -> list[str]:
    """If the columns are named after a tree's keys, they are matched by name, since Gymnasium sorts a Dict."""
    keys = [stem(canonical_name("_".join(map(str, leaf.path)))) for leaf in layout.leaves]
    if not isinstance(layout.space, spaces.Dict) or len(set(keys)) < len(keys):
        return names

    owned: dict[str, list[str]] = {key: [] for key in keys}
    for name in names:
        beginnings = [stem(name)[: end.start()] for end in re.finditer(r"[\d_\[]|$", stem(name))]
        if owners := [beginning for beginning in beginnings if beginning in owned]:
            owned[owners[-1]].append(name)
    groups = list(owned.values())
    widths = [sum(math.prod(sheet.columns[name].shape[1:]) for name in group) for group in groups]
    fits = widths == [math.prod(leaf.shape) for leaf in layout.leaves]
    return [name for group in groups for name in group] if fits else names


def cell_names(sheet: FileTable, names: list[str]) -> list[str]:
    """A name for each number in a row of these columns."""
    sizes = {sheet.spelled(name): math.prod(sheet.columns[name].shape[1:]) for name in names}
    return [name if size == 1 else f"{name}[{index}]" for name, size in sizes.items() for index in range(size)]


def fitted(sheet: FileTable, names: list[str], layout: Layout, *, clips: bool = False) -> tuple[Leaves, np.ndarray]:
    """The layout's leaves, and which rows were clipped. Rows outside the space are rejected."""
    shapes = [sheet.columns[name].shape[1:] for name in names]
    widths, sizes = list(map(math.prod, shapes)), [math.prod(leaf.shape) for leaf in layout.leaves]
    pairs = zip(shapes, layout.leaves, strict=True) if len(names) == len(sizes) else ()
    transposed = next((own for own, leaf in pairs if own != leaf.shape and min(len(own), len(leaf.shape)) > 1), None)
    if sum(widths) != sum(sizes) or transposed:
        found = f"shape {transposed}" if transposed else f"{sum(widths)} numbers"
        raise InputError(
            f"{sheet.where(0)}: the {layout.role} has the wrong width. It has {found}, in the columns "
            f"{list(map(sheet.spelled, names))!r:.400}, but {layout.space} takes {sum(sizes)}. Pick the columns with "
            f"{'--action' if layout.role == 'action' else '--obs'}, or check the environment."
        )
    leaves, clipped, first = [], np.zeros(len(sheet), bool), 0
    is_checked = layout.role == "action" or not all(leaf.is_continuous for leaf in layout.leaves)
    labels = cell_names(sheet, names) if is_checked else []
    # Apart where they can be, or an image's bytes would be widened to its neighbour's floats.
    apart = [flat(sheet, [name]) for name in names] if widths == sizes else None
    for leaf, values in zip(
        layout.leaves, apart or np.split(flat(sheet, names), np.cumsum(sizes)[:-1], axis=1), strict=True
    ):
        if layout.role == "action" or not leaf.is_continuous:  # simulators overstep their observations' bounds
            values, moved = _within(sheet, values, leaf, labels[first : first + values.shape[1]], clips, layout.role)
            clipped |= moved
        with np.errstate(over="ignore"):  # in rejected rows
            values = values.astype(leaf.dtype, copy=False) if leaf.dtype.kind == "f" else values
        leaves.append(values.reshape(len(values), *leaf.shape))
        first += math.prod(leaf.shape)
    return leaves, clipped


def _within(
    sheet: FileTable, values: np.ndarray, leaf: Leaf, names: list[str], clips: bool, role: str
) -> tuple[np.ndarray, np.ndarray]:
    if leaf.is_continuous:
        low, high = leaf.space.low.ravel().astype(np.float64), leaf.space.high.ravel().astype(np.float64)
        beyond = (values < low - _ROUNDING * np.abs(low)) | (values > high + _ROUNDING * np.abs(high))
        wrong = beyond & (not clips)
    else:
        low, high = leaf.starts, leaf.starts + leaf.sizes - 1
        beyond = (values < low) | (values > high)
        wrong = (beyond & (not clips)) | (values != np.rint(values))

    def problem(row: int) -> str:
        column = int(wrong[row].argmax())
        hint = " --clip-actions would clip it." * (role == "action" and leaf.is_continuous)
        return f"column {names[column]!r} holds {values[row, column]:g}, outside the {role} space {leaf.space}.{hint}"

    sheet.reject(wrong.any(axis=1), problem)
    return values.clip(low, high), beyond.any(axis=1)


def flat(sheet: FileTable, names: list[str]) -> np.ndarray:
    parts = [sheet.columns[name].reshape(len(sheet), -1) for name in names]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


def _unbounded(shape: tuple[int, ...]) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, shape, np.float64)


def _box(low: np.ndarray, high: np.ndarray) -> spaces.Box:
    return spaces.Box(low.astype(np.float32), high.astype(np.float32))
