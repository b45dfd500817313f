"""How a model is shown its tools, and how its calls are read from a reply."""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from offbeat.errors import InputError
from offbeat.language.chat import ChatTemplate, parse_reply
from offbeat.language.messages import Message, TemplateInputs, parse_if_json
from offbeat.language.models import LanguageModel
from offbeat.language.prompts import encode_without_special_tokens

CALL_TAG = "<tool_call>"
CALL_FORMAT = '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'

_CALL_START = re.compile(r'\{\s*"(name|arguments|parameters|type|id)"\s*:')
_CALL_KEYS = re.compile(r'"name"\s*:[^{}]*"(arguments|parameters)"\s*:')
_WRAPPING = re.compile(r"</?tool_call>|\[TOOL_CALLS\]|^[\s\[\],;]+$")
_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
# It goes before a template that knows nothing of tools, and turns them, their calls and their results into plain
# messages. A call is in the format of Hermes and Qwen. A result has no tag, which a small model would copy instead.
_TOOLS_AS_TEXT = """\
{%- set plain = namespace(messages=[]) -%}
{%- for message in messages -%}
    {%- set text -%}
        {%- if loop.first and tools -%}
            {{- 'Tools:\\n' -}}
            {%- for tool in tools -%}{{- (tool.function or tool) | tojson + '\\n' -}}{%- endfor -%}
            {{- 'To call one, reply CALL_FORMAT\\n\\n' -}}
        {%- endif -%}
        {%- if message.role == 'tool' -%}{{- 'Result: ' + message.content -}}
        {%- elif message.content is string -%}{{- message.content -}}
        {%- endif -%}
        {%- for call in message.tool_calls or [] -%}
            {%- set call = call.function or call -%}
            {{- '<tool_call>' + {'name': call.name, 'arguments': call.arguments} | tojson + '</tool_call>' -}}
        {%- endfor -%}
    {%- endset -%}
    {%- if message.role == 'tool' and loop.previtem and loop.previtem.role == 'tool' -%}
        {%- set text = plain.messages[-1].content + '\\n' + text -%}
        {%- set plain.messages = plain.messages[:-1] -%}
    {%- endif -%}
    {%- set role = 'user' if message.role == 'tool' else message.role -%}
    {%- set plain.messages = plain.messages + [{'role': role, 'content': text}] -%}
{%- endfor -%}
{%- set messages = plain.messages -%}
""".replace("CALL_FORMAT", CALL_FORMAT)


def prepare_for_turns(model: LanguageModel, schemas: Sequence[dict[str, Any]]) -> LanguageModel:
    """The model with a chat template that shows these tools. Both go into its spec, and so into its policy file."""

    def with_kwargs(model: LanguageModel, **kwargs: Any) -> LanguageModel:
        return replace(
            model, spec=replace(model.spec, chat_template_kwargs={**model.spec.chat_template_kwargs, **kwargs})
        )

    if not (model.tokenizer.chat_template or model.spec.chat_template_kwargs.get("chat_template")):
        model = with_kwargs(model, chat_template=_PLAIN_TEMPLATE)
    if not schemas:
        return model

    model = with_kwargs(model, tools=list(schemas))
    if not ChatTemplate(model, TemplateInputs()).shows_tools:
        source = model.tokenizer.get_chat_template(model.spec.chat_template_kwargs.get("chat_template"))
        model = with_kwargs(model, chat_template=_TOOLS_AS_TEXT + source)
    _check_calls_can_be_read(model, schemas[0]["function"]["name"])
    return model


def read_reply(
    model: LanguageModel, context: Sequence[int], token_ids: list[int], inputs: TemplateInputs
) -> tuple[Message, bool]:
    """A reply as a message with its `tool_calls`, and whether it also tries a call that cannot be read.

    Calls are found by the tokenizer's own parser, or else as JSON. What is written while reasoning is no call.
    """
    text = model.tokenizer.decode(token_ids, skip_special_tokens=True)
    reasoning, end_of_reasoning, rest = text.rpartition("</think>")
    opens_reasoning = model.tokenizer.decode(context[-16:]).rstrip().endswith("<think>")
    if "<think>" in rest or (opens_reasoning and not end_of_reasoning):
        reasoning, end_of_reasoning, rest = text, "", ""

    reply = parse_reply(model, context, token_ids, inputs)
    if reply is not None and reply.get("tool_calls"):
        return reply, rest.count(CALL_TAG) > len(reply["tool_calls"])
    calls, prose = _split_json_calls(rest)
    is_malformed = rest.count(CALL_TAG) > len(calls) or any(map(_CALL_KEYS.search, prose))
    if not calls:
        return reply or {"role": "assistant", "content": text}, is_malformed
    content = reasoning + end_of_reasoning + "".join(_WRAPPING.sub("", part) for part in prose)
    return {"role": "assistant", "content": content.strip(), "tool_calls": calls}, is_malformed


def _split_json_calls(text: str) -> tuple[list[dict[str, Any]], list[str]]:
    """The objects in the text that have a name and arguments, as tool calls, and the text around them."""
    calls, prose, end = [], [], 0
    for match in _CALL_START.finditer(text):
        with contextlib.suppress(ValueError, RecursionError):
            call, call_end = json.JSONDecoder().raw_decode(text, match.start())
            arguments = parse_if_json(call.get("arguments", call.get("parameters")))
            if match.start() >= end and isinstance(call.get("name"), str) and isinstance(arguments, dict):
                calls.append({"type": "function", "function": {"name": call["name"], "arguments": arguments}})
                prose.append(text[end : match.start()])
                end = call_end
    return calls, [*prose, text[end:]]


def _check_calls_can_be_read(model: LanguageModel, tool_name: str) -> None:
    """A call in a format that is not understood would pass for a final answer, and no tool would ever run."""
    template, question = ChatTemplate(model, TemplateInputs()), [{"role": "user", "content": "?"}]
    call = {"id": "call00000", "type": "function", "function": {"name": tool_name, "arguments": {"x": "y"}}}
    text = template.reply_text(question, {"role": "assistant", "content": "", "tool_calls": [call]})
    context = encode_without_special_tokens(model, template.prompt_text(question, continue_final_message=False))
    token_ids = encode_without_special_tokens(model, text)
    if not read_reply(model, context, token_ids, TemplateInputs())[0].get("tool_calls"):
        raise InputError(
            f"{model.spec.name} calls a tool as {text!r:.200}, which is not JSON, and its tokenizer has no "
            "response_template that parses it. Save the tokenizer with one, as trl.add_response_schema adds."
        )
