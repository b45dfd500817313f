"""GAIL's expert files: arrays of (episodes, steps, ...), padded, with each episode's true length in `len_B`."""

import numpy as np

from offbeat.data.demos.formats.arrays import ArrayStore
from offbeat.data.demos.formats.source import DataSource
from offbeat.data.tables import arrays_to_blocks
from offbeat.errors import InputError

KEYS = {"obs_B_T_Do", "a_B_T_Da", "len_B"}
_COLUMNS = {"obs_B_T_Do": "obs", "a_B_T_Da": "action", "r_B_T": "reward"}


def open_gail(store: ArrayStore) -> DataSource:
    stacked = store.load([key for key in (*_COLUMNS, "len_B") if key in store.keys])
    lengths = np.asarray(stacked.pop("len_B"))
    shapes = {np.shape(array)[:2] for array in stacked.values()}
    shape = min(shapes)
    is_valid = len(shapes) == 1 and len(shape) == 2 and lengths.shape == shape[:1] and lengths.dtype.kind in "iuf"
    if not (is_valid and (lengths <= shape[1]).all()):
        described = ", ".join(f"{key} is {np.shape(array)}" for key, array in stacked.items())
        raise InputError(
            f"{store.name}: GAIL's arrays are (episodes, steps, ...), and len_B has a length of at most those steps "
            f"for each episode, but {described} and len_B is {lengths!r:.80}."
        )
    is_step = np.arange(shape[1]) < lengths[:, None]
    arrays = {_COLUMNS[key]: array[is_step] for key, array in stacked.items()} | {"episode": is_step.nonzero()[0]}
    blocks = arrays_to_blocks(arrays, store.name)
    return DataSource(store.name, "GAIL's stacked arrays", blocks, has_row_per_step=True)
