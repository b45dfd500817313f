"""The settings that name the user's functions: `reward` and `tools`."""

from collections.abc import Callable
from typing import Any

from offbeat import settings
from offbeat.envs.user_code import absolute_reference, is_file_reference, load_callable
from offbeat.errors import InputError

FunctionSource = str | Callable[..., Any]
"""A function, or its `path/file.py:name`."""


def parse_sources(setting: str, value: Any) -> list[FunctionSource]:
    """Flatten a function, a comma-separated string of `path/file.py:name`, or a list of those."""
    if value is None:
        return []
    sources: list[FunctionSource] = []
    for entry in value if isinstance(value, list | tuple) else [value]:
        if callable(entry):
            sources.append(entry)
        else:
            sources.extend(map(absolute_reference, settings.convert(setting, entry, tuple[str, ...])))
    return sources


def source_name(source: FunctionSource) -> str:
    """How a run's config.json names a function."""
    return source if isinstance(source, str) else getattr(source, "__name__", type(source).__name__)


def load_function(setting: str, source: FunctionSource) -> Callable[..., Any]:
    if callable(source):
        return source
    if not is_file_reference(source):
        raise InputError(
            f"{setting} (--{setting}) is {source!r}, but must be path/file.py:name. A run that was given the function "
            f"itself cannot keep it: give it again, with {setting}=."
        )
    return load_callable(source)
