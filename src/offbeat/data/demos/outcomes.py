"""What followed each logged action: its reward, its next observation, and whether the episode terminated there.

Cloning needs none of this. A value function needs it exactly, since a time limit that is taken for a termination, or
a next observation from another episode, teaches a wrong value without any sign.
"""

import re
from dataclasses import replace

import numpy as np

from offbeat.data.demos import fitting
from offbeat.data.demos.dataset import Outcomes
from offbeat.data.demos.file_table import FileTable
from offbeat.envs.layout import Layout, Leaves
from offbeat.errors import InputError

_TRUNCATION = re.compile("trunc|timeout")
_TERMINATION = re.compile("termina")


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
    is_given = np.all([np.isfinite(table.matrix([name])).all(axis=1) for name in sources.values()], axis=0)
    columns = {
        name: np.where(is_given, table.columns[next_name].T, table.columns[name].T).T
        for name, next_name in sources.items()
    }
    return fitting.fit_to_layout(replace(table, columns=table.columns | columns), table.roles.obs, layout)[0], is_given


def read_outcomes(
    table: FileTable,
    episode: np.ndarray,
    time: np.ndarray,
    obs: Leaves,
    given_next: tuple[Leaves, np.ndarray] | None,
    time_limit: int | None,
) -> Outcomes:
    """The outcomes of all the table's rows. Call it once every bad row has been rejected."""
    rewards = table.column_with_role("reward")
    if rewards is None:
        raise InputError(
            f"{table.source.name} has no `reward` column, and a replay buffer needs rewards. Name it with "
            "--reward-column, or clone the data and give the clone as --init."
        )
    terminated, done = _end_flags(table, episode, time_limit)

    order = np.lexsort((time, episode))
    following = np.empty_like(order)
    following[order] = np.roll(order, -1)
    gaps = time[following].astype(np.float64) - time
    continues = (episode[following] == episode) & (gaps > 0) & ~done & ~table.is_bad[following]
    if table.names_with_role("step") and continues.any():
        continues &= gaps < 1.5 * np.median(gaps[continues])  # or a step is missing from the log

    next_obs, has_next = [leaf[following] for leaf in obs], continues
    if given_next is not None:
        given_leaves, is_given = given_next
        for inferred, given in zip(next_obs, given_leaves, strict=True):
            continues = continues & (~is_given | (inferred == given).reshape(len(table), -1).all(axis=1))
            inferred[is_given] = given[is_given]
        has_next = continues | is_given
    return Outcomes(rewards.astype(np.float64), terminated, continues, has_next, next_obs)


def _end_flags(table: FileTable, episode: np.ndarray, time_limit: int | None) -> tuple[np.ndarray, np.ndarray]:
    """For each row, whether its episode terminated there, and whether it ended there in any way."""

    def is_any_set(names: list[str]) -> np.ndarray:
        return np.any([np.zeros(len(table), bool), *(table.columns[name] > 0 for name in names)], axis=0)

    names = table.names_with_role("end")
    truncation_names, termination_names = (
        list(filter(_TRUNCATION.search, names)),
        list(filter(_TERMINATION.search, names)),
    )
    done = is_any_set(names)
    if truncation_names:
        return is_any_set(termination_names) if termination_names else done & ~is_any_set(truncation_names), done

    # A lone flag is often set at the time limit too.
    terminated, lengths = is_any_set(termination_names or names), np.bincount(episode)
    if time_limit is not None:
        return terminated & (lengths[episode] != time_limit), done
    ended_lengths = lengths[episode[done]]
    n_longest = np.sum(ended_lengths == lengths.max())
    if not termination_names and n_longest and n_longest >= min(2, len(ended_lengths)):
        raise InputError(
            f"{table.source.name}: {table.original_name(names[0])!r} ends {n_longest:,} of {len(ended_lengths):,} "
            f"episodes after exactly {lengths.max():,} steps, which may be a time limit, and the values depend on "
            f"that. If it is one, give --max-episode-steps {lengths.max()}. If not, rename the column to `terminated`."
        )
    return terminated, done
