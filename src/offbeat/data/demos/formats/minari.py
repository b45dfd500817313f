"""Minari's datasets, which declare their spaces and are read an episode at a time."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from offbeat import settings
from offbeat.data.blocks import Block
from offbeat.data.demos.formats.source import DataSource, ReadRequest
from offbeat.data.demos.heuristics import suggested_probability
from offbeat.data.tables import arrays_to_blocks
from offbeat.envs.layout import Layout, make_layout
from offbeat.envs.vec_env import MASK_KEY
from offbeat.errors import InputError, import_extra


def minari_root() -> Path:
    """The folder in which Minari keeps its local datasets."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()


def is_minari_data(folder: Path) -> bool:
    """Whether this is a Minari dataset's `data` folder, stored as HDF5 or as Arrow."""
    return (folder / "metadata.json").is_file() and ((folder / "main_data.hdf5").exists() or (folder / "0").exists())


@contextlib.contextmanager
def _explaining_minari_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (LookupError, ValueError, TypeError, AssertionError, ImportError) as error:
        raise InputError(f"minari cannot read {name}: {error!r}.") from error


def open_minari(folder: Path, request: ReadRequest) -> DataSource:
    minari = import_extra("minari", "data")
    name = str(folder.parent)
    with _explaining_minari_errors(name):
        # Without the spaces, minari would import and run whatever environment the file names.
        metadata = json.loads(settings.read_text(folder / "metadata.json"))
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise InputError(f"{name} does not declare its spaces. Save it again with a current minari.")
        dataset = minari.MinariDataset(folder)
        obs_layout = make_layout(dataset.observation_space, "observation")
        action_layout = make_layout(dataset.action_space, "action")

    def blocks() -> Iterator[Block]:
        with _explaining_minari_errors(name):
            for episode in dataset.iterate_episodes():
                steps = len(episode.rewards)
                arrays = {
                    **_leaves_by_path(obs_layout, episode.observations, steps),
                    **_leaves_by_path(action_layout, episode.actions, steps),
                    "reward": episode.rewards,
                    "terminated": episode.terminations,
                    "truncated": episode.truncations,
                    "episode": episode.id,
                }
                if request.reads_outcomes:
                    all_obs = _leaves_by_path(obs_layout, episode.observations, steps + 1)
                    arrays |= {f"next_{key}": values[1:] for key, values in all_obs.items()}
                for key, values in (episode.infos or {}).items():
                    if key == MASK_KEY:
                        arrays[key] = np.asarray(values)[:steps]
                    elif request.names(key) or (request.reads_outcomes and suggested_probability(key)):
                        arrays[key] = np.asarray(values)[-steps:]  # the first info is the reset's
                yield from arrays_to_blocks(arrays, f"{name}, episode {episode.id}")

    return DataSource(
        name,
        "Minari dataset",
        blocks(),
        observation_space=obs_layout.space,
        action_space=action_layout.space,
        is_streamed=True,
    )


def _leaves_by_path(layout: Layout, tree: Any, steps: int) -> dict[str, np.ndarray]:
    """The first `steps` entries of each leaf of a batched value, under keys such as `observation/position`."""
    leaves = zip(layout.leaves, layout.split(tree), strict=True)
    return {"/".join(map(str, (layout.role, *leaf.path))): np.asarray(values)[:steps] for leaf, values in leaves}
