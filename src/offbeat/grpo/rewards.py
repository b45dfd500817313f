"""Calling the user's reward functions, in TRL's form, and vetting what they return."""

import asyncio
import copy
import functools
import inspect
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from offbeat import settings
from offbeat.envs.guarding import guard_calls
from offbeat.envs.user_files import absolute_reference, is_file_reference, load_callable
from offbeat.errors import InputError, RewardError, RunError, did_you_mean
from offbeat.grpo.reward_log import RewardLog
from offbeat.language.prompts import Prompt

RewardLike = str | Callable[..., Any]

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[..., Any]
    weight: float
    keywords: tuple[str, ...] | None
    """Those that it takes, or None if it takes any."""
    timeout: float


def listed_rewards(reward: Any) -> list[RewardLike]:
    """From a function, a comma-separated list of `path/file.py:name`, or a list of either."""
    if reward is None:
        return []
    listed: list[RewardLike] = []
    for entry in reward if isinstance(reward, list | tuple) else [reward]:
        if callable(entry):
            listed.append(entry)
        else:
            listed.extend(map(absolute_reference, settings.convert("reward", entry, tuple[str, ...])))
    return listed


def name_of(reward: RewardLike) -> str:
    return reward if isinstance(reward, str) else getattr(reward, "__name__", type(reward).__name__)


def rewards_of(
    given: Sequence[RewardLike], weights: Sequence[float], example: Prompt, timeout: float = 0
) -> list[Reward]:
    if not given:
        raise InputError("There is no reward. Give --reward path/file.py:name.")
    if weights and len(weights) != len(given):
        raise InputError(f"There are {len(given)} reward functions, but {len(weights)} in --reward-weights.")
    rewards: list[Reward] = []
    for own, weight in zip(given, weights or [1.0] * len(given), strict=True):
        if not (callable(own) or is_file_reference(own)):
            raise InputError(
                f"reward (--reward) is {own!r}, but must be path/file.py:name. A run that was given the function "
                "itself cannot keep it: give it again, with reward=."
            )
        function, name = own if callable(own) else load_callable(own), name_of(own).rpartition(":")[2]
        name += f"_{len(rewards) + 1}" * any(name == other.name for other in rewards)
        rewards.append(Reward(name, function, weight, _keywords(name, function, example), timeout))
    return rewards


def compute_rewards(
    rewards: Sequence[Reward],
    prompts: Sequence[Prompt],
    texts: Sequence[str],
    arguments: Mapping[str, Sequence[Any]],
    trainer_state: Any,
    log: RewardLog,
) -> np.ndarray:
    """(completions, functions), unweighted, with NaN where a function gave None.

    There is a prompt for each text, and `arguments` has their `completions` and `completion_ids`.
    """
    columns = {key: [prompt.columns.get(key) for prompt in prompts] for key in prompts[0].columns}
    columns["prompts"] = [prompt.text for prompt in prompts]
    columns |= {key: list(cells) for key, cells in arguments.items()}

    def call(reward: Reward, rows: slice) -> Any:
        # Copies, since it may edit what it is given.
        given: dict[str, Any] = {key: copy.deepcopy(cells[rows]) for key, cells in columns.items()}
        given |= {"trainer_state": copy.deepcopy(trainer_state), **log.functions_for(reward.name)}
        with guard_calls(f"The reward function {reward.name}", reward.timeout) as watched:
            return watched(_called)(reward, given)

    by_function = []
    for reward in rewards:
        try:
            answer = call(reward, slice(None))
        except (RunError, RewardError):
            raise
        except Exception as error:
            error.add_note(f"The reward function {reward.name} raised this {_culprit(reward, call, prompts, texts)}.")
            raise
        by_function.append(_vetted(reward, answer, prompts, texts))
    return np.stack(by_function, axis=1)


def combined(rewards: Sequence[Reward], values: np.ndarray) -> np.ndarray:
    """The weighted sum of those that apply, or NaN where none does."""
    return np.where(np.isnan(values).all(axis=1), np.nan, np.nan_to_num(values) @ [own.weight for own in rewards])


def _keywords(name: str, function: Callable[..., Any], example: Prompt) -> tuple[str, ...] | None:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None
    offered, named = (*_ALWAYS_GIVEN, *example.columns), [p for p in parameters if "VAR" not in p.kind.name]
    if "solution_str" not in offered and any(parameter.name == "solution_str" for parameter in named):
        raise InputError(
            f"The reward function {name} takes solution_str, as verl's do, but offbeat calls one as TRL does: once for "
            "the batch, with a list for each column. Give a function that wraps it, such as `def reward(completions, "
            f"data_source, reward_model, **_): return [{name}(source, reply[0]['content'], model['ground_truth']) for "
            "reply, source, model in zip(completions, data_source, reward_model)]`."
        )
    if needed := [own.name for own in named if own.default is own.empty and own.name not in offered]:
        raise InputError(
            f"{example.where}: the column {needed[0]!r} is missing, and the reward function {name} takes it."
            f"{did_you_mean(needed[0], offered)} It can be given {', '.join(offered)}."
        )
    return None if any(own.kind is own.VAR_KEYWORD for own in parameters) else tuple(own.name for own in named)


def _called(reward: Reward, given: dict[str, Any]) -> Any:
    answer = reward.function(**{k: own for k, own in given.items() if reward.keywords is None or k in reward.keywords})
    if not inspect.iscoroutine(answer):
        return answer
    future = asyncio.run_coroutine_threadsafe(answer, _event_loop())
    try:
        return future.result()
    finally:
        if future.cancel():  # the wait was given up, and the function may be blocking its loop for good
            _event_loop.cache_clear()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for good, since clients and semaphores bind to it, and on its own thread, since a notebook's has one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="offbeat-rewards", daemon=True).start()
    return loop


def _culprit(reward: Reward, call: Callable[..., Any], prompts: Sequence[Prompt], texts: Sequence[str]) -> str:
    for row, prompt in enumerate(prompts):
        try:
            call(reward, slice(row, row + 1))
        except Exception:
            return f"for {prompt.where}, with the completion {texts[row]!r:.200}"
    return f"for the batch that begins with {prompts[0].where}, though for none of its rows alone"


def _vetted(reward: Reward, answer: Any, prompts: Sequence[Prompt], texts: Sequence[str]) -> np.ndarray:
    answer = [None] * len(texts) if answer is None else answer.tolist() if hasattr(answer, "tolist") else answer
    if not isinstance(answer, list | tuple) or len(answer) != len(texts):
        told = f"a list of length {len(answer)}" if isinstance(answer, list | tuple) else f"{answer!r:.80}"
        raise RewardError(
            f"The reward function {reward.name} returned {told} for the {len(texts)} completions of the batch that "
            f"begins with {prompts[0].where}. It must return a list with a number, or None, for each."
        )
    for value, prompt, text in zip(answer, prompts, texts, strict=True):
        if value is not None and not _is_finite(value):
            raise RewardError(
                f"{prompt.where}: the reward function {reward.name} returned {value!r:.80} for the completion "
                f"{text!r:.200}. It must return a finite number, or None where it does not apply."
            )
    return np.array([math.nan if value is None else float(value) for value in answer])


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False
