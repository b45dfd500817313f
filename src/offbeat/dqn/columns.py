"""Batches in the terms of a Q-network's columns, as both engines read them."""

from collections.abc import Callable

import numpy as np

from offbeat.offpolicy.engine import Batches
from offbeat.policies.q_values import QHeads


def in_columns(batches: Batches, heads: QHeads) -> Batches:
    """Replace raw actions by the columns that they pick, and action masks by the columns that are legal."""

    def convert(array: np.ndarray, function: Callable[[np.ndarray], np.ndarray], dtype: type) -> np.ndarray:
        if array.size:
            array = function(array.reshape(-1, array.shape[2])).reshape(*array.shape[:2], -1)
        return np.ascontiguousarray(array, dtype)

    return batches._replace(
        actions=convert(batches.actions, heads.to_columns, np.int64),
        starting_actions=convert(batches.starting_actions, heads.to_columns, np.int64),
        masks=convert(batches.masks, heads.legal_columns, bool),
        next_masks=convert(batches.next_masks, heads.legal_columns, bool),
    )
