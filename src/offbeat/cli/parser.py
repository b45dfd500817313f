"""From the command line to a command and the keywords that were given. A flag is the Python keyword with dashes."""

import argparse
import re
import typing
from collections.abc import Sequence
from typing import Any, Literal, NoReturn

from offbeat.cli.commands import COMMANDS, Command, Flag
from offbeat.errors import InputError, did_you_mean
from offbeat.foreign_names import hint_for_setting
from offbeat.settings import Column, without_none
from offbeat.version import __version__

_PLACEHOLDERS = {int: "N", float: "X", str: "NAME", Column: "NAME", dict: "JSON", tuple: "A,B"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse(argv: Sequence[str]) -> tuple[Command, list[str], dict[str, Any], bool]:
    """The command, its positional arguments, its keywords, and whether --json was given."""
    if argv and not argv[0].startswith("-") and argv[0] not in COMMANDS:
        raise InputError(f"There is no command {argv[0]!r}.{did_you_mean(argv[0], COMMANDS)} See `offbeat --help`.")
    algo = _chosen_algo(argv)
    namespace, unknown = _parser(algo).parse_known_args(_with_negative_values_attached(argv) or ["--help"])
    keywords = vars(namespace)
    name = keywords.pop("command")
    if unknown:
        hint = hint_for_setting(unknown[0].partition("=")[0], COMMANDS[name].flags_for(algo), as_flag=True)
        raise InputError(f"`offbeat {name}` does not take {unknown[0]!r}.{hint} See `offbeat {name} --help`.")
    given = keywords.pop("positional", [])
    return COMMANDS[name], [given] if isinstance(given, str) else given, keywords, keywords.pop("json", False)


def _chosen_algo(argv: Sequence[str]) -> str | None:
    """The value of --algo, which decides what the help shows wherever it stands."""
    parser = _Parser(prog="offbeat train", add_help=False, allow_abbrev=False)
    parser.add_argument("--algo")
    return parser.parse_known_args(argv)[0].algo


def _parser(algo: str | None = None) -> _Parser:
    parser = _Parser(
        prog="offbeat",
        description="Reinforcement learning that is fast on a plain CPU: PPO, SAC, DQN, cloning, DreamerV3 and GRPO.",
        epilog="Try `offbeat train CartPole-v1`. `offbeat COMMAND --help` lists a command's flags.",
    )
    parser.add_argument("--version", action="version", version=f"offbeat {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        usage = " ".join(["offbeat", name, *([command.argument.placeholder] if command.argument else []), "[flags]"])
        subparser = commands.add_parser(
            name,
            prog=f"offbeat {name}",
            usage=usage,
            help=command.summary,
            description=command.summary,
            argument_default=argparse.SUPPRESS,  # so that only what was typed overrides a config file
            allow_abbrev=False,  # or a new flag could break an old command line
            formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=32),
        )
        _add_arguments(subparser, command, algo)
    return parser


def _add_arguments(parser: argparse.ArgumentParser, command: Command, algo: str | None) -> None:
    if command.argument:
        placeholder, help_text = command.argument
        nargs: Any = "+" if placeholder.endswith("...") else "?" if placeholder.startswith("[") else 1
        parser.add_argument("positional", metavar=placeholder.strip(".[]"), nargs=nargs, help=help_text)
    shown = command.flags_for(algo)
    titles = dict.fromkeys(flag.group for flag in shown.values())
    groups = {title: parser if title is None else parser.add_argument_group(title) for title in titles}
    for keyword, flag in shown.items():
        groups[flag.group].add_argument(_flag_name(keyword), dest=keyword, help=_help(flag), **_argument_options(flag))
    # Another algorithm's flags reach the function too, since a --config file may choose that algorithm.
    for keyword, flag in command.flags.items():
        if keyword not in shown:
            parser.add_argument(_flag_name(keyword), dest=keyword, help=argparse.SUPPRESS, **_argument_options(flag))
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def _with_negative_values_attached(argv: Sequence[str]) -> list[str]:
    """argparse takes a value such as -1e3 for a flag, unless it is written --flag=-1e3."""
    joined: list[str] = []
    for word in argv:
        if joined and re.fullmatch(r"--[\w-]+", joined[-1]) and re.match(r"-[\d.]", word):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _flag_name(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def _argument_options(flag: Flag) -> dict[str, Any]:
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
