"""Settings are declared once on a frozen dataclass, and read alike from flags, keywords and files.

What the user gave stays a mapping, which `parse_settings` checks. A method layers that over its automatic choices with
`resolve_config`, and from then on reads only the dataclass, in which every field has a value.
"""

import dataclasses
import json
import math
import numbers
import operator
import os
import tomllib
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NewType, TypeVar

from offbeat.decoding import decode
from offbeat.errors import InputError
from offbeat.foreign_names import hint_for_setting

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Config = TypeVar("Config", bound="DataclassInstance")

Column = NewType("Column", str)
"""A column's name, or its position in a file without a header."""

DEFAULT_TIMEOUT = 600.0
MAX_TEXT_BYTES, MAX_NESTING_DEPTH = 64 << 20, 64
_BOUNDS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le}
_SUFFIX_MULTIPLIERS = {"k": 1e3, "m": 1e6}
_TYPE_NAMES = {
    int: "a whole number",
    float: "a finite number",
    bool: "true or false",
    str: "text",
    Column: "a column's name",
}


def setting(
    default: Any,
    help: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    placeholder: str | None = None,
) -> Any:
    """A dataclass field with its help text and bounds. The bounds of a tuple apply to each element."""
    bounds = {"at least": at_least, "above": above, "at most": at_most}
    metadata = {
        "help": help,
        "placeholder": placeholder,
        "bounds": {relation: limit for relation, limit in bounds.items() if limit is not None},
    }
    return dataclasses.field(default=default, metadata=metadata)


def automatic(help: str, **bounds: Any) -> Any:
    """A `setting` with no fixed default: a rule chooses it, unless the user gives a value other than None."""
    return setting(dataclasses.MISSING, help, **bounds)


def parse_settings(config_class: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Check and convert `values`, which may be text as typed on a command line."""
    fields = {field.name: field for field in dataclasses.fields(config_class)}
    parsed = {}
    for name, value in values.items():
        if name not in fields:
            raise InputError(f"There is no setting {name!r}.{hint_for_setting(name, fields)}")
        annotation: Any = fields[name].type
        is_automatic = fields[name].default is dataclasses.MISSING
        converted = convert(
            name, value, annotation | None if is_automatic else annotation, fields[name].metadata["bounds"]
        )
        if converted is not None or not is_automatic:
            parsed[name] = converted
    return parsed


def resolve_config(config_class: type[Config], *layers: Mapping[str, Any]) -> Config:
    """Make a config from layers of checked values. Later layers win, and names that it lacks are ignored."""
    merged = {name: value for layer in layers for name, value in layer.items()}
    names = (field.name for field in dataclasses.fields(config_class))
    return config_class(**{name: merged[name] for name in names if name in merged})


def parse_config(config_class: type[Config], values: Mapping[str, Any]) -> Config:
    """`parse_settings` and `resolve_config` in one, for a config that has no automatic setting."""
    return resolve_config(config_class, parse_settings(config_class, values))


def automatic_choices(config: "DataclassInstance", given: Mapping[str, Any]) -> list[str]:
    """The names of the settings whose value is neither one that the user gave nor a fixed default."""
    names = []
    for field in dataclasses.fields(config):
        default = None if field.default is dataclasses.MISSING else field.default
        if given.get(field.name) is None and getattr(config, field.name) != given.get(field.name, default):
            names.append(field.name)
    return names


def convert(name: str, value: Any, annotation: Any, bounds: Mapping[str, float] | None = None) -> Any:
    """`value` as the annotated type `annotation`, within `bounds`, or an InputError that says what would do."""
    bounds = bounds or {}
    try:
        return _convert(value, annotation, bounds)
    except RecursionError:
        raise InputError(f"{name} is nested over {MAX_NESTING_DEPTH} deep. Flatten it.") from None
    except (ValueError, TypeError, OverflowError):
        limits = " and ".join(f"{relation} {limit:g}" for relation, limit in bounds.items())
        wanted = describe(annotation) + (f", {limits}" if limits else "")
        raise InputError(f"{name} (--{name.replace('_', '-')}) is {value!r:.200}, but must be {wanted}.") from None


def check_nesting(value: Any, depth_left: int = MAX_NESTING_DEPTH) -> None:
    """Raises RecursionError well before whatever copies or prints the value would."""
    if isinstance(value, Mapping | list | tuple):
        if not depth_left:
            raise RecursionError(f"nested over {MAX_NESTING_DEPTH} deep")
        for inner in value.values() if isinstance(value, Mapping) else value:
            check_nesting(inner, depth_left - 1)


def describe(annotation: Any) -> str:
    annotation = without_none(annotation)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return "one of " + ", ".join(arguments)
    if origin is tuple:
        return f"a comma-separated list, each {describe(arguments[0])}"
    if origin is dict:
        return """a JSON object, such as '{"name": 1}'"""
    return _TYPE_NAMES[annotation]


def without_none(annotation: Any) -> Any:
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        return next(option for option in typing.get_args(annotation) if option is not type(None))
    return annotation


def read_settings_file(path: Path) -> dict[str, Any]:
    """The settings in a TOML file or a JSON object. A run's config.json comes back whole."""
    text = read_text(path)
    try:
        values = json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path} is nested over {MAX_NESTING_DEPTH} deep. Flatten it.") from None
    except ValueError as error:
        raise InputError(f"{path} is neither valid TOML nor valid JSON: {error}.") from error
    if not values:
        raise InputError(f"{path} holds no settings. Write some, such as `steps = 300000`, or leave it out.")
    if is_run_record(values):
        return values
    names = (key.strip().lower().replace("-", "_") for key in values)
    values = {"C" if name == "c" else name: value for name, value in zip(names, values.values(), strict=True)}
    if misplaced := values.keys() & {"env", "data", "out", "trust"}:
        raise InputError(f"{path} sets {min(misplaced)}, which belongs in the command rather than in a file.")
    return values


def is_run_record(values: Mapping[str, Any]) -> bool:
    return "format" in values and isinstance(values.get("settings"), dict)


def read_text(path: Path) -> str:
    """A small text file, in whichever encoding and line ends an editor saved it."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > MAX_TEXT_BYTES:
        raise InputError(f"{path} is over {MAX_TEXT_BYTES >> 20} MiB, which is too large for settings. Check the path.")
    if (text := decode(content)) is None:
        raise InputError(f"{path} is not text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _convert(value: Any, annotation: Any, bounds: Mapping[str, float]) -> Any:
    is_optional, annotation = without_none(annotation) is not annotation, without_none(annotation)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if is_optional and (value is None or (isinstance(value, str) and value == "none" and value not in arguments)):
        return None
    if origin is tuple:
        return tuple(_convert(item, arguments[0], bounds) for item in _items(value))
    if origin is dict:
        value = json.loads(value) if isinstance(value, str) else value
        check_nesting(value)
        acceptable = isinstance(value, Mapping) and all(isinstance(key, str) for key in value)
    elif origin is Literal:
        acceptable = isinstance(value, str) and value in arguments
    elif annotation is Column:
        value = str(value) if type(value) is int else value
        acceptable = isinstance(value, str)
    elif annotation in (int, float):
        value = _number(value, annotation)
        acceptable = all(_BOUNDS[relation](value, limit) for relation, limit in bounds.items())
    else:
        value = os.fspath(value) if annotation is str and isinstance(value, os.PathLike) else value
        acceptable = isinstance(value, annotation)
    if not acceptable:
        raise ValueError
    return dict(value) if origin is dict else value


def _items(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [value] if isinstance(value, numbers.Number | os.PathLike) else list(value)


def _number(value: Any, annotation: type) -> Any:
    """Also reads 1e6, 1_000_000, 300k and 1.5M."""
    if isinstance(value, str):
        multiplier = _SUFFIX_MULTIPLIERS.get(value[-1:].lower())
        if multiplier:
            value = round(float(value[:-1]) * multiplier, 6)
        else:
            value = int(value) if value.isdigit() else float(value)
    if isinstance(value, bool) or not math.isfinite(value) or (annotation is int and int(value) != value):
        raise ValueError
    return annotation(value)


def refuse_idle_settings(given: Mapping[str, Any], config_class: Any, dependent: Mapping[str, Sequence[str]]) -> None:
    """Raise InputError for a changed setting that does nothing without the one that `dependent` lists it under."""
    for needed, names in dependent.items():
        for name in () if given.get(needed) else names:
            if given.get(name, default := getattr(config_class, name, 0)) != default:
                raise InputError(f"{name} applies only with {needed}. Add --{needed}, or leave it out.")
