"""robomimic's HDF5 files, with a group `data/demo_N` for each episode.

Its `dones` is not read: it marks success, the last step or both, by a setting that the file does not keep.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from gymnasium import spaces

from offbeat.data.blocks import Block
from offbeat.data.demos.formats.source import DataSource, ReadRequest, flatten_groups
from offbeat.data.limits import check_dataset_size
from offbeat.data.tables import arrays_to_blocks
from offbeat.errors import InputError, notify


def open_robomimic(name: str, file: Any, request: ReadRequest) -> DataSource:
    try:
        demos = sorted(file["data"], key=_natural_sort_key)
        first_demo = file["data"][demos[0]]
        fields = _fields_to_read(name, first_demo, request)
        check_dataset_size(sum(file["data"][demo][field].nbytes for demo in demos for field in fields), name)
        demos_by_split = {
            split: file["mask"][split].asstr()[()] for split in ("train", "valid") if f"mask/{split}" in file
        }
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{name} lacks robomimic's data/demo_N/obs and actions ({error}).") from error

    def find_split(demo: str) -> str:
        splits = [split for split, members in demos_by_split.items() if demo in members]
        if len(splits) > 1:
            raise InputError(f"{name}: {demo} is in both mask/train and mask/valid. Keep it in one.")
        if splits:
            return splits[0]
        return "test" if "train" in demos_by_split else "train"

    def blocks() -> Iterator[Block]:
        for demo in demos:
            arrays = {field: file["data"][demo][field][()] for field in fields} | {"episode": demo}
            if demos_by_split:
                arrays["split"] = find_split(demo)
            yield from arrays_to_blocks(arrays, f"{name}, {demo}")

    action_space = spaces.Box(-1.0, 1.0, first_demo["actions"].shape[1:])
    return DataSource(
        name, "robomimic HDF5", blocks(), action_space=action_space, has_usual_bounds=True, has_row_per_step=True
    )


def _fields_to_read(name: str, demo: Any, request: ReadRequest) -> list[str]:
    """The paths of the arrays in a demo. Until observations are extracted, the simulator's `states` stand in."""
    group = "obs" if "obs" in demo and not ("states" in demo and request.names("states")) else "states"
    arrays = (
        dict(flatten_groups(demo[group], f"{group}/")) if isinstance(demo[group], Mapping) else {group: demo[group]}
    )
    observed = [field for field, array in arrays.items() if array.ndim < 4 or request.names(field)]
    if images := [field.partition("/")[2] for field in arrays if field not in observed]:
        notify(f"{name}: skipping the images in {', '.join(sorted(images))}. --obs can pick them.")
    optional = ["rewards", *(f"next_{field}" for field in observed if request.reads_outcomes)]
    return [*observed, "actions", *(field for field in optional if field in demo)]


def _natural_sort_key(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
