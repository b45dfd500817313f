"""The user's reward functions, in TRL's form or verl's: loading them, calling them, and validating what they return."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from offbeat.envs.user_code import guard_calls
from offbeat.errors import InputError, RewardError, RunError, did_you_mean
from offbeat.grpo import awaiting
from offbeat.grpo.config import GRPOConfig
from offbeat.grpo.episodes import Episode
from offbeat.grpo.functions import FunctionSource, load_function, source_name
from offbeat.grpo.reward_log import RewardLog
from offbeat.grpo.verl_rewards import BatchOfScores, is_in_verl_form, verl_keywords
from offbeat.language.prompts import Prompt

_TRL_KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class RewardFunction:
    """A loaded reward function, with its weight in the total."""

    name: str
    function: Callable[..., Any]
    weight: float
    keywords: tuple[str, ...] | None
    """The keyword arguments that it takes, or None if it takes any."""
    timeout: float


class BatchRewards(NamedTuple):
    """The rewards of a batch of completions, with what their functions logged."""

    totals: np.ndarray
    """(N,): the weighted sum over the functions that apply to each completion, or NaN where none does."""
    function_means: dict[str, float]
    """The metric `reward/NAME` of each function, if there are several."""
    logged_metrics: dict[str, float]
    """What the functions gave `log_metric`."""
    table: list[dict[str, Any]]
    """The completions with what the functions gave `log_extra`, if they gave any."""


def load_reward_functions(
    sources: Sequence[FunctionSource], weights: Sequence[float], example: Prompt, timeout: float = 0
) -> list[RewardFunction]:
    """Load the functions, and check that the `example` row has every column that they need."""
    if weights and len(weights) != len(sources):
        raise InputError(f"There are {len(sources)} reward functions, but {len(weights)} in --reward-weights.")

    loaded: list[RewardFunction] = []
    for source, weight in zip(sources, weights or [1.0] * len(sources), strict=True):
        function = load_function("reward", source)
        name = source_name(source).rpartition(":")[2]
        if any(name == earlier.name for earlier in loaded):
            name += f"_{len(loaded) + 1}"
        if is_in_verl_form(function, example):
            function, keywords = BatchOfScores(function, verl_keywords(name, function, example)), None
        else:
            keywords = _accepted_keywords(name, function, example)
        loaded.append(RewardFunction(name, function, weight, keywords, timeout))
    return loaded


def make_trainer_state(config: GRPOConfig, steps: int, train_prompt_count: int | None) -> Any:
    """transformers' `TrainerState` after `steps` optimiser steps, which TRL passes to reward functions."""
    from transformers.trainer_callback import TrainerState

    prompts_per_step = config.batch_prompts / config.updates_per_batch

    def epochs_after(steps: int) -> float:
        return steps * prompts_per_step / train_prompt_count if train_prompt_count else 0.0

    return TrainerState(
        global_step=steps,
        max_steps=config.steps,
        epoch=epochs_after(steps),
        num_train_epochs=math.ceil(epochs_after(config.steps)),
        train_batch_size=config.batch_completions,
        logging_steps=config.updates_per_batch,
        eval_steps=config.eval_every or 0,
    )


def compute_rewards(
    functions: Sequence[RewardFunction], episodes: Sequence[Episode], trainer_state: Any
) -> BatchRewards:
    """Call each function once on the whole batch, and sum by their weights. An environment's return has weight 1."""
    prompts = [episode.prompt for episode in episodes]
    columns = {name: [prompt.columns.get(name) for prompt in prompts] for name in prompts[0].columns}
    columns["prompts"] = [prompt.text for prompt in prompts]
    columns["completions"] = [
        episode.last_reply if isinstance(episode.prompt.text, str) else episode.messages for episode in episodes
    ]
    columns["completion_ids"] = [episode.completion.token_ids for episode in episodes]

    log = RewardLog()
    caller = _BatchCaller(prompts, [episode.last_reply for episode in episodes], columns, trainer_state, log)
    terms = [(function.name, function.weight, caller.rewards(function)) for function in functions]
    if episodes[0].env_return is not None:
        terms.append(("env", 1.0, np.array([episode.env_return for episode in episodes])))
    rewards = np.array([values for _, _, values in terms]).reshape(len(terms), len(episodes))
    weights = np.array([weight for _, weight, _ in terms])
    totals = np.where(np.isnan(rewards).all(axis=0), np.nan, weights @ np.nan_to_num(rewards))

    function_means = {
        f"reward/{name}": float(np.nanmean(values))
        for name, _, values in terms
        if len(terms) > 1 and not np.isnan(values).all()
    }
    totals_or_none = [None if math.isnan(total) else total for total in totals.tolist()]
    table = log.table({"prompt": columns["prompts"], "completion": columns["completions"], "reward": totals_or_none})
    return BatchRewards(totals, function_means, log.metrics(), table)


@dataclass(frozen=True)
class _BatchCaller:
    """Calls reward functions on one batch, and names the row at fault when one fails."""

    prompts: Sequence[Prompt]
    texts: Sequence[str]
    """The completions, for error messages."""
    columns: Mapping[str, Sequence[Any]]
    """The keyword arguments that have an entry for each completion."""
    trainer_state: Any
    log: RewardLog

    def rewards(self, function: RewardFunction) -> np.ndarray:
        """(N,), unweighted, with NaN where the function gave None."""
        try:
            result = self._call(function, slice(None))
        except (RunError, RewardError):
            raise
        except Exception as error:
            error.add_note(f"The reward function {function.name} raised this {self._find_failing_row(function)}.")
            raise
        return self._validate(function, result)

    def _call(self, function: RewardFunction, rows: slice) -> Any:
        # Copies, since a function may edit what it is given.
        kwargs: dict[str, Any] = {name: copy.deepcopy(cells[rows]) for name, cells in self.columns.items()}
        kwargs |= {"trainer_state": copy.deepcopy(self.trainer_state), **self.log.callbacks(function.name)}
        if isinstance(function.function, BatchOfScores):
            kwargs = {
                "prompts": copy.deepcopy(self.prompts[rows]),
                "texts": self.texts[rows],
                "log_metric": kwargs["log_metric"],
            }
        elif function.keywords is not None:
            kwargs = {name: value for name, value in kwargs.items() if name in function.keywords}
        with guard_calls(f"The reward function {function.name}", function.timeout) as guard:
            return guard(_call_and_await)(function.function, kwargs)

    def _find_failing_row(self, function: RewardFunction) -> str:
        """Call a function that has raised on each row alone, and describe the first for which it raises again."""
        for row, prompt in enumerate(self.prompts):
            try:
                self._call(function, slice(row, row + 1))
            except Exception:
                return f"for {prompt.location}, with the completion {self.texts[row]!r:.200}"
        return f"for the batch that begins with {self.prompts[0].location}, though for none of its rows alone"

    def _validate(self, function: RewardFunction, result: Any) -> np.ndarray:
        count = len(self.texts)
        if result is None:
            result = [None] * count
        elif hasattr(result, "tolist"):
            result = result.tolist()

        is_list = isinstance(result, list | tuple)
        if not is_list or len(result) != count:
            description = f"a list of length {len(result)}" if is_list else f"{result!r:.80}"
            raise RewardError(
                f"The reward function {function.name} returned {description} for the {count} completions of the batch "
                f"that begins with {self.prompts[0].location}. It must return a list with a number, or None, for each."
            )
        for value, prompt, text in zip(result, self.prompts, self.texts, strict=True):
            if value is not None and not _is_finite_number(value):
                raise RewardError(
                    f"{prompt.location}: the reward function {function.name} returned {value!r:.80} for the "
                    f"completion {text!r:.200}. It must return a finite number, or None where it does not apply."
                )
        return np.array([math.nan if value is None else float(value) for value in result])


def _accepted_keywords(name: str, function: Callable[..., Any], example: Prompt) -> tuple[str, ...] | None:
    """The function's keywords, or None if it takes any. One that it needs and cannot be given is refused."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    available = (*_TRL_KEYWORDS, *example.columns)

    if missing := [p.name for p in named if p.default is p.empty and p.name not in available]:
        raise InputError(
            f"{example.location}: the column {missing[0]!r} is missing, and the reward function {name} takes it."
            f"{did_you_mean(missing[0], available)} It can be given {', '.join(available)}."
        )
    takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters)
    return None if takes_any_keyword else tuple(p.name for p in named)


def _call_and_await(function: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    result = function(**kwargs)
    return awaiting.result_of(awaiting.start(result)) if inspect.iscoroutine(result) else result


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False
