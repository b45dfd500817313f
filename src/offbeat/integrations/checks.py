"""The checks that a trainer is one that a hook knows, since the hooks wrap private methods."""

import importlib.metadata
import re
from collections.abc import Iterable

from offbeat.errors import InputError


def check_version(package: str, oldest: str) -> None:
    def numbers(version: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", version)[:3]]

    if numbers(installed := importlib.metadata.version(package)) < numbers(oldest):
        raise InputError(
            f"offbeat's hook needs {package} {oldest} or newer, but {installed} is installed. Upgrade it, or call "
            "offbeat.Recorder yourself."
        )


def check_internals(package: str, known_version: str, missing: Iterable[str]) -> None:
    """Raise InputError if any names are `missing`."""
    if names := ", ".join(missing):
        raise InputError(
            f"{package} {importlib.metadata.version(package)} has no {names}, which offbeat's hook relies on. It was "
            f"written for {known_version}. Install that or a newer offbeat, or call offbeat.Recorder yourself."
        )
