"""Keeping passwords, keys and tokens out of whatever is shown."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

MASK = "***"

_SECRET_WORDS = re.compile(
    r"passw(or)?d|passphrase|secret|credential|authori[sz]ation|cookie|bearer"
    r"|(api|access|private|licen[cs]e|auth|signing|ssh|encryption)_?key|(api|access|auth)token"
    r"|(^|_)(pwd|pass|auth|token|key|jwt|sig|signature|dsn)$"
)
_URL_USER = re.compile(r"(?P<scheme>://)(?:(?P<user>[^/:@\s]*):)?(?P<secret>[^/\s]+)@")
# As in a query string, a connection string or a call, and as in JSON or a printed dict.
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]+)(?P<sign>=|\\?["']\s*:\s*)(?P<secret>"[^"]*"|'[^']*'|\\"[^"]*"|[^&;,\s)\]}{\[]+)"""
)


def is_secret_name(name: object) -> bool:
    """Whether a setting called `name`, such as `api_key`, `dbPassword` or `HF_TOKEN`, holds a secret."""
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+", "_", str(name)).lower()
    return _SECRET_WORDS.search(snake_case) is not None


def redacted(value: Any) -> Any:
    """A JSON value with its secrets masked: values under a secret name, and passwords and keys inside URLs."""
    if isinstance(value, Mapping):
        return {name: MASK if _is_secret(name, inner) else redacted(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [redacted(inner) for inner in value]
    return _redacted_text(value) if isinstance(value, str) else value


def secrets_in(value: Any) -> Iterator[str]:
    """The texts that `redacted` would mask."""
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _texts(inner) if _is_secret(name, inner) else secrets_in(inner)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from secrets_in(inner)
    elif isinstance(value, str):
        yield from (match["secret"] for match in _URL_USER.finditer(value))
        for match in _ASSIGNMENT.finditer(value):
            if is_secret_name(match["name"]):
                yield match["secret"].strip("\"'")


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(inner)
    else:
        yield str(value)


def _is_secret(name: object, value: Any) -> bool:
    return is_secret_name(name) and not isinstance(value, bool | None) and value != ""


def _redacted_text(text: str) -> str:
    def without_password(match: re.Match[str]) -> str:
        return f"://{MASK}@" if match["user"] is None else f"://{match['user']}:{MASK}@"

    def without_key(match: re.Match[str]) -> str:
        return f"{match['name']}{match['sign']}{MASK}" if is_secret_name(match["name"]) else match[0]

    return _ASSIGNMENT.sub(without_key, _URL_USER.sub(without_password, text))
