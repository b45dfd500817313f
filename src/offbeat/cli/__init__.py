"""The command line: flags in, a public function called, its result and an exit status out."""

import contextlib
import json
import operator
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import offbeat
from offbeat.cli.parser import parse
from offbeat.cli.table import Command
from offbeat.errors import InputError, Notice, RunError


def main(argv: Sequence[str] | None = None) -> int:
    try:
        command, positional, keywords, wants_json = parse(sys.argv[1:] if argv is None else argv)
        with _stdout_kept_for_results(), _plain_notices():
            result = operator.attrgetter(command.function)(offbeat)(*positional, **keywords)
    except InputError as error:
        return _fail(2, str(error), error)
    except RunError as error:
        if error.result is not None:
            _tell(command, error.result, wants_json)
        return _fail(1, str(error), error)
    except KeyboardInterrupt as error:
        return _fail(130, "Interrupted.", error)
    except SystemExit as error:
        if error.code not in (129, 143):
            raise
        return _fail(error.code, "Terminated.", error)
    _tell(command, result, wants_json)
    return 0


def _tell(command: Command, result: Any, wants_json: bool) -> None:
    fields, text = command.describe(result)
    encoding = sys.stdout.encoding or "utf-8"
    print(json.dumps(fields, default=str) if wants_json else text.encode(encoding, "backslashreplace").decode(encoding))


def _fail(status: int, message: str, error: BaseException) -> int:
    print("offbeat:", message, *getattr(error, "__notes__", ()), file=sys.stderr)
    return status


@contextlib.contextmanager
def _stdout_kept_for_results() -> Iterator[None]:
    """Send what simulators print to stderr, whether from Python, from C or from a worker."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        _flush_c_streams()
        os.dup2(saved, 1)
        os.close(saved)


def _flush_c_streams() -> None:
    if os.name == "posix":
        import ctypes

        ctypes.CDLL(None).fflush(None)


@contextlib.contextmanager
def _plain_notices() -> Iterator[None]:
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if issubclass(category, Notice):
            print("offbeat:", message, file=sys.stderr)
        else:
            usual(message, category, *where, **more)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield
