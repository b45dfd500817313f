"""A row of supervised fine-tuning as tokens: those that the model reads, and those that it should write."""

from typing import Any

from offbeat.errors import InputError, notify
from offbeat.language import records
from offbeat.language.chat import FORMAT_1_NOTICE, ChatTemplate
from offbeat.language.messages import Message, content_text, is_text_only
from offbeat.language.models import LanguageModel
from offbeat.language.records import Text, bare_ids


def completion_ids(model: LanguageModel, cells: dict[str, Any]) -> tuple[list[int], list[int]]:
    """The prompt's ids, as they are when the model is asked, and the reply's, which end with a stop token."""
    prompt, reply = _prompt_and_reply(cells)
    if isinstance(prompt, str):
        target = bare_ids(model, _plain_text(model, reply)) + model.stop_ids[:1]
        return model.tokenizer(prompt, verbose=False)["input_ids"], target
    template, continues = ChatTemplate(model, records.template_inputs(cells)), records.is_begun(model, prompt)
    if model.renders_whole_turns and ("messages" in cells or not is_text_only(reply)):
        continues = False  # the assistant has two turns in a row
    prompt_text = template.prompt_text(prompt, continues=continues)
    prompt_ids = bare_ids(model, prompt_text)
    if continues or not model.renders_whole_turns:
        return prompt_ids, bare_ids(model, _plain_text(model, reply)) + _end_of_turn(model, template)
    reply_text = template.reply_text(prompt, reply)
    # Alone, a text can get a leading space from the tokenizer. But no token may straddle the end of the prompt.
    together = bare_ids(model, prompt_text + reply_text)
    target = together[len(prompt_ids) :] if together[: len(prompt_ids)] == prompt_ids else bare_ids(model, reply_text)
    return prompt_ids, _up_to_the_stop(model, target, content_text(reply)) or target + _end_of_turn(model, template)


def _prompt_and_reply(cells: dict[str, Any]) -> tuple[Text, Message]:
    if "messages" in cells:
        messages = records.text_of(cells["messages"], "list of messages")
        if isinstance(messages, str) or len(messages) < 2 or messages[-1]["role"] != "assistant":
            raise InputError("the messages must end with the assistant's answer to an earlier one.")
        return messages[:-1], messages[-1]
    prompt, completion = (records.text_of(cells[name], name) for name in ("prompt", "completion"))
    if isinstance(completion, str):
        return prompt, {"role": "assistant", "content": completion}
    if len(completion) > 1:
        raise InputError("the completion must be text, or a single message. Put the earlier ones in the prompt.")
    return prompt, completion[0] | {"role": "assistant"}


def _plain_text(model: LanguageModel, reply: Message) -> str:
    if not is_text_only(reply):
        if not model.renders_whole_turns:
            notify(FORMAT_1_NOTICE)
            return content_text(reply)
        raise InputError(
            "the completion has tool calls or reasoning, which only a chat template can print. "
            "Give the prompt as messages too."
        )
    return content_text(reply)


def _up_to_the_stop(model: LanguageModel, ids: list[int], content: str) -> list[int] | None:
    """Without what the template prints after the turn's stop token, which the model never writes. None if none is."""
    stops = [index for index, token in enumerate(ids) if token in model.stop_ids]
    within_content = sum(token in model.stop_ids for token in bare_ids(model, content))
    return ids[: stops[within_content] + 1] if len(stops) > within_content else None


def _end_of_turn(model: LanguageModel, template: ChatTemplate) -> list[int]:
    """The stop token that the chat template ends a turn with, or else the tokenizer's."""
    if len(model.stop_ids) > 1:
        turns = [{"role": "user", "content": "Ready?"}, {"role": "assistant", "content": "Go."}]
        after = bare_ids(model, template.render(turns).rpartition("Go.")[2])
        return [token for token in after if token in model.stop_ids][:1] or model.stop_ids[:1]
    return model.stop_ids[:1]
