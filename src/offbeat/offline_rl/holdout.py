"""Which episodes are kept from training, to estimate values on."""

import hashlib

import numpy as np

from offbeat.data.demos.dataset import TRAIN, VALIDATION
from offbeat.data.demos.logs import MIN_EPISODES, Logs
from offbeat.seeds import Stream, generator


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


def digest_of_first_rows(logs: Logs, count: int) -> str:
    """A hash by which the same logs are known in a copy, or with more rows after them."""
    with np.errstate(over="ignore"):
        arrays = [array[:count].astype(np.float32) for array in (logs.outcomes.rewards, *logs.dataset.actions)]
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
