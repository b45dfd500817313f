"""The `imitation` library's NPZ files and Arrow folders. An episode has one observation more than it has actions.

Its `terminal` is true for any finished episode, even at a time limit, so it is read as `done`. Its `infos` are pickles,
and are never decoded.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from offbeat import settings
from offbeat.data.blocks import Block
from offbeat.data.demos.formats.arrays import ArrayStore
from offbeat.data.demos.formats.source import DataSource, ReadRequest
from offbeat.data.limits import check_dataset_size
from offbeat.data.tables import arrays_to_blocks
from offbeat.errors import InputError, import_extra

NPZ_KEYS = {"obs", "acts", "indices"}


def open_npz(store: ArrayStore, request: ReadRequest) -> DataSource:
    """`indices` cut `acts` into episodes."""
    arrays = store.load([key for key in (*NPZ_KEYS, "rews", "terminal") if key in store.keys])
    obs, actions, cuts = (np.atleast_1d(arrays[key]) for key in ("obs", "acts", "indices"))
    steps = np.arange(len(actions))
    if len(obs) != len(actions) + len(cuts) + 1 or not np.isin(cuts, steps).all() or (np.diff(cuts) < 0).any():
        raise InputError(
            f"{store.name} has {len(obs)} observations, {len(actions)} actions and {len(cuts)} indices. In imitation's "
            "layout the indices rise, and each episode has one observation more than it has actions."
        )
    episode = np.searchsorted(cuts, steps, side="right")
    columns = _step_columns(arrays | {"obs": obs, "acts": actions}, episode, len(cuts) + 1, request)
    return DataSource(store.name, "imitation NPZ", arrays_to_blocks(columns, store.name))


def is_imitation_folder(folder: Path) -> bool:
    """Whether the `datasets` library saved this folder."""
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def open_arrow_folder(folder: Path, request: ReadRequest) -> DataSource:
    """`state.json` lists the shards, which are Arrow streams with a row for each episode."""
    arrow = import_extra("pyarrow", "data")
    try:
        listed = json.loads(settings.read_text(folder / "state.json"))["_data_files"]
        shards = [folder / Path(entry["filename"]).name for entry in listed]
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{folder / 'state.json'} does not list the dataset's shards ({error!r}).") from error
    check_dataset_size(sum(shard.stat().st_size for shard in shards), str(folder))

    def blocks() -> Iterator[Block]:
        episodes_before = 0
        for shard in shards:
            try:
                with shard.open("rb") as file:
                    episodes = arrow.ipc.open_stream(file).read_all()
                columns = _shard_columns(episodes, str(shard), request)
            except arrow.ArrowException as error:
                raise InputError(f"{shard} is not a shard of imitation's episodes: {error}") from error
            yield from arrays_to_blocks(columns | {"episode": columns["episode"] + episodes_before}, str(shard))
            episodes_before += len(episodes)

    return DataSource(str(folder), "imitation Arrow folder", blocks(), has_row_per_step=True)


def _shard_columns(episodes: Any, name: str, request: ReadRequest) -> dict[str, Any]:
    if not {"obs", "acts"} <= set(episodes.column_names):
        raise InputError(
            f"{name} has the columns {episodes.column_names!r:.200}, and not imitation's obs and acts. Save other "
            "datasets with to_parquet."
        )
    lists = {key: episodes[key].combine_chunks() for key in ("obs", "acts", "rews") if key in episodes.column_names}
    lengths = {key: np.asarray(column.value_lengths()) for key, column in lists.items()}
    if (is_uneven := lengths["obs"] != lengths["acts"] + 1).any():
        raise InputError(f"{name}, row {is_uneven.argmax() + 1}: an episode needs one observation more than actions.")
    arrays = {key: _to_array(column.flatten(), f"{name}: {key}") for key, column in lists.items()}
    if "terminal" in episodes.column_names:
        arrays["terminal"] = episodes["terminal"].to_numpy()
    return _step_columns(arrays, np.arange(len(episodes)).repeat(lengths["acts"]), len(episodes), request)


def _to_array(values: Any, description: str) -> np.ndarray:
    """Arrow's nested lists as one array."""
    shape = [len(values)]
    while hasattr(values, "value_lengths"):
        sizes = np.unique(values.value_lengths())
        if len(sizes) > 1:
            raise InputError(f"{description} has entries of {sizes[0]} numbers and of {sizes[-1]}. Give all one shape.")
        shape.append(int(sizes.sum()))
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def _step_columns(arrays: dict[str, Any], episode: np.ndarray, n_episodes: int, request: ReadRequest) -> dict[str, Any]:
    """Columns with a row for each action, from arrays in which the episodes lie end to end."""
    obs_rows = np.arange(len(episode)) + episode
    columns = {"obs": arrays["obs"][obs_rows], "acts": arrays["acts"], "episode": episode}
    if "rews" in arrays:
        columns["rews"] = arrays["rews"]
    if request.reads_outcomes:
        columns["next_obs"] = arrays["obs"][obs_rows + 1]
        if np.shape(arrays.get("terminal", ())) == (n_episodes,):
            columns["done"] = (np.diff(episode, append=-1) != 0) & arrays["terminal"][episode].astype(bool)
    return columns
