"""Works out each row's episode, level, split, weight and episode return from a table's metadata columns."""

from dataclasses import dataclass

import numpy as np

from offbeat.data.demos.dataset import TRAIN, UNUSED, VALIDATION
from offbeat.data.demos.file_table import FileTable

SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("test", "testing"), UNUSED),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), VALIDATION),
}


@dataclass(frozen=True, kw_only=True)
class RowAnnotations:
    """Arrays with an entry for each row."""

    episode: np.ndarray
    """Counted from 0. A table that marks no episodes is a single one."""
    split: np.ndarray
    weight: np.ndarray
    episode_return: np.ndarray
    """NaN if there are no rewards."""


def annotate_rows(table: FileTable) -> RowAnnotations:
    """Annotate every row, and reject invalid weights and splits. Bad rows count too, since one may end an episode."""
    episode = _episode_ids(table)
    given_weight = table.column_with_role("weight")
    weight = np.ones(len(table)) if given_weight is None else given_weight
    table.reject(weight < 0, lambda row: f"column 'weight' holds {weight[row]:g}, but no weight may be negative.")
    return RowAnnotations(
        episode=episode,
        split=_given_split(table, episode),
        weight=weight,
        episode_return=_episode_returns(table, episode)[episode],
    )


def has_episodes(table: FileTable) -> bool:
    """Whether any column shows where episodes begin or end."""
    return any(table.names_with_role(role) for role in ("episode", "start", "end", "step"))


def level_ids(table: FileTable, ids_by_label: dict[str, int]) -> np.ndarray:
    """Each row's level. New labels are added to `ids_by_label`, which all files share."""
    labels = next((table.labels[name] for name in table.names_with_role("level")), [""])
    ids = np.array([ids_by_label.setdefault(label, len(ids_by_label)) for label in labels], np.int32)
    codes = table.column_with_role("level")
    return ids[np.zeros(len(table), np.int32) if codes is None else codes]


def _episode_ids(table: FileTable) -> np.ndarray:
    labels = table.column_with_role("episode")
    return _episode_ids_from_boundaries(table) if labels is None else _episode_ids_from_labels(table, labels)


def _episode_ids_from_labels(table: FileTable, labels: np.ndarray) -> np.ndarray:
    keys = labels.astype(np.int64)
    level = table.column_with_role("level")
    if level is not None and _labels_restart_in_each_level(labels, level):
        keys = keys * (level.max() + 1) + level
    earlier_uses = _count_earlier_uses(table, keys)
    return np.unique(keys * (earlier_uses.max() + 1) + earlier_uses, return_inverse=True)[1]


def _episode_ids_from_boundaries(table: FileTable) -> np.ndarray:
    is_start = _any_flag(table, "start")
    is_start[1:] |= _any_flag(table, "end")[:-1]
    if (step := table.column_with_role("step")) is not None:
        is_start[1:] |= step[1:] <= step[:-1]
    if (level := table.column_with_role("level")) is not None:
        is_start[1:] |= level[1:] != level[:-1]
    # If no episodes are marked, a change of split cannot be in the middle of one.
    if not has_episodes(table) and (split := table.column_with_role("split")) is not None:
        is_start[1:] |= split[1:] != split[:-1]
    is_start[0] = False
    return is_start.cumsum()


def _labels_restart_in_each_level(labels: np.ndarray, level: np.ndarray) -> bool:
    """Whether each level numbers its episodes afresh. If not, an episode that changes level is still one episode."""
    first_level_by_label = level[np.unique(labels, return_index=True)[1]]
    both_change = np.flatnonzero((np.diff(labels) != 0) & (np.diff(level) != 0)) + 1
    return bool((level[both_change] != first_level_by_label[labels[both_change]]).any())


def _count_earlier_uses(table: FileTable, keys: np.ndarray) -> np.ndarray:
    """For each row, how many earlier episodes had its key, as when logs are joined. Shuffled rows count none."""
    order = keys.argsort(kind="stable")
    is_group_start = np.diff(keys[order], prepend=-1) != 0
    group_starts = np.flatnonzero(is_group_start)
    group = is_group_start.cumsum() - 1

    if (step := table.column_with_role("step")) is not None:
        steps = np.nan_to_num(step[order].astype(np.float64))
        lowest = np.minimum.reduceat(steps, group_starts)[group]
        group_begins_at_lowest = steps[group_starts][group] == lowest
        is_restart = (steps == lowest) & group_begins_at_lowest & (np.diff(steps, prepend=0) < 0)
    else:
        is_end = _any_flag(table, "end")[order]
        group_has_several_ends = (np.add.reduceat(is_end, group_starts, dtype=np.int64) > 1)[group]
        is_restart = np.roll(is_end, 1) & ~is_end & group_has_several_ends

    restarts = (is_restart & ~is_group_start).cumsum()
    earlier_uses = np.empty_like(restarts)
    earlier_uses[order] = restarts - restarts[group_starts][group]
    return earlier_uses


def _any_flag(table: FileTable, role: str) -> np.ndarray:
    """For each row, whether any of its "start" or "end" flags is set."""
    is_set = np.zeros(len(table), bool)
    for name in table.names_with_role(role):
        is_set |= table.columns[name] > 0
    return is_set


def _given_split(table: FileTable, episode: np.ndarray) -> np.ndarray:
    """Each row's split. A row is rejected if its split is unknown, or differs from that of its episode's first row."""
    codes = table.column_with_role("split")
    if codes is None:
        return np.full(len(table), TRAIN, np.int8)
    labels = table.labels[table.names_with_role("split")[0]]
    split = np.array([SPLITS.get(label, -1) for label in labels], np.int8)[codes]
    table.reject(split < 0, lambda row: f"column 'split' holds {labels[codes[row]]!r}, not train, validation or test.")

    valid_rows_backwards = np.flatnonzero(~table.is_bad)[::-1]
    first_row_by_episode = np.zeros(episode.max() + 1, np.int64)
    first_row_by_episode[episode[valid_rows_backwards]] = valid_rows_backwards  # the last write wins

    def describe_problem(row: int) -> str:
        first_row = first_row_by_episode[episode[row]]
        episode_name = "its episode"
        if names := table.names_with_role("episode"):
            episode_name = f"episode {table.labels[names[0]][table.columns[names[0]][row]]!r}"
        return (
            f"column 'split' holds {labels[codes[row]]!r}, but {episode_name} began in {labels[codes[first_row]]!r} "
            f"({table.where(first_row)}). An episode in two splits would make validation too easy."
        )

    table.reject(split != split[first_row_by_episode[episode]], describe_problem)
    return split


def _episode_returns(table: FileTable, episode: np.ndarray) -> np.ndarray:
    """Each episode's undiscounted return. That of an unfinished last episode is scaled up to the median length."""
    reward = table.column_with_role("reward")
    if reward is None:
        return np.full(episode.max() + 1, np.nan)
    returns = np.bincount(episode, np.where(np.isfinite(reward), reward, 0))
    stops_in_mid_episode = table.names_with_role("end") and not _any_flag(table, "end")[-1]
    if stops_in_mid_episode:  # where rewards are costs, a short episode would otherwise look best
        lengths = np.bincount(episode)
        returns[episode[-1]] *= max(1, np.median(lengths) / lengths[episode[-1]])
    return returns
