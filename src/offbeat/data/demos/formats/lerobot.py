"""LeRobot's dataset folders, versions 2 and 3: `meta/info.json` lists the features, and `data/` has the frames."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from offbeat import settings
from offbeat.data.blocks import Block, canonical_name
from offbeat.data.demos.formats.source import DataSource, ReadRequest
from offbeat.data.demos.heuristics import ACTION, OBSERVATION_ARRAY
from offbeat.data.folders import abbreviate_names
from offbeat.data.tables import read_blocks
from offbeat.errors import InputError, notify

_METADATA = ("episode_index", "next.reward", "next.done")


def is_lerobot_folder(folder: Path) -> bool:
    return (folder / "meta" / "info.json").is_file()


def open_lerobot(folder: Path, request: ReadRequest) -> DataSource:
    info_file = folder / "meta" / "info.json"
    try:
        features = json.loads(settings.read_text(info_file))["features"]
        dtypes = {canonical_name(name): feature["dtype"] for name, feature in features.items()}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{info_file} does not list LeRobot's features ({error!r}).") from error
    files = sorted(folder.glob("data/**/[!.]*.parquet"))
    if not files:
        raise InputError(f"{folder} is a LeRobot dataset, but has no Parquet file under data/. Download those too.")

    images = [name for name, dtype in dtypes.items() if dtype in ("image", "video")]
    if images:
        notify(f"{folder}: skipping the encoded images in {abbreviate_names(images)}.")

    def is_wanted(name: str) -> bool:
        has_role = name in _METADATA or OBSERVATION_ARRAY.fullmatch(name) or ACTION.fullmatch(name)
        return name not in images and bool(has_role or request.names(name))

    def blocks() -> Iterator[Block]:
        for file in files:
            for block in read_blocks(file, is_wanted, request.on_bad_row, request.options):
                columns = {name: cells for name, cells in block.columns.items() if is_wanted(name)}
                yield replace(block, columns=columns)

    return DataSource(
        str(folder),
        "LeRobot dataset",
        blocks(),
        has_observation_array=True,
        has_row_per_step=True,
        is_streamed=True,
        unread=tuple(name for name in dtypes if not is_wanted(name)),
    )
