"""Playing episodes. Those with tools or an environment have several turns.

An episode's token ids only grow: the sampled ones are kept as they are, and what follows them is tokenised alone.
Decoding a history and tokenising it again would give the trainer other tokens than the sampler drew.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from offbeat.grpo.config import GRPOConfig
from offbeat.grpo.episodes import Episode, Task, single_turn_episode
from offbeat.grpo.text_envs import TextEnvs
from offbeat.grpo.tools import MAX_CALLS_PER_TURN, ToolResult, run_calls
from offbeat.language import tables
from offbeat.language.chat import ChatTemplate, parse_reply
from offbeat.language.generation import Completion, Sampler, detokenise
from offbeat.language.messages import Message, content_text
from offbeat.language.models import LanguageModel
from offbeat.language.prompts import Prompt, encode_prompt, encode_without_special_tokens
from offbeat.language.tool_calls import read_reply

Draw = Callable[[int], np.ndarray | None]
"""From a turn's index to its uniform numbers, (max_new_tokens, episodes), or to None for greedy decoding."""

_CUT_MARK = " [cut]"
_MAX_CHARACTERS_PER_TOKEN = 64
_MALFORMED_CALL = "Error: a tool call could not be read."


@dataclass
class _Dialogue:
    """An episode that is being played."""

    prompt: Prompt
    env_return: float | None
    token_ids: list[int] = field(default_factory=list)
    is_sampled: list[bool] = field(default_factory=list)
    replies: list[Completion] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    last_reply: str = ""
    has_malformed_call: bool = False
    """In the last reply."""
    is_truncated: bool = False
    success: float = math.nan
    tool_calls: int = 0
    tool_errors: int = 0

    @property
    def context(self) -> list[int]:
        return [*self.prompt.token_ids, *self.token_ids]

    def append(self, token_ids: Sequence[int], *, is_sampled: bool) -> None:
        self.token_ids += token_ids
        self.is_sampled += [is_sampled] * len(token_ids)

    def to_episode(self) -> Episode:
        masks = [reply.sampling_mask for reply in self.replies if reply.sampling_mask is not None]
        completion = Completion(
            token_ids=self.token_ids,
            logp_sampler=np.concatenate([reply.logp_sampler for reply in self.replies]),
            sampling_mask=np.concatenate(masks) if masks else None,
            is_truncated=self.is_truncated,
            is_sampled=np.array(self.is_sampled),
        )
        outcome = self.env_return, self.success, self.tool_calls, self.tool_errors
        return Episode(self.prompt, completion, self.messages, self.last_reply, *outcome)


class Player:
    """Plays a task's episodes in batches. `close` closes its environments."""

    def __init__(self, task: Task, config: GRPOConfig) -> None:
        self._task, self._model, self._config = task, task.model, config
        self._envs = task.env and TextEnvs(task.env)

    def close(self) -> None:
        if self._envs:
            self._envs.close()

    def play(self, sampler: Sampler, prompts: Sequence[Prompt], env_seeds: Sequence[int], draw: Draw) -> list[Episode]:
        """An episode for each prompt."""
        if not self._task.has_turns:
            completions = sampler([prompt.token_ids for prompt in prompts], draw(0))
            return [single_turn_episode(self._model, *pair) for pair in zip(prompts, completions, strict=True)]

        if self._envs:
            observations = self._envs.reset(env_seeds, [prompt.columns for prompt in prompts])
            prompts = list(map(self._with_observation, prompts, observations))
        dialogues = [_Dialogue(prompt, env_return=0.0 if self._envs else None) for prompt in prompts]

        active = dict(enumerate(dialogues))
        for turn in range(self._config.max_turns):
            uniforms = draw(turn)
            contexts = [dialogue.context for dialogue in active.values()]
            replies = sampler(contexts, None if uniforms is None else uniforms[:, list(active)])
            for dialogue, reply in zip(active.values(), replies, strict=True):
                self._add_reply(dialogue, reply)

            is_last_turn = turn + 1 == self._config.max_turns
            answers = self._answer(active, is_last_turn)
            active = {i: active[i] for i in sorted(answers) if self._go_on(active[i], answers[i], is_last_turn)}
            if not active:
                break
        return [dialogue.to_episode() for dialogue in dialogues]

    def _with_observation(self, prompt: Prompt, observation: str) -> Prompt:
        """The first observation is the user's message, or follows it."""
        messages, observation = as_messages(prompt), _as_plain_text(self._model, observation)
        if messages and messages[-1]["role"] == "user":
            joined = "\n\n".join(filter(None, [content_text(messages[-1]), observation]))
            messages = [*messages[:-1], messages[-1] | {"content": joined}]
        else:
            messages = [*messages, {"role": "user", "content": observation}]

        config, inputs = self._config, tables.template_inputs(prompt.columns)
        with tables.prefix_errors(prompt.location):
            token_ids = encode_prompt(self._model, messages, config.max_new_tokens, config.max_prompt_tokens, inputs)
        text = content_text(messages[-1]) if isinstance(prompt.text, str) else messages
        return replace(prompt, text=text, token_ids=tuple(token_ids))

    def _add_reply(self, dialogue: _Dialogue, reply: Completion) -> None:
        dialogue.last_reply = detokenise(self._model, reply)
        arguments = self._model, dialogue.context, reply.token_ids, tables.template_inputs(dialogue.prompt.columns)
        message, dialogue.has_malformed_call = (
            read_reply(*arguments) if self._task.tools else (parse_reply(*arguments), False)
        )
        dialogue.messages.append(message or {"role": "assistant", "content": dialogue.last_reply})
        dialogue.replies.append(reply)
        dialogue.append(reply.token_ids, is_sampled=True)
        dialogue.is_truncated = reply.is_truncated

    def _answer(self, dialogues: dict[int, _Dialogue], is_last_turn: bool) -> dict[int, list[Message]]:
        """The messages that follow each last reply: its tools' results, or else the environment's answer.

        An episode that has ended gets no entry. On the last turn no tool runs, since its result would go unread.
        """
        calling = {index: dialogue for index, dialogue in dialogues.items() if self._is_calling(dialogue)}
        answers = {index: list[Message]() for index in calling} if is_last_turn else self._run_tools(calling)
        if self._envs:
            replies = {index: dialogue.last_reply for index, dialogue in dialogues.items() if index not in calling}
            for index, step in self._envs.step(replies).items():
                dialogue = dialogues[index]
                dialogue.env_return = (dialogue.env_return or 0.0) + step.reward
                dialogue.success = step.success
                if not (step.terminated or step.truncated):
                    answers[index] = [{"role": "user", "content": self._shortened(step.observation)}]
        return answers

    def _is_calling(self, dialogue: _Dialogue) -> bool:
        has_calls = dialogue.messages[-1].get("tool_calls") or dialogue.has_malformed_call
        return bool(self._task.tools and has_calls)

    def _run_tools(self, dialogues: dict[int, _Dialogue]) -> dict[int, list[Message]]:
        calls = {index: dialogue.messages[-1].get("tool_calls", []) for index, dialogue in dialogues.items()}
        allowed = [call.get("function", call) for own in calls.values() for call in own[:MAX_CALLS_PER_TURN]]
        results = iter(run_calls(self._task.tools, allowed, self._config.tool_timeout))
        too_many = ToolResult(f"Error: at most {MAX_CALLS_PER_TURN} calls are run at once.", is_error=True)

        answers: dict[int, list[Message]] = {}
        for index, dialogue in dialogues.items():
            answers[index] = []
            for number, call in enumerate(calls[index]):
                call.setdefault("id", f"call{dialogue.tool_calls:05}")  # Mistral's template wants nine characters
                result = next(results) if number < MAX_CALLS_PER_TURN else too_many
                name, content = call.get("function", call)["name"], self._shortened(result.text)
                answers[index].append({"role": "tool", "name": name, "tool_call_id": call["id"], "content": content})
                dialogue.tool_calls += 1
                dialogue.tool_errors += result.is_error
            if dialogue.has_malformed_call:  # it joins any last result, since a template wants one for each call
                last = answers[index].pop() if calls[index] else {"role": "user", "content": ""}
                answers[index].append(last | {"content": f"{last['content']}\n{_MALFORMED_CALL}".lstrip()})
                dialogue.tool_calls += 1
                dialogue.tool_errors += 1
        return answers

    def _go_on(self, dialogue: _Dialogue, answers: list[Message], is_last_turn: bool) -> bool:
        """Append the answers, if there is a turn and the room for another reply. Otherwise the episode is truncated."""
        model, was_cut_off, dialogue.is_truncated = self._model, dialogue.is_truncated, True
        if is_last_turn:
            return False
        with tables.prefix_errors(dialogue.prompt.location):
            template = ChatTemplate(model, tables.template_inputs(dialogue.prompt.columns))
            stop_ids, text = template.text_after_reply(dialogue.messages[-1], answers)
        token_ids = (stop_ids if was_cut_off else []) + encode_without_special_tokens(model, text)
        if len(dialogue.context) + len(token_ids) + self._config.max_new_tokens > (model.max_length or math.inf):
            return False
        dialogue.messages += answers
        dialogue.append(token_ids, is_sampled=False)
        return True

    def _shortened(self, text: str) -> str:
        limit = self._config.max_observation_tokens
        start = _as_plain_text(self._model, text[: limit * _MAX_CHARACTERS_PER_TOKEN])
        token_ids = encode_without_special_tokens(self._model, start)
        if len(token_ids) <= limit and len(text) <= limit * _MAX_CHARACTERS_PER_TOKEN:
            return start
        return _as_plain_text(self._model, self._model.tokenizer.decode(token_ids[:limit])) + _CUT_MARK


def as_messages(prompt: Prompt) -> list[Message]:
    """With several turns, a prompt of plain text is the user's first message."""
    return [{"role": "user", "content": prompt.text}] if isinstance(prompt.text, str) else prompt.text


def _as_plain_text(model: LanguageModel, text: str) -> str:
    """Break up what would be read as a special token, so that a tool's output cannot end a turn or fake one."""
    text = text.encode(errors="replace").decode()
    for token in model.tokenizer.added_tokens_decoder.values():
        if token.special:
            text = text.replace(token.content, f"{token.content[0]} {token.content[1:]}")
    return text
