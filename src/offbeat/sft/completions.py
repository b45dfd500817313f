"""Tokenising a prompt and its completion for supervised fine-tuning. Only the completion's tokens carry a loss."""

from typing import Any

from offbeat.errors import InputError, notify
from offbeat.language import tables
from offbeat.language.chat import FORMAT_1_NOTICE, ChatTemplate
from offbeat.language.messages import Message, TextOrChat, content_text, is_text_only
from offbeat.language.models import LanguageModel
from offbeat.language.prompts import encode_without_special_tokens, ends_with_partial_reply


def tokenise_completion_row(model: LanguageModel, cells: dict[str, Any]) -> tuple[list[int], list[int]]:
    """The prompt's token ids, exactly as at inference, and the completion's, which end with a stop token."""
    prompt, reply = _prompt_and_reply(cells)
    if isinstance(prompt, str):
        completion_ids = _encode_plain_reply(model, reply) + model.stop_token_ids[:1]
        return model.tokenizer(prompt, verbose=False)["input_ids"], completion_ids

    template = ChatTemplate(model, tables.template_inputs(cells))
    # A conversation's last message is a turn by itself, even after another of the assistant's. So is a tool call.
    is_whole_turn = model.renders_whole_turns and ("messages" in cells or not is_text_only(reply))
    continue_final_message = ends_with_partial_reply(model, prompt) and not is_whole_turn
    prompt_text = template.prompt_text(prompt, continue_final_message=continue_final_message)
    prompt_ids = encode_without_special_tokens(model, prompt_text)
    if continue_final_message or not model.renders_whole_turns:
        return prompt_ids, _encode_plain_reply(model, reply) + _end_of_turn_ids(model, template)

    turn_ids = _encode_after_prompt(model, prompt_text, prompt_ids, template.reply_text(prompt, reply))
    if up_to_stop := _cut_after_stop_token(model, turn_ids, content_text(reply)):
        return prompt_ids, up_to_stop
    return prompt_ids, turn_ids + _end_of_turn_ids(model, template)


def _prompt_and_reply(cells: dict[str, Any]) -> tuple[TextOrChat, Message]:
    if "messages" in cells:
        messages = tables.parse_text_or_chat(cells["messages"], "list of messages")
        if isinstance(messages, str) or len(messages) < 2 or messages[-1]["role"] != "assistant":
            raise InputError("the messages must end with the assistant's answer to an earlier one.")
        return messages[:-1], messages[-1]

    prompt = tables.parse_text_or_chat(cells["prompt"], "prompt")
    completion = tables.parse_text_or_chat(cells["completion"], "completion")
    if isinstance(completion, str):
        return prompt, {"role": "assistant", "content": completion}
    if len(completion) > 1:
        raise InputError("the completion must be text, or a single message. Put the earlier ones in the prompt.")
    return prompt, completion[0] | {"role": "assistant"}


def _encode_plain_reply(model: LanguageModel, reply: Message) -> list[int]:
    """The token ids of the reply's content, without a chat template."""
    if not is_text_only(reply):
        if model.renders_whole_turns:
            raise InputError(
                "the completion has tool calls or reasoning, which only a chat template can print. "
                "Give the prompt as messages too."
            )
        notify(FORMAT_1_NOTICE)
    return encode_without_special_tokens(model, content_text(reply))


def _encode_after_prompt(model: LanguageModel, prompt_text: str, prompt_ids: list[int], text: str) -> list[int]:
    """Tokenise `text` in its context, since alone it can get a leading space, unless a token would span the two."""
    joint_ids = encode_without_special_tokens(model, prompt_text + text)
    if joint_ids[: len(prompt_ids)] == prompt_ids:
        return joint_ids[len(prompt_ids) :]
    return encode_without_special_tokens(model, text)


def _cut_after_stop_token(model: LanguageModel, turn_ids: list[int], content: str) -> list[int] | None:
    """Drop what the template prints after the turn's stop token, which the model never writes. None if it has none."""
    stop_positions = [index for index, token in enumerate(turn_ids) if token in model.stop_token_ids]
    stops_in_content = sum(token in model.stop_token_ids for token in encode_without_special_tokens(model, content))
    if len(stop_positions) <= stops_in_content:
        return None
    return turn_ids[: stop_positions[stops_in_content] + 1]


def _end_of_turn_ids(model: LanguageModel, template: ChatTemplate) -> list[int]:
    """The stop token that the chat template ends a turn with, or else the tokenizer's. Empty if there is none."""
    if len(model.stop_token_ids) > 1:
        turns = [{"role": "user", "content": "Ready?"}, {"role": "assistant", "content": "Go."}]
        after_reply = template.render(turns).rpartition("Go.")[2]
        for token in encode_without_special_tokens(model, after_reply):
            if token in model.stop_token_ids:
                return [token]
    return model.stop_token_ids[:1]
