"""What `--demos` names: data files, or a cloning run that gives its data and how to read them."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from offbeat import settings
from offbeat.data.demos.config import DemoConfig, LogConfig
from offbeat.envs.layout import Layout
from offbeat.envs.sources import EnvSource
from offbeat.errors import InputError
from offbeat.policies.spec import PolicySpec
from offbeat.runs.folder import RunFolder

if TYPE_CHECKING:
    from offbeat.data.demos.dataset import OfflineDataset


def absolute_demo_paths(given: Mapping[str, Any]) -> tuple[str, ...]:
    """The `demos` setting as a run stores it. A Minari dataset's id stays as it is."""
    return tuple(str(Path(name).resolve()) if Path(name).exists() else name for name in given.get("demos", ()))


def locate_demos(demos: Sequence[str]) -> tuple[list[str], DemoConfig]:
    """The data to read, and the settings to read it with."""
    paths, demo_config = [], DemoConfig(validation=0)
    for name in demos:
        folder = RunFolder(Path(name))
        if folder.config.is_file():
            paths += folder.data_paths()
            stored = folder.read_config()["settings"]
            names = stored.keys() & {field.name for field in fields(DemoConfig)}
            demo_config = settings.parse_config(DemoConfig, {name: stored[name] for name in names})
        else:
            paths.append(name)
    return paths, demo_config


def read_logged_transitions(
    demos: Sequence[str],
    config: LogConfig,
    layouts: tuple[Layout, Layout],
    source: EnvSource,
    start: PolicySpec | None = None,
    *,
    reads_masks: bool,
    needs_rewards: bool = True,
) -> tuple["OfflineDataset", np.ndarray]:
    """The data with its rewards, ends and next observations, and the rows to use, by episode and time."""
    from offbeat.data.demos.dataset import UNUSED  # only now, so that other runs start sooner
    from offbeat.data.demos.reading import read_transitions

    paths, demo_config = locate_demos(demos)
    given = {field.name: getattr(config, field.name) for field in fields(LogConfig)}
    given = {name: value for name, value in given.items() if value != getattr(LogConfig, name)}
    dataset = read_transitions(
        paths,
        replace(demo_config, weights="uniform", validation=0, **given),
        layouts,
        start,
        reads_masks=reads_masks,
        needs_rewards=needs_rewards,
        time_limit=source.time_limit,
    )
    return dataset, dataset.order[dataset.split[dataset.order] != UNUSED]


def describe_transitions(n_whole: int, n_terminations: int, n_rows: int) -> str:
    """A line on how many rows made whole transitions. Raises InputError if none did."""
    if not n_whole:
        raise InputError(
            f"None of the {n_rows:,} rows of the demonstrations has a next observation. Log whole episodes, in order, "
            "or add next_obs columns."
        )
    summary = f"{n_whole:,} transitions for the replay buffer, of which {n_terminations:,} terminate."
    return summary + (f" Left out for want of a next observation: {n_rows - n_whole:,}." if n_whole < n_rows else "")
