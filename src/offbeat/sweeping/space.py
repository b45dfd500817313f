"""A sweep's search space: reading the user's, and keeping it as JSON."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from offbeat import settings
from offbeat.errors import InputError
from offbeat.training.method import Range, SearchSpace

# These say what is compared, and how.
_NOT_SEARCHABLE = (
    *("algo", "seed", "steps", "final_episodes", "stop_at_return", "cost_limit", "env_kwargs", "max_episode_steps"),
    *("ray", "init", "demos"),
)
_FORMS = "a list of choices, or a range such as {low = 1e-4, high = 1e-2, log = true}"


def read_space(space: str | os.PathLike | Mapping[str, Any], config_class: type) -> SearchSpace:
    """Check a mapping or a file from the names of settings to ranges or choices."""
    if isinstance(space, str | os.PathLike):
        space = settings.read_settings_file(Path(space).expanduser())
    if not isinstance(space, Mapping) or not space:
        raise InputError(
            f"space (--space) is {space!r:.80}, but must be a file or a mapping of settings, each {_FORMS}."
        )
    return {name: _read_values(name, values, config_class) for name, values in space.items()}


def space_to_json(space: SearchSpace) -> dict[str, Any]:
    return {name: asdict(values) if isinstance(values, Range) else list(values) for name, values in space.items()}


def _read_values(name: str, values: Any, config_class: type) -> Range | tuple[Any, ...]:
    def parsed(value: Any) -> Any:
        return settings.parse_settings(config_class, {name: value}).get(name)

    if name in _NOT_SEARCHABLE:
        raise InputError(f"The search space has {name}, which must be the same in every trial. Give it as a flag.")
    if isinstance(values, list | tuple) and values:
        return tuple(dict.fromkeys(map(parsed, values)))
    if not (isinstance(values, Mapping) and {"low", "high"} <= values.keys() <= {"low", "high", "log"}):
        raise InputError(f"In the search space, {name} is {values!r:.80}, but must be {_FORMS}.")

    low, high, log = (
        parsed(values["low"]),
        parsed(values["high"]),
        settings.convert("log", values.get("log", False), bool),
    )
    if not all(type(bound) in (int, float) for bound in (low, high)):
        raise InputError(f"In the search space, {name} has a range, but is not a number. Give a list of choices.")
    if low >= high or (log and low <= 0):
        raise InputError(
            f"In the search space, {name} runs from {low} to {high}. Give low < high, and with log, 0 < low."
        )
    return Range(low, high, log)
