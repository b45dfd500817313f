"""Reading tables whose cells are text, chat messages or token ids."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from offbeat.data.blocks import Block, canonical_name
from offbeat.data.tables import read_blocks
from offbeat.errors import InputError, did_you_mean
from offbeat.language import datasets
from offbeat.language.messages import TEMPLATE_COLUMNS, TemplateInputs, TextOrChat, is_conversation, parse_if_json
from offbeat.settings import MAX_NESTING_DEPTH

_CHAT_COLUMNS = ("prompt", "completion", "messages", *TEMPLATE_COLUMNS)


def read_table(source: Any, source_name: str, *, is_held_out: bool = False) -> Iterator[Block]:
    """The blocks of rows in a file, a dataset or a list. An item of a list is a mapping of columns, or a prompt."""
    if datasets.is_dataset_name(source):
        source, source_name = datasets.load_dataset(source), source
    source = datasets.as_rows(source, source_name, is_held_out=is_held_out)
    if isinstance(source, str | os.PathLike):
        yield from read_blocks(source)
        return

    try:
        rows = [row if isinstance(row, Mapping) else {"prompt": row} for row in source]
    except TypeError:
        rows = []
    if not rows:
        raise InputError(f"{source_name} is {source!r:.80}, but must be a file, or a list of rows.")

    keys = dict.fromkeys(key for row in rows for key in row)
    columns = {canonical_name(key): [row.get(key) for row in rows] for key in keys}
    spellings = {canonical_name(key): key for key in keys}
    yield Block(source_name, "row", range(1, len(rows) + 1), columns, original_names=spellings)


def find_column(block: Block, *candidates: str) -> str:
    """The first of these column names that the table has."""
    for name in candidates:
        if name in block.columns:
            return name
    present = [block.original_name(name) for name in block.columns]
    wanted = candidates[0]
    raise block.error_at(0, f"there is no column {wanted!r}, only {present!r:.300}.{did_you_mean(wanted, present)}")


def parse_cell(column: str, cell: Any) -> Any:
    """A cell of this column as plain Python values."""
    return restore_structure(cell) if canonical_name(column) in _CHAT_COLUMNS else to_builtins(cell)


def to_builtins(cell: Any, depth_left: int = MAX_NESTING_DEPTH) -> Any:
    """Convert arrays, tuples and bytes, at any depth, to the types that JSON would have given."""
    if depth_left < 0:
        raise InputError(f"a cell is nested over {MAX_NESTING_DEPTH} deep. Flatten it.")
    if isinstance(cell, np.ndarray | np.generic):
        cell = cell.tolist()
    if isinstance(cell, dict):
        return {key: to_builtins(value, depth_left - 1) for key, value in cell.items()}
    if isinstance(cell, list | tuple):
        return [to_builtins(value, depth_left - 1) for value in cell]
    return cell.decode(errors="replace") if isinstance(cell, bytes) else cell


def restore_structure(cell: Any) -> Any:
    """Messages or tools as plain Python values, as they were before Parquet stored them.

    Parquet gives each object every key that any other has, with null, and integers beside a null come back as floats.
    """

    def restore(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: restore(item) for key, item in value.items() if item is not None}
        if isinstance(value, list):
            return [restore(item) for item in value]
        return int(value) if isinstance(value, float) and value.is_integer() else value

    is_from_parquet = isinstance(cell, np.ndarray)
    return restore(to_builtins(cell)) if is_from_parquet else to_builtins(cell)


def parse_text_or_chat(cell: Any, description: str) -> TextOrChat:
    """A cell as text, or as chat messages, which a CSV holds as JSON. `description` names it in a refusal."""
    cell = restore_structure(cell)
    parsed = parse_if_json(cell)
    if is_conversation(parsed):
        return to_builtins(parsed)
    if (isinstance(cell, int) and not isinstance(cell, bool)) or (isinstance(cell, float) and not math.isnan(cell)):
        return str(cell)
    if cell is None or cell == "" or cell == []:
        raise InputError(f"the {description} is missing or empty.")
    if not isinstance(cell, str) or _has_any_message(parsed):
        raise InputError(
            f"the {description} is {cell!r:.80}, but must be text, or messages that each have a role and content."
        )
    return cell


def template_inputs(row: Mapping[str, Any]) -> TemplateInputs:
    """The row's tools and chat template variables, however the file spells their columns."""
    cells = {canonical_name(name): cell for name, cell in row.items()}
    return TemplateInputs(**{name: cells.get(name) for name in TEMPLATE_COLUMNS})


@contextlib.contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Put a row's location before the message of any `InputError` that the block raises."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from error


def _has_any_message(cell: Any) -> bool:
    """Whether the cell was meant as a conversation, so that reading it as text would hide a malformed message."""
    return isinstance(cell, list) and any(
        isinstance(item, dict) and {"role", "content"} <= item.keys() for item in cell
    )
