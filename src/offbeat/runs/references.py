"""The files and code that a run's config.json names: where they are now, and whether this user lets them run.

Paths are stored relative to the run, so that a project can be moved or copied. For each reference in a run that a user
made or trusted, a small file in that user's data folder says so, and where it pointed. Nothing that comes with a run
can therefore vouch for it, and a run that was moved away from its project still finds what stayed behind.
"""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from offbeat import settings
from offbeat.envs.sources import imports_code
from offbeat.envs.user_code import absolute_reference, is_file_reference
from offbeat.errors import InputError, notify

Record = Mapping[str, Any]
"""The content of a config.json."""

TRUST_VARIABLE = "OFFBEAT_TRUST"

_PATHS_IN_RECORD = ("env", "data")
_PATHS_IN_SETTINGS = ("init", "demos", "relabel", "reward", "tools", "model", "teacher", "prompts", "eval_prompts")
_FUNCTION_LISTS = ("reward", "tools")
_RELATIVE_PREFIXES = ("./", "../")


class Reference(NamedTuple):
    key: str
    """The setting that holds it, or `env` or `data`."""
    stored: str
    """As config.json has it."""


def with_relative_paths(record: Record, folder: Path) -> dict[str, Any]:
    """The record as it is stored. A path that shares only the root with the run is no part of its project."""
    run_path = folder.resolve()

    def relative(reference: Reference) -> str:
        path, name = _split(reference.stored)
        if not Path(path).is_absolute() or Path(path).parts[:2] != run_path.parts[:2]:
            return reference.stored
        text = Path(os.path.relpath(path, run_path)).as_posix()
        return (text if text.startswith("../") else f"./{text}") + name

    return _with_paths_changed(record, relative)


def with_absolute_paths(stored: Record, folder: Path) -> dict[str, Any]:
    """The inverse of `with_relative_paths`, for wherever the run is now."""
    return _with_paths_changed(stored, lambda reference: _locate(reference, stored, folder))


def remember_trust(stored: Record, folder: Path, references: Collection[Reference]) -> None:
    """Note that this user vouches for these references of a run, and where they point."""
    try:
        for reference in references:
            trust_file = _trust_file(reference, stored, folder)
            trust_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            trust_file.write_text(json.dumps(_locate(reference, stored, folder)))
    except OSError as error:
        if set(references) & set(code_in(stored)):
            notify(
                f"Cannot note in {error.filename} that you trust {folder} ({error.strerror}). Later commands will "
                "need --trust to run its code."
            )


def references_in(stored: Record) -> list[Reference]:
    """The relative paths and the code that a stored record names."""
    relative = [reference for reference in _paths_in(stored) if reference.stored.startswith(_RELATIVE_PREFIXES)]
    return list(dict.fromkeys([*relative, *code_in(stored)]))


def code_in(stored: Record) -> Iterator[Reference]:
    """The references that would have Python code run.

    A Ray cluster counts, since its answers are unpickled, and so does a server, which is sent this user's API key.
    """
    for reference in _paths_in(stored):
        is_function = reference.key in (*_FUNCTION_LISTS, "relabel") and is_file_reference(reference.stored)
        is_model_code = reference.key in ("model", "teacher") and stored["settings"].get("trust_remote_code")
        if is_function or is_model_code or (reference.key == "env" and imports_code(reference.stored)):
            yield reference
    if stored["settings"].get("trust_remote_code") and not isinstance(stored["settings"].get("model"), str):
        yield Reference("model", "the base model of its starting policy")
    if stored["settings"].get("ray") not in (None, "none", "local", "auto"):
        yield Reference("ray", str(stored["settings"]["ray"]))
    if stored["settings"].get("server"):
        yield Reference("server", str(stored["settings"]["server"]))


def untrusted_code(stored: Record, folder: Path) -> list[Reference]:
    return [reference for reference in code_in(stored) if not _trust_file(reference, stored, folder).exists()]


def check_trust(stored: Record, folder: Path, keys: Collection[str], trust: object) -> None:
    """Raise unless this user made or trusts the run, if it names code under any of `keys`. `trust` is remembered."""
    untrusted = [reference for reference in untrusted_code(stored, folder) if reference.key in keys]
    if settings.convert("trust", trust, bool):
        remember_trust(stored, folder, untrusted)
    elif untrusted and os.environ.get(TRUST_VARIABLE, "").lower() not in ("1", "true", "yes"):
        named = ", and ".join(_describe(reference, stored, folder) for reference in untrusted)
        raise InputError(
            f"{folder} would run {named}, and you have neither made nor trusted this run. Read that code. Then give "
            f"--trust (trust=True, or {TRUST_VARIABLE}=1) to allow it, or name the code yourself, as with --env."
        )
    for reference in code_in(stored):
        is_relative = reference.stored.startswith(_RELATIVE_PREFIXES)
        location = _locate(reference, stored, folder)
        if reference.key in keys and is_relative and location != _relative_to_run(reference, folder):
            notify(f"{folder} has moved away from {location}, which it still uses.")


def _describe(reference: Reference, stored: Record, folder: Path) -> str:
    location = absolute_reference(_locate(reference, stored, folder))
    if reference.key == "ray":
        return f"code on the Ray cluster at {location}"
    if reference.key == "server":
        return f"its requests, with any API key of yours, on the server {location}"
    return (
        f"the Python code of the model {location}" if reference.key == "model" else f"{location} as its {reference.key}"
    )


def _locate(reference: Reference, stored: Record, folder: Path) -> str:
    """Where the reference points: relative to the run if the file is there, or else where it first was."""
    if not reference.stored.startswith(_RELATIVE_PREFIXES):
        return reference.stored
    near_run = _relative_to_run(reference, folder)
    if os.path.exists(_split(near_run)[0]):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        return near_run
    try:
        earlier = str(json.loads(_trust_file(reference, stored, folder).read_text()))
    except (OSError, ValueError):
        return near_run
    return earlier if Path(_split(earlier)[0]).exists() else near_run


def _relative_to_run(reference: Reference, folder: Path) -> str:
    path, name = _split(reference.stored)
    return os.path.normpath(folder.resolve() / path) + name


def _trust_file(reference: Reference, stored: Record, folder: Path) -> Path:
    """The file whose existence says that this user trusts the reference. Format 1 has no id, so its place serves."""
    text = reference.stored if reference.stored.startswith(_RELATIVE_PREFIXES) else absolute_reference(reference.stored)
    identity = json.dumps([stored.get("id") or [str(folder.resolve())], reference.key, text])
    return platformdirs.user_data_path("offbeat") / "trusted" / hashlib.sha256(identity.encode()).hexdigest()


def _split(text: str) -> tuple[str, str]:
    """The path, and any `:name` after it."""
    path, colon, name = text.rpartition(":")
    return (path, colon + name) if is_file_reference(text) else (text, "")


def _paths_in(record: Record) -> list[Reference]:
    references = []

    def note(reference: Reference) -> str:
        references.append(reference)
        return reference.stored

    _with_paths_changed(record, note)
    return references


def _with_paths_changed(record: Record, change: Callable[[Reference], str]) -> dict[str, Any]:
    def changed(key: str, value: Any) -> Any:
        if key in _FUNCTION_LISTS and isinstance(value, str):  # `tune` splits it at commas, so each part is code
            value = [value]
        if isinstance(value, list | tuple):
            if key in _FUNCTION_LISTS:
                value = [part for item in value for part in settings.convert(key, item, tuple[str, ...])]
            return [change(Reference(key, item)) if isinstance(item, str) else item for item in value]
        if key in _FUNCTION_LISTS and value is not None:
            raise InputError(f"A run's {key} is {value!r:.80}, but must be a list of path/file.py:name.")
        return change(Reference(key, value)) if isinstance(value, str) else value

    saved = record["settings"]
    in_settings = {key: changed(key, saved[key]) for key in _PATHS_IN_SETTINGS if key in saved}
    in_record = {key: changed(key, record[key]) for key in _PATHS_IN_RECORD if key in record}
    return {**record, **in_record, "settings": saved | in_settings}
