"""What `train --demos` names: data files, or a cloning run that gives its data and how to read them."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from offbeat import settings
from offbeat.data.demos.config import DemoConfig
from offbeat.runs.folder import RunFolder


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
