"""Reward functions in verl's form, which score one completion's text at a time."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from offbeat.errors import InputError
from offbeat.language.prompts import Prompt

_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")


@dataclass(frozen=True)
class BatchOfScores:
    """Calls a `compute_score` for each completion. It may return a number, or a mapping with a `score`."""

    compute_score: Callable[..., Any]
    keywords: tuple[str, ...]

    def __call__(self, prompts: Sequence[Prompt], texts: Sequence[str], log_metric: Callable[[str, Any], None]) -> Any:
        results = [self._call(prompt, text) for prompt, text in zip(prompts, texts, strict=True)]

        async def awaited() -> list[Any]:
            return [_score(result, log_metric) for result in await asyncio.gather(*results)]

        return awaited() if inspect.iscoroutine(results[0]) else [_score(result, log_metric) for result in results]

    def _call(self, prompt: Prompt, text: str) -> Any:
        given = prompt.columns | {"solution_str": text, "ground_truth": prompt.ground_truth}
        return self.compute_score(**{name: given.get(name) for name in self.keywords})


def is_in_verl_form(function: Callable[..., Any], example: Prompt) -> bool:
    try:
        return "solution_str" in inspect.signature(function).parameters and "solution_str" not in example.columns
    except (TypeError, ValueError):
        return False


def verl_keywords(name: str, function: Callable[..., Any], example: Prompt) -> tuple[str, ...]:
    """The keywords to call the function with. One that it needs and cannot be given is refused."""
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p.default is p.empty for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    if named.get("ground_truth") and example.ground_truth is None:
        raise InputError(
            f"{example.location}: the reward function {name} takes ground_truth, but the row has no reward_model with "
            "one, and no column ground_truth, answer or solution."
        )
    available = {*_KEYWORDS, *example.columns}
    if missing := [keyword for keyword, is_required in named.items() if is_required and keyword not in available]:
        raise InputError(
            f"{example.location}: the column {missing[0]!r} is missing, and the reward function {name} takes it."
        )
    takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters)
    return tuple(dict.fromkeys(keyword for keyword in (*named, *_KEYWORDS * takes_any_keyword) if keyword in available))


def _score(result: Any, log_metric: Callable[[str, Any], None]) -> Any:
    """A mapping's other numbers are logged, as verl logs them."""
    if not (isinstance(result, Mapping) and "score" in result):
        return result
    for name, value in result.items():
        if name != "score" and isinstance(value, Real) and value == value:
            log_metric(str(name), float(value))
    return result["score"]
