"""The user's tools: describing them to the model, and running its calls. No call can stop the run."""

import asyncio
import contextlib
import inspect
import json
import time
import typing
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from offbeat.envs.user_code import guard_calls
from offbeat.errors import SIGNAL_STATUSES, InputError, RunError
from offbeat.grpo import awaiting
from offbeat.grpo.functions import FunctionSource, load_function, source_name
from offbeat.redaction import redacted

Tools = Mapping[str, Callable[..., Any]]

MAX_CALLS_PER_TURN = 8
# For an async tool that blocks the event loop, which then cannot cancel it.
_GRACE_SECONDS = 1.0


class ToolResult(NamedTuple):
    """What the model is told of one call."""

    text: str
    is_error: bool = False


def load_tools(sources: Sequence[FunctionSource]) -> Tools:
    """By the names that the model calls them by."""
    tools: dict[str, Callable[..., Any]] = {}
    for source in sources:
        function, name = load_function("tools", source), source_name(source).rpartition(":")[2]
        if name in tools or not name.isidentifier():
            raise InputError(f"The model calls tools by name, so each needs one of its own, but one is {name!r}.")
        tools[name] = function
    return tools


def tool_schemas(tools: Tools) -> list[dict[str, Any]]:
    """Each tool's JSON schema, from its type hints and its docstring."""
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    schemas = []
    for name, function in tools.items():
        try:
            described = get_json_schema(function)["function"]
        except (DocstringParsingException, TypeHintParsingException, AttributeError):  # it has no `Args:` section
            described = _describe_signature(function)
        described.pop("return", None)
        schemas.append({"type": "function", "function": described | {"name": name}})
    return schemas


def run_calls(tools: Tools, calls: Sequence[Mapping[str, Any]], timeout: float) -> list[ToolResult]:
    """The result of each call, which has a `name` and `arguments`. Async tools run all at once, and others in turn."""
    if not calls:
        return []
    with guard_calls("A tool", timeout) as guard:
        started = [_start(tools, call, guard, timeout) for call in calls]
    deadline = time.monotonic() + timeout + _GRACE_SECONDS
    return [_finish(result, deadline, timeout) if isinstance(result, Future) else result for result in started]


def _describe_signature(function: Callable[..., Any]) -> dict[str, Any]:
    """transformers makes the schema from a stand-in, in which every argument has a type and a line in `Args:`."""
    from transformers.utils import get_json_schema

    signature, hints = inspect.signature(function), {}
    with contextlib.suppress(NameError, TypeError):
        hints = typing.get_type_hints(function)
    named = [p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    parameters = [p.replace(annotation=hints.get(p.name, Any)) for p in named]

    stand_in: Any = lambda: None  # noqa: E731
    stand_in.__signature__ = inspect.Signature(parameters)
    stand_in.__annotations__ = {p.name: p.annotation for p in parameters}
    stand_in.__doc__ = "Text.\n\nArgs:" + "".join(f"\n    {p.name}: text" for p in parameters)
    described = get_json_schema(stand_in)["function"]
    for schema in described["parameters"]["properties"].values():
        del schema["description"]
    return described | {"description": inspect.getdoc(function) or ""}


def _start(tools: Tools, call: Mapping[str, Any], guard: Any, timeout: float) -> ToolResult | Future[ToolResult]:
    if (function := tools.get(call["name"])) is None:
        return ToolResult(f"Error: there is no tool {call['name']!r}. There are: {', '.join(tools)}.", is_error=True)

    def call_tool() -> Any:
        try:
            result = function(**call["arguments"])
            return result if inspect.iscoroutine(result) else _as_result(result)
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and error.code in SIGNAL_STATUSES:
                raise
            return _as_error(error)

    try:
        result = guard(call_tool)()
    except RunError:
        return _timed_out(timeout)
    return awaiting.start(_await_tool(result, timeout)) if inspect.iscoroutine(result) else result


async def _await_tool(coroutine: Any, timeout: float) -> ToolResult:
    try:
        async with asyncio.timeout(timeout):
            return _as_result(await coroutine)
    except TimeoutError:
        return _timed_out(timeout)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        return _as_error(error)


def _finish(future: Future[ToolResult], deadline: float, timeout: float) -> ToolResult:
    try:
        return awaiting.result_of(future, max(0, deadline - time.monotonic()))
    except TimeoutError:
        return _timed_out(timeout)


def _as_result(value: Any) -> ToolResult:
    is_structured = isinstance(value, dict | list | tuple)
    return ToolResult(json.dumps(value, ensure_ascii=False, default=str) if is_structured else str(value))


def _as_error(error: BaseException) -> ToolResult:
    return ToolResult(redacted(f"Error: {type(error).__name__}: {error}"), is_error=True)


def _timed_out(timeout: float) -> ToolResult:
    return ToolResult(f"Error: the tool gave no answer within {timeout:g} seconds.", is_error=True)
