"""Splits a dataset's rows into training and validation, and gives each row its weight in the loss."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from offbeat.data.demos.config import DatasetConfig, DemoConfig
from offbeat.data.demos.dataset import TRAIN, UNUSED, VALIDATION
from offbeat.data.demos.episodes import RowAnnotations, has_episodes, level_ids
from offbeat.data.demos.file_table import BadRows, FileTable
from offbeat.data.large_arrays import concatenate, take_rows
from offbeat.errors import InputError, notify
from offbeat.seeds import Stream, generator

# Half a standard deviation of return is a factor of e^3 = 20, so that many poor episodes cannot outvote a few good
# ones. The best fifth count alike, since among them a lower return mostly means a harder start.
RETURN_SHARPNESS = 6.0
RETURN_CEILING_QUANTILE = 0.8
# Contiguous blocks stand in for unmarked episodes, since neighbouring rows are too alike to be split at random.
CONTIGUOUS_BLOCKS = 20


@dataclass(frozen=True)
class DatasetSplit:
    """The weight, split and episode of each valid row of all the files."""

    weights: np.ndarray
    split: np.ndarray
    episode: np.ndarray
    counts: dict[str, int]
    summary: str


def join_valid_rows(tables: Sequence[FileTable], arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate an array for each table, without the bad rows."""
    pairs = zip(tables, arrays, strict=True)
    return concatenate(
        [take_rows(array, np.flatnonzero(~table.is_bad)) if table.is_bad.any() else array for table, array in pairs]
    )


def split_and_weight(
    tables: list[FileTable],
    annotations: list[RowAnnotations],
    config: DatasetConfig,
    bad_rows: BadRows,
    *,
    needs_training_rows: bool = True,
) -> DatasetSplit:
    """Split and weight the rows of all the tables. Call it once every bad row has been rejected."""
    level_ids_by_label: dict[str, int] = {}
    level = join_valid_rows(tables, [level_ids(table, level_ids_by_label) for table in tables])
    rows = _join_annotations(tables, annotations)
    if not len(rows.split) or (needs_training_rows and not (rows.split == TRAIN).any()):
        advice = bad_rows.first_message or "Mark some as `train` in the split column."
        raise InputError(f"No row is left to train on. {advice}")
    if config.weights == "return":
        _check_returns_are_known(tables, can_name_reward=isinstance(config, DemoConfig))

    is_in_episode = join_valid_rows(tables, [np.full(len(table), has_episodes(table)) for table in tables])
    split, method = _choose_split(rows, level, is_in_episode, config)
    counts = {
        "rows": len(split),
        "episodes": len(np.unique(rows.episode)),
        "train_rows": int((split == TRAIN).sum()),
        "validation_rows": int((split == VALIDATION).sum()),
        "test_rows": int((split == UNUSED).sum()),
        "dropped_rows": bad_rows.dropped,
    }
    if bad_rows.dropped:
        noun = "row" if bad_rows.dropped == 1 else "rows"
        notify(f"Dropped {bad_rows.dropped:,} bad {noun}. The first: {bad_rows.first_message}")

    summary = (
        f"{counts['train_rows']:,} rows to train on and {counts['validation_rows']:,} to validate on ({method}). "
        f"Weights: {config.weights}."
    )
    weights = _loss_weights(replace(rows, split=split), level, config)
    return DatasetSplit(weights=weights, split=split, episode=rows.episode, counts=counts, summary=summary)


def _join_annotations(tables: list[FileTable], annotations: list[RowAnnotations]) -> RowAnnotations:
    """The annotations of all valid rows, with the episodes numbered across files."""
    offsets = np.cumsum([0, *(rows.episode.max() + 1 for rows in annotations[:-1])])
    episodes = [rows.episode + offset for rows, offset in zip(annotations, offsets, strict=True)]
    return RowAnnotations(
        episode=join_valid_rows(tables, episodes),
        split=join_valid_rows(tables, [rows.split for rows in annotations]),
        weight=join_valid_rows(tables, [rows.weight for rows in annotations]),
        episode_return=join_valid_rows(tables, [rows.episode_return for rows in annotations]),
    )


def _check_returns_are_known(tables: list[FileTable], *, can_name_reward: bool) -> None:
    for table in tables:
        problem = f"--weights return compares episodes' returns, but {table.source.name} lacks"
        if not table.names_with_role("reward"):
            hint = " --reward-column names another." if can_name_reward else ""
            raise InputError(f"{problem} a `reward` column.{hint}")
        if not has_episodes(table) and len(tables) == 1:
            raise InputError(f"{problem} an `episode` column or end flags.")


def _choose_split(
    rows: RowAnnotations, level: np.ndarray, is_in_episode: np.ndarray, config: DatasetConfig
) -> tuple[np.ndarray, str]:
    """Each row's split, and a phrase for how it was chosen. `is_in_episode` flags rows whose file marks episodes."""
    if (rows.split == VALIDATION).any():
        return rows.split, "as given"
    split = rows.split.copy()
    train = np.flatnonzero(split == TRAIN)
    weights = _loss_weights(rows, level, config)[train]
    if not config.validation:
        return split, "none held out"

    block = np.arange(len(train)) * min(CONTIGUOUS_BLOCKS, len(train)) // len(train)
    is_in_episode = is_in_episode[train]
    groupings = []
    if is_in_episode.any():
        method = "whole episodes" if is_in_episode.all() else "whole episodes, and blocks where there are none"
        groupings.append((method, np.where(is_in_episode, rows.episode[train], -1 - block), level[train]))
    groupings.append(("contiguous blocks", block, np.zeros_like(block)))

    rng = generator(config.seed, Stream.SPLIT)
    for method, groups, levels in groupings:
        is_held_out = hold_out_episodes(groups, levels, weights, config.validation, rng)
        if is_held_out is not None:
            split[train[is_held_out]] = VALIDATION
            return split, method
    return split, "none held out"


def hold_out_episodes(
    episode: np.ndarray, level: np.ndarray, weights: np.ndarray, fraction: float, rng: np.random.Generator
) -> np.ndarray | None:
    """Flag the rows of a fraction of the episodes, stratified by level and weight. The arrays have an entry per row.

    Returns None if the episodes that training can spare carry too little weight to validate on.
    """
    _, first_rows, episode, lengths = np.unique(episode, return_index=True, return_inverse=True, return_counts=True)
    episode_count = len(lengths)
    total_weights = np.bincount(episode, weights)
    episode_level = level[first_rows]
    is_eligible = np.bincount(episode_level)[episode_level] > 1  # a level's only episode is needed for training
    is_eligible[total_weights.argmax()] = False  # and so is the heaviest episode

    order = np.lexsort((rng.random(episode_count), (total_weights / lengths).round(9), episode_level))
    order = order[is_eligible[order]]
    min_weight = fraction * total_weights.sum() / 4
    if not len(order) or total_weights[order].sum() < min_weight:
        return None

    # Systematic sampling: evenly spaced in the sorted order, from a random offset.
    count = min(len(order), max(1, round(fraction * episode_count)))
    positions = ((np.arange(count) + rng.random()) * len(order) / count).astype(int)
    is_held_out = np.zeros(episode_count, bool)
    is_held_out[order[positions]] = True

    # Validating only on light episodes would stop the training before it had learned from the heavy ones.
    while total_weights[is_held_out].sum() < min_weight and (is_available := is_eligible & ~is_held_out).any():
        is_held_out[np.where(is_available, total_weights, -1).argmax()] = True
    return is_held_out[episode]


def _loss_weights(rows: RowAnnotations, level: np.ndarray, config: DatasetConfig) -> np.ndarray:
    is_train, is_validation = rows.split == TRAIN, rows.split == VALIDATION
    weights = np.ones(len(level))
    if config.weights == "given":
        weights = rows.weight
    elif config.weights == "balanced":
        for is_in_split in (is_train, is_validation):
            if is_in_split.any():
                weights[is_in_split] = _balanced_weights(rows.episode[is_in_split], level[is_in_split])
    elif config.weights == "return":
        is_used = rows.split != UNUSED
        weights[is_used] = _return_weights(rows.episode[is_used], level[is_used], rows.episode_return[is_used])
        weights /= weights[is_train].mean()

    weights = weights.astype(np.float32)
    for name, is_in_split in (("training", is_train), ("validation", is_validation)):
        if is_in_split.any() and not weights[is_in_split].any():
            raise InputError(f"Every {name} row has the weight 0. Fix the weight column, or use --weights uniform.")
    return weights


def _balanced_weights(episode: np.ndarray, level: np.ndarray) -> np.ndarray:
    """Row weights with mean 1: w = N · share / (E · T), where share = √E / Σ_levels √E.

    N is the number of rows, E the number of episodes in the row's level, and T the length of the row's episode.
    """
    keys = episode.astype(np.int64) * (level.max() + 1) + level  # an episode may pass through several levels
    _, first_rows, episode, lengths = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    episodes_per_level = np.bincount(level[first_rows])
    shares = np.sqrt(episodes_per_level) / np.sqrt(episodes_per_level).sum()
    return len(level) * shares[level] / (episodes_per_level[level] * lengths[episode])


def _return_weights(episode: np.ndarray, level: np.ndarray, episode_return: np.ndarray) -> np.ndarray:
    """Row weights of at most 1: w = exp(sharpness · min(0, (R - ceiling) / std(R))), for the episode's return R.

    The ceiling and the standard deviation are those of the episode's level, since levels differ in what can be won.
    """
    _, first_rows, episode = np.unique(episode, return_index=True, return_inverse=True)
    episode_level = level[first_rows]
    order = episode_level.argsort(kind="stable")
    episodes_by_level = np.split(order, np.flatnonzero(np.diff(episode_level[order])) + 1)

    weights = np.ones(len(first_rows))
    for level_episodes in episodes_by_level:
        returns = episode_return[first_rows[level_episodes]]
        if returns.std() > 1e-9 * np.abs(returns).max():
            ceiling = np.quantile(returns, RETURN_CEILING_QUANTILE, method="higher")
            shortfall = (returns - ceiling) / returns.std()
            weights[level_episodes] = np.exp(RETURN_SHARPNESS * shortfall.clip(None, 0))
    return weights[episode]
