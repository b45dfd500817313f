"""The version of what offbeat stores. Every earlier one must still open: see tests/frozen."""

from pathlib import Path

from offbeat.errors import InputError

FORMAT_VERSION = 2


def check_format(path: Path, version: object) -> None:
    if not isinstance(version, int):
        raise InputError(f"{path} has no format version, so offbeat did not write it.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this offbeat reads up to {FORMAT_VERSION}. "
            "Upgrade offbeat to open it."
        )
