"""What offbeat raises and warns. Anything else that escapes comes from the user's code, or is a bug."""

import contextlib
import difflib
import importlib
import traceback
import warnings
from collections.abc import Iterable, Iterator
from types import ModuleType

from offbeat.redaction import redacted

SIGNAL_STATUSES = (129, 143)
"""The codes of the SystemExit that SIGHUP and SIGTERM raise in a run."""


def safe_to_show(message: str) -> str:
    """The message with secrets masked and control characters escaped, since it quotes the user's names and values."""
    characters = (
        character if character.isprintable() or character == "\n" else repr(character)[1:-1]
        for character in redacted(message)
    )
    return "".join(characters)


class InputError(ValueError):
    """A bad argument, setting or file. The message names the value and the fix; the command exits 2."""

    def __str__(self) -> str:
        return safe_to_show(super().__str__())


class DamagedFileError(InputError):
    """A file that offbeat wrote has since been cut short or altered."""


class RewardError(InputError):
    """A reward function's answer is unusable. Unlike other bad input, that can come to light in mid-run."""


class RunError(RuntimeError):
    """A run that could not go on. What it saved before is intact; the command exits 1."""

    def __init__(self, message: str, result: object = None) -> None:
        super().__init__(message)
        self.result = result
        """What the command found, where the failure is its verdict."""

    def __str__(self) -> str:
        return safe_to_show(super().__str__())


class Notice(UserWarning):
    """Something that offbeat skipped or assumed, and that the user should know."""


def notify(message: str) -> None:
    """Warn with a `Notice`, which the command line prints as one plain line."""
    warnings.warn(safe_to_show(message), Notice, stacklevel=3)


@contextlib.contextmanager
def explain_out_of_memory(error_type: type[Exception], message: str) -> Iterator[None]:
    """Raise `error_type` with the message if the block runs out of memory, which torch reports as a RuntimeError."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_from_torch = any(
            phrase in str(error)
            for phrase in ("can't allocate memory", "CUDA out of memory", "CUDA error: out of memory", "_ALLOC_FAILED")
        )
        if not (isinstance(error, MemoryError) or is_from_torch):
            raise
        raise error_type(message) from error


def early_exit(who: str, error: SystemExit) -> RunError:
    """The error for a `sys.exit` in the user's code, which would otherwise pass for the end of a finished run."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return RunError(
        f"{who} called sys.exit({'' if error.code is None else repr(error.code)}) at line {place.lineno} of "
        f"{place.filename}, before the work was done."
    )


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence offering the nearest known name, with a leading space, or nothing."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def missing_extra(what: str, extra: str) -> InputError:
    return InputError(f"{what} is not installed. It comes with offbeat's `{extra}` extra: {install_hint(extra)}.")


def install_hint(extra: str) -> str:
    return f'install offbeat again as before, with [{extra}] after its path, as in `pip install ".[{extra}]"`'


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(error.name or module, extra) from error
