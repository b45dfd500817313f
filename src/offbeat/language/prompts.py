"""Reading and tokenising a table of prompts."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from offbeat.errors import InputError, memory_explained, notify
from offbeat.language import records
from offbeat.language.records import Text

if TYPE_CHECKING:
    from offbeat.language.models import LanguageModel


@dataclass(frozen=True)
class Prompt:
    text: Text
    columns: dict[str, Any]
    """The rest of its row, by the names that the file has."""
    where: str
    ids: tuple[int, ...] = ()


@memory_explained(InputError, "The prompts do not fit in memory. Use part of them.")
def read_prompts(source: Any, name: str = "prompts") -> list[Prompt]:
    prompts, is_all_text = [], False
    for block in records.blocks_of(source, name):
        column = records.column_of(block, "prompt", "messages")
        others = {block.spelled(key): cells for key, cells in block.columns.items() if key != column}
        for row in range(len(block)):
            with records.at(block.where(row)):
                text = records.text_of(block.columns[column][row], "prompt")
                own = {key: records.cell_of(key, cells[row]) for key, cells in others.items()}
            if column == "messages" and isinstance(text, list) and text[1:] and text[-1]["role"] == "assistant":
                text = text[:-1]  # in a whole conversation, that is the answer
            prompts.append(Prompt(text, own, block.where(row)))
        is_all_text = block.is_all_text
    for key in dict.fromkeys(key for prompt in prompts for key in prompt.columns):
        cells = [prompt.columns.get(key) for prompt in prompts]
        for prompt, cell in zip(prompts, _typed(key, cells, prompts) if is_all_text else cells, strict=True):
            prompt.columns[key] = cell
    return prompts


def tokenised(model: "LanguageModel", prompts: Sequence[Prompt], room: int, limit: int | None = None) -> list[Prompt]:
    def one(prompt: Prompt) -> Prompt:
        with records.at(prompt.where):
            ids = records.prompt_ids(model, prompt.text, room, limit, records.template_inputs(prompt.columns))
            return replace(prompt, ids=tuple(ids))

    return list(map(one, prompts))


def _typed(name: str, cells: list[Any], prompts: list[Prompt]) -> list[Any]:
    """A column of a CSV is numbers, lists or objects if all its cells are that in JSON. So 007 stays text."""
    values = {}
    for row, cell in enumerate(cells):
        with contextlib.suppress(ValueError, RecursionError):
            values[row] = records.plain(json.loads(cell)) if cell else None
    if len(values) == len(cells):
        return list(values.values())
    if sum(value is not None for value in values.values()) > len(cells) / 2:
        stray = next(row for row in range(len(cells)) if row not in values)
        notify(f"{prompts[stray].where}: {name} holds {cells[stray]!r:.60}, so all of that column is read as text.")
    return cells
