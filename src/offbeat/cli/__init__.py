"""The command line: flags in, a public function called, its result and an exit status out."""

import contextlib
import json
import operator
import os
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import offbeat
from offbeat import streams
from offbeat.cli.commands import Command
from offbeat.cli.parser import parse
from offbeat.errors import SIGNAL_STATUSES, InputError, Notice, RunError, early_exit, safe_to_show


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    streams.reopen_closed_streams()
    with streams.tolerant_stderr():
        try:
            return _run(sys.argv[1:] if argv is None else argv)
        except InputError as error:
            return _print_error(2, str(error), error)
        except RunError as error:
            return _print_error(1, str(error), error)
        except KeyboardInterrupt as error:
            return _print_error(130, "Interrupted.", error)
        except MemoryError as error:
            return _print_error(
                1, "The command ran out of memory. If it ran well at first, the simulator may leak it.", error
            )
        except Exception:
            sys.excepthook = _show_traceback
            raise


def _run(argv: Sequence[str]) -> int:
    with streams.tolerant_stdout():  # for --help
        command, positional, keywords, as_json = parse(argv)
    try:
        with _stdout_redirected_to_stderr(), _plain_notices():
            result = operator.attrgetter(command.function)(offbeat)(*positional, **keywords)
    except RunError as error:
        if error.result is not None:
            _print_result(command, error.result, as_json)
        raise
    except SystemExit as error:
        if isinstance(error.code, int) and error.code in SIGNAL_STATUSES:
            return _print_error(error.code, "Terminated.", error)
        return _print_error(1, str(early_exit("Your code", error)), error)
    from offbeat.ranks import has_joined_as_follower  # only now, so that --help need not load NumPy

    if not has_joined_as_follower():
        _print_result(command, result, as_json)
    return 0


def _print_result(command: Command, result: Any, as_json: bool) -> None:
    fields, text = command.describe(result)
    if as_json:
        text = json.dumps(fields, default=str)
    else:
        encoding = sys.stdout.encoding or "utf-8"
        text = text.encode(encoding, "backslashreplace").decode(encoding)
    try:
        print(text, flush=True)
    except OSError as error:
        streams.silence(sys.stdout)
        if not isinstance(error, BrokenPipeError):  # a reader that left has all that it wanted
            raise RunError(f"Cannot write the result to stdout: {error.strerror}.") from error


def _print_error(status: int, message: str, error: BaseException) -> int:
    print("offbeat:", message, *map(safe_to_show, getattr(error, "__notes__", ())), file=sys.stderr)
    return status


def _show_traceback(_kind: type[BaseException], error: BaseException, _frames: object) -> None:
    """Gymnasium, for one, repeats an environment's keyword arguments in its errors, secrets included."""
    with streams.tolerant_stderr():
        print(safe_to_show("".join(traceback.format_exception(error))), end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _stdout_redirected_to_stderr() -> Iterator[None]:
    """Send what simulators print to stderr, whether from Python, from C or from a worker."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        try:
            sys.stdout.flush()
        except OSError:  # it holds what was printed to sys.__stdout__, and stderr has no reader
            streams.silence(sys.stdout)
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
    """Print each of offbeat's notices once, without the file and line that Python gives a warning."""
    default_showwarning = warnings.showwarning
    shown: set[str] = set()

    def show(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if not issubclass(category, Notice):
            default_showwarning(safe_to_show(str(message)), category, *where, **more)
        elif str(message) not in shown:
            shown.add(str(message))
            print("offbeat:", message, file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield
