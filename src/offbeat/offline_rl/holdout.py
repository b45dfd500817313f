"""Which episodes are kept from training, to estimate values on, and how the others are known in any later logs."""

from collections.abc import Iterator

import numpy as np

from offbeat.data.demos.dataset import TRAIN, VALIDATION
from offbeat.data.demos.logs import MIN_EPISODES, Logs
from offbeat.data.large_arrays import row_chunks
from offbeat.seeds import Stream, generator

_MAX_WINDOW, _MIN_DISTINCT_SHARE = 512, 0.999
# A few rows of a new episode may match by chance, such as a first one that is always the same.
_MAX_SHARE_MATCHED_BY_CHANCE = 0.1
_NUMBERS_HASHED_PER_LEAF = 64
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def held_out_episodes(logs: Logs, share: float, seed: int) -> np.ndarray:
    """Those that the data marks for validation, or else a random share of the whole ones, if that leaves enough."""
    split = logs.dataset.split[logs.rows[logs.starts]]
    if (split == VALIDATION).any():
        return split == VALIDATION
    eligible = np.flatnonzero(logs.is_whole & (split == TRAIN))
    count = max(MIN_EPISODES, round(share * len(eligible)))
    is_held_out = np.zeros(len(split), bool)
    if share and 2 * count <= len(eligible) + 1:
        is_held_out[generator(seed, Stream.SPLIT).choice(eligible, count, replace=False)] = True
    return is_held_out


def training_hashes(logs: Logs, train: np.ndarray) -> tuple[np.ndarray, int]:
    """A hash for each of the transitions `train`, and how many rows from there on it covers.

    That window is the shortest that tells them apart. Where rows recur, as in a tabular problem, it would otherwise
    match new logs too. Logs that repeat themselves throughout have no noise to fit, and get no hashes.
    """
    for window, hashes in _hashes_by_window(logs):
        distinct = np.unique(hashes[train])
        if len(distinct) >= _MIN_DISTINCT_SHARE * len(train):
            return distinct.view(np.int64), window
    return np.zeros(0, np.int64), 1


def episodes_learned_from(logs: Logs, known_hashes: np.ndarray, window: int) -> np.ndarray:
    """(episodes,): which have rows among those that `training_hashes` was given, wherever they now stand."""
    hashes = next(hashes for size, hashes in _hashes_by_window(logs) if size == window)
    matches = np.add.reduceat(np.isin(hashes.view(np.int64), known_hashes), logs.starts, dtype=np.int64)
    return matches > _MAX_SHARE_MATCHED_BY_CHANCE * logs.lengths


def _hashes_by_window(logs: Logs) -> Iterator[tuple[int, np.ndarray]]:
    """For windows of 1, 2, 4 rows and so on, the hash of the one that starts at each transition."""
    window, hashes = 1, _row_hashes(logs)
    while window <= _MAX_WINDOW:
        yield window, hashes
        window, hashes = 2 * window, _combine(hashes, np.roll(hashes, -window))


def _row_hashes(logs: Logs) -> np.ndarray:
    """Of each transition's reward, action and observation, in float32, which a copy in another format keeps."""
    hashes = np.zeros(len(logs.rows), np.uint64)
    for leaf in (logs.outcomes.rewards, *logs.dataset.actions, *logs.dataset.obs):
        for rows in row_chunks(leaf):
            numbers = leaf[rows].reshape(rows.stop - rows.start, -1)
            spread = numbers[:, :: 1 + numbers.shape[1] // _NUMBERS_HASHED_PER_LEAF]
            for column in (spread.astype(np.float32) + 0).view(np.uint32).T:  # adding 0 turns -0.0 into 0.0
                hashes[rows] = _combine(hashes[rows], column)
    return hashes[logs.rows]


def _combine(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    mixed = first * _MULTIPLIER
    return ((mixed ^ (mixed >> 32)) + second + 1) * _MULTIPLIER
