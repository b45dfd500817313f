"""Chat messages and tool definitions in OpenAI's format, apart from any model or template."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from offbeat.errors import InputError

Message = dict[str, Any]
TextOrChat = str | list[Message]
"""Plain text, or a conversation: TRL's standard and conversational formats."""

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")
_TEXT_PART_TYPES = ("text", "input_text", "output_text", None)
# Arguments of transformers' apply_chat_template that decide what it returns, and that offbeat sets itself.
_RESERVED_KWARGS = (
    *("self", "conversation", "conversations", "messages", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "sanitize_control_tokens", "return_assistant_tokens_mask"),
)


@dataclass(frozen=True)
class TemplateInputs:
    """What a row gives the chat template besides its messages. The fields are the `TEMPLATE_COLUMNS`."""

    tools: Any = None
    chat_template_kwargs: Any = None


def is_conversation(cell: Any) -> bool:
    """Whether the cell is a list of one or more well-formed messages."""
    return isinstance(cell, list) and bool(cell) and all(map(_is_message, cell))


def is_text_only(message: Message) -> bool:
    """Whether the message has neither tool calls nor reasoning."""
    return not any(message.get(name) for name in ("tool_calls", *REASONING_FIELDS))


def has_content_parts(message: Message) -> bool:
    """Whether the message's content is a list of parts. A tool's result may be a list of other objects instead."""
    content = message.get("content")
    if not isinstance(content, list):
        return False
    return message["role"] != "tool" or any(map(_is_text_part, content))


def content_text(message: Message) -> str:
    """The message's content as one string: text parts are joined, and a tool's structured result becomes JSON."""
    content = message.get("content")
    if content is None or isinstance(content, str):
        return content or ""
    if has_content_parts(message):
        return "".join(map(_part_text, content))
    if isinstance(content, Mapping) and message["role"] != "tool":
        return _part_text(content)
    return json.dumps(content, ensure_ascii=False, default=str)


def parse_if_json(cell: Any) -> Any:
    """The list or object that a cell holds as JSON text, or else the cell unchanged."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def check_template_kwargs(kwargs: Any) -> None:
    """Refuse chat template variables that are not a JSON object, or that offbeat sets itself."""
    if not isinstance(kwargs, Mapping):
        raise InputError(f"chat_template_kwargs is {kwargs!r:.80}, but must be a JSON object.")
    if reserved := [name for name in kwargs if name in _RESERVED_KWARGS]:
        raise InputError(f"chat_template_kwargs has {reserved[0]!r}, which offbeat sets itself. Leave it out.")
    try:
        json.dumps(kwargs)
    except (TypeError, ValueError) as error:
        raise InputError(f"chat_template_kwargs is saved with the run, so it must be plain JSON ({error}).") from None


def _is_message(value: Any) -> bool:
    if not (isinstance(value, dict) and isinstance(value.get("role"), str)):
        return False
    return value.get("content") is not None or not is_text_only(value)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str) and part.get("type") in _TEXT_PART_TYPES


def _part_text(part: Any) -> str:
    if _is_text_part(part):
        return part["text"]
    has_type = isinstance(part, dict) and part.get("type")
    description = f"of type {part['type']!r:.40}" if has_type else f"{part!r:.60}"
    raise InputError(
        f"a message's content has a part {description}, but a language model reads only text. "
        'Keep only parts such as {"type": "text", "text": "..."}.'
    )
