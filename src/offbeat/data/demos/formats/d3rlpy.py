"""d3rlpy's HDF5 files. Version 1 has flat arrays, and version 2 an array for each column of each episode."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from offbeat.data.blocks import Block
from offbeat.data.demos.formats.arrays import ArrayStore, open_flat_arrays
from offbeat.data.demos.formats.source import DataSource, ReadRequest
from offbeat.data.tables import arrays_to_blocks
from offbeat.errors import InputError

VERSION_1_KEYS = {"observations", "actions", "discrete_action"}
VERSION_2_KEYS = {"columns", "num_episodes"}
_EPISODE_ARRAY = re.compile(r"(observations|actions|rewards|terminated)_(\d+)(?:_(\d+))?")


def open_version_1(store: ArrayStore, request: ReadRequest) -> DataSource:
    """`episode_terminals` marks every end, and `terminals` those that are no truncation."""
    is_discrete = bool(np.all(store.load(["discrete_action"])["discrete_action"]))
    source = open_flat_arrays(store, request)
    return replace(source, format="d3rlpy 1", has_discrete_actions=is_discrete, has_row_per_step=True)


def open_version_2(store: ArrayStore) -> DataSource:
    """Episode N has `observations_N`, or `observations_N_J` for a tuple, and so on. It has no final observation."""
    matches = [match for key in store.keys if (match := _EPISODE_ARRAY.fullmatch(key))]
    matches.sort(key=lambda match: (int(match[2]), int(match[3] or 0)))
    loaded = store.load([match[0] for match in matches])
    episodes: dict[int, dict[str, Any]] = defaultdict(dict)
    for match in matches:
        episodes[int(match[2])][match[1] + (f"/{match[3]}" if match[3] else "")] = loaded[match[0]]

    def episode_blocks(index: int, arrays: dict[str, Any]) -> Iterator[Block]:
        if not (np.ndim(arrays.get("actions", 0)) and np.size(arrays.get("terminated", ())) == 1):
            raise InputError(f"{store.name} is d3rlpy's, but lacks the array actions_{index} or terminated_{index}.")
        is_last = np.arange(len(arrays["actions"])) == len(arrays["actions"]) - 1
        terminated = bool(np.all(arrays["terminated"]))
        ends = {"terminated": is_last & terminated, "truncated": is_last & (not terminated), "episode": index}
        return arrays_to_blocks(arrays | ends, f"{store.name}, episode {index}")

    blocks = itertools.chain.from_iterable(itertools.starmap(episode_blocks, episodes.items()))
    return DataSource(store.name, "d3rlpy 2", blocks, has_observation_array=True, has_row_per_step=True)
