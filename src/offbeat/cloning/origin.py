"""Where a cloning run's data came from: kept in config.json, and checked when the run resumes."""

from pathlib import Path
from typing import Any

from offbeat.data.demos.reading import READING_RULES
from offbeat.envs.sources import EnvSource
from offbeat.errors import InputError
from offbeat.runs.folder import RunFolder


def data_record(data: list[Any], source: EnvSource | None) -> dict[str, Any]:
    """What config.json records of the data: its paths, unless some is in memory, and the version of the reader."""
    paths = [str(path.resolve()) for path in data] if all(isinstance(path, Path) for path in data) else None
    record = {"data": paths, "reading_rules": READING_RULES}
    if source is not None:
        return record
    # A run without an environment is named after its data.
    first = Path(paths[0] if paths else "arrays")
    return record | {"env_name": first.parent.name if first.is_dir() else first.name, "has_env": False}


def check_data_is_unchanged(resumed: RunFolder | None, fingerprint: str) -> None:
    """Raise InputError if a run is being resumed on other data than its checkpoint was trained on."""
    checkpoint = resumed and resumed.read_checkpoint()
    if resumed and checkpoint and checkpoint.header["data"] != fingerprint:
        raise InputError(
            f"The data has changed since {resumed.path} began. Restore it, or go on with the new data as a second "
            f"stage: offbeat clone DATA --init {resumed.path}"
        )
