"""Reading a table of prompts, and tokenising them."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from offbeat.data.blocks import canonical_name
from offbeat.errors import InputError, explain_out_of_memory, notify
from offbeat.language import tables
from offbeat.language.chat import ChatTemplate
from offbeat.language.messages import Message, TemplateInputs, TextOrChat

if TYPE_CHECKING:
    from offbeat.language.models import LanguageModel


@dataclass(frozen=True)
class Prompt:
    """A row of a table of prompts."""

    text: TextOrChat
    columns: dict[str, Any]
    """The rest of the row, by the names that the file has."""
    location: str
    """The file and the line, for error messages."""
    token_ids: tuple[int, ...] = ()
    """Empty until `tokenise_prompts`."""

    @property
    def ground_truth(self) -> Any:
        """verl's `reward_model["ground_truth"]`, or else the row's `ground_truth`, `answer` or `solution`, or None."""
        reward_model = self.columns.get("reward_model")
        if isinstance(reward_model, dict) and "ground_truth" in reward_model:
            return reward_model["ground_truth"]
        return next(
            (self.columns[name] for name in ("ground_truth", "answer", "solution") if name in self.columns), None
        )


@explain_out_of_memory(InputError, "The prompts do not fit in memory. Use part of them.")
def read_prompts(
    source: Any, source_name: str = "prompts", column: str | None = None, *, is_held_out: bool = False
) -> list[Prompt]:
    """Read a table's `column`, by default `prompt` or `messages`, with the rest of each row."""
    prompts = []
    is_all_text = False
    for block in tables.read_table(source, source_name, is_held_out=is_held_out):
        is_all_text = block.is_all_text
        prompt_column = tables.find_column(block, *([canonical_name(column)] if column else ["prompt", "messages"]))
        other_columns = {
            block.original_name(name): cells for name, cells in block.columns.items() if name != prompt_column
        }
        for row in range(len(block)):
            with tables.prefix_errors(block.where(row)):
                text = tables.parse_text_or_chat(block.columns[prompt_column][row], "prompt")
                columns = {name: tables.parse_cell(name, cells[row]) for name, cells in other_columns.items()}
            if prompt_column == "messages" and _ends_with_an_answer(text):
                text = text[:-1]
            prompts.append(Prompt(text, columns, block.where(row)))

    for name in dict.fromkeys(name for prompt in prompts for name in prompt.columns):
        cells = [prompt.columns.get(name) for prompt in prompts]
        if is_all_text:
            cells = _parse_json_column(name, cells, prompts)
        for prompt, cell in zip(prompts, cells, strict=True):
            prompt.columns[name] = cell
    return prompts


def tokenise_prompts(
    model: "LanguageModel", prompts: Sequence[Prompt], max_new_tokens: int, max_prompt_tokens: int | None = None
) -> list[Prompt]:
    """The prompts with their `token_ids`. One that does not fit is refused with its location."""
    tokenised = []
    for prompt in prompts:
        with tables.prefix_errors(prompt.location):
            inputs = tables.template_inputs(prompt.columns)
            token_ids = encode_prompt(model, prompt.text, max_new_tokens, max_prompt_tokens, inputs)
        tokenised.append(replace(prompt, token_ids=tuple(token_ids)))
    return tokenised


def encode_prompt(
    model: "LanguageModel",
    prompt: TextOrChat,
    max_new_tokens: int,
    max_prompt_tokens: int | None = None,
    inputs: TemplateInputs | None = None,
) -> list[int]:
    """The checked token ids of a prompt. Text is tokenised as it stands, and messages go through the chat template."""
    if isinstance(prompt, str):
        token_ids = model.tokenizer(prompt, verbose=False)["input_ids"]
    else:
        template = ChatTemplate(model, inputs or TemplateInputs())
        text = template.prompt_text(prompt, continue_final_message=ends_with_partial_reply(model, prompt))
        token_ids = encode_without_special_tokens(model, text)
    check_prompt_ids(model, token_ids, max_new_tokens, max_prompt_tokens)
    return token_ids


def encode_without_special_tokens(model: "LanguageModel", text: str) -> list[int]:
    return model.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def ends_with_partial_reply(model: "LanguageModel", prompt: list[Message]) -> bool:
    """Whether the last message is the start of the assistant's reply, to be continued. A tool call ends a turn."""
    return prompt[-1]["role"] == "assistant" and not (model.renders_whole_turns and prompt[-1].get("tool_calls"))


def check_prompt_ids(
    model: "LanguageModel", token_ids: list[int], max_new_tokens: int, max_prompt_tokens: int | None = None
) -> None:
    """Refuse a prompt that is empty, has ids outside the vocabulary, or leaves no room for `max_new_tokens`."""
    if not token_ids:
        raise InputError("the prompt has no tokens.")
    if min(token_ids) < 0 or max(token_ids) >= model.vocab_size:
        raise InputError(
            f"the ids run from {min(token_ids)} to {max(token_ids)}, but the model has {model.vocab_size} tokens."
        )

    length = len(token_ids)
    if max_prompt_tokens is not None and length > max_prompt_tokens:
        raise InputError(
            f"the prompt is too long: {length:,} tokens, where --max-prompt-tokens is {max_prompt_tokens:,}."
        )
    if model.max_length is not None and length + max_new_tokens > model.max_length:
        raise InputError(
            f"the prompt is too long: its {length:,} tokens and {max_new_tokens:,} more do not fit in the model's "
            f"{model.max_length:,} usable positions. Shorten it, or what follows it."
        )


def _ends_with_an_answer(text: TextOrChat) -> bool:
    return isinstance(text, list) and len(text) > 1 and text[-1]["role"] == "assistant"


def _parse_json_column(name: str, cells: list[Any], prompts: list[Prompt]) -> list[Any]:
    """A CSV's column as numbers, lists or objects, if every cell is valid JSON. So a column with 007 stays text."""
    parsed = {}
    for row, cell in enumerate(cells):
        with contextlib.suppress(ValueError, RecursionError):
            parsed[row] = tables.to_builtins(json.loads(cell)) if cell else None
    if len(parsed) == len(cells):
        return list(parsed.values())

    is_mostly_json = sum(value is not None for value in parsed.values()) > len(cells) / 2
    if is_mostly_json:
        row = next(row for row in range(len(cells)) if row not in parsed)
        notify(f"{prompts[row].location}: {name} holds {cells[row]!r:.60}, so all of that column is read as text.")
    return cells
