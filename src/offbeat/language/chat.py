"""Rendering messages with a model's chat template, and parsing a sampled reply back into a message.

Templates differ in the formats that they read, and most print or drop any other without an error. So this module
finds out what a template does by experiment: it renders the messages again with one thing changed, and compares.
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
    has_content_parts,
    is_text_only,
    parse_if_json,
)

if TYPE_CHECKING:
    from offbeat.language.models import LanguageModel

# Sentinels, put in a message to find where the template prints it.
_SENTINEL = "0FFBEAT1MARK"
_REPLY_SENTINEL = "0FFBEAT2REPLY"
_THINK, _END_THINK = "<think>", "</think>"
FORMAT_1_NOTICE = (
    "This run began when offbeat left out tools, tool calls and reasoning, and did not join content parts, and it goes "
    "on as it began. To use them, start a new run, with this one as --init."
)
_REMEDY = "Use a model whose template has them, or give another as chat_template in --chat-template-kwargs."


class ChatTemplate:
    """A model's chat template, bound to the run's variables and to one row's tools and variables."""

    def __init__(self, model: "LanguageModel", inputs: TemplateInputs) -> None:
        self._model = model
        self._kwargs = dict(model.spec.chat_template_kwargs)
        if not (model.tokenizer.chat_template or self._kwargs.get("chat_template")):
            raise InputError(f"these are chat messages, but {model.spec.name} has no chat template. Give plain text.")

        self._has_unused_tools = bool(inputs.tools) and not model.renders_whole_turns
        if model.renders_whole_turns:
            row_kwargs = parse_if_json(inputs.chat_template_kwargs) or {}
            check_template_kwargs(row_kwargs)
            self._kwargs |= row_kwargs
            self._kwargs["tools"] = self._parse_tools(parse_if_json(inputs.tools) or self._kwargs.get("tools"))

    @property
    def tools(self) -> list[dict[str, Any]] | None:
        return self._kwargs.get("tools")

    def render(self, messages: list[Message], **options: Any) -> str:
        """transformers' `apply_chat_template`, as text, with any failure as an `InputError`."""
        from jinja2 import TemplateError

        try:
            return self._model.tokenizer.apply_chat_template(messages, tokenize=False, **self._kwargs | options)
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise InputError(f"the chat template refuses these messages: {error!s:.300}") from error

    def prompt_text(self, messages: list[Message], *, continue_final_message: bool) -> str:
        """The text that the model reads before it starts a reply, or before it continues the last message."""
        options = {
            "add_generation_prompt": not continue_final_message,
            "continue_final_message": continue_final_message,
        }
        if not self._model.renders_whole_turns:
            if self._has_unused_tools or any(map(has_content_parts, messages)):
                notify(FORMAT_1_NOTICE)
            return self.render(messages, **options)

        messages = self._normalise(messages)
        text = self.render(messages, **options)
        self._check_nothing_is_dropped(messages, text, options)
        return text

    def reply_text(self, prompt: list[Message], reply: Message) -> str:
        """All that the template prints for the reply, from where `prompt_text` ends."""
        *prompt, reply = self._normalise([*prompt, reply])
        # Only what follows the prompt's last message is compared, since a reply can change how earlier turns print.
        prompt[-1] = _with_text(prompt[-1], content_text(prompt[-1]) + _SENTINEL)
        generation_prompt = _after_sentinel(self.render(prompt, add_generation_prompt=True))
        turn = _after_sentinel(self.render([*prompt, reply]))
        self._check_tool_calls_are_printed(prompt, reply, turn)
        prints_reasoning = self._prints_reasoning(prompt, reply, turn)

        content = content_text(reply)
        opens_thinking = generation_prompt.rstrip().endswith(_THINK)
        inline_reasoning = content.rpartition(_END_THINK)[0].replace(_THINK, "").strip()
        if inline_reasoning not in turn and not reply.get("tool_calls"):
            # Some templates cut it out of every finished turn, though the model has to write it.
            return content.removeprefix(_THINK).lstrip("\n") if opens_thinking else content
        if turn.startswith(generation_prompt):
            return turn.removeprefix(generation_prompt)

        # The generation prompt differs from how a finished turn starts, as where it opens a block of reasoning.
        bare_reply = _with_text(_without(reply, "tool_calls", *REASONING_FIELDS), _REPLY_SENTINEL)
        turn_header, sentinel, _ = self._try_render_turn(prompt, bare_reply).partition(_REPLY_SENTINEL)
        if sentinel and turn.startswith(turn_header) and not prints_reasoning:
            closes_thinking = opens_thinking and _END_THINK in turn_header
            start = turn_header.index(_END_THINK) if closes_thinking else len(turn_header)
            return turn[start:]
        if is_text_only(reply):
            return content
        raise InputError(
            f"the chat template has the model reply after {generation_prompt[-80:]!r}, but prints this reply as "
            f"{turn!r:.120}. "
            """Give --chat-template-kwargs that fit the data, such as '{"enable_thinking": true}'."""
        )

    @property
    def shows_tools(self) -> bool:
        question = [{"role": "user", "content": _SENTINEL}]
        return self.render(question, add_generation_prompt=True) != self.render(
            question, add_generation_prompt=True, tools=None
        )

    def text_after_reply(self, reply: Message, answers: list[Message]) -> tuple[list[int], str]:
        """The stop token, if any, that the template ends such a reply with, and what it prints up to the next reply.

        It is rendered after a stand-in, since many templates print an earlier turn otherwise than it was sampled.
        """
        stand_in = _convert_arguments(_without(reply, *REASONING_FIELDS), lambda _: {"value": _REPLY_SENTINEL})
        stand_in["content"] = "" if reply.get("tool_calls") else _REPLY_SENTINEL
        marked = [_with_text(answers[0], _SENTINEL + content_text(answers[0])), *answers[1:]]
        messages = self._normalise([{"role": "user", "content": "?"}, stand_in, *marked])
        if len(answers) > 1 and self._try_render(messages) is None:  # Llama's takes one call at a time
            joined = _with_text(answers[0], "\n".join(map(content_text, answers)))
            return self.text_after_reply(reply | {"tool_calls": reply["tool_calls"][:1]}, [joined])
        before, sentinel, after = self.render(messages, add_generation_prompt=True).partition(_SENTINEL)
        if not sentinel:
            raise InputError(f"the chat template leaves out the {answers[0]['role']}'s messages. {_REMEDY}")

        between = before.rpartition(_REPLY_SENTINEL)[2]
        stops = {token: self._model.tokenizer.decode([token]) for token in self._model.stop_token_ids}
        ends = [(between.index(text) + len(text), [token]) for token, text in stops.items() if text in between]
        end, stop_ids = min(ends, default=(0, []))
        return stop_ids, between[end:] + after

    def _check_tool_calls_are_printed(self, prompt: list[Message], reply: Message, turn: str) -> None:
        if reply.get("tool_calls") and turn == self._try_render_turn(prompt, _without(reply, "tool_calls")):
            raise InputError(f"the chat template leaves out the reply's tool_calls. {_REMEDY}")

    def _prints_reasoning(self, prompt: list[Message], reply: Message, turn: str) -> bool:
        """Whether the reply has reasoning that is in `turn`. Reasoning that is dropped gets a notice."""
        if not any(reply.get(name) for name in REASONING_FIELDS):
            return False
        if turn != self._try_render_turn(prompt, _without(reply, *REASONING_FIELDS)):
            return True
        if not (content_text(reply) or reply.get("tool_calls")):
            raise InputError("the reply has only reasoning, which the chat template leaves out. Put it in content.")
        notify("The chat template leaves out the replies' reasoning, so it is not learned. Put it in content.")
        return False

    def _parse_tools(self, tools: Any) -> list[dict[str, Any]] | None:
        """The tools' schemas, or None. Given an empty list, some templates would still explain how to call a tool."""
        if not tools:
            return None
        schemas = [parse_if_json(tool) for tool in tools] if isinstance(tools, list) else [tools]
        if all(isinstance(schema, dict) or callable(schema) for schema in schemas):
            return schemas
        if "tools" in _template_source(self._model):
            raise InputError(
                f"tools is {tools!r:.80}, but must be a list of JSON schemas, for the chat template. "
                "If the column means something else, rename it."
            )
        return None

    def _normalise(self, messages: list[Message]) -> list[Message]:
        """The messages in a format that the template reads: as given where it can, or else the most common one."""
        originals = [_without_empty_fields(message) for message in messages]
        messages = [original | {"content": content_text(original)} for original in originals]

        # Tool calls' arguments are JSON text or objects.
        if any("tool_calls" in original for original in originals) and not self._prints_arguments(messages):
            with_json = [_convert_arguments(message, _to_json_text) for message in messages]
            with_objects = [_convert_arguments(message, parse_if_json) for message in messages]
            messages = with_json if self._prints_arguments(with_json) else with_objects

        # Content is a list of parts or their joined text.
        if any(map(has_content_parts, originals)):
            with_parts = [_restore_parts(*pair) for pair in zip(originals, messages, strict=True)]
            if self._prints_parts(with_parts):
                messages = with_parts

        # Null content is an absent key or an empty string.
        if any("content" not in original for original in originals):
            without_content = [
                message if "content" in original else _without(message, "content")
                for original, message in zip(originals, messages, strict=True)
            ]
            if self._try_render(without_content) is not None:
                messages = without_content
        return messages

    def _prints_arguments(self, messages: list[Message]) -> bool:
        """Whether the messages render, with any tool call arguments that are JSON text printed unchanged.

        OpenAI's API gives arguments as JSON text. A few templates need that, but most would encode it again.
        """
        arguments = [function.get("arguments") for message in messages for function in _called_functions(message)]
        text = self._try_render(messages)
        return text is not None and all(
            value in text and json.dumps(value, ensure_ascii=False) not in text
            for value in arguments
            if isinstance(value, str)
        )

    def _prints_parts(self, messages: list[Message]) -> bool:
        """Whether the template prints the text of each content part, and not the list of parts itself."""
        marked, part_count = list(messages), 0
        for index, message in enumerate(messages):
            if has_content_parts(message):
                marked[index] = message | {"content": [part | {"text": _SENTINEL} for part in message["content"]]}
                part_count += len(message["content"])

        text = self._try_render(marked)
        if text is None or text.count(_SENTINEL) < part_count:
            return False
        return f"'text': '{_SENTINEL}'" not in text and f'"text": "{_SENTINEL}"' not in text

    def _check_nothing_is_dropped(self, messages: list[Message], text: str, options: dict[str, bool]) -> None:
        """Refuse or report whatever in the messages has no effect on their rendered `text`."""

        def renders_the_same(changed: list[Message], **overrides: Any) -> bool:
            return self._try_render(changed, **options, **overrides) == text

        if self.tools and renders_the_same(messages, tools=None):
            notify("The chat template leaves out `tools`, so the model is not shown them.")

        has_tool_calls = any(message.get("tool_calls") for message in messages)
        if has_tool_calls and renders_the_same([_without(message, "tool_calls") for message in messages]):
            raise InputError(f"the chat template leaves out the messages' tool_calls. {_REMEDY}")

        suspect_roles = (message["role"] for message in messages if content_text(message).strip() not in text)
        for role in dict.fromkeys(suspect_roles):
            changed = [_with_text(message, _SENTINEL) if message["role"] == role else message for message in messages]
            if not renders_the_same(changed):
                continue
            if role in ("user", "tool"):
                raise InputError(f"the chat template leaves out the {role}'s messages. {_REMEDY}")
            notify(f"The chat template leaves out messages whose role is {role!r:.40}, so the model never sees them.")

    def _try_render(self, messages: list[Message], **options: Any) -> str | None:
        with contextlib.suppress(InputError):
            return self.render(messages, **options)
        return None

    def _try_render_turn(self, prompt: list[Message], reply: Message) -> str:
        """What is printed after a prompt that ends with the sentinel, or "" if the template refuses the reply."""
        return _after_sentinel(self._try_render([*prompt, reply]) or "")


def warn_of_unused_template_kwargs(model: "LanguageModel") -> None:
    """Report each variable that the chat template never reads, since a misspelled one would silently do nothing."""
    for name in model.spec.chat_template_kwargs:
        if name != "chat_template" and name not in _template_source(model):
            notify(f"The chat template of {model.spec.name} never reads {name!r}, which chat_template_kwargs gives.")


def parse_reply(
    model: "LanguageModel", prompt_ids: Sequence[int], completion_ids: list[int], inputs: TemplateInputs
) -> Message | None:
    """A completion as a message with its reasoning and tool calls apart, as TRL gives it to reward functions.

    None if the tokenizer does not say how to parse replies, or if this one is malformed.
    """
    tokenizer = model.tokenizer
    can_parse = getattr(tokenizer, "response_template", None) or getattr(tokenizer, "response_schema", None)
    if not (can_parse and model.renders_whole_turns):
        return None

    accepted = inspect.signature(tokenizer.parse_response).parameters  # early versions of transformers 5 lack both
    context = {"prefix": list(prompt_ids), "tools": ChatTemplate(model, inputs).tools}
    context = {name: value for name, value in context.items() if name in accepted}
    try:
        reply = tokenizer.parse_response(completion_ids, **context)
        functions = _called_functions(reply) if isinstance(reply, dict) else None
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


def _template_source(model: "LanguageModel") -> str:
    """The Jinja source of all the model's templates, to see which variables they read."""
    return str(model.tokenizer.chat_template or "") + str(model.spec.chat_template_kwargs.get("chat_template", ""))


def _after_sentinel(text: str) -> str:
    return text.rpartition(_SENTINEL)[2]


def _called_functions(message: Message) -> list[dict[str, Any]]:
    """For each of the message's tool calls, the object with its name and arguments, which may be the call itself."""
    calls = message.get("tool_calls") or []
    if isinstance(calls, list) and all(isinstance(call, dict) for call in calls):
        functions = [call.get("function", call) for call in calls]
        if all(isinstance(function, dict) for function in functions):
            return functions
    raise InputError(f"tool_calls is {calls!r:.80}, but must be a list of objects with a name and arguments.")


def _without_empty_fields(message: Message) -> Message:
    """Drop null fields and empty `tool_calls`, since many templates only ask whether a message has the key."""
    fields = {name: value for name, value in message.items() if value is not None}
    if calls := parse_if_json(fields.pop("tool_calls", None)):
        fields["tool_calls"] = calls
    return fields


def _convert_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
    """The message with `convert` applied to the arguments of each of its tool calls."""
    if not message.get("tool_calls"):
        return message
    functions = _called_functions(message)
    calls = []
    for call, function in zip(message["tool_calls"], functions, strict=True):
        converted = function | {"arguments": convert(function.get("arguments") or {})}
        calls.append(call | {"function": converted} if "function" in call else converted)
    return message | {"tool_calls": calls}


def _to_json_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)


def _restore_parts(original: Message, message: Message) -> Message:
    """The message with the original's content parts, if it had any."""
    if not has_content_parts(original):
        return message
    return message | {"content": [part | {"type": "text"} for part in original["content"]]}


def _with_text(message: Message, text: str) -> Message:
    """The message with this text as its content: as one part if it had parts, or else as a string."""
    return message | {"content": [{"type": "text", "text": text}] if has_content_parts(message) else text}


def _without(message: Message, *fields: str) -> Message:
    return {name: value for name, value in message.items() if name not in fields}
