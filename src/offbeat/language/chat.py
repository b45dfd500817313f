"""Messages to text by a model's chat template, and a sampled reply back to a message.

Templates differ in the forms that they read, and most print or drop any other form without an error.
"""

import contextlib
import inspect
import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from offbeat.errors import InputError, notify
from offbeat.language.messages import (
    REASONING_FIELDS,
    Message,
    TemplateInputs,
    check_template_kwargs,
    content_text,
    from_json_text,
    has_parts,
    is_text_only,
)

if TYPE_CHECKING:
    from offbeat.language.models import LanguageModel

# Put in a message to find where the template prints it.
_MARK, _REPLY_MARK = "0FFBEAT1MARK", "0FFBEAT2REPLY"
_THINK, _END_THINK = "<think>", "</think>"
FORMAT_1_NOTICE = (
    "This run began when offbeat left out tools, tool calls and reasoning, and did not join content parts, and it goes "
    "on as it began. To use them, start a new run, with this one as --init."
)
_WAY_OUT = "Use a model whose template has them, or give another as chat_template in --chat-template-kwargs."


class ChatTemplate:
    """A model's template, with the run's keyword arguments and one row's tools."""

    def __init__(self, model: "LanguageModel", inputs: TemplateInputs) -> None:
        self._model, self._kwargs = model, dict(model.recipe.chat_template_kwargs)
        if not (model.tokenizer.chat_template or self._kwargs.get("chat_template")):
            raise InputError(f"these are chat messages, but {model.recipe.name} has no chat template. Give plain text.")
        self._has_unused_tools = bool(inputs.tools) and not model.renders_whole_turns
        if model.renders_whole_turns:
            row_kwargs = from_json_text(inputs.chat_template_kwargs) or {}
            check_template_kwargs(row_kwargs)
            self._kwargs |= row_kwargs
            self._kwargs["tools"] = self._usable_tools(from_json_text(inputs.tools) or self._kwargs.get("tools"))

    @property
    def tools(self) -> list[dict[str, Any]] | None:
        return self._kwargs.get("tools")

    def prompt_text(self, messages: list[Message], *, continues: bool) -> str:
        """What the model reads before it starts a reply, or before it `continues` the last message."""
        options = {"add_generation_prompt": not continues, "continue_final_message": continues}
        if not self._model.renders_whole_turns:
            if self._has_unused_tools or any(map(has_parts, messages)):
                notify(FORMAT_1_NOTICE)
            return self.render(messages, **options)
        messages = self._adapted(messages)
        text = self.render(messages, **options)
        self._check_nothing_is_dropped(messages, text, options)
        return text

    def reply_text(self, prompt: list[Message], reply: Message) -> str:
        """All that the template prints for the reply, from where `prompt_text` ends."""
        *prompt, reply = self._adapted([*prompt, reply])
        # Only what follows the prompt's last message is compared, since a reply can change how earlier turns print.
        prompt[-1] = _with_text(prompt[-1], content_text(prompt[-1]) + _MARK)
        opening = self.render(prompt, add_generation_prompt=True).rpartition(_MARK)[2]
        turn = self.render([*prompt, reply]).rpartition(_MARK)[2]

        def printed(other_reply: Message) -> str:
            return (self._rendered_or_none([*prompt, other_reply]) or "").rpartition(_MARK)[2]

        content = content_text(reply)
        if reply.get("tool_calls") and turn == printed(_without(reply, "tool_calls")):
            raise InputError(f"the chat template leaves out the reply's tool_calls. {_WAY_OUT}")
        has_reasoning = any(reply.get(name) for name in REASONING_FIELDS)
        if has_reasoning and turn == printed(_without(reply, *REASONING_FIELDS)):
            if not (content or reply.get("tool_calls")):
                raise InputError("the reply has only reasoning, which the chat template leaves out. Put it in content.")
            notify("The chat template leaves out the replies' reasoning, so it is not learned. Put it in content.")
            has_reasoning = False

        is_thinking = opening.rstrip().endswith(_THINK)
        inline_reasoning = content.rpartition(_END_THINK)[0].replace(_THINK, "").strip()
        if inline_reasoning not in turn and not reply.get("tool_calls"):
            # Some templates cut it out of every finished turn, though the model has to write it.
            return content.removeprefix(_THINK).lstrip("\n") if is_thinking else content
        if turn.startswith(opening):
            return turn.removeprefix(opening)

        # The generation prompt differs from how a finished turn starts, as where it opens a block of reasoning.
        bare_reply = _with_text(_without(reply, "tool_calls", *REASONING_FIELDS), _REPLY_MARK)
        header, is_printed, _ = printed(bare_reply).partition(_REPLY_MARK)
        if is_printed and turn.startswith(header) and not has_reasoning:
            closes_thinking = is_thinking and _END_THINK in header
            return turn[header.index(_END_THINK) if closes_thinking else len(header) :]
        if is_text_only(reply):
            return content
        raise InputError(
            f"the chat template has the model reply after {opening[-80:]!r}, but prints this reply as {turn!r:.120}. "
            """Give --chat-template-kwargs that fit the data, such as '{"enable_thinking": true}'."""
        )

    def render(self, messages: list[Message], **options: Any) -> str:
        from jinja2 import TemplateError

        try:
            return self._model.tokenizer.apply_chat_template(messages, tokenize=False, **self._kwargs | options)
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise InputError(f"the chat template refuses these messages: {error!s:.300}") from error

    def _usable_tools(self, tools: Any) -> list[dict[str, Any]] | None:
        """None rather than an empty list, for which some templates still explain how to call a tool."""
        if not tools:
            return None
        listed = [from_json_text(tool) for tool in tools] if isinstance(tools, list) else [tools]
        if all(isinstance(tool, dict) or callable(tool) for tool in listed):
            return listed
        if "tools" in template_source(self._model):
            raise InputError(
                f"tools is {tools!r:.80}, but must be a list of JSON schemas, for the chat template. "
                "If the column means something else, rename it."
            )
        return None

    def _adapted(self, messages: list[Message]) -> list[Message]:
        """The messages in a form that the template reads: as they are given where it can, or else the usual one."""
        given = [_without_empty_fields(message) for message in messages]
        adapted = [message | {"content": content_text(message)} for message in given]
        if any("tool_calls" in message for message in given) and not self._prints_arguments(adapted):
            as_text = [_with_arguments(message, _as_json_text) for message in adapted]
            as_objects = [_with_arguments(message, from_json_text) for message in adapted]
            adapted = as_text if self._prints_arguments(as_text) else as_objects
        if any(map(has_parts, given)):
            in_parts = [_with_parts_of(old, new) for old, new in zip(given, adapted, strict=True)]
            if self._prints_parts(in_parts):
                adapted = in_parts
        if any("content" not in message for message in given):
            absent = [
                new if "content" in old else _without(new, "content") for old, new in zip(given, adapted, strict=True)
            ]
            if self._rendered_or_none(absent) is not None:
                adapted = absent
        return adapted

    def _prints_arguments(self, messages: list[Message]) -> bool:
        """OpenAI's API gives a call's arguments as JSON text. A few templates need that; most encode it again."""
        arguments = [function.get("arguments") for message in messages for function in _functions_of(message)]
        text = self._rendered_or_none(messages)
        return text is not None and all(
            value in text and json.dumps(value, ensure_ascii=False) not in text
            for value in arguments
            if isinstance(value, str)
        )

    def _prints_parts(self, messages: list[Message]) -> bool:
        """Whether it prints each part's text, and not the list itself."""
        marked, count = list(messages), 0
        for index, message in enumerate(messages):
            if has_parts(message):
                marked[index] = message | {"content": [part | {"text": _MARK} for part in message["content"]]}
                count += len(message["content"])
        text = self._rendered_or_none(marked)
        if text is None or text.count(_MARK) < count:
            return False
        return f"'text': '{_MARK}'" not in text and f'"text": "{_MARK}"' not in text

    def _check_nothing_is_dropped(self, messages: list[Message], text: str, options: dict[str, bool]) -> None:
        def is_same(changed: list[Message], **more: Any) -> bool:
            return self._rendered_or_none(changed, **options, **more) == text

        if self.tools and is_same(messages, tools=None):
            notify("The chat template leaves out `tools`, so the model is not shown them.")
        has_calls = any(message.get("tool_calls") for message in messages)
        if has_calls and is_same([_without(message, "tool_calls") for message in messages]):
            raise InputError(f"the chat template leaves out the messages' tool_calls. {_WAY_OUT}")
        missing = (message["role"] for message in messages if content_text(message).strip() not in text)
        for role in dict.fromkeys(missing):
            changed = [_with_text(message, _MARK) if message["role"] == role else message for message in messages]
            if is_same(changed):
                if role in ("user", "tool"):
                    raise InputError(f"the chat template leaves out the {role}'s messages. {_WAY_OUT}")
                notify(
                    f"The chat template leaves out messages whose role is {role!r:.40}, so the model never sees them."
                )

    def _rendered_or_none(self, messages: list[Message], **options: Any) -> str | None:
        with contextlib.suppress(InputError):
            return self.render(messages, **options)
        return None


def template_source(model: "LanguageModel") -> str:
    """The Jinja text of all the model's templates, to see which variables they read."""
    return str(model.tokenizer.chat_template or "") + str(model.recipe.chat_template_kwargs.get("chat_template", ""))


def check_kwargs_are_read(model: "LanguageModel") -> None:
    """A misspelled name would otherwise do nothing, in silence."""
    for name in model.recipe.chat_template_kwargs:
        if name != "chat_template" and name not in template_source(model):
            notify(f"The chat template of {model.recipe.name} never reads {name!r}, which chat_template_kwargs gives.")


def parsed_reply(
    model: "LanguageModel", prompt_ids: Sequence[int], ids: list[int], inputs: TemplateInputs
) -> Message | None:
    """The reply with its reasoning and tool calls apart, as TRL gives it to reward functions.

    None if the tokenizer does not say how to parse replies, or if this one is malformed.
    """
    tokenizer = model.tokenizer
    is_described = getattr(tokenizer, "response_template", None) or getattr(tokenizer, "response_schema", None)
    if not (is_described and model.renders_whole_turns):
        return None
    keywords = inspect.signature(tokenizer.parse_response).parameters  # early versions of transformers 5 lack both
    context = {"prefix": list(prompt_ids), "tools": ChatTemplate(model, inputs).tools}
    try:
        reply = tokenizer.parse_response(ids, **{name: value for name, value in context.items() if name in keywords})
        functions = _functions_of(reply) if isinstance(reply, dict) else None
    except (ValueError, TypeError):
        return None
    if functions is None or not all(isinstance(function.get("name"), str) for function in functions):
        return None
    for function in functions:
        if function.get("arguments") is None:
            function["arguments"] = {}
    content = reply.get("content") or ""
    if isinstance(content, str):
        content = content.removesuffix(tokenizer.eos_token or "")
    return {"role": "assistant", **reply, "content": content}


def _functions_of(message: Message) -> list[dict[str, Any]]:
    """The object with the name and the arguments of each tool call, which may be the call itself."""
    calls = message.get("tool_calls") or []
    if isinstance(calls, list) and all(isinstance(call, dict) for call in calls):
        functions = [call.get("function", call) for call in calls]
        if all(isinstance(function, dict) for function in functions):
            return functions
    raise InputError(f"tool_calls is {calls!r:.80}, but must be a list of objects with a name and arguments.")


def _without_empty_fields(message: Message) -> Message:
    """Many templates only ask whether a message has the key `tool_calls`."""
    fields = {name: value for name, value in message.items() if value is not None}
    if calls := from_json_text(fields.pop("tool_calls", None)):
        fields["tool_calls"] = calls
    return fields


def _with_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
    if not message.get("tool_calls"):
        return message
    calls, functions = [], _functions_of(message)
    for call, function in zip(message["tool_calls"], functions, strict=True):
        converted = function | {"arguments": convert(function.get("arguments") or {})}
        calls.append(call | {"function": converted} if "function" in call else converted)
    return message | {"tool_calls": calls}


def _as_json_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)


def _with_parts_of(given: Message, adapted: Message) -> Message:
    if not has_parts(given):
        return adapted
    return adapted | {"content": [part | {"type": "text"} for part in given["content"]]}


def _with_text(message: Message, text: str) -> Message:
    """With this content, in the form that it had."""
    return message | {"content": [{"type": "text", "text": text}] if has_parts(message) else text}


def _without(message: Message, *names: str) -> Message:
    return {name: value for name, value in message.items() if name not in names}
