"""Reads each file of a DATA argument into a `FileTable`, matching the columns of later files to the first file's."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from offbeat import host
from offbeat.data import large_arrays
from offbeat.data.blocks import Block, ReadOptions, canonical_name
from offbeat.data.demos import cell_arrays, clocks, episode_rows, roles, words
from offbeat.data.demos.config import DemoConfig
from offbeat.data.demos.file_table import BadRows, FileTable, cell_shape, flatten_objects, read_file_table
from offbeat.data.demos.formats.locating import locate_data, notify_of_empty_files
from offbeat.data.demos.formats.opening import open_source
from offbeat.data.demos.formats.source import DataSource, ReadRequest
from offbeat.data.demos.heuristics import has_standard_role, suggested_role, synonym_role
from offbeat.data.demos.roles import RoleHints, Roles
from offbeat.data.demos.shards import join_shards
from offbeat.data.folders import notify_of_copies
from offbeat.data.limits import check_dataset_size
from offbeat.data.numbers import DecimalMark
from offbeat.data.tables import EmptyTable
from offbeat.envs.layout import Layout, make_layout
from offbeat.envs.spaces import Categories
from offbeat.errors import InputError
from offbeat.policies.spec import PolicySpec

_DECIMAL_MARKS: dict[str, DecimalMark] = {"point": ".", "comma": ","}


@dataclass(frozen=True, kw_only=True)
class _ExpectedColumns:
    """What a starting policy, an environment or the first file has fixed about the columns."""

    obs: Sequence[str]
    action: Sequence[str]
    expected_by: str
    """Where `obs` and `action` come from, for messages."""
    obs_width: int | None
    action_width: int | None
    has_named_obs: bool
    """Whether the user or a policy has named the observation's columns, so that any others are of no use."""
    is_only_file: bool
    reads_next_obs: bool
    reads_probabilities: bool
    obs_categories: Sequence[int] | None
    action_categories: Sequence[int] | None
    """The positions of the columns that hold words, or None if their cells are to show that."""
    first_file_roles: Roles | None = None

    def after(self, first_table: FileTable) -> "_ExpectedColumns":
        """What is expected of the files that follow the first."""
        return replace(
            self,
            obs=first_table.roles.obs,
            action=first_table.roles.action,
            expected_by=first_table.source.name,
            action_width=self.action_width or first_table.width(first_table.roles.action),
            first_file_roles=first_table.roles,
            obs_categories=[index for index, name in enumerate(first_table.roles.obs) if name in first_table.words],
            action_categories=[
                index for index, name in enumerate(first_table.roles.action) if name in first_table.words
            ],
        )


def read_tables(
    data: Any,
    config: DemoConfig,
    *,
    layouts: tuple[Layout, Layout] | None,
    start: PolicySpec | None,
    bad_rows: BadRows,
    is_format_1: bool,
    reads_next_obs: bool = False,
    reads_probabilities: bool = False,
) -> list[FileTable]:
    """Read a table for each file, or set of files that make one log. Those without rows and copies are left out."""
    locations = locate_data(data, keep_all=is_format_1)
    if start and not layouts:
        layouts = start.obs, start.action
    expected = _ExpectedColumns(
        obs=start.obs_columns if start else (),
        action=start.action_columns if start else (),
        expected_by="the policy",
        obs_width=_flat_size(layouts[0]) if layouts else None,
        action_width=_flat_size(layouts[1]) if layouts else None,
        has_named_obs=bool(config.obs or (start and start.obs_columns)),
        is_only_file=len(locations) == 1,
        reads_next_obs=reads_next_obs,
        reads_probabilities=reads_probabilities,
        obs_categories=_category_positions(layouts[0]) if layouts else None,
        action_categories=_category_positions(layouts[1]) if layouts else None,
    )
    options = _read_options(config, expected, is_format_1=is_format_1)

    tables: list[FileTable] = []
    names_by_digest: dict[bytes, str] = {}
    originals_by_copy: dict[str, str] = {}
    empty_files: list[str] = []
    size = size_in_memory = 0
    for location in locations:
        dropped_before = bad_rows.dropped
        try:
            table = _read_table(location, config, expected, options, bad_rows, size)
        except EmptyTable:
            empty_files.append(str(location))
            if len(empty_files) == len(locations):
                raise
            continue

        if isinstance(location, Path) and len(locations) > 1 and not is_format_1:  # one log may come in two formats
            original = names_by_digest.setdefault(_data_digest(table, has_outcomes=reads_next_obs), table.source.name)
            if original != table.source.name:
                originals_by_copy[table.source.name] = original
                bad_rows.dropped = dropped_before
                continue

        if not tables:
            expected = expected.after(table)
        tables.append(table)
        table_size = sum(column.nbytes for column in table.columns.values())
        size, size_in_memory = size + table_size, size_in_memory + (0 if table.source.is_streamed else table_size)
        check_dataset_size(size_in_memory, "Together, the files")
        if table.source.is_streamed and size > large_arrays.MAX_BYTES_IN_MEMORY:
            host.allow_another_open_file()  # a mapped table keeps one

    if not tables:
        raise InputError("There is no data to read. Give at least one file.")
    notify_of_empty_files(empty_files)
    notify_of_copies(originals_by_copy)
    return tables if is_format_1 else join_shards(tables)


def _category_positions(layout: Layout) -> list[int]:
    """A space with categories has a leaf for each column."""
    return [index for index, leaf in enumerate(layout.leaves) if isinstance(leaf.space, Categories)]


def _read_options(config: DemoConfig, expected: _ExpectedColumns, *, is_format_1: bool) -> ReadOptions:
    action = config.action or expected.action
    episode_column = canonical_name(config.episode_column)
    return ReadOptions(
        decimal_mark=_DECIMAL_MARKS.get(config.decimal),
        is_format_1=is_format_1,
        has_numbered_columns=bool(action) and all(map(str.isdigit, action)),
        is_label=lambda name: name == episode_column or suggested_role(name) in ("episode", "level", "split"),
    )


def _read_table(
    location: Any,
    config: DemoConfig,
    expected: _ExpectedColumns,
    options: ReadOptions,
    bad_rows: BadRows,
    bytes_before: int,
) -> FileTable:
    first_block_columns: set[str] = set()

    def assign_roles(block: Block) -> Roles:
        return _assign_roles(block, source, config, expected, is_format_1=options.is_format_1)

    def assign_and_check_roles(block: Block) -> Roles:
        assigned = assign_roles(block)
        first_block_columns.update(block.columns)
        if not (config.obs or options.is_format_1):
            _check_no_extra_columns(block, assigned, expected, has_named_action=bool(config.action))
        return assigned

    def is_needed(name: str) -> bool:
        if has_standard_role(name):
            return True
        if options.is_format_1:
            return False
        if synonym_role(name):
            return True
        return not expected.has_named_obs and roles.would_be_observed(name, first_block_columns)

    named = (*config.obs, *config.action, *expected.obs, *expected.action, *config.columns_by_role.values())
    request = ReadRequest(
        named_columns=set(map(canonical_name, named)),
        reads_outcomes=expected.reads_next_obs,
        on_bad_row=bad_rows.add,
        options=options,
    )
    with open_source(location, request) as source:
        if expected.action_width is None and source.action_space is not None:
            expected = replace(expected, action_width=_flat_size(make_layout(source.action_space, "action")))
        blocks = iter(source.blocks)
        if not options.is_format_1:
            blocks = cell_arrays.with_spaced_cells_as_lists(map(flatten_objects, blocks))
            if config.each_row != "step" and not source.has_row_per_step:
                blocks = _explode_if_episodes(blocks, assign_roles, config, expected, bad_rows)
        return read_file_table(
            replace(source, blocks=blocks), assign_and_check_roles, bad_rows, is_needed, bytes_before
        )


def _assign_roles(
    block: Block, source: DataSource, config: DemoConfig, expected: _ExpectedColumns, *, is_format_1: bool
) -> Roles:
    def has_width(names: list[str], width: int | None) -> bool:
        return width is not None and sum(math.prod(cell_shape(block, name)) for name in names) == width

    hints = RoleHints(
        columns_by_role=config.columns_by_role,
        reads_words=expected.obs_categories is None,
        balances_levels=config.weights == "balanced",
        has_observation_array=source.has_observation_array,
        matches_obs_width=lambda names: has_width(names, expected.obs_width),
        matches_action_width=lambda names: has_width(names, expected.action_width),
        is_format_1=is_format_1,
    )
    action = config.action or roles.match_columns(block, expected.action, expected.expected_by, is_action=True)
    obs = config.obs or roles.match_columns(block, expected.obs, expected.expected_by, is_action=False)
    assigned = roles.assign_roles(block, obs, action, hints)
    if expected.reads_next_obs:
        assigned = clocks.with_clock(roles.with_next_obs(assigned), block)
    if expected.reads_probabilities:
        assigned = roles.with_probabilities(assigned, block, config.probability_column)

    def categories(names: list[str], positions: Sequence[int] | None) -> list[str]:
        if positions is None:
            return [name for name in names if words.holds_words(block, name)]
        return [name for position, name in enumerate(names) if position in positions]

    observed = categories(assigned.obs, expected.obs_categories)
    observed += [assigned.next_obs[name] for name in observed if name in assigned.next_obs]
    return replace(assigned, categories=observed + categories(assigned.action, expected.action_categories))


def _check_no_extra_columns(
    block: Block, assigned: Roles, expected: _ExpectedColumns, *, has_named_action: bool
) -> None:
    if expected.first_file_roles is None:
        return
    if expected.has_named_obs:
        assigned = replace(assigned, unselected=[])
    if extra := roles.extra_columns(block, assigned, expected.first_file_roles, has_named_action=has_named_action):
        raise block.error_at(
            0,
            f"wrong width. It has {block.original_name(extra[0])!r}, which {expected.expected_by} lacks or has for "
            "another use. Give the files the same columns, or pick them with --obs and --action.",
        )


def _explode_if_episodes(
    blocks: Iterator[Block],
    assign_roles: Callable[[Block], Roles],
    config: DemoConfig,
    expected: _ExpectedColumns,
    bad_rows: BadRows,
) -> Iterator[Block]:
    """The blocks with a row for each step: exploded if each row holds an episode, and otherwise unchanged."""
    first_block = next(blocks, None)
    if first_block is None:
        return blocks
    is_declared = config.each_row == "episode"
    if not any(map(first_block.holds_lists, first_block.columns)):
        return itertools.chain([first_block], blocks)

    # A long line is a block by itself, so only the next block shows whether a row is the only one.
    peeked = list(itertools.islice(blocks, 1)) if len(first_block) == 1 else []
    is_only_row = expected.is_only_file and len(first_block) == 1 and not peeked
    blocks = itertools.chain([first_block], peeked, blocks)
    assigned = assign_roles(first_block)
    if (is_declared and first_block.holds_lists(assigned.action[0])) or episode_rows.holds_episodes(
        first_block, assigned, expected.action_width, is_only_row=is_only_row
    ):
        return episode_rows.explode_episodes(blocks, assigned, bad_rows.add, keeps_outcomes=expected.reads_next_obs)
    return blocks


def _flat_size(layout: Layout) -> int:
    return sum(math.prod(leaf.shape) for leaf in layout.leaves)


def _data_digest(table: FileTable, *, has_outcomes: bool) -> bytes:
    """A hash of what would be learned from the table, at the precision that the network reads."""
    labels = [table.labels[name] for name in (*table.names_with_role("split"), *table.names_with_role("level"))]
    digest = hashlib.sha256(repr(labels).encode())
    rewards = table.names_with_role("reward") if has_outcomes else []
    for name in (*table.roles.obs, *table.roles.action, *table.names_with_role("weight"), *rewards):
        digest.update(repr(table.words.get(name)).encode())
        for rows in large_arrays.row_chunks(table.columns[name]):
            values = table.columns[name][rows]
            if values.ndim <= 2:
                with np.errstate(over="ignore"):  # in rejected rows
                    values = values.astype(np.float32) + 0  # which turns -0.0 into 0.0
            digest.update(values.tobytes())
    return digest.digest()
