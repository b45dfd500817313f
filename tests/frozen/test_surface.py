"""The public names, arguments and flags.

A program that follows the docs keeps working, so a line of surface.txt goes only where users gain, and with an upgrade
step in CHANGELOG.md.
"""

import dataclasses
import inspect
import re
import typing
from pathlib import Path

import offbeat
from offbeat.auditing.report import Audit
from offbeat.cli.commands import COMMANDS
from offbeat.commands.exporting import Export
from offbeat.commands.recording import Recording
from offbeat.data.demos.inspection import Inspection
from offbeat.dreamer.policy import DreamerPolicy
from offbeat.estimation.results import Estimate
from offbeat.language.policy import DecisionPolicy, TextPolicy
from offbeat.mismatch.calculator import BiasResult
from offbeat.policies.policy import Policy
from offbeat.runs.result import Result
from offbeat.sampling.evaluation import Evaluation
from offbeat.settings import without_none
from offbeat.sweeping.results import SweepResult

SURFACE = Path(__file__).with_name("surface.txt")
RESULTS = {"training": Result, "evaluation": Evaluation, "recording": Recording, "export": Export, "audit": Audit}
RESULTS |= {"bias": BiasResult, "sweep": SweepResult, "estimate": Estimate, "inspection": Inspection}
POLICIES = {"control": Policy, "dreamer": DreamerPolicy, "decisions": DecisionPolicy, "text": TextPolicy}
MEMBERS = ("act", "act_batch", "reset", "value", "log_prob", "observation_space", "action_space", "columns")


def lines_of(name, value):
    yield name
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from lines_of(f"{name}.{member}", getattr(value, member))
    elif isinstance(value, tuple):
        yield from (f"{name} has {item}" for item in value)
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield f"{name} is a {value.__base__.__name__}"
    elif callable(value):
        parameters = [
            parameter for parameter in inspect.signature(value).parameters.values() if parameter.name != "self"
        ]
        for index, parameter in enumerate(parameters):
            place = f"{index}: " if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
            yield f"{name}({place}{parameter.replace(annotation=parameter.empty)})"
        for member in ("add", "forward", "loss") if inspect.isclass(value) else ():
            yield from lines_of(f"{name}.{member}", vars(value)[member]) if member in vars(value) else ()


def surface():
    yield from lines_of("offbeat", offbeat)
    for name, kind in RESULTS.items():
        yield from (f"{name} result .{field.name}" for field in dataclasses.fields(kind))
    for name, kind in POLICIES.items():
        for member in MEMBERS:
            if hasattr(kind, member):
                yield from lines_of(f"{name} policy .{member}", getattr(kind, member))
    for name, command in COMMANDS.items():
        yield f"offbeat {name} {command.argument[0] if command.argument else ''}".strip()
        for keyword, flag in command.flags.items():
            kind, line = without_none(flag.kind), f"offbeat {name} --{keyword.replace('_', '-')}"
            choices = typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else ()
            yield from (line, *(f"{line} {choice}" for choice in choices))


def test_nothing_that_was_offered_has_gone():
    assert set(SURFACE.read_text().splitlines()) - set(surface()) == set()


def test_nothing_is_offered_by_accident():
    """To offer these for good, add them to the file."""
    assert set(surface()) - set(SURFACE.read_text().splitlines()) == set()


def test_the_docs_name_every_public_name():
    text = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
    modules = (offbeat, offbeat.ppo, offbeat.cloning, offbeat.dreamer, offbeat.mismatch)
    code = " ".join(re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", text, flags=re.DOTALL)))
    # A name counts with its module before it, or alone in its backticks, and never as a word of the prose.
    documented = {*re.findall(r"offbeat[\w.]*\w", code), *re.findall(r"`(\w+)`", text)}
    missing = [
        f"{module.__name__}.{name}"
        for module in modules
        for name in module.__all__
        if not inspect.ismodule(getattr(module, name))
        and f"{module.__name__}.{name}" not in documented
        and (module is offbeat or name not in documented)
    ]
    assert missing == []


if __name__ == "__main__":
    print(*dict.fromkeys(surface()), sep="\n")
