"""What a language model did with one prompt, and the whole of a task on which it does so."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from offbeat.envs.sources import EnvSource
from offbeat.grpo.tools import Tools
from offbeat.language.chat import parse_reply
from offbeat.language.generation import Completion, detokenise
from offbeat.language.messages import Message
from offbeat.language.models import LanguageModel
from offbeat.language.prompts import Prompt
from offbeat.language.tables import template_inputs

if TYPE_CHECKING:
    from offbeat.grpo.rewards import RewardFunction


@dataclass(frozen=True)
class Task:
    """What a run trains, on which tokenised prompts, and for which rewards."""

    model: LanguageModel
    train_prompts: Sequence[Prompt]
    eval_prompts: Sequence[Prompt]
    reward_functions: Sequence["RewardFunction"]
    tools: Tools = field(default_factory=dict)
    env: EnvSource | None = None
    teacher: LanguageModel | None = None

    @property
    def has_rewards(self) -> bool:
        return bool(self.reward_functions) or self.env is not None

    @property
    def has_turns(self) -> bool:
        return bool(self.tools) or self.env is not None

    def fingerprint(self) -> str:
        """A hash of the training prompts, by which a resumed run notices that they have changed."""
        return hashlib.sha256(json.dumps([prompt.token_ids for prompt in self.train_prompts]).encode()).hexdigest()


@dataclass(frozen=True)
class Episode:
    """A prompt, with all that followed it."""

    prompt: Prompt
    """With an environment's first observation, if there is one."""
    completion: Completion
    messages: list[Message]
    """The model's replies, and between them the tools' results and the environment's answers."""
    last_reply: str
    env_return: float | None = None
    success: float = math.nan
    """The environment's last `info["is_success"]`."""
    tool_calls: int = 0
    tool_errors: int = 0

    @property
    def turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages)

    @property
    def length(self) -> int:
        """The tokens that the model chose."""
        return len(self.completion.logp_sampler)


def single_turn_episode(model: LanguageModel, prompt: Prompt, completion: Completion) -> Episode:
    text, reply = detokenise(model, completion), None
    if not isinstance(prompt.text, str):
        reply = parse_reply(model, prompt.token_ids, completion.token_ids, template_inputs(prompt.columns))
    return Episode(prompt, completion, [reply or {"role": "assistant", "content": text}], text)
