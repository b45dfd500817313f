"""What followed each logged action: its reward, its next observation, and whether the episode terminated there.

Cloning needs none of this. A value function needs it exactly, since a time limit that is taken for a termination, or
a next observation from another episode, teaches a wrong value without any sign.
"""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from offbeat.data.demos import fitting
from offbeat.data.demos.dataset import Outcomes, episode_order
from offbeat.data.demos.file_table import FileTable
from offbeat.data.large_arrays import compute_rows, row_chunks, take_rows
from offbeat.envs.layout import Layout, Leaves
from offbeat.errors import InputError

_TRUNCATION = re.compile("trunc|timeout")
_TERMINATION = re.compile("^(?!episode_).*termina")


class EndFlags(NamedTuple):
    """What a table's flags say of each row. A kind of end that it has no flag for is None."""

    terminated: np.ndarray | None
    truncated: np.ndarray | None
    done: np.ndarray
    """Whether any flag is set."""


def read_end_flags(table: FileTable) -> EndFlags:
    """Beside a flag of either kind, one such as `done` gives the other kind. Termination overrides truncation."""
    names = table.names_with_role("end")

    def any_set(pattern: re.Pattern[str] | None) -> np.ndarray | None:
        own = [name for name in names if pattern is None or pattern.search(table.roles.end_kinds.get(name, name))]
        return np.any([table.columns[name] > 0 for name in own], axis=0) if own else None

    terminated, truncated, done = map(any_set, (_TERMINATION, _TRUNCATION, None))
    if done is None:
        return EndFlags(None, None, np.zeros(len(table), bool))
    if terminated is None and truncated is not None:
        terminated = done & ~truncated
    if terminated is not None and (truncated is not None or len(names) > 1):
        truncated = done & ~terminated
    return EndFlags(terminated, truncated, done)


def terminations_under_time_limit(table: FileTable, episode: np.ndarray, time_limit: int | None) -> np.ndarray:
    """Where episodes terminate, for an environment with this limit. A lone flag is often set at the limit too."""
    flags, lengths = read_end_flags(table), np.bincount(episode)
    terminated = flags.done if flags.terminated is None else flags.terminated
    if flags.truncated is not None:
        return terminated
    if time_limit is not None:
        return terminated & (lengths[episode] != time_limit)
    ended_lengths = lengths[episode[flags.done]]
    n_longest = np.sum(ended_lengths == lengths.max())
    if flags.terminated is None and n_longest and n_longest >= min(2, len(ended_lengths)):
        raise InputError(
            f"{table.source.name}: {table.original_name(table.names_with_role('end')[0])!r} ends {n_longest:,} of "
            f"{len(ended_lengths):,} episodes after exactly {lengths.max():,} steps, which may be a time limit, and "
            f"the values depend on that. If it is one, give --max-episode-steps {lengths.max()}. If not, rename the "
            "column to `terminated`."
        )
    return terminated


def read_next_obs(table: FileTable, layout: Layout) -> tuple[Leaves, np.ndarray] | None:
    """The table's own next observations and the rows that have one, or None if it has no such columns."""
    sources = table.roles.next_obs
    if not sources:
        return None
    for name, next_name in sources.items():
        if table.columns[name].shape != table.columns[next_name].shape:
            raise InputError(
                f"{table.source.name}: {table.original_name(next_name)!r} has the shape "
                f"{table.columns[next_name].shape[1:]}, but {table.original_name(name)!r} has "
                f"{table.columns[name].shape[1:]}. Give them the same."
            )
    # Many logs leave it empty at the end of an episode.
    is_given = np.all([table.finite_rows(name) for name in sources.values()], axis=0)
    columns = {
        name: _select(is_given, table.columns[next_name], table.columns[name]) for name, next_name in sources.items()
    }
    return fitting.fit_to_layout(replace(table, columns=table.columns | columns), table.roles.obs, layout)[0], is_given


def read_outcomes(
    table: FileTable, episode: np.ndarray, time: np.ndarray, obs: Leaves, given_next: tuple[Leaves, np.ndarray] | None
) -> Outcomes:
    """The outcomes of all the table's rows, with the ends that its flags state. Call it after rejecting bad rows."""
    flags = read_end_flags(table)
    order = episode_order(episode, time)
    following = np.empty_like(order)
    following[order] = np.roll(order, -1)
    gaps = time[following].astype(np.float64) - time
    continues = (episode[following] == episode) & (gaps > 0) & ~flags.done & ~table.is_bad[following]
    if table.names_with_role("step") and continues.any():
        continues &= gaps < 1.5 * np.median(gaps[continues])  # or a step is missing from the log

    has_next, own_next_obs, has_own = continues, [leaf[:0] for leaf in obs], np.zeros(len(table), bool)
    if given_next is not None:
        given_leaves, is_given = given_next
        for leaf, given in zip(obs, given_leaves, strict=True):
            continues = continues & (~is_given | _rows_equal(leaf, following, given))
        has_next, has_own = continues | is_given, is_given & ~continues & ~table.is_bad
        own_next_obs = [take_rows(leaf, np.flatnonzero(has_own)) for leaf in given_leaves]

    rewards, never = table.column_with_role("reward"), np.zeros(len(table), bool)
    return Outcomes(
        rewards=np.full(len(table), np.nan) if rewards is None else rewards.astype(np.float64),
        terminated=never if flags.terminated is None else flags.terminated,
        truncated=never if flags.truncated is None else flags.truncated,
        done=flags.done,
        continues=continues,
        has_next=has_next,
        final_obs=own_next_obs,
    )


def _select(condition: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """`np.where` over whole rows."""
    if condition.all():
        return first
    return compute_rows(lambda rows: np.where(condition[rows], first[rows].T, second[rows].T).T, len(first))


def _rows_equal(leaf: np.ndarray, indices: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Whether each row of `leaf[indices]` equals that of `other`."""
    chunks = (leaf[indices[rows]] == other[rows] for rows in row_chunks(leaf))
    return np.concatenate([chunk.reshape(len(chunk), -1).all(axis=1) for chunk in chunks])
