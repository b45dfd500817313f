"""A sheet for each file of a DATA argument, with the columns of later files matched to the first's."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from offbeat.data.blocks import Block, Rules, canonical_name
from offbeat.data.demos import formats, roles, stacks
from offbeat.data.demos.config import DemoConfig
from offbeat.data.demos.file_table import BadRows, FileTable, read_file_table, unnested, usual_shape
from offbeat.data.demos.limit import check_size
from offbeat.data.demos.roles import Hints, Roles
from offbeat.data.demos.vocabulary import has_role, synonym_of
from offbeat.data.folders import notify_of_copies
from offbeat.data.tables import EmptyTable
from offbeat.envs.layout import Layout, make_layout
from offbeat.errors import InputError
from offbeat.policies.spec import PolicySpec

_DECIMAL_MARKS: dict[str, Literal[".", ","]] = {"point": ".", "comma": ","}


@dataclass(frozen=True)
class _Expected:
    """What a policy, an environment or the first file has settled."""

    obs: Sequence[str] = ()
    action: Sequence[str] = ()
    whose: str = ""
    obs_width: int | None = None
    action_width: int | None = None
    first_file: Roles | None = None
    is_only_file: bool = False
    is_chosen: bool = False
    """The user or a policy has chosen the observation's columns, so any others are of no use."""


def read_sheets(
    data: Any,
    config: DemoConfig,
    layouts: tuple[Layout, Layout] | None,
    start: PolicySpec | None,
    faults: BadRows,
    *,
    is_format_1: bool,
) -> list[FileTable]:
    """Files without rows, and copies of other files, are left out."""
    located = formats.locate_data(data, is_settled=is_format_1)
    expected = _Expected(start.obs_columns, start.action_columns, "the starting policy") if start else _Expected()
    expected = replace(expected, is_only_file=len(located) == 1, is_chosen=bool(config.obs or expected.obs))
    if known := layouts or (start and (start.obs, start.action)):
        expected = replace(expected, obs_width=_numbers_in(known[0]), action_width=_numbers_in(known[1]))
    rules = Rules(_DECIMAL_MARKS.get(config.decimal), is_format_1)
    sheets: list[FileTable] = []
    originals: dict[bytes, str] = {}
    copies, empty, size = {}, [], 0
    for found in located:
        dropped = faults.dropped
        try:
            sheet = _read(found, config, expected, rules, faults)
        except EmptyTable:
            empty.append(str(found))
            if len(empty) == len(located):
                raise
            continue
        if isinstance(found, Path) and len(located) > 1 and not is_format_1:  # as one log in two formats
            original = originals.setdefault(_digest(sheet), sheet.source.name)
            if original != sheet.source.name:
                copies[sheet.source.name], faults.dropped = original, dropped
                continue
        if not sheets:
            width = expected.action_width or sum(sheet.columns[name][0].size for name in sheet.roles.action)
            names = sheet.roles.obs, sheet.roles.action, sheet.source.name
            expected = _Expected(*names, expected.obs_width, width, sheet.roles, is_chosen=expected.is_chosen)
        sheets.append(sheet)
        size += sum(array.nbytes for array in sheet.columns.values())
        check_size(size, "Together, the files")
    if not sheets:
        raise InputError("There is no data to read. Give at least one file.")
    formats.notify_of_empty(empty)
    notify_of_copies(copies)
    return sheets


def _read(found: Any, config: DemoConfig, expected: _Expected, rules: Rules, faults: BadRows) -> FileTable:
    names = (*config.obs, *config.action, *expected.obs, *expected.action, config.reward_column or "")
    first_columns: set[str] = set()

    def assign(block: Block) -> Roles:
        def width_of(columns: list[str]) -> int:
            return sum(math.prod(usual_shape(block, name)) for name in columns)

        hints = Hints(
            config.reward_column,
            config.weights == "balanced",
            source.names_its_observation,
            lambda columns: expected.obs_width is not None and width_of(columns) == expected.obs_width,
            lambda columns: expected.action_width is not None and width_of(columns) == expected.action_width,
            rules.is_format_1,
        )
        action = config.action or roles.to_follow(block, expected.action, expected.whose, is_action=True)
        obs = config.obs or roles.to_follow(block, expected.obs, expected.whose, is_action=False)
        return roles.assign(block, obs, action, hints)

    def assign_and_compare(block: Block) -> Roles:
        assigned, first = assign(block), expected.first_file
        first_columns.update(block.columns)
        if first and not (config.obs or rules.is_format_1):
            compared = replace(assigned, passed_over=[]) if expected.is_chosen else assigned
            if more := roles.surplus(block, compared, first, has_named_action=bool(config.action)):
                raise block.refuse(
                    0,
                    f"wrong width. It has {block.spelled(more[0])!r}, which {expected.whose} lacks or has for another "
                    "use. Give the files the same columns, or pick them with --obs and --action.",
                )
        return assigned

    def is_needed(name: str) -> bool:
        if has_role(name) or rules.is_format_1:
            return has_role(name)
        return bool(synonym_of(name)) or (not expected.is_chosen and roles.would_be_observed(name, first_columns))

    with formats.opened(found, set(map(canonical_name, names)), faults.add, rules) as source:
        if expected.action_width is None and source.action_space is not None:
            expected = replace(expected, action_width=_numbers_in(make_layout(source.action_space, "action")))
        blocks = iter(source.blocks)
        if config.each_row != "step" and not rules.is_format_1:
            blocks = _by_steps(map(unnested, blocks), assign, config, expected, faults)
        return read_file_table(replace(source, blocks=blocks), assign_and_compare, faults, is_needed)


def _by_steps(
    blocks: Iterator[Block], assign: Callable[[Block], Roles], config: DemoConfig, expected: _Expected, faults: BadRows
) -> Iterator[Block]:
    """The blocks as they are, unless each row holds an episode."""
    first = next(blocks, None)
    if first is None:
        return blocks
    is_told = config.each_row == "episode"
    if not (is_told or any(map(first.holds_lists, first.columns))):
        return itertools.chain([first], blocks)
    following = list(itertools.islice(blocks, 1)) if len(first) == 1 else []  # a long line is a block by itself
    is_only_row = expected.is_only_file and len(first) == 1 and not following
    assigned, blocks = assign(first), itertools.chain([first], following, blocks)
    if is_told or stacks.holds_episodes(first, assigned, expected.action_width, is_only_row=is_only_row):
        return stacks.by_steps(blocks, assigned, faults.add)
    return blocks


def _numbers_in(layout: Layout) -> int:
    return sum(math.prod(leaf.shape) for leaf in layout.leaves)


def _digest(sheet: FileTable) -> bytes:
    """Of what would be learned from it, to the precision that the network reads."""
    digest = hashlib.sha256(
        repr([sheet.labels[name] for name in (*sheet.notes("split"), *sheet.notes("level"))]).encode()
    )
    for name in (*sheet.roles.obs, *sheet.roles.action, *sheet.notes("weight")):
        values = sheet.columns[name]
        with np.errstate(over="ignore"):  # in rejected rows
            digest.update(values.tobytes() if values.ndim > 2 else (values.astype(np.float32) + 0).tobytes())
    return digest.digest()
