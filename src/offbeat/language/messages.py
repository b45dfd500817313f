"""Chat messages and tool definitions as tables hold them. This module knows no model."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from offbeat.errors import InputError

Message = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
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


def is_chat(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and all(map(_is_message, cell))


def is_text_only(message: Message) -> bool:
    """Whether it has neither tool calls nor reasoning."""
    return not any(message.get(name) for name in ("tool_calls", *REASONING_FIELDS))


def has_parts(message: Message) -> bool:
    """Whether its content is a list of parts. A tool's result may be a list of any other objects."""
    content = message.get("content")
    if not isinstance(content, list):
        return False
    return message["role"] != "tool" or any(map(_is_text_part, content))


def content_text(message: Message) -> str:
    """Its content as one string: text parts are joined, and a tool's structured result is JSON."""
    content = message.get("content")
    if content is None or isinstance(content, str):
        return content or ""
    if has_parts(message):
        for part in content:
            if not _is_text_part(part):
                kind = (
                    f"of type {part['type']!r:.40}" if isinstance(part, dict) and part.get("type") else f"{part!r:.60}"
                )
                raise InputError(
                    f"a message's content has a part {kind}, but a language model reads only text. "
                    'Keep only parts such as {"type": "text", "text": "..."}.'
                )
        return "".join(part["text"] for part in content)
    if isinstance(content, Mapping) and message["role"] != "tool":
        return content_text(message | {"content": [content]})
    return json.dumps(content, ensure_ascii=False, default=str)


def from_json_text(cell: Any) -> Any:
    """The list or object that a cell holds as JSON text, or else the cell."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def check_template_kwargs(kwargs: Any) -> None:
    if not isinstance(kwargs, Mapping):
        raise InputError(f"chat_template_kwargs is {kwargs!r:.80}, but must be a JSON object.")
    if reserved := [name for name in kwargs if name in _RESERVED_KWARGS]:
        raise InputError(f"chat_template_kwargs has {reserved[0]!r}, which offbeat sets itself. Leave it out.")
    try:
        json.dumps(kwargs)
    except (TypeError, ValueError) as error:
        raise InputError(f"chat_template_kwargs is saved with the run, so it must be plain JSON ({error}).") from None


def _is_message(cell: Any) -> bool:
    if not (isinstance(cell, dict) and isinstance(cell.get("role"), str)):
        return False
    return cell.get("content") is not None or not is_text_only(cell)


def _is_text_part(part: Any) -> bool:
    return (
        isinstance(part, dict) and isinstance(part.get("text"), str) and part.get("type") in (*_TEXT_PART_TYPES, None)
    )
