"""From words to a command and the keywords that were given. A flag is the Python keyword with dashes."""

import argparse
import re
import typing
from collections.abc import Sequence
from typing import Any, Literal, NoReturn

from offbeat.cli.table import COMMANDS, Command, Flag
from offbeat.errors import InputError, did_you_mean
from offbeat.foreign_names import hint_for_setting
from offbeat.settings import without_none
from offbeat.version import __version__

_PLACEHOLDERS = {int: "N", float: "X", str: "NAME", dict: "JSON", tuple: "A,B"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse(words: Sequence[str]) -> tuple[Command, list[str], dict[str, Any], bool]:
    """The command, its positional arguments, its keywords, and whether --json was given."""
    if words and not words[0].startswith("-") and words[0] not in COMMANDS:
        raise InputError(f"There is no command {words[0]!r}.{did_you_mean(words[0], COMMANDS)} See `offbeat --help`.")
    namespace, unknown = _parser().parse_known_args(_with_negative_values_attached(words) or ["--help"])
    keywords = vars(namespace)
    name = keywords.pop("command")
    if unknown:
        hint = hint_for_setting(unknown[0].partition("=")[0], COMMANDS[name].flags, as_flag=True)
        raise InputError(f"`offbeat {name}` does not take {unknown[0]!r}.{hint} See `offbeat {name} --help`.")
    given = keywords.pop("positional", [])
    return COMMANDS[name], [given] if isinstance(given, str) else given, keywords, keywords.pop("json", False)


def _parser() -> _Parser:
    parser = _Parser(
        prog="offbeat",
        description="Reinforcement learning that is fast on a plain CPU.",
        epilog="Try `offbeat train CartPole-v1`. `offbeat COMMAND --help` lists a command's flags.",
    )
    parser.add_argument("--version", action="version", version=f"offbeat {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        argument = f" {command.argument[0]}" if command.argument else ""
        own = commands.add_parser(
            name,
            prog=f"offbeat {name}",
            usage=f"offbeat {name}{argument} [flags]",
            help=command.summary,
            description=command.summary,
            argument_default=argparse.SUPPRESS,  # so that only what was typed overrides a config file
            allow_abbrev=False,  # or a new flag could break an old command line
            formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=32),
        )
        if command.argument:
            placeholder, text = command.argument
            count: Any = "+" if placeholder.endswith("...") else "?" if placeholder.startswith("[") else 1
            own.add_argument("positional", metavar=placeholder.strip(".[]"), nargs=count, help=text)
        titles = dict.fromkeys(flag.group for flag in command.flags.values())
        groups = {title: own if title is None else own.add_argument_group(title) for title in titles}
        for keyword, flag in command.flags.items():
            groups[flag.group].add_argument(_dashed(keyword), dest=keyword, help=_help(flag), **_form(flag))
        own.add_argument("--json", action="store_true", help="print the result as one JSON object")
    return parser


def _with_negative_values_attached(words: Sequence[str]) -> list[str]:
    """argparse takes a value such as -1e3 for a flag, unless it is written --flag=-1e3."""
    joined: list[str] = []
    for word in words:
        if joined and re.fullmatch(r"--[\w-]+", joined[-1]) and re.match(r"-[\d.]", word):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _dashed(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def _form(flag: Flag) -> dict[str, Any]:
    kind = without_none(flag.kind)
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if typing.get_origin(kind) is Literal:
        return {"metavar": "|".join(typing.get_args(kind))}
    return {"metavar": kind if isinstance(kind, str) else _PLACEHOLDERS[typing.get_origin(kind) or kind]}


def _help(flag: Flag) -> str:
    default = flag.default
    if isinstance(default, bool):
        default = "on" if default else "off"
    elif isinstance(default, tuple):
        default = ",".join(map(str, default))
    return (flag.help if default in (None, "") else f"{flag.help} (default: {default})").replace("%", "%%")
