"""Fits a table's columns to the observation and action spaces, and infers those spaces if none are declared."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from gymnasium import Space, spaces

from offbeat.data.blocks import canonical_name
from offbeat.data.demos.config import ActionType, InferenceConfig
from offbeat.data.demos.file_table import FileTable
from offbeat.data.demos.heuristics import space_key
from offbeat.data.large_arrays import as_type
from offbeat.envs.layout import Layout, Leaf, Leaves, is_image, make_layout
from offbeat.envs.masks import mask_from_obs
from offbeat.envs.spaces import Categories, word_key
from offbeat.envs.vec_env import MASK_KEY
from offbeat.errors import InputError, notify

MAX_DISCRETE_ACTIONS = 10_000
MAX_INFERRED_DISCRETE_ACTIONS = 256
_MAX_SURELY_DISCRETE_ACTIONS = 10
# How far outside a bound a number that was saved with few digits may fall, relative to the bound.
_BOUND_TOLERANCE = 1e-4


def infer_observation_space(tables: Sequence[FileTable]) -> Space:
    """The space that the format declares, or else unbounded Boxes, images and categories like the observed columns."""
    table = tables[0]
    if table.source.observation_space is not None:
        return table.source.observation_space
    boxes = {table.original_name(name): _column_box(table.columns[name]) for name in table.roles.obs}

    keys = [re.sub(r"(?i)^(obs|observations?)[./]", "", name) for name in boxes]
    if table.words.keys() & table.roles.obs:
        fields = [
            _categories([(other, other.roles.obs[index]) for other in tables]) if name in table.words else box
            for index, (name, box) in enumerate(zip(table.roles.obs, boxes.values(), strict=True))
        ]
        return spaces.Dict(list(zip(keys if set(keys).isdisjoint(boxes) else boxes, fields, strict=True)))
    if set(keys).isdisjoint(boxes):  # all are prefixed: the fields of an object, or a group of arrays
        return _dict_space(keys, list(boxes.values()))
    if len(boxes) == 1 and (box := next(iter(boxes.values()))).shape:
        return box
    if any(box.dtype == np.uint8 for box in boxes.values()):
        return spaces.Dict(list(boxes.items()))
    return _unbounded_box((sum(math.prod(box.shape) for box in boxes.values()),))


def _categories(columns: Sequence[tuple[FileTable, str]]) -> Categories:
    """The words in the valid rows of a column of each table, sorted, each in its commonest spelling."""
    counts: Counter[str] = Counter()
    for table, name in columns:
        counts.update(
            dict(
                zip(
                    table.words[name],
                    np.bincount(table.columns[name][~table.is_bad].astype(int)).tolist(),
                    strict=False,
                )
            )
        )
    spellings = {word_key(word): word for word, count in reversed(counts.most_common()) if count}
    return Categories(sorted(spellings.values()) or [""])


def with_categories_of(table: FileTable, names: list[str], layout: Layout) -> FileTable:
    """The table with the words in these columns numbered as the layout has them. A row with another word is bad."""
    columns, words = dict(table.columns), dict(table.words)
    for name, leaf in zip(names, layout.leaves, strict=False):
        for column in (name, table.roles.next_obs.get(name)):
            if column in table.words and isinstance(leaf.space, Categories):
                columns[column], words[column] = _renumbered(table, column, leaf.space), list(leaf.space.names)
        if name in table.words:
            _reject_unknown_words(table, name, np.isnan(columns[name]), leaf.space)
    return replace(table, columns=columns, words=words)


def _renumbered(table: FileTable, name: str, space: Categories) -> np.ndarray:
    indices = np.array([*map(space.index_of, table.words[name]), None], np.float64)  # None becomes NaN
    return indices[np.nan_to_num(table.columns[name], nan=-1).astype(int)]


def _reject_unknown_words(table: FileTable, name: str, is_unknown: np.ndarray, space: Space) -> None:
    def describe_problem(row: int) -> str:
        word = table.words[name][int(table.columns[name][row])]
        return f"column {table.original_name(name)!r} holds {word!r:.60}, but the policy knows only {space}."

    table.reject(is_unknown, describe_problem)


def _column_box(column: np.ndarray) -> spaces.Box:
    """An image space for bytes in an image's shape, and an unbounded Box for anything else."""
    pixels = spaces.Box(0, 255, column.shape[1:], np.uint8)
    holds_images = column.dtype == np.uint8 and column.size and is_image(make_layout(pixels, "observation").leaves[0])
    return pixels if holds_images else _unbounded_box(column.shape[1:])


def _dict_space(keys: list[str], boxes: list[spaces.Box]) -> spaces.Dict:
    """A Dict of the boxes, in which scalar columns such as `a_0` and `a_1` become one vector `a`."""
    columns_by_field = defaultdict(list)
    for key, box in zip(keys, boxes, strict=True):
        field = key if box.shape else re.sub(r"_\d+$", "", key)
        columns_by_field[field].append((key, box))

    fields: list[tuple[str, Space]] = []
    for field, columns in columns_by_field.items():
        first_key, first_box = columns[0]
        fields.append((field, first_box if first_key == field else _unbounded_box((len(columns),))))
    return spaces.Dict(fields)


def infer_action_space(tables: Sequence[FileTable], policy_space: Space | None, config: InferenceConfig) -> Space:
    """A discrete space for integers in a small range, and otherwise a Box of the actions' range.

    `policy_space` is the inferred space of a policy that goes on learning. It is kept, and widened if it is a Box.
    """
    first_table = tables[0]
    declared = policy_space or first_table.source.action_space
    is_only_usual = policy_space is None and first_table.source.has_usual_bounds and not config.clip_actions
    if declared is not None and not (isinstance(policy_space, spaces.Box) or is_only_usual):
        return declared
    if first_table.words.keys() & first_table.roles.action:
        return _named_action_space(tables, config)

    parts = [table.matrix(table.roles.action)[~table.is_bad] for table in tables]
    width = math.prod(policy_space.shape or ()) if policy_space else parts[0].shape[1]
    actions = np.concatenate([np.empty((0, width)), *(part for part in parts if part.shape[1] == width)])
    if not len(actions):
        return policy_space or _unbounded_box((width,))  # the problem is reported when the rows are fitted to it

    low, high = actions.min(axis=0), actions.max(axis=0)
    if isinstance(policy_space, spaces.Box):
        low, high = low.reshape(policy_space.shape), high.reshape(policy_space.shape)
        return _float32_box(np.minimum(low, policy_space.low), np.maximum(high, policy_space.high))

    if isinstance(declared, spaces.Box):
        is_within = (np.abs(actions) <= declared.high.max() * (1 + _BOUND_TOLERANCE)).all()
        return declared if is_within else _box_of_range(low, high)

    roles = first_table.roles
    mask_names = roles.mask or [name for name in roles.obs if space_key(name).startswith(MASK_KEY)]
    if not _are_discrete(actions, first_table, config.action_type, has_masks=bool(mask_names)):
        return _box_of_range(low, high)

    start = np.minimum(low, 0)
    sizes = (high - start + 1).astype(np.int64)
    if width > 1:
        return spaces.MultiDiscrete(sizes, start=start.astype(np.int64))
    # A mask also counts the actions that were never taken.
    return spaces.Discrete(max(sizes[0], first_table.width(mask_names)), start=start.astype(np.int64)[0])


def _box_of_range(low: np.ndarray, high: np.ndarray) -> spaces.Box:
    padding = np.where(low == high, 1, 0)
    return _float32_box(low - padding, high + padding)


def _named_action_space(tables: Sequence[FileTable], config: InferenceConfig) -> Space:
    """Categories for one column of words, and for several columns a Dict with a space for each."""
    fields: list[tuple[str, Space]] = []
    for index, name in enumerate(tables[0].roles.action):
        columns = [(table, table.roles.action[index]) for table in tables]
        alone = [replace(table, roles=replace(table.roles, action=[column], mask=[])) for table, column in columns]
        space = _categories(columns) if name in tables[0].words else infer_action_space(alone, None, config)
        fields.append((tables[0].original_name(name), space))
    return fields[0][1] if len(fields) == 1 else spaces.Dict(fields)


def _are_discrete(actions: np.ndarray, table: FileTable, action_type: ActionType, *, has_masks: bool) -> bool:
    """Whether actions are discrete. Those are often saved as 0.0, 1.0 and 2.0, but 14.0 and 26.0 are set-points."""
    if action_type == "auto" and table.source.has_discrete_actions is not None:
        action_type = "discrete" if table.source.has_discrete_actions else "continuous"
    low, high = actions.min(axis=0), actions.max(axis=0)
    size = (high - np.minimum(low, 0) + 1).max()
    are_integers = bool((actions == np.rint(actions)).all())
    if action_type == "discrete" and not (are_integers and size <= MAX_DISCRETE_ACTIONS):
        raise InputError(
            f"The actions of {table.source.name} are to be discrete, but they are not whole numbers within a range of "
            f"{MAX_DISCRETE_ACTIONS:,}. Number the actions from 0, or use --action-type continuous."
        )
    if action_type != "auto":
        return action_type == "discrete"

    if not are_integers or size > MAX_INFERRED_DISCRETE_ACTIONS:
        return False
    if size <= _MAX_SURELY_DISCRETE_ACTIONS or has_masks:
        return True
    distinct = np.unique(actions)
    has_stride = len(distinct) > 2 and np.gcd.reduce(np.diff(distinct).astype(np.int64)) > 1
    counts_from_zero = 0 <= low.min() <= low.max() <= 3 and not has_stride
    if counts_from_zero and not table.has_float_actions:
        return True

    are_discrete = not table.has_float_actions or (counts_from_zero and actions.shape[1] == 1)
    guess, alternative = ("discrete", "continuous") if are_discrete else ("continuous", "discrete")
    notify(
        f"{table.source.name}: the actions are whole numbers from {low.min():g} to {high.max():g}, and are taken as "
        f"{guess}. If they are not, use --action-type {alternative} or give --env."
    )
    return are_discrete


def order_by_space_keys(table: FileTable, names: list[str], layout: Layout) -> list[str]:
    """Put columns that are named after a Dict's keys in the space's order, which Gymnasium may have sorted."""
    keys = [space_key(canonical_name("_".join(map(str, leaf.path)))) for leaf in layout.leaves]
    if not isinstance(layout.space, spaces.Dict) or layout.has_categories or len(set(keys)) < len(keys):
        return names

    # A column belongs to the longest key that its name begins with, as `pos_x` does to `pos`.
    names_by_key: dict[str, list[str]] = {key: [] for key in keys}
    for name in names:
        full_key = space_key(name)
        prefixes = [full_key[: boundary.start()] for boundary in re.finditer(r"[\d_\[]|$", full_key)]
        if matching_keys := [prefix for prefix in prefixes if prefix in names_by_key]:
            names_by_key[matching_keys[-1]].append(name)

    groups = names_by_key.values()
    if [table.width(group) for group in groups] != [math.prod(leaf.shape) for leaf in layout.leaves]:
        return names
    return [name for group in groups for name in group]


def fit_to_layout(
    table: FileTable, names: list[str], layout: Layout, *, clips: bool = False
) -> tuple[Leaves, np.ndarray]:
    """Split columns into the layout's leaves, and flag the rows that were clipped.

    A row outside the space is rejected, unless `clips`. Box observations are exempt: simulators overstep their bounds.
    """
    _check_shapes(table, names, layout)
    sizes = [math.prod(leaf.shape) for leaf in layout.leaves]
    if [table.width([name]) for name in names] == sizes:
        # Kept apart, or an image's bytes would be widened to its neighbour's floats.
        parts = [table.matrix([name]) for name in names]
    else:
        parts = np.split(table.matrix(names), np.cumsum(sizes)[:-1], axis=1)

    is_bounded = [layout.role == "action" or not leaf.is_continuous for leaf in layout.leaves]
    component_names = table.component_names(names) if any(is_bounded) else []
    leaves = []
    is_clipped = np.zeros(len(table), bool)
    offset = 0
    for leaf, values, has_bounds in zip(layout.leaves, parts, is_bounded, strict=True):
        if has_bounds:
            leaf_names = component_names[offset : offset + values.shape[1]]
            values, is_outside = _clip_to_bounds(table, values, leaf, leaf_names, role=layout.role, clips=clips)
            is_clipped |= is_outside
        if leaf.dtype.kind == "f":
            with np.errstate(over="ignore"):  # in rejected rows
                values = as_type(values, leaf.dtype)
        leaves.append(values.reshape(len(values), *leaf.shape))
        offset += values.shape[1]
    return leaves, is_clipped


def _check_shapes(table: FileTable, names: list[str], layout: Layout) -> None:
    """Refuse columns of the wrong total width, or an array with other axes than its leaf, as when transposed."""
    width = table.width(names)
    expected_width = sum(math.prod(leaf.shape) for leaf in layout.leaves)
    mismatch = None if width == expected_width else f"{width} numbers"
    if len(names) == len(layout.leaves):
        for name, leaf in zip(names, layout.leaves, strict=True):
            shape = table.columns[name].shape[1:]
            if shape != leaf.shape and min(len(shape), len(leaf.shape)) > 1:
                mismatch = f"shape {shape}"
                break
    if mismatch:
        flag = "--action" if layout.role == "action" else "--obs"
        raise InputError(
            f"{table.where(0)}: the {layout.role} has the wrong width. It has {mismatch}, in the columns "
            f"{list(map(table.original_name, names))!r:.400}, but {layout.space} takes {expected_width}. Pick the "
            f"columns with {flag}, or check the environment."
        )


def _clip_to_bounds(
    table: FileTable, values: np.ndarray, leaf: Leaf, names: list[str], *, role: str, clips: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The values clipped to the leaf's bounds, and which rows were outside. Those are rejected, unless `clips`."""
    if leaf.is_continuous:
        low, high = leaf.space.low.ravel().astype(np.float64), leaf.space.high.ravel().astype(np.float64)
        is_outside = (values < low - _BOUND_TOLERANCE * np.abs(low)) | (values > high + _BOUND_TOLERANCE * np.abs(high))
        is_invalid = np.zeros_like(is_outside)
    else:
        low, high = leaf.starts, leaf.starts + leaf.sizes - 1
        is_outside = (values < low) | (values > high)
        is_invalid = values != np.rint(values)
    if not clips:
        is_invalid |= is_outside

    def describe_problem(row: int) -> str:
        column = int(is_invalid[row].argmax())
        hint = " --clip-actions would clip it." if role == "action" and leaf.is_continuous else ""
        return f"column {names[column]!r} holds {values[row, column]:g}, outside the {role} space {leaf.space}.{hint}"

    table.reject(is_invalid.any(axis=1), describe_problem)
    return values.clip(low, high), is_outside.any(axis=1)


def read_action_masks(
    table: FileTable, obs_layout: Layout, obs: Leaves, action_layout: Layout, actions: Leaves
) -> np.ndarray | None:
    """The action masks, from a field of the observation or from mask columns. A row with an illegal action is bad."""
    masks = mask_from_obs(obs_layout, obs, action_layout)
    if masks is None and table.roles.mask:
        masks = table.matrix(table.roles.mask) != 0
    if masks is None or not action_layout.options:
        return None
    if masks.shape[1] != action_layout.options:
        raise InputError(
            f"{table.where(0)}: the action mask has {masks.shape[1]} flags, but {action_layout.space} has "
            f"{action_layout.options} options. Check --env, or use --no-masks."
        )

    _, discrete_actions = action_layout.flatten([np.nan_to_num(leaf) for leaf in actions])
    discrete_actions = discrete_actions.clip(0, action_layout.choice_sizes - 1)  # bad rows may hold anything
    mask_offsets = action_layout.choice_offsets[:-1] - action_layout.n_continuous
    is_legal = np.asarray(np.take_along_axis(masks, discrete_actions + mask_offsets, axis=1).all(axis=1))
    table.reject(~is_legal, lambda _: "its action mask rules its action out. --no-masks ignores masks.")
    return masks


def _unbounded_box(shape: tuple[int, ...]) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, shape, np.float64)


def _float32_box(low: np.ndarray, high: np.ndarray) -> spaces.Box:
    return spaces.Box(low.astype(np.float32), high.astype(np.float32))
