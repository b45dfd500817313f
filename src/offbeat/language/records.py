"""Tables whose cells are text, chat messages or token ids."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from offbeat.data.blocks import Block, canonical_name
from offbeat.data.tables import read_blocks
from offbeat.errors import InputError, did_you_mean
from offbeat.language.chat import ChatTemplate
from offbeat.language.messages import TEMPLATE_COLUMNS, Message, TemplateInputs, from_json_text, is_chat
from offbeat.settings import DEEPEST_NESTING

if TYPE_CHECKING:
    from offbeat.language.models import LanguageModel

Text = str | list[Message]
"""Plain text, or chat messages."""


def blocks_of(source: Any, name: str) -> Iterator[Block]:
    """A file's rows, or those of a list of texts or mappings."""
    if isinstance(source, str | os.PathLike):
        yield from read_blocks(source)
        return
    try:
        rows = [row if isinstance(row, Mapping) else {"prompt": row} for row in source]
    except TypeError:
        rows = []
    if not rows:
        raise InputError(f"{name} is {source!r:.80}, but must be a file, or a list of rows.")
    keys = dict.fromkeys(key for row in rows for key in row)
    yield Block(
        name,
        "row",
        range(1, len(rows) + 1),
        {canonical_name(key): [row.get(key) for row in rows] for key in keys},
        spellings={canonical_name(key): key for key in keys},
    )


def column_of(block: Block, *names: str) -> str:
    """The first of these that the table has."""
    if found := next((name for name in names if name in block.columns), None):
        return found
    spelled = list(map(block.spelled, block.columns))
    raise block.refuse(0, f"there is no column {names[0]!r}, only {spelled!r:.300}.{did_you_mean(names[0], spelled)}")


def plain(cell: Any, room: int = DEEPEST_NESTING) -> Any:
    """As JSON would have given it."""
    if room < 0:
        raise InputError(f"a cell is nested over {DEEPEST_NESTING} deep. Flatten it.")
    if isinstance(cell, np.ndarray | np.generic):
        cell = cell.tolist()
    if isinstance(cell, dict):
        return {key: plain(value, room - 1) for key, value in cell.items()}
    if isinstance(cell, list | tuple):
        return [plain(value, room - 1) for value in cell]
    return cell.decode(errors="replace") if isinstance(cell, bytes) else cell


def structured(cell: Any) -> Any:
    """Messages or tools, as they were written.

    Parquet gives each object every key that any other has, with null, and whole numbers beside a null come as floats.
    """

    def restored(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: restored(inner) for key, inner in value.items() if inner is not None}
        if isinstance(value, list):
            return list(map(restored, value))
        return int(value) if isinstance(value, float) and value.is_integer() else value

    return restored(plain(cell)) if isinstance(cell, np.ndarray) else plain(cell)


def cell_of(column: str, cell: Any) -> Any:
    return (
        structured(cell)
        if canonical_name(column) in ("prompt", "completion", "messages", *TEMPLATE_COLUMNS)
        else plain(cell)
    )


def text_of(cell: Any, what: str) -> Text:
    """A spreadsheet holds chat messages as JSON inside a cell."""
    cell = structured(cell)
    if is_chat(parsed := from_json_text(cell)):
        return plain(parsed)
    if isinstance(cell, int | float) and not isinstance(cell, bool) and cell == cell:
        return str(cell)
    if cell is None or cell == "" or cell == []:
        raise InputError(f"the {what} is missing or empty.")
    if not isinstance(cell, str) or _has_roles(parsed):
        raise InputError(
            f"the {what} is {cell!r:.80}, but must be text, or messages that each have a role and content."
        )
    return cell


def template_inputs(row: Mapping[str, Any]) -> TemplateInputs:
    """From a row's cells, however the file spells their columns."""
    cells = {canonical_name(name): cell for name, cell in row.items()}
    return TemplateInputs(*(cells.get(name) for name in TEMPLATE_COLUMNS))


def prompt_ids(
    model: "LanguageModel", prompt: Text, room: int, limit: int | None = None, inputs: TemplateInputs | None = None
) -> list[int]:
    """Text is read as it stands, and messages through the chat template. `room` more tokens must fit after it."""
    if isinstance(prompt, str):
        return fitting(model, model.tokenizer(prompt, verbose=False)["input_ids"], room, limit)
    text = ChatTemplate(model, inputs or TemplateInputs()).prompt_text(prompt, continues=is_begun(model, prompt))
    return fitting(model, bare_ids(model, text), room, limit)


def is_begun(model: "LanguageModel", prompt: list[Message]) -> bool:
    """Whether the prompt ends with the start of the assistant's reply. A tool call ends its turn."""
    return prompt[-1]["role"] == "assistant" and not (model.renders_whole_turns and prompt[-1].get("tool_calls"))


def bare_ids(model: "LanguageModel", text: str) -> list[int]:
    return model.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def fitting(model: "LanguageModel", ids: list[int], room: int, limit: int | None = None) -> list[int]:
    if not ids:
        raise InputError("the prompt has no tokens.")
    if not 0 <= min(ids) <= max(ids) < model.vocabulary:
        raise InputError(f"the ids run from {min(ids)} to {max(ids)}, but the model has {model.vocabulary} tokens.")
    if limit is not None and len(ids) > limit:
        raise InputError(f"the prompt is too long: {len(ids):,} tokens, where --max-prompt-tokens is {limit:,}.")
    if model.positions is not None and len(ids) + room > model.positions:
        raise InputError(
            f"the prompt is too long: its {len(ids):,} tokens and {room:,} more do not fit in the model's "
            f"{model.positions:,} usable positions. Shorten it, or what follows it."
        )
    return ids


@contextlib.contextmanager
def at(where: str) -> Iterator[None]:
    """Say where a row that is refused came from."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from error


def _has_roles(cell: Any) -> bool:
    """Whether it was meant as messages, so that reading it as text would hide a faulty one."""
    return isinstance(cell, list) and any(
        isinstance(item, dict) and {"role", "content"} <= item.keys() for item in cell
    )
