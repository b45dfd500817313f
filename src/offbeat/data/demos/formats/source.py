"""What a format's reader is asked for, and what it returns."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gymnasium import Space

from offbeat.data.blocks import BadRowHook, Block, ReadOptions, canonical_name
from offbeat.data.demos.heuristics import space_key
from offbeat.data.limits import nesting_error
from offbeat.settings import MAX_NESTING_DEPTH


@dataclass(frozen=True, kw_only=True)
class ReadRequest:
    named_columns: Collection[str]
    """The canonical names of the columns that the user, a policy or an earlier file has named."""
    reads_outcomes: bool
    """Whether next observations, end flags and probabilities are wanted too."""
    on_bad_row: BadRowHook
    options: ReadOptions

    def names(self, column: str) -> bool:
        """Whether the column was named, in full or without a prefix such as `obs/`."""
        name = canonical_name(column)
        return name in self.named_columns or space_key(name) in self.named_columns


@dataclass(frozen=True)
class DataSource:
    """An opened file, dataset or mapping of arrays: its rows, and whatever its format declares about them."""

    name: str
    format: str
    blocks: Iterable[Block]
    observation_space: Space | None = None
    action_space: Space | None = None
    has_usual_bounds: bool = False
    """Whether the bounds of `action_space` are only the format's convention, which a file may exceed."""
    has_discrete_actions: bool | None = None
    """For a format that declares this, but no action space."""
    has_observation_array: bool = False
    """Whether some arrays are named as the observation, so that the others are no part of it."""
    has_row_per_step: bool = False
    """Whether the format rules out that a row holds a whole episode."""
    is_streamed: bool = False
    """Whether it is read a part at a time, and so may be larger than memory."""
    unread: tuple[str, ...] = ()
    """The arrays that were not loaded."""


def flatten_groups(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested mappings or HDF5 groups, under keys such as `obs/position`."""
    if prefix.count("/") > MAX_NESTING_DEPTH:
        raise nesting_error(f"{prefix:.40}...")
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten_groups(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value
